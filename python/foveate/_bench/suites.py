"""Which suites exist for which kind of device. A new suite is one more entry."""

from collections.abc import Callable

import torch

from foveate._bench import (
    cpu,
    decode,
    drawn,
    dynamic_mask,
    extras,
    features,
    flex,
    fp8,
    host,
    llama,
    serving,
    sparse,
    startup,
    training,
)
from foveate._bench.results import Case

Suite = Callable[[torch.device], list[Case]]

SUITES: dict[str, dict[str, Suite]] = {
    "cuda": {
        "dense": training.dense,
        "uneven": training.uneven,
        "any_model": drawn.any_model,
        "varlen": training.varlen,
        "fp8": fp8.fp8,
        "decode": decode.decode,
        "prefill": serving.prefill,
        "mixed": serving.mixed,
        "step": serving.step,
        "latent": serving.latent,
        "any_batch": drawn.any_batch,
        "bias": features.bias,
        "features": features.features,
        "extras": extras.extras,
        "dynamic_mask": dynamic_mask.dynamic_mask,
        "flex": flex.flex,
        "sparse": sparse.sparse,
        "llama": llama.llama,
        "host": host.host,
        "startup": startup.startup,
    },
    "cpu": {
        "workloads": cpu.workloads,
        "host": host.host,
    },
}

SEEDED: dict[str, Callable[[torch.device, int], list[Case]]] = {
    "any_model": drawn.any_model,
    "any_batch": drawn.any_batch,
}
"""Those of the suites that also take a seed."""


def cases_of(name: str, device: torch.device, seed: int) -> list[Case]:
    return SEEDED[name](device, seed) if name in SEEDED else SUITES[device.type][name](device)

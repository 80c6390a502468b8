"""Which suites exist for which kind of device. A new suite is one more entry."""

from collections.abc import Callable

import torch

from foveate._bench import cpu, decode, dynamic_mask, features, fp8, host, llama, startup, training
from foveate._bench.results import Case

Suite = Callable[[torch.device], list[Case]]

SUITES: dict[str, dict[str, Suite]] = {
    "cuda": {
        "dense": training.dense,
        "uneven": training.uneven,
        "varlen": training.varlen,
        "fp8": fp8.fp8,
        "decode": decode.decode,
        "bias": features.bias,
        "features": features.features,
        "dynamic_mask": dynamic_mask.dynamic_mask,
        "llama": llama.llama,
        "host": host.host,
        "startup": startup.startup,
    },
    "cpu": {
        "workloads": cpu.workloads,
        "host": host.host,
    },
}

"""The suite `host`: how long a warm call without gradients holds the calling thread."""

from functools import partial

import torch
from torch import Tensor

import foveate
from foveate._bench import peers
from foveate._bench.clocks import host_clock
from foveate._bench.race import Contender, race
from foveate._bench.results import OURS, Case, Timings


def host(device: torch.device) -> list[Case]:
    def measure(native: bool) -> Timings:
        # One query, so the work is negligible and SDPA's layout holds the result in our order.
        q, kv = (torch.randn(1, n, 8, 128, device=device, dtype=torch.bfloat16) for n in (1, 128))
        contenders = {"sdpa": _bare_sdpa(q, kv)}
        for name, api in peers.flash_apis(device).items():
            function = foveate.attention if native and name == OURS else api.flash_attn_func
            contenders[name] = partial(function, q, kv, kv)
        return race(contenders, host_clock)

    return [
        Case("host", "tiny call", partial(measure, native=False)),
        Case("host", "tiny call, foveate.attention", partial(measure, native=True)),
    ]


def _bare_sdpa(q: Tensor, kv: Tensor) -> Contender:
    """SDPA with nothing around it: the transposes would count as its host time."""
    q, kv = q.transpose(1, 2), kv.transpose(1, 2)
    return partial(torch.nn.functional.scaled_dot_product_attention, q, kv, kv)

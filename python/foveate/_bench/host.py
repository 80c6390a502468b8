"""The suite `host`: how long a warm call without gradients holds the calling thread."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveate
from foveate._bench import peers, serving_peers
from foveate._bench.clocks import host_clock
from foveate._bench.race import REFERENCE, Contender, race
from foveate._bench.results import OURS, Case, Timings
from foveate._bench.serving import our_call
from foveate._bench.steps import Request, Step, Tensors, decoding


def host(device: torch.device) -> list[Case]:
    def measure(native: bool) -> Timings:
        # One query, so the work is negligible and SDPA's layout holds the result in our order.
        q, kv = (torch.randn(1, n, 8, 128, device=device, dtype=torch.bfloat16) for n in (1, 128))
        contenders = {"sdpa": _bare_sdpa(q, kv)}
        for name, api in peers.flash_apis(device).items():
            function = foveate.attention if native and name == OURS else api.flash_attn_func
            contenders[name] = partial(function, q, kv, kv)
        return race(contenders, host_clock)

    mixed = [Request(256, 256), *decoding([128] * 7)]
    return [
        Case("host", "tiny call", partial(measure, native=False)),
        Case("host", "tiny call, foveate.attention", partial(measure, native=True)),
        Case("host", "tiny paged step, scheduled", partial(_paged_step, device, decoding([128]))),
        Case("host", "mixed paged step, scheduled", partial(_paged_step, device, mixed)),
        Case("host", "tiny flex call", partial(_flex_call, device)),
    ]


def _paged_step(device: torch.device, requests: list[Request]) -> Timings:
    tensors = Tensors(Step("", requests, page_size=16), device)
    contenders: dict[str, Contender] = {**serving_peers.calls(tensors), OURS: our_call(tensors)}
    return race({**contenders, REFERENCE: lambda: torch.cat(tensors.reference())}, host_clock)


def _flex_call(device: torch.device) -> Timings:
    """Each call records both functions anew."""
    q, kv = (torch.randn(1, 8, n, 128, device=device, dtype=torch.bfloat16) for n in (1, 128))
    table = torch.randn(8, 65, device=device)

    def add_table(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + table[h, (j - i).clamp(-32, 32) + 32]

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j - i < 100

    def reference() -> Tensor:
        at = (0, torch.arange(8, device=device)[:, None, None], 0, torch.arange(128, device=device))
        scores = add_table(q.float() @ kv.float().mT * 128**-0.5, *at)
        return torch.where(near(*at), scores, -torch.inf).softmax(-1) @ kv.float()

    mask = foveate.create_block_mask(near, None, None, 1, 128, device)
    ours = partial(foveate.flex_attention, q, kv, kv, add_table, mask)
    return race({OURS: ours, REFERENCE: reference}, host_clock)


def _bare_sdpa(q: Tensor, kv: Tensor) -> Contender:
    """SDPA with nothing around it: the transposes would count as its host time."""
    q, kv = q.transpose(1, 2), kv.transpose(1, 2)
    return partial(torch.nn.functional.scaled_dot_product_attention, q, kv, kv)

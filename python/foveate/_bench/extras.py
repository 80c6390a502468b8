"""The suite `extras`: what the largest scores and forward mode add to Foveate's own forward."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

import foveate
from foveate._bench.clocks import Clock, gpu_clock
from foveate._bench.race import race
from foveate._bench.results import OURS, Case, Timings
from foveate._bench.training import DenseShape, Heads

_SHAPES = [
    DenseShape(4, 4096, Heads(2048 // dim, 2048 // dim, dim), causal)
    for dim in (64, 128)
    for causal in (False, True)
]


def extras(device: torch.device) -> list[Case]:
    return [case for shape in _SHAPES for case in extra_cases(shape, device, gpu_clock)]


def extra_cases(shape: DenseShape, device: torch.device, clock: Clock) -> list[Case]:
    def measure(extra: Callable[..., Tensor]) -> Timings:
        inputs = [x.detach() for x in shape.random_qkv(device)]
        plain = partial(foveate.attention, causal=shape.causal)
        return race({"plain": partial(plain, *inputs), OURS: partial(extra, plain, *inputs)}, clock)

    rows: dict[str, Callable[..., Tensor]] = {"max scores": _with_max_scores, "jvp": _with_tangents}
    return [Case("extras", f"{shape} {name}", partial(measure, x)) for name, x in rows.items()]


def _with_max_scores(attend: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
    return attend(*inputs, return_max_scores=True)[0]


def _with_tangents(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, (q, k, v), (v, q, k))
        out: Tensor = forward_ad.unpack_dual(attend(*duals)).primal
    return out

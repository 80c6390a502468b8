"""Times contenders in turns, and checks that they computed the same thing."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from foveate._bench.clocks import Clock
from foveate._bench.results import OURS, Timings, describe_error

Contender = Callable[[], Tensor | tuple[Tensor, ...]]
Forwards = Mapping[str, Callable[[], Tensor]]

_ROUNDS = 3
# Relative, in the L2 norm: far above bf16's rounding, far below the effect of a skipped tile.
_TOLERANCE = 0.03


def race(contenders: Mapping[str, Contender], clock: Clock) -> Timings:
    """Gives each contender's median time. The first peer that runs is the reference for results."""
    notes: dict[str, str] = {}
    ready: dict[str, Contender] = {}
    for name, call in contenders.items():
        try:
            call()  # also compiles and warms up
            ready[name] = call
        except Exception as error:
            notes[name] = describe_error(error)

    # Taking turns spreads any drift in clock speed or temperature evenly.
    samples: dict[str, list[float]] = {name: [] for name in ready}
    for _ in range(_ROUNDS):
        for name, call in ready.items():
            samples[name] += clock(call)

    seconds = {name: statistics.median(times) for name, times in samples.items()}
    return Timings(seconds, notes | _disagreements(ready))


def race_forward(forwards: Forwards, clock: Clock) -> Timings:
    with torch.no_grad():
        return race(forwards, clock)


def race_backward(forwards: Forwards, inputs: Sequence[Tensor], clock: Clock) -> Timings:
    """Races the gradients of `inputs`. Each forward pass runs once, before the timing."""
    upstream: dict[torch.Size, Tensor] = {}

    @functools.cache
    def output(name: str) -> Tensor:
        out = forwards[name]()
        upstream.setdefault(out.shape, torch.randn_like(out, memory_format=torch.contiguous_format))
        return out

    def gradients(name: str) -> tuple[Tensor, ...]:
        out = output(name)
        return torch.autograd.grad(out, inputs, upstream[out.shape], retain_graph=True)

    return race({name: functools.partial(gradients, name) for name in forwards}, clock)


def _disagreements(contenders: Mapping[str, Contender]) -> dict[str, str]:
    reference = next((name for name in contenders if name != OURS), None)
    if reference is None:
        return dict.fromkeys(contenders, "no peer ran, so the result is unchecked")
    expected = _fresh_results(contenders[reference])
    return {
        name: f"the result differs from {reference}'s"
        for name, call in contenders.items()
        if name != reference and not _agree(_fresh_results(call), expected)
    }


def _fresh_results(call: Contender) -> tuple[Tensor, ...]:
    """Calls with the allocator's free blocks poisoned, as they may hold a rival's right answer."""

    def results() -> tuple[Tensor, ...]:
        result = call()
        return result if isinstance(result, tuple) else (result,)

    def poison(tensors: tuple[Tensor, ...]) -> None:
        for tensor in tensors:
            tensor.detach().fill_(torch.nan)

    poison(results())
    poison(results())
    return results()


def _agree(results: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> bool:
    if [x.numel() for x in results] != [x.numel() for x in expected]:
        return False
    pairs = zip(results, expected, strict=True)
    flat = ((got.flatten().float(), want.flatten().float()) for got, want in pairs)
    return all((got - want).norm() <= _TOLERANCE * want.norm() for got, want in flat)

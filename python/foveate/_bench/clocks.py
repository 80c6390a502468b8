"""Ways to time a call. A clock runs one contender's share of one round."""

import functools
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Clock = Callable[[Callable[[], object]], list[float]]
"""Runs a call several times, and gives samples of the seconds that it takes."""

_Result = TypeVar("_Result")

_SAMPLES = 6
_LONG_SAMPLES = 3
_REST_SECONDS = 0.05
_FLUSH_BYTES = 256 << 20  # several times any GPU's L2 cache
_HEAD_START_CYCLES = 4_000_000
_HOST_CALLS = 150  # few enough to fit CUDA's launch queue, where a full one would block the host


def gpu_clock(call: Callable[[], object]) -> list[float]:
    """Time on the current GPU alone, in a short burst, with a cold L2 cache."""
    ballast = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    spans = [
        (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for _ in range(_SAMPLES)
    ]
    # A rest lets the GPU's clocks recover from whoever ran last.
    time.sleep(_REST_SECONDS)
    # The GPU spins while the host queues the calls, so it never waits for a launch.
    torch.cuda._sleep(_HEAD_START_CYCLES)
    for start, stop in spans:
        # Reading evicts the inputs and, unlike writing, leaves no dirty lines to flush later.
        ballast.sum(dtype=torch.int32)
        start.record()
        call()
        stop.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in spans]


def wall_clock(call: Callable[[], object]) -> list[float]:
    """Elapsed time of a call that has finished its work when it returns."""
    return [_mean_seconds(call, 1) for _ in range(_SAMPLES)]


def step_clock(call: Callable[[], object]) -> list[float]:
    """Elapsed time of a long call with its work on the GPU, including any wait for the host."""

    def finished() -> None:
        call()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return [_mean_seconds(finished, 1) for _ in range(_LONG_SAMPLES)]


def host_clock(call: Callable[[], object]) -> list[float]:
    """The time for which a very short call holds the host, not waiting for any GPU."""
    samples = []
    for _ in range(_SAMPLES):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        samples.append(_mean_seconds(call, _HOST_CALLS))
    return samples


def replayed(call: Callable[[], _Result], device: torch.device) -> Callable[[], _Result]:
    """On a GPU, replays a graph of `call`. The first use captures it, so a refusal is noted."""
    if device.type != "cuda":
        return call

    @functools.cache
    def captured() -> tuple[torch.cuda.CUDAGraph, _Result]:
        call()  # compiles, which a capture can't
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, call()

    def replay() -> _Result:
        graph, result = captured()
        graph.replay()
        return result

    return replay


def _mean_seconds(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls

"""The suite `startup`: a kernel's first call in a new process, which this module also is."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import foveate
from foveate._bench.results import OURS, Case, Timings

_T = TypeVar("_T")

# In the order that they run: the first process fills the cache for the second.
_CACHE_STATES = ("empty cache", "disk cache")
_PROCESS_SECONDS = 120


def startup(device: torch.device) -> list[Case]:
    @functools.cache
    def seconds() -> dict[str, dict[str, float]]:
        with tempfile.TemporaryDirectory(prefix="foveate-bench-") as cache:
            return {state: _time_in_new_process(device, cache) for state in _CACHE_STATES}

    def measure(state: str, direction: str) -> Timings:
        return Timings({OURS: seconds()[state][direction]})

    return [
        Case(f"startup.{direction}", state, functools.partial(measure, state, direction), "ms")
        for direction in ("fwd", "bwd", "flex")
        for state in _CACHE_STATES
    ]


def _time_in_new_process(device: torch.device, cache: str) -> dict[str, float]:
    # CUDA has a cache of its own, from which NVRTC could answer without compiling.
    environment = os.environ | {"FOVEATE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    process = subprocess.run(
        [sys.executable, "-m", __name__, str(device)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=_PROCESS_SECONDS,
    )
    if process.returncode != 0:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the new process ended with status {process.returncode}: {cause}")
    seconds: dict[str, float] = json.loads(process.stdout.splitlines()[-1])
    return seconds


def _time_first_calls(device: torch.device) -> dict[str, float]:
    def timed(call: Callable[[], _T]) -> tuple[_T, float]:
        start = time.perf_counter()
        result = call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result, time.perf_counter() - start

    q, k, v, dout = (
        torch.randn(1, 1024, 8, 128, device=device, dtype=torch.bfloat16) for _ in range(4)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    # CUDA and autograd have first-use costs of their own, which any model has paid by now.
    timed(lambda: torch.autograd.grad(q * k, (q, k), dout))

    out, forward = timed(lambda: foveate.attention(q, k, v, causal=True))
    _, backward = timed(lambda: torch.autograd.grad(out, inputs, dout))
    table = torch.zeros(8, 257, device=device)

    def add_table(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + table[h, (j - i).clamp(-128, 128) + 128]

    query, key, value = (x.detach().transpose(1, 2) for x in inputs)
    _, flex = timed(lambda: foveate.flex_attention(query, key, value, add_table))
    return {"fwd": forward, "bwd": backward, "flex": flex}


if __name__ == "__main__":
    print(json.dumps(_time_first_calls(torch.device(sys.argv[1]))))

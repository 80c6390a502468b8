"""Times each rank of `foveate.distributed.attention` in turn on one device, in both passes.

A rank's time holds all that it does on the device but the transfers: other ranks' keys are already
there, though the first are held back for as long as a fast link takes. It is compared with an even
share of one undivided call, which also checks the output and dq.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from packed_batches import DIM, HEADS, KV_HEADS, RANKS, SPREADS, TOKENS_A_RANK, Batch
from torch import Tensor

import foveate
from foveate._call._options import make_options
from foveate.distributed import _kernels
from foveate.distributed._calls import Call
from foveate.distributed._passes import Passes
from foveate.distributed._schedule import Schedule, Step

OPTIONS = make_options(None, None, None, True, False)
ROUNDS = 3
LINK_CYCLES = 170_000  # about 0.1 ms
LONG_PAIRS = 5 * 10**8  # With more for each rank, it is a call's first run that is timed.
TOLERANCE = 0.01  # relative, in the L2 norm


class Alone(Passes):
    """A rank without transfers."""

    def __init__(self, schedule: Schedule, own: Sequence[Tensor], whole: Sequence[Tensor]) -> None:
        links: Any = self
        super().__init__(schedule, links, own, {}, OPTIONS)
        self._link: Any = torch.cuda.Stream() if own[0].is_cuda else None
        schedule.offsets(own[0].device)  # once for all layers
        self._arrived = {
            id(step.call): [torch.cat([x[a:b] for a, b in step.call.spans]) for x in whole]
            for step in schedule.steps
            if step.call and step.call.spans
        }

    def start(self, *_: object) -> Callable[[], None]:
        return lambda: None

    def room_for_keys(self, call: Call) -> list[Tensor]:
        return self._arrived[id(call)]

    def _fetch(self, step: Step) -> tuple[list[Tensor], Callable[[], None]]:
        """On any link, the second call can start only once the first is under way."""
        first = any(x.owner != x.user for x in step.taken) and step is self._schedule.steps[1]
        if not (first and self._q.is_cuda):
            return super()._fetch(step)
        # A transfer's kernel starts before the first call, or it would find no room.
        self._link.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._link):
            torch.cuda._sleep(LINK_CYCLES)
        return super()._fetch(step)[0], partial(torch.cuda.current_stream().wait_stream, self._link)


class Timed(NamedTuple):
    result: Any
    seconds: float
    host_seconds: float


class Clock:
    """On a GPU, each call queues behind 3 ms of other attention.

    So the GPU doesn't wait for the host, and is as hot for a rank as for the long undivided call.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.type == "cuda"
        if self._gpu:
            x = torch.randn(1, 16384, HEADS, DIM, dtype=torch.bfloat16, device=device)
            self._ballast = partial(foveate.attention, x, x, x, causal=True)

    def __call__(self, call: Callable[[], Any], once: bool) -> Timed:
        """Unless it runs `once`: the median on the device and the least on the host, when warm."""
        first = self._run(call)
        if once:
            return first
        device, host = zip(*(self._run(call)[1:] for _ in range(ROUNDS)), strict=True)
        return Timed(first.result, statistics.median(device), min(host))

    def _run(self, call: Callable[[], Any]) -> Timed:
        if not self._gpu:
            return _on_host(call)
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._ballast()
        start.record()
        timed = _on_host(call)
        stop.record()
        stop.synchronize()
        return timed._replace(seconds=start.elapsed_time(stop) / 1e3)


def _on_host(call: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    return Timed(result, seconds, seconds)


def require_close(name: str, got: Tensor, want: Tensor) -> None:
    error = (got.float() - want.float()).norm() / want.float().norm()
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} differs from the undivided call's by {error:.3g}")


def measure(batch: Batch, device: torch.device, clock: Clock) -> dict[str, Any]:
    torch.manual_seed(0)
    layout = batch.layout()
    q, k, v, dout = (
        torch.randn(layout.length, heads, DIM, dtype=torch.bfloat16, device=device)
        for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)
    )
    offsets = torch.tensor(batch.offsets(), dtype=torch.int32, device=device)
    rules = ({"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}, OPTIONS)
    timed = partial(clock, once=layout.work(0) > LONG_PAIRS)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    whole, seconds, _ = timed(partial(_kernels.attend, (q, k, v), *rules))
    backward = timed(partial(_kernels.differentiate, gradients, (q, k, v), whole, dout, *rules))
    undivided = [seconds, backward.seconds]

    times = []
    for rank in range(batch.ranks):
        tokens = layout._tokens_of(rank).to(device)
        alone = Alone(layout._schedule_of(rank), [x[tokens] for x in (q, k, v)], (k, v))
        forward = timed(alone.forward)
        backward = timed(partial(alone.backward, forward.result, dout[tokens]))
        require_close(f"rank {rank}'s output", forward.result.out, whole.out[tokens])
        require_close(f"rank {rank}'s dq", backward.result[0][0], gradients[0][tokens])
        times.append([forward[1:], backward[1:]])

    case: dict[str, Any] = batch._asdict() | {"pairs": sum(map(layout.work, range(batch.ranks)))}
    for index, name in enumerate(("forward", "backward")):
        case[name] = {
            "even_share_seconds": round(undivided[index] / batch.ranks, 7),
            "rank_seconds": [round(x[index][0], 7) for x in times],
            "most_host_seconds": round(max(x[index][1] for x in times), 7),
        }
    return case


def row(case: dict[str, Any]) -> str:
    passes = [case["forward"], case["backward"]]
    shares = [x["even_share_seconds"] for x in passes]
    ranks = [x["rank_seconds"] for x in passes]
    cells = [case["documents"], case["ranks"]]
    for share, seconds in zip(shares, ranks, strict=True):
        cells += [f"{share * 1e3:.2f}", f"{max(seconds) / share:.2f}"]
    cells.append(f"{max(map(sum, zip(*ranks, strict=True))) / sum(shares):.2f}")
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tokens", type=int, default=TOKENS_A_RANK, help="of each rank")
    parser.add_argument("--most-ranks", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0, help="of the documents' lengths")
    parser.add_argument("--json", type=Path, help="a file for every rank's times; else printed")
    settings = parser.parse_args()
    gpu = settings.device.type == "cuda"
    if gpu and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")

    clock, cases = Clock(settings.device), []
    print("| Documents | Ranks | Forward, ms | Slowest | Backward, ms | Slowest | Both |")
    for documents, ranks in itertools.product(SPREADS, RANKS):
        if ranks <= settings.most_ranks:
            batch = Batch(documents, ranks, settings.seed, settings.tokens)
            cases.append(measure(batch, settings.device, clock))
            print(row(cases[-1]), flush=True)
    name = torch.cuda.get_device_name() if gpu else "cpu"
    report = json.dumps({"device": name, "foveate": foveate.__version__, "cases": cases})
    if settings.json:
        settings.json.write_text(report + "\n")
    else:
        print(report)


if __name__ == "__main__":
    main()

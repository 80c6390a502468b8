"""Prints, as JSON, the time and peak memory of dynamic mask attention at 128k and 1M tokens.

It needs a GPU with 80 GB, which is why `foveate bench dynamic_mask` stops at 128k.
"""

import json
from functools import partial

import torch

import foveate
from foveate._bench.clocks import gpu_clock
from foveate._bench.dynamic_mask import Shape, make_scores, plain_attention
from foveate._bench.race import REFERENCE, Contender, race
from foveate._bench.results import OURS


def checked_seconds(ours: Contender, reference: Contender) -> float:
    timings = race({OURS: ours, REFERENCE: reference}, gpu_clock)
    if timings.notes:
        raise SystemExit("; ".join(f"{name}: {note}" for name, note in timings.notes.items()))
    return timings.seconds[OURS]


def measure(shape: Shape, device: torch.device) -> dict[str, object]:
    """Times whole passes, and checks the output and dq of the last `keep` queries."""
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    inputs = shape.heads.random_qkv((1, shape.length), device)
    inputs.append(make_scores("random", shape, device).requires_grad_())
    forward = partial(foveate.dynamic_mask_attention, *inputs, keep=shape.keep)
    out = forward()
    dout = torch.randn_like(out)
    backward = partial(torch.autograd.grad, out, inputs, dout, retain_graph=True)
    backward()
    peak_bytes = torch.cuda.max_memory_allocated()

    rows = slice(-shape.keep, None)
    q, *rest = (x.detach() for x in inputs)
    last = q[:, rows].requires_grad_()
    plain = partial(plain_attention, last, *rest, shape.keep)
    with torch.no_grad():
        forward_seconds = checked_seconds(lambda: forward()[:, rows], plain)
    backward_seconds = checked_seconds(
        lambda: backward()[0][:, rows], lambda: torch.autograd.grad(plain(), last, dout[:, rows])
    )
    return {
        "case": f"{shape} random",
        "forward_seconds": forward_seconds,
        "backward_seconds": backward_seconds,
        "peak_bytes": peak_bytes,
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    cases = [measure(Shape(length), torch.device("cuda")) for length in (1 << 17, 1 << 20)]
    machine = {"gpu": torch.cuda.get_device_name(), "foveate": foveate.__version__}
    print(json.dumps({**machine, "cases": cases}, indent=1))


if __name__ == "__main__":
    main()

"""Prints, as JSON, the time and peak memory of dynamic mask attention at 128k and 1M tokens.

It needs a GPU with 80 GB, which is why `foveate bench dynamic_mask` stops at 128k.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import foveate
from foveate._bench.clocks import gpu_clock
from foveate._bench.dynamic_mask import Shape, make_scores, plain_attention
from foveate._bench.race import ROUNDS, TOLERANCE


def median_seconds(call: Callable[[], object]) -> float:
    return statistics.median(time for _ in range(ROUNDS) for time in gpu_clock(call))


def check_last_rows(inputs: list[Tensor], keep: int, out: Tensor, dout: Tensor, dq: Tensor) -> None:
    """Compares `out` and `dq` with the definition's, for the last `keep` queries."""
    q, *rest = (x.detach() for x in inputs)
    last = q[:, -keep:].requires_grad_()
    want_out = plain_attention(last, *rest, keep)
    (want_dq,) = torch.autograd.grad(want_out, last, dout[:, -keep:])
    for name, got, want in (("out", out, want_out), ("dq", dq, want_dq)):
        error = (got[:, -keep:].float() - want.float()).norm() / want.float().norm()
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} differs from the reference's by {error:.1%}")


def measure(shape: Shape, device: torch.device) -> dict[str, object]:
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    inputs = shape.heads.random_qkv((1, shape.length), device)
    inputs.append(make_scores("random", shape, device).requires_grad_())
    forward = partial(foveate.dynamic_mask_attention, *inputs, keep=shape.keep)
    out = forward()
    dout = torch.randn_like(out)
    backward = partial(torch.autograd.grad, out, inputs, dout, retain_graph=True)
    dq = backward()[0]
    peak_bytes = torch.cuda.max_memory_allocated()
    check_last_rows(inputs, shape.keep, out.detach(), dout, dq)
    with torch.no_grad():
        forward_seconds = median_seconds(forward)
    return {
        "case": f"{shape} random",
        "forward_seconds": forward_seconds,
        "backward_seconds": median_seconds(backward),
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

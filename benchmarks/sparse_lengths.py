"""Times sparse attention and its indexer against the length, beside dense causal attention.

The sizes are DeepSeek-V3.2's. Its sparse layers read one latent KV head of 576 columns, and its
dense ones a head of 192 and 128 for each query head. PyTorch checks each length's last rows.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import foveate
from foveate._bench.clocks import gpu_clock, wall_clock
from foveate._bench.sparse import DIM, DIM_V, INDEX_DIM, last_scores, plain_attention, scores_of

DENSE_DIM, DENSE_DIM_V = 192, 128
INDEX_HEADS = 64
CHECKED_ROWS = 8


def check(what: str, got: Tensor, want: Tensor) -> None:
    error = ((got.float() - want).norm() / want.norm()).item()
    if not error < 0.02:
        raise SystemExit(f"{what} is off by {error:.2%} of its norm")


def check_lists(lists: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> None:
    (scores,) = last_scores(q, k, weights, 1)
    listed = lists[0, -1, 0]
    listed = listed[listed >= 0]
    check("the list", scores_of(listed, scores), scores.topk(len(listed)).values)


def check_attention(out: Tensor, dq: Tensor, inputs: Sequence[Tensor], dout: Tensor) -> None:
    rows = slice(-CHECKED_ROWS, None)
    q, k, lists = (x.detach()[0] for x in inputs)
    q = q[rows].float().requires_grad_()
    want = plain_attention(q, k[:, 0], lists[rows, 0])
    check("the output", out[0, rows], want)
    check("dq", dq[0, rows], torch.autograd.grad(want, q, dout[0, rows].float())[0])


def measure(
    length: int, heads: int, keep: int, device: torch.device
) -> dict[str, dict[str, float]]:
    """Each pass's milliseconds, and its TFLOP/s in the products that the definition has."""
    results = {}

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, length, *shape, dtype=torch.bfloat16, device=device)

    def time(name: str, call: Callable[[], object], multiplications: float) -> None:
        call()
        seconds = statistics.median((gpu_clock if device.type == "cuda" else wall_clock)(call))
        results[name] = {"ms": seconds * 1e3, "tflops": 2 * multiplications / seconds / 1e12}

    def time_passes(
        name: str, forward: Callable[[], Tensor], inputs: Sequence[Tensor], pairs: float, dim_v: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        dim = inputs[0].size(-1)
        with torch.no_grad():
            time(f"{name} forward", forward, pairs * heads * (dim + dim_v))
        out, dout = forward(), noise(heads, dim_v)
        backward = partial(torch.autograd.grad, out, inputs, dout, retain_graph=True)
        time(f"{name} backward", backward, pairs * heads * (3 * dim + 2 * dim_v))
        return out.detach(), backward()[0], dout

    torch.manual_seed(0)
    causal_pairs = length * (length + 1) / 2
    indexer = noise(INDEX_HEADS, INDEX_DIM), noise(1, INDEX_DIM), noise(INDEX_HEADS).float()
    select = partial(foveate.top_keys, *indexer, keep)
    time("top_keys", select, causal_pairs * INDEX_HEADS * INDEX_DIM)
    lists = select()
    check_lists(lists, *indexer)

    inputs = [noise(count, DIM).requires_grad_() for count in (heads, 1)]
    sparse = partial(foveate.sparse_attention, *inputs, DIM_V, lists)
    out, dq, dout = time_passes("sparse", sparse, inputs, int((lists >= 0).sum()), DIM_V)
    check_attention(out, dq, (*inputs, lists), dout)
    del sparse, inputs, out, dq, dout

    inputs = [noise(heads, dim).requires_grad_() for dim in (DENSE_DIM, DENSE_DIM, DENSE_DIM_V)]
    time_passes(
        "dense", partial(foveate.attention, *inputs, causal=True), inputs, causal_pairs, DENSE_DIM_V
    )
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 32768, 65536])
    parser.add_argument("--heads", type=int, default=128, help="default: %(default)s")
    parser.add_argument("--keep", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--json", type=Path, help="also writes the results there")
    arguments = parser.parse_args(argv)
    if min(*arguments.lengths, arguments.heads, arguments.keep) < 1:
        parser.error("--lengths, --heads and --keep must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --device cpu times the CPU")
    if arguments.json is not None and arguments.json.exists():
        parser.error(f"{arguments.json} exists; remove it, or name another file")

    device, cases = torch.device(arguments.device), {}
    for length in arguments.lengths:
        cases[length] = row = measure(length, arguments.heads, arguments.keep, device)
        if len(cases) == 1:
            print(f"{'ms (TFLOP/s)':>12}", *(f"{name:>17}" for name in row))
        print(
            f"{length:12}",
            *(f"{x['ms']:11.2f} ({x['tflops']:3.0f})" for x in row.values()),
            flush=True,
        )
    if arguments.json is not None:
        name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
        record = {"device": name, "foveate": foveate.__version__}
        record |= {"heads": arguments.heads, "keep": arguments.keep, "lengths": cases}
        arguments.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()

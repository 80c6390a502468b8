"""Runs one pass on real tensors: allocates its results and calls the library."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from foveate import _layout, _native
from foveate._options import Indices, Options

# In the order of the C API's enumerations.
_BACKENDS = ("auto", "cpu", "hopper")
_SCHEDULES = ("auto", "single_tile", "static_persistent", "dynamic_persistent")


@dataclasses.dataclass(frozen=True)
class _Forced:
    backend: int = 0
    schedule: int = 0
    poison: float | None = None
    summaries: list[str] | None = None


# Not thread-local, because autograd runs a GPU's backward pass on a thread of its own.
_forced = _Forced()


@contextlib.contextmanager
def forced(
    backend: str = "auto", schedule: str = "auto", poison: float | None = None
) -> Iterator[list[str]]:
    """For tests: forces the planner's choices in the whole process.

    With `poison`, results and padded copies start out holding that value, and the workspace has
    every bit set. Yields a list that gains the summary of each plan that runs.
    """
    global _forced
    previous = _forced
    summaries: list[str] = []
    _forced = _Forced(_BACKENDS.index(backend), _SCHEDULES.index(schedule), poison, summaries)
    try:
        yield summaries
    finally:
        _forced = previous


# These two accept any rank, so that a wrong one reaches the library, which explains it.
def out_shape(q: Tensor, v: Tensor) -> list[int]:
    shape = [*q.shape]
    if shape and v.ndim > 0:
        shape[-1] = v.shape[-1]
    return shape


def lse_shape(q: Tensor) -> list[int]:
    shape = [*q.shape]
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    tensor = like.new_empty(size=shape, dtype=dtype)  # by keyword, which PyTorch parses faster
    if _forced.poison is not None and tensor.is_floating_point():
        tensor.fill_(_forced.poison)
    return tensor


def allocate_lse(q: Tensor) -> Tensor:
    return allocate(q, lse_shape(q), torch.float32)


def forward(
    q: Tensor, k: Tensor, v: Tensor, lse: Tensor | None, indices: Indices, options: Options
) -> Tensor:
    """Returns the output, and fills `lse` if there is one."""
    out = allocate(q, out_shape(q, v))
    _run(q, {"q": q, "k": k, "v": v, "out": out, "lse": lse}, ("out",), indices, options)
    return out


def backward(
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Sequence[Tensor],
    indices: Indices,
    options: Options,
) -> None:
    """Fills `gradients`, which are those of the `inputs` q, k and v."""
    q, k, v = inputs
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, "dlse": dlse}
    tensors["dq"], tensors["dk"], tensors["dv"] = gradients
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    _run(q, tensors, ("dq", "dk", "dv"), indices, options)


def _run(
    q: Tensor, tensors: _layout.Tensors, outputs: Sequence[str], indices: Indices, options: Options
) -> None:
    (
        tensors["cu_seqlens_q"],
        tensors["cu_seqlens_k"],
        tensors["seqlens_q"],
        tensors["seqlens_k"],
    ) = indices
    try:
        _run_in_place(q, tensors, options)
    except _native.LayoutError:
        _layout.run_aligned(lambda new: _run_in_place(q, new, options), tensors, outputs, allocate)


def _run_in_place(q: Tensor, tensors: _layout.Tensors, options: Options) -> None:
    if q.is_cuda:
        gpu = q.get_device()
        stream, threads = torch._C._cuda_getCurrentRawStream(gpu), 0
    elif q.is_cpu:
        gpu, stream, threads = -1, 0, torch.get_num_threads()
    else:
        raise NotImplementedError(f"q is on {q.device}; expected the CPU or a CUDA device")
    choices = _forced
    summary = _native.run(
        tensors, options, gpu, stream, threads, choices.backend, choices.schedule, _workspace
    )
    if choices.summaries is not None:
        choices.summaries.append(summary)


def _workspace(like: Tensor, size: int) -> Tensor:
    # Freed as soon as the run is queued. PyTorch reuses it only for later work on this stream.
    workspace = like.new_empty(size=(size,), dtype=torch.uint8)
    if _forced.poison is not None:
        workspace.fill_(0xFF)
    return workspace

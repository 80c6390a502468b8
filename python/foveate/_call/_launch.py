"""Calls the library on real tensors, and allocates the results."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from foveate import _native
from foveate._call import _layout, _operands, _outputs
from foveate._call._operands import Operands
from foveate._call._options import Options

# In the order of the C API's enumerations.
BACKENDS = ("auto", "cpu", "hopper", "portable")
_SCHEDULES = ("auto", "single_tile", "static_persistent", "dynamic_persistent")
# What attention_with_cache calls these operands of the C API.
CACHE_ARGUMENTS = {"k": "k_cache", "v": "v_cache", "k_new": "k", "v_new": "v"}

# The output, the LSE, the weights and the largest scores.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


@dataclasses.dataclass(frozen=True)
class _Forced:
    backend: int = 0
    schedule: int = 0
    poison: float | None = None
    summaries: list[str] | None = None


# Not thread-local, because autograd runs a GPU's backward pass on a thread of its own.
_forced = _Forced()
# An entry for each call of foveate.warm_up that is under way, in any thread.
warm_ups: list[None] = []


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
    _forced = _Forced(BACKENDS.index(backend), _SCHEDULES.index(schedule), poison, summaries)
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


def out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in _operands.FP8 else q.dtype


def lse_shape(q: Tensor) -> list[int]:
    shape = [*q.shape]
    return shape[:-3] + shape[-2:-1] + shape[-3:-2]


def weights_shape(q: Tensor, operands: Operands, lengths: Sequence[int]) -> list[int]:
    return [_operands.count_sequences(q, operands.get("cu_seqlens_q")), *q.shape[-2:-1], *lengths]


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """It serves fake tensors too, so an op's two kernels agree on their results."""
    tensor = like.new_empty(size=shape, dtype=dtype)  # by keyword, which PyTorch parses faster
    return tensor if _forced.poison is None else poisoned(tensor)


def poisoned(tensor: Tensor) -> Tensor:
    if _forced.poison is not None:
        tensor.fill_(_forced.poison if tensor.is_floating_point() else 127)
    return tensor


def is_like_its_out(q: Tensor, v: Tensor) -> bool:
    alike = q.ndim == v.ndim > 0 and q.shape[-1] == v.shape[-1] and q.dtype not in _operands.FP8
    return alike and q.is_contiguous()


def allocate_out(q: Tensor, v: Tensor, surely_like_q: bool = False) -> Tensor:
    if (surely_like_q or is_like_its_out(q, v)) and _forced.poison is None:
        return torch.empty_like(q)  # which PyTorch does faster
    return allocate(q, out_shape(q, v), out_dtype(q))


def allocate_lse(q: Tensor) -> Tensor:
    return allocate(q, lse_shape(q), torch.float32)


def allocate_kept(q: Tensor, v: Tensor) -> Operands:
    """Operands that forward fills with what rounding takes from its results, for backward."""
    kept = {"softmax_state": allocate(q, [*lse_shape(q), 2], torch.float32)}
    if q.dtype != torch.float32:
        kept["out_residual"] = allocate(q, out_shape(q, v), torch.int8)
    return kept


def forward(
    inputs: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: Sequence[int] | None,
    out: Tensor | None = None,
) -> Results:
    """The `inputs` are q, k and v."""
    q, k, v = inputs
    if out is None:
        out = allocate_out(q, v)
    tensors = {"q": q, "k": k, "v": v, "out": out, **operands}
    lse = weights = max_scores = None
    if options.max_scores:
        tensors["max_scores"] = max_scores = allocate_lse(q)
    if weights_lengths is not None:
        tensors["weights"] = weights = allocate(q, weights_shape(q, operands, weights_lengths))
    if want_lse or weights is not None:
        tensors["lse"] = lse = allocate_lse(q)
    _run(tensors, options, ("q", "k", "v"), ("out", "out_residual"))
    return out, lse, weights, max_scores


def forward_into(
    out: Tensor,
    inputs: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: Sequence[int] | None,
) -> Results:
    """`forward`, into a tensor of the caller's."""
    q, k, v = inputs
    _outputs.check_apart(out, {"q": q, "k": k, "v": v, **operands})
    results = forward(inputs, operands, options, want_lse, weights_lengths, out)
    _outputs.mark_changed(out)
    return results


def forward_heads_first(tensors: Operands, options: Options) -> None:
    """Takes q, k, v and out as (batch, heads, length, dim), which spares making four views."""
    try:
        _run_in_place(tensors, options, True)
    except _native.LayoutError:
        views = {name: tensors[name].transpose(1, 2) for name in ("q", "k", "v", "out")}
        _run_on_copies(tensors | views, options, ("q", "k", "v"), ("out", "out_residual"))


def backward(
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    operands: Operands,
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Fills the `gradients` of q, k and v. Returns those of the learned operands, as `wanted`.

    `results` are the output and the LSE.
    """
    q, k, v = inputs
    tensors = {"q": q, "k": k, "v": v, "dout": dout, **operands}
    tensors["out"], tensors["lse"] = results
    tensors["dq"], tensors["dk"], tensors["dv"] = gradients
    if dlse is not None:
        tensors["dlse"] = dlse
    for name, want in zip(_operands.LEARNED, wanted, strict=True):
        if want:
            tensors[f"d{name}"] = allocate(operands[name], operands[name].shape)
    if options.splits or options.batch_invariant:  # They concern forward alone.
        options = options._replace(splits=0, batch_invariant=False)
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    _run(tensors, options, ("q", "k", "v", "out", "dout", "out_residual"), ("dq", "dk", "dv"))
    return [tensors.get(f"d{name}") for name in _operands.LEARNED]


def tangent(tensors: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the tangents of the output and the LSE."""
    q, out = tensors["q"], tensors["out"]
    results = {"dout": allocate(out, out.shape), "dlse": allocate_lse(q)}
    options = options._replace(splits=0, batch_invariant=False, tangent=True)
    read = ("q", "k", "v", "dq", "dk", "dv", "out", "out_residual")
    _run(tensors | results, options, read, ("dout",))
    return results["dout"], results["dlse"]


def forward_with_cache(
    inputs: Sequence[Tensor], out: Tensor, operands: Operands, options: Options, want_lse: bool
) -> Tensor | None:
    """Appends to the caches, fills `out` and returns the LSE. `inputs` are q and the caches."""
    return run_on_cache(cache_tensors(inputs, out, operands), options, want_lse)


def cache_tensors(inputs: Sequence[Tensor], out: Tensor, operands: Operands) -> Operands:
    """The library gets no values that are the keys' first columns."""
    q, k, v = inputs
    tensors = {"q": q, "k": k, "out": out, **operands}
    if v.data_ptr() != k.data_ptr() or not _layout.is_first_columns(v, k):
        tensors["v"] = v
    elif "v_new" in tensors and "k_new" in tensors:
        v_new = tensors.pop("v_new")
        shared = v_new.numel() == 0 or _layout.is_first_columns(v_new, tensors["k_new"])
        if not shared or v_new.shape[-1:] != out.shape[-1:]:
            raise ValueError(
                "v_cache is a view of k_cache's first columns, but v is not such a view of k; "
                "expected one, or None"
            )
    return tensors


def run_on_cache(
    tensors: Operands,
    options: Options,
    want_lse: bool,
    run: Callable[[Operands, Options, Sequence[str], Sequence[str]], None] | None = None,
) -> Tensor | None:
    lse = None
    if want_lse:
        tensors["lse"] = lse = allocate_lse(tensors["q"])
    try:
        (run or _run)(tensors, options, ("q", "q_rope"), ("out",))
    except (ValueError, TypeError, NotImplementedError) as error:
        message = re.sub(r"\b[kv](_new)?\b", lambda name: CACHE_ARGUMENTS[name[0]], str(error))
        error.args = (message,)
        raise
    return lse


def fill_schedule(
    inputs: Sequence[Tensor], out: Tensor, operands: Operands, options: Options, want_lse: bool
) -> Tensor:
    """Fills the `step_schedule` of that call of `forward_with_cache`, or a new one."""
    filled = []

    def fill(tensors: Operands, options: Options, *copied: Sequence[str]) -> None:
        place = place_of("q", tensors["q"])
        rest = (options, *place, _forced.backend, _forced.schedule, bool(warm_ups), _schedule_room)
        try:
            filled.append(_native.fill_schedule(tensors, *rest))
        except _native.LayoutError:
            tensors = _layout.with_whole_queries(tensors)
            names = [name for some in copied for name in some]
            stand_ins = _layout.with_aligned_layouts(tensors, names, allocate)
            filled.append(_native.fill_schedule(stand_ins, *rest))

    run_on_cache(cache_tensors(inputs, out, operands), options, want_lse, fill)
    return filled[0]


def _run(tensors: Operands, options: Options, read: Sequence[str], written: Sequence[str]) -> None:
    """Only a bias and the tensors named in `read` and `written` may be copied for their layout."""
    try:
        _run_in_place(tensors, options)
    except _native.LayoutError:
        _run_on_copies(tensors, options, read, written)


def _run_on_copies(
    tensors: Operands, options: Options, read: Sequence[str], written: Sequence[str]
) -> None:
    tensors = _layout.with_whole_queries(tensors)
    _layout.run_aligned(lambda new: _run_in_place(new, options), tensors, read, written, allocate)


def _run_in_place(tensors: Operands, options: Options, heads_first: bool = False) -> None:
    gpu, stream, threads = place_of("q", tensors["q"])
    choices = _forced
    summary = _native.run(
        tensors,
        options,
        gpu,
        stream,
        threads,
        choices.backend,
        choices.schedule,
        bool(warm_ups),
        _workspace,
        heads_first,
    )
    if choices.summaries is not None:
        choices.summaries.append(summary)


def place_of(name: str, tensor: Tensor) -> tuple[int, int, int]:
    """The GPU, or -1; its stream; and the number of CPU threads."""
    if tensor.is_cuda:
        gpu = tensor.get_device()
        return gpu, torch._C._cuda_getCurrentRawStream(gpu), 0
    if tensor.is_cpu:
        return -1, 0, torch.get_num_threads()
    raise NotImplementedError(f"{name} is on {tensor.device}; expected the CPU or a CUDA device")


def _schedule_room(like: Tensor, size: int) -> Tensor:
    return allocate(like, (size,), torch.int8)


def _workspace(like: Tensor, size: int) -> Tensor:
    # Freed as soon as the run is queued. PyTorch reuses it only for later work on this stream.
    workspace = like.new_empty(size=(size,), dtype=torch.uint8)
    if _forced.poison is not None:
        workspace.fill_(0xFF)
    return workspace

"""Calls the library's sparse attention and its indexer on real tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _native
from foveate._call import _launch, _layout
from foveate._call._operands import Operands

SCORE_BYTES = 0  # for the library's own bound on an indexer's workspace
_HOPPER = _launch.BACKENDS.index("hopper")


class AttentionOptions(NamedTuple):
    """The binding and the registered ops take these in this order."""

    block: int
    causal: bool
    scale: float | None
    softcap: float
    deterministic: bool = False
    splits: int = 0
    scaled_rows: bool = False


class IndexerOptions(NamedTuple):
    """Likewise."""

    block: int
    causal: bool
    ratio: int
    always_first: int
    always_last: int
    deterministic: bool


def attend(tensors: Operands, options: AttentionOptions, only_checks: bool = False) -> None:
    """Runs one pass. The library gets no values that are the keys' first columns."""
    k, v, dtype = tensors["k"], tensors.get("v"), tensors["indices"].dtype
    if dtype not in (torch.int32, torch.int64):  # The binding would list the dense call's dtypes.
        name = str(dtype).removeprefix("torch.")
        raise TypeError(f"indices has dtype {name}; expected int32 or int64")
    if v is not None and v.data_ptr() == k.data_ptr() and _layout.is_first_columns(v, k):
        tensors = {name: tensor for name, tensor in tensors.items() if name != "v"}
    _run(_native.sparse_attention, tensors, options, only_checks)


def index(tensors: Operands, options: IndexerOptions) -> None:
    _run(_native.top_keys, tensors, (*options, SCORE_BYTES), False)


def allocate_gradients(learned: Sequence[str], tensors: Operands) -> tuple[Tensor, ...]:
    """An op can't return None, so that of an absent tensor is empty."""
    q = tensors["q"]
    return tuple(
        _launch.allocate(tensors[x], tensors[x].shape) if x in tensors else q.new_empty(0)
        for x in learned
    )


def backward(
    run: Callable[[Operands, Any], None],
    learned: Sequence[str],
    tensors: Operands,
    options: AttentionOptions | IndexerOptions,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the `learned` tensors. `run` is `attend` or `index`."""
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    gradients = allocate_gradients(learned, tensors)
    written = {f"d{x}": dx for x, dx in zip(learned, gradients, strict=True) if x in tensors}
    run(tensors | written, options)
    return gradients


def _run(
    function: Callable[..., str], tensors: Operands, options: Sequence[Any], only_checks: bool
) -> None:
    forced = _launch._forced
    # On Hopper the planner's own choice is that back end, but it serves fp32 too.
    backend = 0 if forced.backend == _HOPPER else forced.backend
    place = _launch.place_of("q", tensors["q"])

    def run(tensors: Operands) -> None:
        allocate = None if only_checks else _launch._workspace
        summary = function(tensors, options, *place, backend, allocate)
        if forced.summaries is not None and not only_checks:
            forced.summaries.append(summary)

    try:
        run(tensors)
    except _native.LayoutError:
        read = ("q",) if "cache_seqlens" in tensors else ("q", "k", "v", "dout")
        written = ("out", "dq")
        if only_checks:
            run(_layout.with_aligned_layouts(tensors, (*read, *written), _launch.allocate))
        else:
            _layout.run_aligned(run, tensors, read, written, _launch.allocate)

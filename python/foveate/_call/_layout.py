"""How tensors lie in memory, and padded copies of those that a GPU kernel can't reach in place."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveate._call._operands import Operands

ALIGNMENT = 16  # bytes
_ROW_AXIS = -3
_ROPE_START = 8  # on a GPU, q has a multiple of this many columns beside q_rope

_Allocate = Callable[[Tensor, Sequence[int], torch.dtype], Tensor]


def run_aligned(
    run: Callable[[Operands], None],
    tensors: Operands,
    read: Sequence[str],
    written: Sequence[str],
    allocate: _Allocate,
) -> None:
    """Calls `run` with each named, misaligned tensor replaced, then copies written ones back."""
    replaced = dict(tensors)
    copies_back = []
    for name in (*read, *written):
        tensor = tensors.get(name)
        if tensor is None or _is_aligned(tensor):
            continue
        replaced[name] = padded = _aligned_like(tensor, allocate)
        if name in written:
            copies_back.append((tensor, padded))
        else:
            padded.copy_(tensor)
    # A bias may have any strides, but those that a kernel moves in tiles need an aligned start.
    if "bias" in tensors and tensors["bias"].data_ptr() % ALIGNMENT != 0:
        replaced["bias"] = tensors["bias"].clone()
    run(replaced)
    for tensor, padded in copies_back:
        tensor.copy_(padded)


def with_aligned_layouts(tensors: Operands, names: Sequence[str], allocate: _Allocate) -> Operands:
    """The layouts that `run_aligned` would give, without the data."""
    misaligned = [name for name in names if name in tensors and not _is_aligned(tensors[name])]
    return tensors | {name: _aligned_like(tensors[name], allocate) for name in misaligned}


def with_whole_queries(tensors: Operands) -> Operands:
    """Moves `q_rope` into `q` if no kernel could start it there.

    That changes the plan. So only a shape may decide it, which the calls of a schedule share.
    """
    if "q_rope" not in tensors or tensors["q"].size(-1) % _ROPE_START == 0:
        return tensors
    joined = dict(tensors)
    joined["q"] = torch.cat((joined["q"], joined.pop("q_rope")), -1)
    return joined


def is_first_columns(part: Tensor, whole: Tensor) -> bool:
    """Whether `part` is `whole[..., :n]`. It also answers for tensors without data."""
    shared = torch._C._is_alias_of(part, whole)  # type: ignore[attr-defined]
    if not shared or part.storage_offset() != whole.storage_offset():
        return False
    if part.dtype != whole.dtype or part.shape[:-1] != whole.shape[:-1]:
        return False
    axes = zip(part.shape, whole.shape, part.stride(), whole.stride(), strict=False)
    return all(size <= most and (size == 1 or step == same) for size, most, step, same in axes)


def empty_in_layout_of(query: Tensor, dim_v: int, dtype: torch.dtype) -> Tensor:
    """Room for the output, with its axes in the same order in memory as the query's."""
    if dim_v != query.shape[-1]:
        query = query[..., :1].expand(*query.shape[:-1], dim_v)
    return torch.empty_like(query, dtype=dtype)


def has_aligned_rows(shape: Sequence[int], strides: Sequence[int], element_size: int) -> bool:
    """Whether rows are contiguous, lie whole 16-byte lines apart, and step along the length."""
    steps = {
        axis: strides[axis] * element_size for axis in range(-len(shape), -1) if shape[axis] > 1
    }
    return (
        tuple(strides[-1:]) == (1,)
        and all(step % ALIGNMENT == 0 for step in steps.values())
        and steps.get(_ROW_AXIS) != 0
    )


def _is_aligned(tensor: Tensor) -> bool:
    rows = has_aligned_rows(tensor.shape, tensor.stride(), tensor.element_size())
    return rows and tensor.data_ptr() % ALIGNMENT == 0


def _aligned_like(tensor: Tensor, allocate: _Allocate) -> Tensor:
    *outer, dim = tensor.shape
    pitch = dim + -dim % (ALIGNMENT // tensor.element_size())
    return allocate(tensor, (*outer, pitch), tensor.dtype)[..., :dim]

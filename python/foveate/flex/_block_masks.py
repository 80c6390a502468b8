"""Makes PyTorch's BlockMask, and reads one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveate._call import _options
from foveate.flex import _ops, _recording
from foveate.flex._record import Record

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_PARTIAL, _FULL = 1, 2  # as foveate_classify_blocks writes them
_WHOLE = 1 << 30  # the size of a block that PyTorch means to cover any length


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> "BlockMask":
    """Stands in for PyTorch's `create_block_mask`, in memory for the blocks alone.

    Args:
        mask_mod: Takes (b, h, q_idx, kv_idx), and says whether the query sees the key.
        B: The batch size, or None if the mask is the same for all sequences.
        H: The number of query heads, or None if it is the same for all.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: That of the tensors which `mask_mod` reads. The default is the GPU, if there is one.
        BLOCK_SIZE: The queries and the keys in a block, or one number for both.
        _compile: Ignored.
    """
    from torch.nn.attention.flex_attention import BlockMask

    sizes = block_size_of(BLOCK_SIZE)
    planes = [1 if x is None else _count(name, x) for name, x in (("B", B), ("H", H))]
    len_q, len_k = _count("Q_LEN", Q_LEN), _count("KV_LEN", KV_LEN)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    like = torch.empty(0, device=device)
    record = Record(like.device)
    _recording.record_mask(record, mask_mod)
    graph = _recording.finished(record, 0 in (*planes, len_q, len_k), [], sizes)
    shape = (*planes, -(-len_q // sizes[0]), -(-len_k // sizes[1]))
    states = _ops.classify(like, shape, len_q, len_k, graph)
    lists = [
        x for side in (states, states.mT) for y in (_PARTIAL, _FULL) for x in _listed(side == y)
    ]
    return BlockMask((len_q, len_k), *lists, sizes, mask_mod)  # type: ignore[arg-type, call-arg]


def lists_of(block_mask: "BlockMask", len_q: int, len_k: int) -> list[Tensor]:
    """Read afresh for each call, as engines change a mask's attributes and lists in place."""
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; expected a BlockMask")
    lengths = block_mask.seq_lengths
    if (lengths[0] != len_q or lengths[1] != len_k) and block_size_of(block_mask.BLOCK_SIZE) != (
        _WHOLE,
        _WHOLE,
    ):
        raise ValueError(
            f"block_mask was made for {lengths[0]} queries and {lengths[1]} keys, but there are "
            f"{len_q} and {len_k}; make one for these lengths"
        )
    lists = [_with_axes(block_mask.kv_num_blocks, 3), _with_axes(block_mask.kv_indices, 4)]
    counts, indices = block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    if counts is not None and indices is not None:
        lists += [_with_axes(counts, 3), _with_axes(indices, 4)]
    elif counts is not indices:
        raise ValueError(
            "block_mask has one of full_kv_num_blocks and full_kv_indices; expected both or neither"
        )
    return lists


def block_size_of(given: int | Sequence[int]) -> tuple[int, int]:
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    if len(pair) != 2:
        raise ValueError(f"BLOCK_SIZE is {given}; expected one number or two")
    queries, keys = pair
    if type(queries) is type(keys) is int and 0 < queries <= _WHOLE and 0 < keys <= _WHOLE:
        return queries, keys  # the usual case, by a short cut
    return _options.at_least_one("BLOCK_SIZE", queries), _options.at_least_one("BLOCK_SIZE", keys)


def _count(name: str, value: int) -> int:
    value = _options.integer(name, value)
    if value < 0:
        raise ValueError(f"{name} is {value}; expected at least 0")
    return value


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of chosen columns, and all its columns with those first."""
    chosen = chosen.contiguous()
    order = chosen.view(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), order.int()


def _with_axes(tensor: Tensor, rank: int) -> Tensor:
    if tensor.dtype is torch.int64:
        tensor = tensor.int()
    return tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.dim())]

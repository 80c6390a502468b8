"""A call's optional tensors, and their translation to the ranks and dtypes of the C API.

They travel in a dict under the C API's names. Absent ones are left out, so they cost nothing.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveate._call import _eager

Operands = dict[str, Tensor]

LEARNED = ("bias", "sinks", "key_scores")  # those that get a gradient
KEPT = ("out_residual", "softmax_state")  # what forward leaves for backward alone
SCALES = ("q_scale", "k_scale", "v_scale")
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
# The small tables that the library reads in fp32, and their ranks there.
_TABLE_RANKS = {"alibi_slopes": 2, "sinks": 1, **dict.fromkeys(SCALES, 2)}
_BROADCAST = ("mask", "bias")
BROADCAST_RANK = 4


def given(**named: Any) -> Operands:
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def require_tensors(named: Mapping[str, object]) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} has type {type(value).__name__}; expected a torch.Tensor")
        if value.is_nested:
            raise NotImplementedError(
                f"{name} is a nested tensor; expected a dense one. Only the q, k and v of a call "
                "without a cache or weights may be nested, with the layout torch.jagged"
            )
        if value.layout != torch.strided:
            raise TypeError(f"{name} has layout {value.layout}; expected a dense tensor")


def has_plain_scales(operands: Operands) -> bool:
    return any(_is_number(operands.get(name)) for name in SCALES)


def with_scale_tensors(operands: Mapping[str, Any], q: Tensor) -> Operands:
    """Fills a tensor for each scale that is a number. Engines pass 1 even without FP8."""
    require_tensors({"q": q})
    result = dict(operands)
    for name in SCALES:
        if _is_number(operands.get(name)) and (value := result.pop(name)) != 1:
            result[name] = q.new_full((1, 1), value, dtype=torch.float32)
    return result


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real, torch.SymFloat))


def count_sequences(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    """Accepts any shapes, so that a wrong one reaches the library, which explains it."""
    if cu_seqlens_q is not None:
        return max(cu_seqlens_q.numel() - 1, 0)
    return q.size(0) if q.dim() > 0 else 0


def translated(operands: Operands, q: Tensor, k: Tensor) -> Operands:
    changed = {}
    for name, tensor in operands.items():
        if name in _TABLE_RANKS:
            table = _with_rank(tensor, _TABLE_RANKS[name])
            changed[name] = table.float() if table.is_floating_point() else table
        elif name in _BROADCAST:
            check_plane(name, tensor, q, k, operands)
            changed[name] = broadcast_view(tensor)
    return {**operands, **changed} if changed else operands


def need_no_translation(operands: Operands) -> bool:
    """The binding itself gives a scale or the slopes their first axes."""
    return not any(name in operands for name in _BROADCAST) and all(
        table.dtype == torch.float32 and (table.dim() > 0 or name in SCALES)
        for name, table in operands.items()
        if name in _TABLE_RANKS
    )


def check_plane(name: str, tensor: Tensor, q: Tensor, k: Tensor, operands: Operands) -> None:
    """What the library can't check of a mask or bias, as it sees only `broadcast_view` of it."""
    _check_one_reading(name, tensor, q, k, operands)
    _check_expanded_axes(name, tensor, q, k, operands)


def broadcast_view(tensor: Tensor) -> Tensor:
    """A view of a mask or bias with four axes, of which the expanded ones have size 1."""
    tensor = _with_rank(tensor, BROADCAST_RANK)
    if not _expanded_axes(tensor):
        return tensor
    mapped = torch.compiler.is_compiling() and _eager.is_transformed()
    if tensor.requires_grad and (mapped or forward_ad._current_level >= 0):
        # Dynamo can't map a Function, or take its jvp. Equal maxima share their gradient too.
        return tensor.amax(_expanded_axes(tensor), keepdim=True)
    narrowed: Tensor = _Narrow.apply(tensor) if tensor.requires_grad else _narrow(tensor)  # type: ignore[no-untyped-call]
    return narrowed


class _Narrow(torch.autograd.Function):
    """Narrows expanded axes. PyTorch's own derivative of that would fill the whole shape.

    Elements that share memory get equal shares of their summed gradient, as with `as_strided`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return _narrow(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.copies = inputs[0].numel() // max(output.numel(), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        share: Tensor = gradient / ctx.copies
        return share.expand(ctx.shape)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() >= rank else tensor[(None,) * (rank - tensor.dim())]


def _expanded_axes(tensor: Tensor) -> list[int]:
    """Counted from the end, as broadcasting does."""
    axes = range(-tensor.dim(), 0)
    return [axis for axis in axes if tensor.stride(axis) == 0 and tensor.size(axis) > 1]


def _narrow(tensor: Tensor) -> Tensor:
    for axis in _expanded_axes(tensor):
        tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _check_one_reading(name: str, tensor: Tensor, q: Tensor, k: Tensor, operands: Operands) -> None:
    """Refuses a first axis that fits the batch, and only by a rule that PyTorch lacks another axis.

    Those rules are the broadcast from the KV heads, and axes longer than the longest sequence.
    """
    if tensor.dim() not in (2, 3) or min(q.dim(), k.dim()) < 3:
        return
    size, offsets = tensor.size(0), operands.get("cu_seqlens_q")
    if tensor.dim() == 3:
        unusual = size != q.size(-2) and size == k.size(-2)
        other, for_other, for_batch = "KV head", "[None]", "[:, None]"
    else:
        unusual = size != (q.size(-3) if offsets is None else tensor.size(1)) and (
            offsets is not None or "seqlens_q" in operands
        )
        other, for_other, for_batch = "query", "[None, None]", "[:, None, None]"
    if unusual and size > 1 and tensor.stride(0) != 0 and size == count_sequences(q, offsets):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which is ambiguous; expected "
            f"{name}{for_batch} for one a sequence, or {name}{for_other} for one a {other}"
        )


def _check_expanded_axes(
    name: str, tensor: Tensor, q: Tensor, k: Tensor, operands: Operands
) -> None:
    """The library checks the other axes, but never sees the sizes of these."""
    axes = _expanded_axes(tensor)
    if not axes or tensor.dim() > BROADCAST_RANK or min(q.dim(), k.dim()) < 3:
        return
    offsets = operands.get("cu_seqlens_q")
    sizes = {-4: [count_sequences(q, offsets)], -3: [q.size(-2), k.size(-2)]}
    # Where the lengths are data, the axis need only hold the longest.
    if offsets is None and "seqlens_q" not in operands:
        sizes[-2] = [q.size(-3)]
    if offsets is None and "seqlens_k" not in operands and "cache_seqlens" not in operands:
        sizes[-1] = [k.size(-3)]
    for axis in axes:
        if axis in sizes and all(tensor.size(axis) != size for size in sizes[axis]):
            expected = " or ".join(str(size) for size in (*sizes[axis], 1))
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected {expected} on axis {axis}"
            )

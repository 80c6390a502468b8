"""PyTorch's `scaled_dot_product_attention`, translated to `attention`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate._attention import attention
from foveate._call import _eager, _layout, _operands, _options
from foveate._torch import _jagged, _sharded

_INNER_AXES = 3  # heads, length and dim
_FUSED_RANK = 4  # the most axes that PyTorch's fused kernels take


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: (..., heads, len_q, dim). The axes before the length broadcast among the inputs.
        key: (..., kv_heads, len_k, dim).
        value: (..., kv_heads, len_k, dim_v).
        attn_mask: Broadcasts to (..., heads, len_q, len_k): bool, where True keeps, or a bias. Or
            one of `torch.nn.attention.bias`'s two causal rules.
        dropout_p: The share of the weights to drop.
        is_causal: Query i sees keys 0 to i: unlike in `attention`, the first ones align.
        scale: Multiplies the dot products. The default is dim ** -0.5.
        enable_gqa: Lets `kv_heads` be any divisor of `heads`.

    Returns:
        (..., heads, len_q, dim_v), with its axes in the same order in memory as the query's.
    """
    named = {"query": query, "key": key, "value": value}
    if not type(query) is type(key) is type(value) is Tensor and _jagged.any_jagged(named.values()):
        return _attend_jagged(named, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    _check_tensors(named)
    rank = max(query.dim(), key.dim(), value.dim())
    batch = _batch_shape(query, key, value)
    q, k, v = _matched_heads(*(_with_one_batch_axis(x, batch) for x in (query, key, value)))
    if not enable_gqa:
        _check_ungrouped(q.size(1), k.size(1))

    shape = (*batch, *q.shape[1:3], v.size(3))[-rank:]
    len_q, len_k = q.size(2), k.size(2)
    causal, mask = False, None
    # A CausalBias, which has no data. An older Dynamo can't ask a plain tensor.
    if attn_mask is not None and type(attn_mask) is not Tensor and hasattr(attn_mask, "variant"):
        if is_causal:
            raise ValueError("is_causal is True, but attn_mask is a causal rule already")
        causal = attn_mask.variant.name == "LOWER_RIGHT"
        is_causal = not causal
    elif attn_mask is not None:
        _operands.require_tensors({"attn_mask": attn_mask})
        _check_broadcast(attn_mask, (*batch, q.size(1), len_q, len_k))
        mask = _with_four_axes(_in_served_dtype(attn_mask, query), batch)

    if q.size(1) == 0:  # `attention` takes an empty batch, but needs a head.
        q, k, v = (_with_heads_as_batch(x[:0]) for x in (q, k, v))
        mask = None if mask is None else _with_heads_as_batch(mask[:0])
    elif mask is None and dropout_p == 0 and _is_head_after_head(q, k, v):
        # The result then comes in the query's layout, and needs no copy.
        q, k, v = (_with_heads_as_batch(x) for x in (q, k, v))

    window = None
    if is_causal and len_q > len_k:
        window = (None, len_q - len_k)
    elif is_causal:
        causal = True
        if len_q < len_k:  # No query sees the later keys.
            k, v = k[:, :, :len_q], v[:, :, :len_q]
            mask = None if mask is None else mask[..., :len_q]

    out = _attend(q, k, v, mask, dropout_p, causal=causal, scale=scale, window=window)
    return _in_layout_of(query, out.reshape(shape))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, **rules: Any
) -> Tensor:
    """Also serves the ends of PyTorch's ranges that `attention` refuses."""
    dim_v, drops_all = v.size(3), dropout_p == 1
    if q.size(3) == k.size(3) == 0:  # A column of zeros changes no score.
        q, k = functional.pad(q, (0, 1)), functional.pad(k, (0, 1))
    if dim_v == 0:
        v = functional.pad(v, (0, 1))
    if mask is not None:
        rules.update({"mask": mask} if mask.dtype == torch.bool else {"bias": _above_lowest(mask)})
    rate = 0.0 if drops_all else _options.dropout_rate("dropout_p", dropout_p)
    inputs = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = attention(*inputs, dropout=rate, **rules).transpose(1, 2)
    if dim_v == 0:
        return out[..., :0]
    return out * 0 if drops_all else out


def _attend_jagged(
    named: dict[str, Tensor],
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    _check_tensors({name: x for name, x in named.items() if not _jagged.is_jagged(x)})
    for name, tensor in named.items():
        if tensor.dim() != _FUSED_RANK:
            raise ValueError(
                f"{name} has {tensor.dim()} dimensions; with a jagged tensor, expected (batch, "
                "heads, length, dim)"
            )
    if attn_mask is not None:
        raise NotImplementedError(
            "attn_mask is not supported with jagged tensors; foveate.attention takes a mask"
        )
    query, key, value = (x.transpose(1, 2) for x in named.values())
    (q, k, v), packing = _jagged.unpack({"q": query, "k": key, "v": value})
    if not enable_gqa:
        _check_ungrouped(q.size(1), k.size(1))
    if is_causal and not _jagged.is_alike(query, key):
        # No one rule aligns the first query with the first key in sequences of any two lengths.
        packing["seqlens_k"] = _jagged.agreed(
            _jagged.lengths_of(packing["cu_seqlens_q"], packing.get("seqlens_q")),
            _jagged.lengths_of(packing["cu_seqlens_k"], packing.get("seqlens_k")),
            "is_causal is True, but query and key have different lengths; expected the same",
        )
    rate = 0.0 if dropout_p == 1 else _options.dropout_rate("dropout_p", dropout_p)
    rules: dict[str, Any] = {"causal": is_causal, "scale": scale, "dropout": rate, **packing}
    out = attention(q, k, v, **rules)
    return _jagged.pack_like(query, out * 0 if dropout_p == 1 else out).transpose(1, 2)


def _check_ungrouped(heads: int, kv_heads: int) -> None:
    if kv_heads not in (1, heads):
        raise ValueError(
            f"key and value have {kv_heads} heads; expected 1 or query's {heads}, "
            "or else enable_gqa=True"
        )


def _in_layout_of(query: Tensor, out: Tensor) -> Tensor:
    """Like PyTorch's result: laid out as the query where a fused kernel runs, else contiguous."""
    fused = query.dim() <= _FUSED_RANK and query.stride(-1) == 1 and query.numel() > 0
    if not fused or out.shape[:-1] != query.shape[:-1]:
        return out.contiguous()
    if _has_strides_of(out, query):
        return out
    if query.is_contiguous():
        return out.contiguous()
    # Only its strides serve: `out` may be mapped or sharded where the query isn't.
    steps = _layout.empty_in_layout_of(query, out.size(-1), out.dtype).stride()
    axes = range(out.dim())
    places = [
        len([x for x in axes if steps[x] > steps[axis] or (x < axis and steps[x] == steps[axis])])
        for axis in axes
    ]
    return out.permute([places.index(place) for place in axes]).contiguous().permute(places)


def _has_strides_of(tensor: Tensor, other: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), other.stride(), strict=False)
    return all(size == 1 or step == same for size, step, same in axes)


def _check_tensors(named: dict[str, Tensor]) -> None:
    _operands.require_tensors(named)
    for name, tensor in named.items():
        if tensor.dim() < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (..., length, dim)")


def _batch_shape(query: Tensor, key: Tensor, value: Tensor) -> Sequence[int]:
    first, *others = (x.shape[:-_INNER_AXES] for x in (query, key, value))
    if all(shape == first for shape in others):
        return first
    try:
        return tuple(torch.broadcast_shapes(first, *others))
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
            f"{tuple(value.shape)}; expected batch axes that broadcast"
        ) from None


def _with_one_batch_axis(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if len(batch) == 1 and tensor.shape[:-_INNER_AXES] == batch:
        return tensor
    inner = (1, 1, 1, *tensor.shape)[-_INNER_AXES:]
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _is_head_after_head(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if _sharded.is_sharded(q):  # whose ranks must keep their heads apart from their sequences
        return False
    return q.size(1) == k.size(1) and q.is_contiguous() and k.is_contiguous() and v.is_contiguous()


def _with_heads_as_batch(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).unsqueeze(1)


def _matched_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch also broadcasts a query's one head, and lets keys and values differ in heads."""
    if k.size(1) != v.size(1):
        heads = math.lcm(k.size(1), v.size(1))
        k, v = (x.repeat_interleave(heads // max(x.size(1), 1), 1) for x in (k, v))
    if q.size(1) == 1:
        q = q.expand(-1, k.size(1), -1, -1)
    return q, k, v


def _check_broadcast(mask: Tensor, shape: Sequence[int]) -> None:
    axes = range(-mask.dim(), 0)
    if mask.dim() > len(shape) or [
        x for x in axes if mask.size(x) != 1 and mask.size(x) != shape[x]
    ]:
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; expected it to broadcast to {tuple(shape)}"
        )


def _with_four_axes(mask: Tensor, batch: Sequence[int]) -> Tensor:
    """The mask with four axes. It is copied only if it varies along some batch axes but not all."""
    shared = all(size == 1 for size in mask.shape[:-_INNER_AXES])
    ones = (1,) * len(batch)
    return _with_one_batch_axis(mask, ones if shared else batch)


def _in_served_dtype(mask: Tensor, query: Tensor) -> Tensor:
    """Under autocast, a 16-bit bias must follow the queries. One in fp32 suits any."""
    if mask.dtype in (torch.bool, torch.float32):
        return mask
    bias = _eager.autocast(mask)
    if not bias.is_floating_point() or bias.dtype != _eager.autocast(query[..., :0]).dtype:
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}; expected bool, where True keeps, or a bias in "
            f"float32 or the query's {query.dtype}"
        )
    return bias


def _above_lowest(bias: Tensor) -> Tensor:
    """In `attention` the dtype's lowest value hides a key. For PyTorch it is only a number.

    All values with its exponent rise by one step, so the differences among them stay.
    """
    info = torch.finfo(bias.dtype)
    step = info.eps * info.max / (2 - info.eps)
    bias = _operands.broadcast_view(bias)
    return bias.add(bias <= info.min / 2, alpha=step)

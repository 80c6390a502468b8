"""PyTorch's `scaled_dot_product_attention`, translated to `attention`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foveate import _eager, _operands, _options
from foveate._attention import attention

_INNER_AXES = 3  # heads, length and dim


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
        (..., heads, len_q, dim_v), with the heads of each query next to each other in memory.
    """
    _check_tensors({"query": query, "key": key, "value": value})
    rank = max(query.dim(), key.dim(), value.dim())
    batch = _batch_shape(query, key, value)
    q, k, v = _matched_heads(*(_with_one_batch_axis(x, batch) for x in (query, key, value)))
    if not enable_gqa and k.size(1) not in (1, q.size(1)):
        raise ValueError(
            f"key and value have {k.size(1)} heads; expected 1 or query's {q.size(1)}, "
            "or else enable_gqa=True"
        )

    len_q, len_k = q.size(2), k.size(2)
    causal, plane = False, None
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # a CausalBias, which has no data
        if is_causal:
            raise ValueError("is_causal is True, but attn_mask is a causal rule already")
        causal = attn_mask.variant.name == "LOWER_RIGHT"
        is_causal = not causal
    elif attn_mask is not None:
        _check_tensors({"attn_mask": attn_mask}, least_rank=0)
        _check_broadcast(attn_mask, (*batch, q.size(1), len_q, len_k))
        plane = _plane(attn_mask, batch)

    window = None
    if is_causal and len_q > len_k:
        window = (None, len_q - len_k)
    elif is_causal:
        causal = True
        if len_q < len_k:  # No query sees the later keys.
            k, v = k[:, :, :len_q], v[:, :, :len_q]
            plane = None if plane is None else plane[..., :len_q]

    boolean = plane is not None and plane.dtype == torch.bool
    out: Tensor = attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        causal=causal,
        scale=scale,
        window=window,
        mask=plane if boolean else None,
        bias=None if plane is None or boolean else _castable(plane),
        dropout=_options.dropout_rate("dropout_p", dropout_p),
    ).transpose(1, 2)
    return out if rank == out.dim() else out.reshape((*batch, *out.shape[1:])[-rank:])


def _check_tensors(named: dict[str, Tensor], least_rank: int = 2) -> None:
    _operands.require_tensors(named)
    for name, tensor in named.items():
        if tensor.is_nested:
            raise NotImplementedError(
                f"{name} is a nested tensor; give its values() and offsets() to foveate.attention"
            )
        if tensor.dim() < least_rank:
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


def _matched_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch also broadcasts a query's one head, and lets keys and values differ in heads."""
    if q.size(1) == 1:
        q = q.expand(-1, max(k.size(1), v.size(1)), -1, -1)
    if k.size(1) != v.size(1):
        if min(k.size(1), v.size(1)) == 0:
            raise ValueError(f"key has {k.size(1)} heads and value {v.size(1)}; expected some")
        heads = math.lcm(k.size(1), v.size(1))
        k, v = (x.repeat_interleave(heads // x.size(1), 1) for x in (k, v))
    return q, k, v


def _check_broadcast(mask: Tensor, shape: Sequence[int]) -> None:
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; expected it to broadcast to {tuple(shape)}"
        )


def _plane(mask: Tensor, batch: Sequence[int]) -> Tensor:
    """The mask with four axes. It is copied only if it varies along some batch axes but not all."""
    shared = all(size == 1 for size in mask.shape[:-_INNER_AXES])
    ones = (1,) * len(batch)
    return _with_one_batch_axis(mask, ones if shared else batch)


def _castable(bias: Tensor) -> Tensor:
    """Under autocast, a 16-bit bias must follow the queries. One in fp32 suits any."""
    return bias if bias.dtype == torch.float32 else _eager.autocast(bias)

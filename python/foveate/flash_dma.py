"""The functions of Flash Dynamic Mask Attention, for callers that build their own mask and bias.

They cost what `foveate.attention` costs with a mask and a bias. `foveate.dynamic_mask_attention`
selects the keys itself, in linear time.
"""

from typing import Any

import torch
from torch import Tensor

from foveate import _attention
from foveate._call import _operands, _options
from foveate._call._operands import Operands, given
from foveate._call._options import Options
from foveate._torch import _dropout, _routing
from foveate.flash_attn import _release2, _shared

__all__ = ["flash_dmattn_func", "flash_dmattn_varlen_func", "fwd"]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    zoh: Tensor,
    active_mask: Tensor,
    out: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    keep_window_size: int = 2048,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> list[Tensor]:
    """The forward pass, without a gradient.

    Args:
        q: (batch, len_q, heads, dim).
        k: (batch, len_k, kv_heads, dim), as is `v`.
        zoh: (batch, kv_heads, len_q, len_k): added to the logits, after the softcap.
        active_mask: Likewise; 0 hides a key. It applies only if len_k exceeds `keep_window_size`.
        out: Receives the output.
        gen: Draws dropout's state. The default is PyTorch's own generator.

    Returns:
        The output; the LSE, which is +inf for a row without keys; the weights after dropout, as
        (batch, heads, len_q, len_k), or an empty tensor; and dropout's seed and offset.
    """
    named = {"q": q, "k": k, "v": v, "zoh": zoh, "active_mask": active_mask}
    _operands.require_tensors(named)
    for name, tensor in named.items():
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected 4 dimensions")
    if out is not None:
        _shared.check_out("out", out, q, v)
    rate = _options.dropout_rate("p_dropout", p_dropout)
    options = _shared.options(softmax_scale, is_causal, _shared.NO_WINDOW, softcap, rate)
    operands = {"bias": zoh}
    if k.size(1) > _options.integer("keep_window_size", keep_window_size):
        operands["mask"] = active_mask.bool()
    state = q.new_zeros(2, dtype=torch.int64)
    if rate:
        operands["dropout_state"] = state = _dropout.draw_state(q.device, gen)

    with torch.no_grad():
        lengths = (q.size(1), k.size(1)) if return_softmax else None
        result, lse, weights, _ = _routing.attend((q, k, v), operands, options, True, lengths)
        assert lse is not None
        weights = q.new_empty(0) if weights is None else _attention.after_dropout(weights, rate)
        lse = _release2.flip_empty_rows(lse)
        return [result if out is None else out.copy_(result), lse, weights, state]


def flash_dmattn_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    *,
    scale: float | None = None,
) -> Any:
    """Attention with a mask and a bias, differentiable in all its inputs but the mask.

    Args:
        attn_mask: False or 0 hides a key. It broadcasts to (batch, heads, len_q, len_k), also from
            the KV heads. It may also be (batch, heads, len_k), as in release 1.2.0.
        attn_bias: Added to the logits, and shaped likewise.
        scale: The name of `softmax_scale` up to release 1.2.0.

    Returns:
        The output; or with `return_attn_probs`, it, the LSE and the weights, as `fwd` gives them.
    """
    options = _make_options(softmax_scale, scale, is_causal, softcap, deterministic)
    _operands.require_tensors({"query": query, "key": key, "value": value})
    as_given = _mask_and_bias(attn_mask, attn_bias)
    operands = {name: _with_query_axis(name, x, query, key) for name, x in as_given.items()}
    lengths = (*query.shape[1:2], *key.shape[1:2]) if return_attn_probs else None
    return _attend((query, key, value), operands, options, lengths)


def flash_dmattn_varlen_func(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    block_table: Tensor | None = None,
    *,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """Like `flash_dmattn_func`, for a packed batch: query is (tokens_q, heads, dim).

    Args:
        block_table: Makes key and value (pages, page_size, kv_heads, dim). There is then no
            backward pass, and the weights are an empty tensor.
        attn_mask: (tokens_q, kv_heads, max_seqlen_k), as in release 1.0.
        attn_bias: Likewise.
    """
    options = _make_options(softmax_scale, scale, is_causal, softcap, deterministic)
    operands = _shared.offsets(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    _operands.require_tensors({"query": query, "key": key, "value": value, **operands})
    for name, tensor in _mask_and_bias(attn_mask, attn_bias).items():
        if tensor.dim() != 3 or tensor.shape[:1] != query.shape[:1]:
            raise ValueError(
                f"attn_{name} has shape {tuple(tensor.shape)}; expected (tokens_q, kv_heads, "
                f"max_seqlen_k) for a query of shape {tuple(query.shape)}"
            )
        rows = cu_seqlens_q[:-1, None] + torch.arange(int(max_seqlen_q), device=tensor.device)
        operands[name] = tensor[rows.clamp(0, len(tensor) - 1)].transpose(1, 2)
    lengths = (int(max_seqlen_q), int(max_seqlen_k)) if return_attn_probs else None
    return _attend((query, key, value), operands | given(page_table=block_table), options, lengths)


def _make_options(
    softmax_scale: float | None,
    scale: float | None,
    is_causal: bool | None,
    softcap: float | None,
    deterministic: bool | None,
) -> Options:
    if scale is None:
        scale = softmax_scale
    elif softmax_scale is not None:
        raise TypeError("both scale and softmax_scale are given; expected only one")
    rules = bool(is_causal), _shared.NO_WINDOW, softcap or 0.0, 0.0, bool(deterministic)
    return _shared.options(scale, *rules)


def _mask_and_bias(attn_mask: Tensor | None, attn_bias: Tensor | None) -> Operands:
    _operands.require_tensors(given(attn_mask=attn_mask, attn_bias=attn_bias))
    return given(mask=None if attn_mask is None else attn_mask.bool(), bias=attn_bias)


def _with_query_axis(name: str, tensor: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Tells (batch, heads, len_k) from (heads, len_q, len_k) by the sizes."""
    if (tensor.dim(), query.dim(), key.dim()) != (3, 4, 4):
        return tensor
    first, second, _ = tensor.shape
    heads = 1, query.size(2), key.size(2)
    if first not in (1, query.size(0)) or second not in heads:
        return tensor
    if first in heads and second in (1, query.size(1)) and (first, second) != (1, 1):
        raise ValueError(
            f"attn_{name} has shape {tuple(tensor.shape)}, which is ambiguous; expected "
            f"attn_{name}[:, :, None] for (batch, heads, len_k), or attn_{name}[None] for "
            "(heads, len_q, len_k)"
        )
    return tensor.unsqueeze(2)


def _attend(
    inputs: tuple[Tensor, ...], operands: Operands, options: Options, weights_lengths: Any
) -> Any:
    in_full = weights_lengths is not None
    out, lse, weights = _release2.run(inputs, operands, options, in_full, weights_lengths)
    if not in_full:
        return out
    assert lse is not None
    return out, _release2.flip_empty_rows(lse), out.new_empty(0) if weights is None else weights

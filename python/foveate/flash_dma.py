"""The functions of Flash Dynamic Mask Attention, for callers that build their own mask and bias.

They cost what `foveate.attention` costs with a mask and a bias. `foveate.dynamic_mask_attention`
selects the keys itself, in linear time.
"""

import math
from typing import Any

import torch
from torch import Tensor

from foveate import _attention, _operands, _options, _routing

__all__ = ["flash_dmattn_func", "fwd"]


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
    _operands.require_tensors(named | _operands.given(out=out))
    for name, tensor in named.items():
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected 4 dimensions")
    if out is not None:
        _check_out(out, q, v)
    rate = _options.dropout_rate("p_dropout", p_dropout)
    options = _options.make_options(
        softmax_scale, None, None, is_causal, False, softcap or None, rate
    )
    operands = {"bias": zoh}
    if k.size(1) > _options.integer("keep_window_size", keep_window_size):
        operands["mask"] = active_mask.bool()
    state = q.new_zeros(2, dtype=torch.int64)
    if rate:
        operands["dropout_state"] = state = _operands.draw_dropout_state(q.device, gen)

    with torch.no_grad():
        lengths = (q.size(1), k.size(1)) if return_softmax else None
        result, lse, weights = _routing.attend((q, k, v), operands, options, True, lengths)
        assert lse is not None
        weights = q.new_empty(0) if weights is None else _attention.after_dropout(weights, rate)
        return [result if out is None else out.copy_(result), _their_lse(lse), weights, state]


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
) -> Any:
    """Attention with a bool mask and a bias, which broadcast as in `foveate.attention`.

    It is differentiable in `query`, `key`, `value` and `attn_bias`.

    Returns:
        The output; or with `return_attn_probs`, it, the LSE and the weights, as `fwd` gives them.
    """
    results = _attention.attention(
        query,
        key,
        value,
        mask=attn_mask,
        bias=attn_bias,
        scale=softmax_scale,
        causal=bool(is_causal),
        softcap=softcap or None,
        deterministic=bool(deterministic),
        return_lse=bool(return_attn_probs),
        return_weights=bool(return_attn_probs),
    )
    if not return_attn_probs:
        return results
    out, lse, weights = results
    return out, _their_lse(lse), weights


def _their_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse.isneginf(), math.inf)


def _check_out(out: Tensor, q: Tensor, v: Tensor) -> None:
    shape = (*q.shape[:-1], v.size(-1))
    if out.dtype != q.dtype:
        raise TypeError(f"out has dtype {out.dtype}; expected {q.dtype} to match q")
    if (out.shape, out.device) != (shape, q.device):
        raise ValueError(
            f"out has shape {tuple(out.shape)} on {out.device}; expected {shape} on {q.device}"
        )

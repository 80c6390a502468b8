"""FlashAttention-3's functions, with their signatures and results, computed by Foveate.

The training functions return the output, or with `return_attn_probs` a tuple of it and the LSE,
which is -inf for a row without keys. `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints for
FlashAttention's own scheduler, and go unused. `sinks` and `out`, which serving engines' builds of
FlashAttention add, are those of `foveate.attention`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call._operands import Operands, given
from foveate._call._options import Options
from foveate._merge import merge
from foveate._torch import _jagged
from foveate.flash_attn import _latent, _passes3, _shared
from foveate.flash_attn._passes3 import _flash_attn_backward, _flash_attn_forward
from foveate.flash_attn._shared import NO_WINDOW, Length, Scale

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Scale | None = None,
    k_descale: Scale | None = None,
    v_descale: Scale | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """q is (batch, len_q, heads, dim); k and v are (batch, len_k, kv_heads, dim)."""
    rules = softmax_scale, causal, window_size, softcap, 0.0, deterministic
    options = _shared.options(*rules, attention_chunk=attention_chunk, num_splits=num_splits)
    sources = (q, k, v) if qv is None else _latent.join(q, k, v, qv)
    operands = given(q_scale=q_descale, k_scale=k_descale, v_scale=v_descale, sinks=sinks)
    return _attend(sources, operands, options, return_attn_probs, out)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Scale | None = None,
    k_descale: Scale | None = None,
    v_descale: Scale | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv_heads, dim)."""
    rules = softmax_scale, causal, window_size, softcap, 0.0, deterministic
    options = _shared.options(*rules, attention_chunk=attention_chunk, num_splits=1)
    sources = (
        (qkv,) if qkv.dim() == 5 else _jagged.split(qkv, _shared.head_counts(qkv, num_heads_q))
    )
    operands = given(q_scale=q_descale, k_scale=k_descale, v_scale=v_descale)
    return _attend(sources, operands, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Scale | None = None,
    k_descale: Scale | None = None,
    v_descale: Scale | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """q is (tokens_q, heads, dim); k and v are (tokens_k, kv_heads, dim)."""
    rules = softmax_scale, causal, window_size, softcap, 0.0, deterministic
    options = _shared.options(*rules, attention_chunk=attention_chunk, num_splits=num_splits)
    operands = _shared.offsets(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    operands.update(given(seqlens_q=seqused_q, seqlens_k=seqused_k, sinks=sinks))
    operands.update(given(q_scale=q_descale, k_scale=k_descale, v_scale=v_descale))
    sources = (q, k, v) if qv is None else _latent.join(q, k, v, qv)
    return _attend(sources, operands, options, return_attn_probs, out)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Length | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Scale | None = None,
    k_descale: Scale | None = None,
    v_descale: Scale | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Appends k and v to the caches in place, then attends to the caches. It has no backward.

    The caches may be FP8, and then q too, each with a descale of shape (batch, kv_heads). Gives the
    output; or with `return_softmax_lse` a tuple of it, the LSE, and two empty tensors in the place
    of FlashAttention's partial results.
    """
    options = _shared.options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        rotary_interleaved=rotary_interleaved,
        max_seqlen_q=max_seqlen_q,
    )
    options = _passes3.on_rank(options, cp_world_size, cp_rank)
    operands = given(
        **_passes3.new_keys(k, v, cu_seqlens_k_new),
        cu_seqlens_q=cu_seqlens_q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_positions=rotary_seqlens,
        cache_rows=cache_batch_idx,
        leftpad=cache_leftpad,
        page_table=page_table,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
        sinks=sinks,
        total_seqlens=cp_tot_seqused_k,
    )
    out, lse = _passes3.attend_to_cache(
        (q, k_cache, v_cache), qv, cache_seqlens, operands, options, return_softmax_lse, out
    )
    if lse is None or not return_softmax_lse:
        return out
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges (parts, batch, length, heads, dim) by an LSE of (parts, batch, length, heads).

    Gives the output, and the LSE as (batch, length, heads).
    """
    if lse_partial.shape != out_partial.shape[:-1] or out_partial.dim() != 5:
        raise ValueError(
            f"out_partial and lse_partial have shapes {tuple(out_partial.shape)} and "
            f"{tuple(lse_partial.shape)}; expected (parts, batch, length, heads, dim) and "
            "(parts, batch, length, heads)"
        )
    if out is not None and out.shape != out_partial.shape[1:]:
        raise ValueError(
            f"out has shape {tuple(out.shape)}; expected {tuple(out_partial.shape[1:])}"
        )
    if out is not None and out_dtype not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}; expected out_dtype, {out_dtype}")
    merged, lse = merge(out_partial, lse_partial.mT)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: Foveate builds each call's schedule on the device, within the call."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _attend(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    return_lse: bool,
    out: Tensor | None = None,
) -> Any:
    out, lse = _passes3.attend(sources, operands, options, return_lse, out)
    return (out, lse) if return_lse else out

"""Release 2.8.3's seven public functions, and the private ones that other libraries call.

The six for training return the output, or with `return_attn_probs` a tuple of the output, the LSE
and `S_dmask`, which is empty without dropout.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveate._call._operands import given
from foveate.flash_attn import _release2, _shared
from foveate.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    _get_block_size_n,
)
from foveate.flash_attn._shared import NO_WINDOW, Length

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# In FlashAttention, the forms that torch.compile can trace. Here the functions themselves are.
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (batch, len_q, heads, dim); k and v are (batch, len_k, kv_heads, dim)."""
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    return _release2.attend((q, k, v), given(alibi_slopes=alibi_slopes), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, dim)."""
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    return _release2.attend((qkv,), given(alibi_slopes=alibi_slopes), options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (batch, len_q, heads, dim); kv is (batch, len_k, 2, kv_heads, dim)."""
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    return _release2.attend((q, kv), given(alibi_slopes=alibi_slopes), options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is (tokens_q, heads, dim); k and v are (tokens_k, kv_heads, dim).

    With `block_table`, k and v are (pages, page_size, kv_heads, dim), and there is no backward.
    """
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    longest = max_seqlen_q, max_seqlen_k
    operands = _shared.offsets(cu_seqlens_q, cu_seqlens_k, *longest)
    operands.update(given(alibi_slopes=alibi_slopes, page_table=block_table))
    return _release2.attend((q, k, v), operands, options, return_attn_probs, longest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, dim)."""
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    longest = max_seqlen, max_seqlen
    operands = _shared.offsets(cu_seqlens, cu_seqlens, *longest)
    operands.update(given(alibi_slopes=alibi_slopes))
    return _release2.attend((qkv,), operands, options, return_attn_probs, longest)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (tokens_q, heads, dim); kv is (tokens_k, 2, kv_heads, dim)."""
    options = _shared.options(softmax_scale, causal, window_size, softcap, dropout_p, deterministic)
    longest = max_seqlen_q, max_seqlen_k
    operands = _shared.offsets(cu_seqlens_q, cu_seqlens_k, *longest)
    operands.update(given(alibi_slopes=alibi_slopes))
    return _release2.attend((q, kv), operands, options, return_attn_probs, longest)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Length | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, then attends to the caches. It has no backward.

    The caches are (rows, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim) with
    `block_table`. `cache_seqlens` counts the slots in use before the append; None means all.
    Gives the output, or with `return_softmax_lse` a tuple of it and the LSE.
    """
    options = _shared.options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        num_splits=num_splits,
        rotary_interleaved=rotary_interleaved and rotary_cos is not None,
    )
    operands = given(
        k_new=k,
        v_new=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_rows=cache_batch_idx,
        leftpad=cache_leftpad,
        page_table=block_table,
        alibi_slopes=alibi_slopes,
    )
    out, lse = _shared.attend_to_cache(
        q, k_cache, v_cache, cache_seqlens, operands, options, return_softmax_lse
    )
    if lse is None or not return_softmax_lse:
        return out
    return out, _release2.flip_empty_rows(lse)

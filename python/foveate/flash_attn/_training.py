"""The six training functions.

Each returns the output, or with `return_attn_probs` a tuple of the output, the LSE and `S_dmask`,
which is empty without dropout.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveate import _operands, _options, _routing
from foveate._operands import Operands
from foveate._options import UNBOUNDED, Options

_NO_WINDOW = (UNBOUNDED, UNBOUNDED)
_DENSE: Operands = {}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (batch, len_q, heads, dim); k and v are (batch, len_k, kv_heads, dim)."""
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((q, k, v), _DENSE, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, dim)."""
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((qkv,), _DENSE, options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (batch, len_q, heads, dim); kv is (batch, len_k, 2, kv_heads, dim)."""
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((q, kv), _DENSE, options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is (tokens_q, heads, dim); k and v are (tokens_k, kv_heads, dim)."""
    if block_table is not None:
        _options.unsupported("block_table")
    indices = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((q, k, v), indices, options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, dim)."""
    indices = _packed(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((qkv,), indices, options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is (tokens_q, heads, dim); kv is (tokens_k, 2, kv_heads, dim)."""
    indices = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _translate(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    )
    return _attend((q, kv), indices, options, return_attn_probs)


def _packed(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: object, max_seqlen_k: object
) -> Operands:
    _options.check_length_hint("max_seqlen_q", max_seqlen_q)
    _options.check_length_hint("max_seqlen_k", max_seqlen_k)
    return _operands.given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def _translate(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> Options:
    if dropout_p != 0 and _options.dropout_rate("dropout_p", dropout_p):
        _options.unsupported("dropout_p")
    if softcap > 0:
        _options.unsupported("softcap")
    if alibi_slopes is not None:
        _options.unsupported("alibi_slopes")
    window = None
    if type(window_size) is not tuple or window_size != _NO_WINDOW:
        left, right = _options.window_bounds("window_size", window_size)
        window = (max(left, UNBOUNDED), max(right, UNBOUNDED))
    return _options.make_options(softmax_scale, window, None, causal, deterministic)


def _attend(
    sources: Sequence[Tensor], indices: Operands, options: Options, return_attn_probs: bool
) -> Any:
    out, lse, _ = _routing.attend(sources, indices, options, return_attn_probs)
    if lse is None or not return_attn_probs:
        return out
    # FlashAttention marks a row without keys by +inf.
    return out, lse.masked_fill(lse.isneginf(), math.inf), out.new_empty(0)

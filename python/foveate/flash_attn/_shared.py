"""The translation of arguments that all three releases have in common."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveate import _cache, _operands, _options
from foveate._operands import Operands
from foveate._options import UNBOUNDED, Options

NO_WINDOW = (UNBOUNDED, UNBOUNDED)

Length = int | Tensor
_Number = TypeVar("_Number", int, float)


def options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    *,
    attention_chunk: int = 0,
    num_splits: int = 0,
    rotary_interleaved: bool = False,
) -> Options:
    return _options.make_options(
        softmax_scale,
        None if window_size is NO_WINDOW else window_bounds(window_size),
        _unless_off(attention_chunk),
        causal,
        deterministic,
        _unless_off(softcap),
        0.0 if dropout_p == 0 else _options.dropout_rate("dropout_p", dropout_p),
        _unless_off(num_splits),
        num_splits == 1,  # how callers ask for batch invariance
        rotary_interleaved,
    )


def window_bounds(window_size: Any) -> tuple[int, int]:
    """Any negative bound is none. FlashAttention's binding also takes tensors for integers."""
    if isinstance(window_size, (tuple, list, Tensor)):
        window_size = [x.tolist() if isinstance(x, Tensor) else x for x in window_size]
    left, right = _options.window_bounds("window_size", window_size)
    return max(left, UNBOUNDED), max(right, UNBOUNDED)


def offsets(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Length, max_seqlen_k: Length
) -> Operands:
    _options.check_length_hint("max_seqlen_q", max_seqlen_q)
    _options.check_length_hint("max_seqlen_k", max_seqlen_k)
    return _operands.given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def head_counts(qkv: Tensor, num_heads_q: int | None) -> list[int]:
    """How many heads q, k and v have, when they follow one another on the third of four axes."""
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.size(2) - num_heads_q, 2)
        if num_heads_q > 0 and kv_heads > 0 and not odd:
            return [num_heads_q, kv_heads, kv_heads]
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; expected "
        "(batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv_heads, dim)"
    )


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Length | None,
    operands: Operands,
    options: Options,
    want_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """As in FlashAttention, the inputs may require gradients, and the results have none."""
    if cache_seqlens is None:
        if "k_new" in operands:
            raise ValueError("cache_seqlens is None; expected the slots at which to append k and v")
        cache_seqlens = _capacity(k_cache, operands.get("page_table"))
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _cache.same_lengths(cache_seqlens, q, operands.get("cu_seqlens_q"))
    operands = {**operands, "cache_seqlens": cache_seqlens}
    with torch.set_grad_enabled(False):
        return _cache.attend(q, k_cache, v_cache, operands, options, want_lse)


def _unless_off(value: _Number) -> _Number | None:
    """FlashAttention turns an option off by 0 or by any negative number; Foveate by None."""
    return None if isinstance(value, (int, float, Real)) and value <= 0 else value


def _capacity(k_cache: Tensor, page_table: Tensor | None) -> int:
    if k_cache.dim() != 4:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}; expected 4 dimensions")
    return k_cache.size(1) * (1 if page_table is None else page_table.size(-1))

"""The public attention functions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveate import _masks
from foveate._call import _eager, _operands, _options
from foveate._call._schedule import Request, Schedule
from foveate._masks import MaskSummary
from foveate._torch import _cache, _routing, _scheduled, _sparse_cache


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | MaskSummary | None = None,
    bias: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    splits: int | None = None,
    batch_invariant: bool = False,
    return_weights: bool = False,
    out: Tensor | None = None,
    return_max_scores: bool = False,
) -> Any:
    """Computes softmax(scale * q k^T) v exactly, in memory linear in the sequence length.

    Causal, window and chunk align the last query with the last key: query i stands at position
    i + len_k - len_q. A query that sees no key has output 0 and LSE -inf. The order is scale,
    softcap, ALiBi and bias, mask, softmax, dropout.

    `q`, `k` and `v` may all be float8_e4m3fn, or its fnuz form. The output is then bfloat16, there
    is no gradient, and `mask`, `bias`, `dropout`, `return_weights` and `splits` above 1 are
    refused.

    Args:
        q: (batch, len_q, heads, dim), or (tokens_q, heads, dim) when packed.
        k: (batch, len_k, kv_heads, dim), or (tokens_k, kv_heads, dim). `kv_heads` divides `heads`.
        v: Like `k`, but its last dimension may differ.
        causal: Hides the keys after the query's position.
        scale: Multiplies the dot products. The default is dim ** -0.5.
        window: (left, right): how far before and after its position a query sees, inclusive.
            None or -1 leaves a side unbounded.
        chunk: A query sees only the keys in its own chunk of this many positions.
        softcap: Turns each scaled score x into softcap * tanh(x / softcap).
        alibi_slopes: (heads,) or (batch, heads). Adds -slope * |position - key| to each score.
        sinks: (heads,): one more logit in each row's sum, which has no value. Differentiable.
        mask: bool, where True keeps; or what `summarize_mask` made of one. It broadcasts to
            (batch, heads, len_q, len_k), also from `kv_heads`, and is indexed by position within
            the sequence. A shape that could also start with the batch is refused.
        bias: Added to the scores, and shaped like a mask. In q's dtype or fp32, whose lowest
            finite value hides a key, as -inf does. Differentiable.
        q_scale: A number, or broadcasts to (batch, kv_heads). An FP8 `q` stands for its product
            with this.
        k_scale: Likewise, for `k`.
        v_scale: Likewise, for `v`.
        return_lse: Also returns the natural log of each row's sum of exponentials, in fp32:
            (batch, heads, len_q), or (heads, tokens_q) when packed. It is differentiable.
        cu_seqlens_q: int32 (batch + 1): the row at which each packed sequence starts.
        cu_seqlens_k: Likewise, for the keys and values.
        seqlens_q: int32 (batch): the rows in use. The rest are never read, and give 0.
        seqlens_k: Likewise, for the keys and values.
        max_seqlen_q: A hint that doesn't affect the output. It sizes a packed batch's weights.
        max_seqlen_k: Likewise.
        dropout: The share of the weights to drop. It follows PyTorch's seed.
        deterministic: Makes the gradients repeat bit for bit. The output always does.
        splits: Into at most how many parts to cut each sequence's keys. None is automatic.
        batch_invariant: Makes a sequence's output independent of the rest of the batch, bit for
            bit.
        return_weights: Also returns the weights that multiply the values, after dropout:
            (batch, heads, len_q, len_k) in q's dtype. They are differentiable.
        out: Receives the output. It must not overlap an input, and the call has no gradient.
        return_max_scores: Also returns each row's largest logit of a visible key, after every
            rule, or -inf if there is none. It is shaped like the LSE, and has no gradient.

    Returns:
        The output, contiguous and shaped like `q` with the last dimension of `v`; or a tuple of
        the output, then the LSE, the largest scores and the weights, as asked for.
    """
    if max_seqlen_q is not None or max_seqlen_k is not None:
        _options.check_length_hints(max_seqlen_q, max_seqlen_k)
    options = _options.make_options(
        scale, window, chunk, causal, deterministic, softcap, dropout, splits, batch_invariant
    )
    operands = _operands.given(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_q=seqlens_q,
        seqlens_k=seqlens_k,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        bias=bias,
    )
    if q_scale is not None or k_scale is not None or v_scale is not None:
        operands.update(_operands.given(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale))
    if mask is not None:
        operands.update(_masks.operands_of(mask))

    if not return_weights and not return_max_scores:
        out, lse, _, _ = _routing.attend((q, k, v), operands, options, return_lse, None, out)
        return (out, lse) if return_lse else out

    lengths = None
    if return_weights and cu_seqlens_q is None:
        _operands.require_tensors({"q": q, "k": k})
        lengths = [*q.shape[1:2], *k.shape[1:2]]
    elif return_weights:
        lengths = [_longest("max_seqlen_q", max_seqlen_q), _longest("max_seqlen_k", max_seqlen_k)]
    if return_max_scores:
        options = _options.changed(options, max_scores=True)
    out, lse, weights, max_scores = _routing.attend(
        (q, k, v), operands, options, return_lse, lengths, out
    )
    if weights is not None:
        weights = after_dropout(weights, options.dropout)
    return tuple(
        x for x in (out, lse if return_lse else None, max_scores, weights) if x is not None
    )


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | MaskSummary | None = None,
    bias: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    page_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    leftpad: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    splits: int | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    tail_mask: Tensor | None = None,
    schedule: Schedule | None = None,
    q_rope: Tensor | None = None,
    total_seqlens: Tensor | None = None,
    key_stride: int = 1,
    key_offset: int = 0,
    indices: Tensor | None = None,
    block: int = 1,
) -> Any:
    """Appends `k` and `v` to a KV cache in place, and attends to it. It has no gradient.

    A sequence's keys are the slots from `leftpad` to `cache_seqlens` plus the number appended.
    Other slots may hold anything. Options that aren't listed here are those of `attention`.

    On an FP8 cache, `q` may be FP8 too. The output, `k` and `v` are then bfloat16, and `mask`,
    `bias` and `rotary_cos` are refused.

    Args:
        q: (batch, len_q, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`.
        k_cache: (rows, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim) with a page
            table. In q's dtype or FP8, with any strides. It is never copied.
        v_cache: Likewise, but its last dimension may differ. If it is a view of the first columns
            of `k_cache`, the two are read together and only `k` is appended.
        cache_seqlens: int32 (batch), or one integer for all: the slots in use before the append.
            It is left unchanged. An entry of -1 skips its sequence, whose output is then 0.
        k: (batch, len_new, kv_heads, dim), or packed like `q`: the keys to append.
        v: The values to append.
        k_scale: A number, or broadcasts to (batch, kv_heads). An FP8 cache holds the keys divided
            by it.
        v_scale: Likewise, for the values.
        page_table: int32 (rows, pages a row): the pages that make up each row.
        cache_rows: int32 (batch): each sequence's row of the cache, or of the page table.
        leftpad: int32 (batch): the unused slots before each sequence's first key.
        max_seqlen_q: With `cu_seqlens_q`, a hint: the most queries in one sequence. An integer
            may choose faster kernels, and a wrong one costs only time. A tensor is never read.
        rotary_cos: (positions, rotated dims / 2). Rotates `q` and `k`, from position
            `cache_seqlens`. Unless the call is causal or has a window, all queries take that one.
        rotary_sin: Likewise.
        rotary_interleaved: Pairs neighbouring columns, rather than the two halves.
        out: Receives the output.
        tail_mask: bool (batch or 1, len_q, len_q), where True keeps: a mask over each sequence's
            last len_q keys, such as a tree of guessed tokens. Earlier keys stay visible.
        schedule: What `foveate.schedule` made for this step and this kind of layer.
        q_rope: The queries' last columns, shaped like `q` but for their number. `q` then has only
            the first ones, and `dim` is the sum.
        total_seqlens: int32 (batch): each sequence's whole length, where this cache holds only some
            of its keys. Causality then puts query i at total - len_q + i, and the cache's key j at
            j * key_stride + key_offset. `merge` joins the results of all such caches.
        key_stride: With `total_seqlens`, the positions from one of the cache's keys to the next.
        key_offset: With `total_seqlens`, the position of the cache's first key.
        indices: Each query attends only to these of its sequence's keys, as in `sparse_attention`.
        block: With `indices`, the keys that an entry names.

    Returns:
        The output, or a tuple of the output and the LSE.
    """
    options = _options.make_options(
        scale,
        window,
        chunk,
        causal,
        False,
        softcap,
        0.0,
        splits,
        batch_invariant,
        rotary_interleaved,
        max_seqlen_q,
    )
    if total_seqlens is not None or key_stride != 1 or key_offset != 0:
        options = _options.with_shard(options, key_stride, key_offset)
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _cache.same_lengths(cache_seqlens, q, cu_seqlens_q)
    # Naming every operand would take a microsecond.
    operands = {"cache_seqlens": cache_seqlens}
    if cu_seqlens_q is not None:
        operands["cu_seqlens_q"] = cu_seqlens_q
    if page_table is not None:
        operands["page_table"] = page_table
    if not (cache_rows is leftpad is k is v is rotary_cos is rotary_sin is None):
        operands.update(_operands.given(cache_rows=cache_rows, leftpad=leftpad, k_new=k, v_new=v))
        operands.update(_operands.given(rotary_cos=rotary_cos, rotary_sin=rotary_sin))
    if not (q_scale is k_scale is v_scale is None):
        operands.update(_operands.given(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale))
    if not (alibi_slopes is sinks is bias is tail_mask is q_rope is total_seqlens is None):
        operands.update(_operands.given(alibi_slopes=alibi_slopes, sinks=sinks, bias=bias))
        operands.update(
            _operands.given(tail_mask=tail_mask, q_rope=q_rope, total_seqlens=total_seqlens)
        )
    if mask is not None:
        operands.update(_masks.operands_of(mask))
    inputs = (q, k_cache, v_cache)
    results: tuple[Tensor, Tensor | None]
    if indices is not None or block != 1:
        results = _sparse_cache.attend(inputs, indices, block, operands, options, schedule, out)
    elif schedule is None:
        results = _cache.attend(q, k_cache, v_cache, operands, options, return_lse, out)
    elif isinstance(schedule, Request):
        return _scheduled.fill(schedule, inputs, operands, options, return_lse, out)
    else:
        results = _scheduled.attend(schedule, inputs, operands, options, return_lse, out)
    return results if return_lse else results[0]


def after_dropout(weights: Tensor, rate: float) -> Tensor:
    """From the library's weights, in which those that it dropped are negated."""
    if rate and _eager.is_watched():  # A selective checkpoint may have kept the op's result.
        return weights.clamp_min(0) / (1 - rate)
    return weights.clamp_min_(0).div_(1 - rate) if rate else weights


def _longest(name: str, hint: int | Tensor | None) -> int:
    if hint is None:
        raise ValueError(f"{name} is None; a packed batch needs it for the shape of the weights")
    longest = _options.integer(name, hint)
    if longest < 0:
        raise ValueError(f"{name} is {longest}; expected at least the longest sequence's length")
    return longest

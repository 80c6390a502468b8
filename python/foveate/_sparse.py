"""Attention over each query's own list of keys, and the indexer that makes such lists."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveate._call import _eager, _operands, _options
from foveate._torch import _cache, _sparse_ops, _top_keys_ops


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    indices: Tensor,
    *,
    block: int = 1,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_mass: bool = False,
) -> Any:
    """Computes exact attention of each query over the keys that its list names, and reads no other.

    A negative entry and a key past the sequence's length are skipped, and a repeated entry counts
    each time. Options that aren't listed here are those of `attention`.

    Args:
        v: The values; or a number, if they are that many of the first columns of `k`. The view
            `k[..., :n]` means the same, but backward then sums two gradients where one would do.
        indices: int32 or int64, (batch, len_q, lists, keep), or (tokens_q, lists, keep) when
            packed. `lists` is 1, `kv_heads` or `heads`. The entries may come in any order.
        block: Entry n names keys n * block up to (n + 1) * block of the query's own sequence.
        causal: Also skips the listed keys after the query's position.
        return_mass: Also returns each entry's share of the weights, averaged over its list's heads:
            fp32, shaped like `indices`, and without a gradient.

    Returns:
        The output; or a tuple of the output, then the LSE, then the mass, as asked for.
    """
    options = _options.make_options(scale, None, None, causal, deterministic, softcap)
    block = _options.at_least_one("block", block)
    named: dict[str, Any] = {"q": q, "k": k, "indices": indices}
    if not isinstance(v, (int, Integral, torch.SymInt)):
        named["v"] = v
    named.update(_operands.given(sinks=sinks, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k))
    named.update(_operands.given(seqlens_q=seqlens_q, seqlens_k=seqlens_k))
    named = _prepared(named, ("q", "k", "v"))
    dim_v = (
        (v.size(-1) if v.dim() else 1) if isinstance(v, Tensor) else _options.at_least_one("v", v)
    )

    forward = _sparse_ops.forward if _is_plain_call(named) else _sparse_ops.forward_op
    out, lse, mass = forward(
        dim_v,
        bool(return_mass),
        *map(named.get, _sparse_ops.TENSORS),
        *(block, options.causal, options.scale, options.softcap, options.deterministic),
    )
    if return_mass:
        return (out, lse, mass) if return_lse else (out, mass)
    return (out, lse) if return_lse else out


def top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    keep: int,
    *,
    causal: bool = True,
    ratio: int = 1,
    block: int = 1,
    always: Sequence[int] = (0, 0),
    return_scores: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
    total_seqlens: Tensor | None = None,
    key_factors: Tensor | None = None,
    deterministic: bool = False,
) -> Any:
    """Scores every visible key for each query, and lists the best, in bounded memory.

    A key's score is the sum over the heads of weights * relu(q . k). Of equal scores the earlier
    key wins. Offsets and lengths are those of `attention`, or of `attention_with_cache`.

    Args:
        q: (batch, len_q, heads, dim), or (tokens_q, heads, dim) when packed.
        k: (batch, len_k, kv_heads, dim), packed, or a cache. It may be FP8, and then so may `q`.
        weights: Shaped like `q` without its last axis; each KV head then makes one list. With None,
            each head of `q` makes its own, by q . k.
        keep: The entries in a list.
        causal: A query sees only the keys up to its own position.
        ratio: Each key stands for this many tokens: a causal query at position p sees the first
            (p + 1) // ratio.
        block: Lists blocks of this many keys, each by the highest score of those that it sees.
        always: (first, last): this many of the first and last visible entries are always kept.
        return_scores: Also returns the entries' scores: fp32, -inf beside a -1, and differentiable.
        total_seqlens: int32 (batch): each sequence's tokens, of which the queries are the last. The
            default is the number nearest to len_q that makes len_k whole keys.
        key_factors: Shaped like `k` without its last axis. An FP8 key stands for its product with
            this.
        deterministic: Makes the scores' gradients repeat bit for bit.

    Returns:
        int32 (batch, len_q, lists, keep), or (tokens_q, lists, keep): ascending entries and then
        -1, as `sparse_attention` takes them. Or a tuple of those and the scores.
    """
    keep = _options.at_least_one("keep", keep)
    if keep > _options.LARGEST_INT32:
        raise ValueError(f"keep is {keep}; expected a number that fits int32")
    if not isinstance(always, Sequence) or len(always) != 2:
        raise TypeError(f"always is {always!r}; expected a pair (first, last)")
    options = (
        *(
            _options.at_least_one("block", block),
            bool(causal),
            _options.at_least_one("ratio", ratio),
        ),
        *(_options.integer("always", count) for count in always),
        bool(deterministic),
    )
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _cache.same_lengths(cache_seqlens, q, cu_seqlens_q)
    optional = _operands.given(
        weights=weights,
        key_factors=key_factors,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_q=seqlens_q,
        seqlens_k=seqlens_k,
        cache_seqlens=cache_seqlens,
        cache_rows=cache_rows,
        page_table=page_table,
        total_seqlens=total_seqlens,
    )
    named = _prepared({"q": q, "k": k, **optional}, ("q", "k"))
    if not return_scores:
        dual = forward_ad._current_level >= 0
        named = {name: x.detach() if dual or x.requires_grad else x for name, x in named.items()}
    elif k.dtype in _operands.FP8 or cache_seqlens is not None:
        _eager.refuse_derivatives(named, "scores over FP8 keys or a cache have no derivative")

    forward = _top_keys_ops.forward if _is_plain_call(named) else _top_keys_ops.forward_op
    scores, indices, _ = forward(
        keep, bool(return_scores), *map(named.get, _top_keys_ops.TENSORS), *options
    )
    return (indices, scores) if return_scores else indices


def _prepared(named: dict[str, Tensor], inputs: Sequence[str]) -> dict[str, Tensor]:
    """Autocast covers the `inputs`, but for FP8 and a cache. The library reads tables in fp32."""
    _operands.require_tensors(named)
    k = named["k"]
    changed: dict[str, Tensor] = {
        name: named[name].float()
        for name in ("sinks", "weights", "key_factors")
        if name in named and named[name].is_floating_point()
    }
    if torch._C._is_any_autocast_enabled():
        cached = "cache_seqlens" in named
        dtype = k.dtype if cached and k.element_size() > 1 else None
        for name in inputs:
            if name in named and named[name].element_size() > 1:
                changed[name] = _eager.autocast(named[name], dtype)
    return {**named, **changed}


def _is_plain_call(named: dict[str, Tensor]) -> bool:
    return _eager.is_direct(named.values()) and not _eager.needs_autograd(named.values())

"""The public attention function."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from foveate import _options, _routing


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
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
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
) -> Any:
    """Computes softmax(scale * q k^T) v exactly, in memory linear in the sequence length.

    Causal, window and chunk align the last query with the last key: query i stands at position
    i + len_k - len_q. A query that sees no key has output 0 and LSE -inf.

    Args:
        q: (batch, len_q, heads, dim), or (tokens_q, heads, dim) when packed.
        k: (batch, len_k, kv_heads, dim), or (tokens_k, kv_heads, dim). `kv_heads` divides `heads`.
        v: Like `k`, but its last dimension may differ.
        causal: Hides the keys after the query's position.
        scale: Multiplies the dot products. The default is dim ** -0.5.
        window: (left, right): how far before and after its position a query sees, inclusive.
            None or -1 leaves a side unbounded.
        chunk: A query sees only the keys in its own chunk of this many positions.
        return_lse: Also returns the natural log of each row's sum of exponentials, in fp32:
            (batch, heads, len_q), or (heads, tokens_q) when packed. It is differentiable.
        cu_seqlens_q: int32 (batch + 1): the row at which each packed sequence starts.
        cu_seqlens_k: Likewise, for the keys and values.
        seqlens_q: int32 (batch): the rows in use. The rest are never read, and give 0.
        seqlens_k: Likewise, for the keys and values.
        max_seqlen_q: A hint that doesn't affect the result.
        max_seqlen_k: Likewise.
        deterministic: Makes the gradients repeat bit for bit. The output always does.
        splits: Into how many parts to divide the keys: None or 1.
        batch_invariant: Makes a sequence's output independent of the rest of the batch, bit for
            bit. With unsplit keys it always is.

    Returns:
        The output, contiguous and shaped like `q` with the last dimension of `v`; or a tuple of
        the output and the LSE.

    Raises:
        NotImplementedError: For `softcap`, `alibi_slopes`, `sinks`, `mask`, `bias`, `q_scale`,
            `k_scale`, `v_scale`, `dropout`, `return_weights`, and `splits` above 1.
    """
    for name, value in (
        ("softcap", softcap),
        ("alibi_slopes", alibi_slopes),
        ("sinks", sinks),
        ("mask", mask),
        ("bias", bias),
        ("q_scale", q_scale),
        ("k_scale", k_scale),
        ("v_scale", v_scale),
    ):
        if value is not None:
            _options.unsupported(name)
    if return_weights:
        _options.unsupported("return_weights")
    if splits is not None and _options.positive_integer("splits", splits) > 1:
        _options.unsupported("splits above 1")
    if dropout != 0:
        _options.check_no_dropout("dropout", dropout)
    _options.check_length_hint("max_seqlen_q", max_seqlen_q)
    _options.check_length_hint("max_seqlen_k", max_seqlen_k)

    indices = _options.Indices(cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k)
    options = _options.make_options(scale, window, chunk, causal, deterministic)
    results = _routing.attend((q, k, v), indices, options, return_lse)
    return results if return_lse else results[0]

"""Release 2.5.7's private passes.

A forward pass gives the output, q, k, v, the output again, the LSE, `S_dmask` and `rng_state`; the
four in the middle would be padded to a multiple of 8 dimensions, which Foveate has no need of. A
backward pass gives `dq`, `dk`, `dv` and `softmax_d`.
"""

from collections.abc import Sequence

from torch import Tensor

from foveate.flash_attn import _passes as current
from foveate.flash_attn._shared import Length, window_bounds
from foveate.flash_attn.v2_5 import _padded_lse


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    rules = _rules(dropout_p, softmax_scale, causal, window_size, alibi_slopes)
    out, *others = current._flash_attn_forward(q, k, v, *rules, return_softmax)
    return out, q, k, v, out, *others


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: Tensor | None,
    return_softmax: bool,
    block_table: Tensor | None,
) -> tuple[Tensor, ...]:
    rules = _rules(dropout_p, softmax_scale, causal, window_size, alibi_slopes)
    settings = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rules
    out, lse, *others = current._flash_attn_varlen_forward(
        q, k, v, *settings, return_softmax, block_table
    )
    return out, q, k, v, out, _padded_lse.pad(lse, cu_seqlens_q, max_seqlen_q), *others


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> tuple[Tensor, ...]:
    dq, dk, dv = current.gradient_buffers((dq, dk, dv), (q, k, v))
    rules = _rules(dropout_p, softmax_scale, causal, window_size, alibi_slopes)
    softmax_d = current._flash_attn_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, *rules, deterministic, rng_state
    )
    return dq, dk, dv, softmax_d


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> tuple[Tensor, ...]:
    dq, dk, dv = current.gradient_buffers((dq, dk, dv), (q, k, v))
    rules = _rules(dropout_p, softmax_scale, causal, window_size, alibi_slopes)
    settings = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *rules
    lse = _padded_lse.unpad(softmax_lse, cu_seqlens_q, q.size(0))
    softmax_d = current._flash_attn_varlen_backward(
        dout, q, k, v, out, lse, dq, dk, dv, *settings, deterministic, rng_state
    )
    return dq, dk, dv, _padded_lse.pad(softmax_d, cu_seqlens_q, max_seqlen_q, fill=0.0)


def _rules(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: Tensor | None,
) -> tuple[float, float | None, bool, int, int, float, Tensor | None]:
    """In release 2.8.3's order, with its two bounds and its softcap."""
    left, right = window_bounds(window_size)
    return dropout_p, softmax_scale, causal, left, right, 0.0, alibi_slopes

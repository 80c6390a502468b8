"""Attention in which each query keeps its best-scoring keys."""

from typing import Any

from torch import Tensor

from foveate._call import _operands, _options
from foveate._torch import _routing


def dynamic_mask_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_scores: Tensor,
    *,
    keep: int,
    causal: bool = True,
    scale: float | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attends to the `keep` highest-scoring keys that each query can see, in linear time.

    The kept keys' scores are added to the logits, after the scale and the softcap. The query heads
    of a KV head share its selection. Options that aren't listed here are those of `attention`.

    Args:
        key_scores: (batch, kv_heads, len_k), or (kv_heads, tokens_k) when packed. They are ranked
            in fp32, and the later key wins a tie. A score of -inf hides its key, and a NaN ranks
            first. They get a gradient through the logits, and none through the selection.
        keep: The most keys that a query attends to.
        causal: Each query chooses among the keys up to its own position. Otherwise all choose
            among all keys.
        key_mask: bool (batch, len_k), indexed by position within the sequence. False leaves a key
            out of the ranking and the attention.

    Returns:
        The output, or a tuple of the output and the LSE.
    """
    _options.check_length_hints(max_seqlen_q, max_seqlen_k)
    _operands.require_tensors({"key_scores": key_scores})
    options = _options.make_options(scale, None, None, causal, deterministic, softcap)
    operands = _operands.given(
        key_scores=key_scores.float() if key_scores.is_floating_point() else key_scores,
        key_mask=key_mask,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqlens_q=seqlens_q,
        seqlens_k=seqlens_k,
    )
    options = _options.changed(options, keep=_options.at_least_one("keep", keep))
    out, lse, _, _ = _routing.attend((q, k, v), operands, options, return_lse)
    return (out, lse) if return_lse else out

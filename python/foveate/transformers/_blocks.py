"""Serves a mask that no rule expresses through FlexAttention, without building it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import masking_utils

from foveate import flex
from foveate.transformers._patterns import Place

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

# A smaller mask takes less time to build than its function takes to record in every layer.
FEWEST_SCORES = 1 << 20


def block_mask_of(
    mask_function: Callable[..., Any], place: Place, padding: Tensor | None
) -> "BlockMask | None":
    """None if the mask is small, or its function can't be recorded."""
    if place.len_q * place.len_k < FEWEST_SCORES or torch.__version__ < "2.6":
        return None
    padding = masking_utils.prepare_padding_mask(padding, place.len_k, place.kv_offset)

    def mask_mod(b: Any, _: Any, query: Any, key: Any) -> Any:
        key = key + place.kv_offset
        kept = mask_function(b, b.new_zeros(()), query + place.q_offset, key)
        return kept if padding is None else kept & padding[b, key]

    try:
        return flex.create_block_mask(
            mask_mod, place.batch, None, place.len_q, place.len_k, place.device
        )
    except (NotImplementedError, AttributeError, IndexError, TypeError, ValueError):
        # It may be written for whole tensors of indices. Any real fault shows when it gets those.
        return None


def attend(
    inputs: tuple[Tensor, Tensor, Tensor], blocks: "BlockMask", options: dict[str, Any]
) -> Any:
    """Takes and returns what `attention` does, but for sinks."""
    cap = options["softcap"]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    out, lse = flex.flex_attention(
        q,
        k,
        v,
        score_mod=(lambda score, *_: cap * torch.tanh(score / cap)) if cap else None,
        block_mask=blocks,
        scale=options["scale"],
        enable_gqa=True,
        return_lse=True,
        dropout=options["dropout"],
        deterministic=options["deterministic"],
    )
    out = out.transpose(1, 2).contiguous()
    return (out, lse) if options["return_lse"] else out

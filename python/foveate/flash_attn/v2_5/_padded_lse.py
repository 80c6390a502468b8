"""Release 2.5.7 has a packed batch's LSE as (batch, heads, max_seqlen), not (heads, tokens)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from foveate.flash_attn._shared import Length


def pad(lse: Tensor, cu_seqlens: Tensor, max_seqlen: Length, fill: float = math.inf) -> Tensor:
    """Places past a sequence's end hold `fill`, by default the mark of a row without keys."""
    spare = lse.size(1)
    tokens = cu_seqlens[:-1, None] + torch.arange(int(max_seqlen), device=lse.device)
    owned = (tokens >= 0) & (tokens < cu_seqlens[1:, None].clamp(max=spare))
    extended = functional.pad(lse, (0, 1), value=fill)
    return extended[:, torch.where(owned, tokens, spare)].transpose(0, 1).contiguous()


def unpad(lse: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    """Tokens that `lse` has no place for get NaN, so that a short `max_seqlen` shows."""
    spare = lse.size(2)
    tokens = torch.arange(count, device=lse.device)
    sequences = torch.searchsorted(cu_seqlens[1:-1].contiguous(), tokens, right=True)
    places = tokens - cu_seqlens[sequences]
    extended = functional.pad(lse, (0, 1), value=math.nan)
    return extended[sequences, :, places.clamp(-1, spare)].mT

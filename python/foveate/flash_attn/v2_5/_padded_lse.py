"""Release 2.5.7 has a packed batch's LSE as (batch, heads, max_seqlen), not (heads, tokens)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate._torch import _sharded
from foveate.flash_attn._shared import Length


def pad(lse: Tensor, cu_seqlens: Tensor, max_seqlen: Length, fill: float = math.inf) -> Tensor:
    """Places past a sequence's end hold `fill`, by default the mark of a row without keys."""
    if _sharded.is_sharded(lse):
        return _pad_own_heads(lse, cu_seqlens, max_seqlen, fill)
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


def _pad_own_heads(lse: Any, cu_seqlens: Any, max_seqlen: Length, fill: float) -> Tensor:
    """A packed batch is sharded only by its heads."""
    from torch.distributed.tensor import DTensor, Shard

    offsets = cu_seqlens.to_local() if _sharded.is_sharded(cu_seqlens) else cu_seqlens
    local = pad(lse.to_local(), offsets, max_seqlen, fill)
    placements = [Shard(1) if x.is_shard() else x for x in lse.placements]
    return DTensor.from_local(local, lse.device_mesh, placements, run_check=False)

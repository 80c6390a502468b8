"""Hands a layer's lists of keys to `sparse_attention`, less those that its mask hides."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from foveate._sparse import sparse_attention
from foveate.transformers._lists import KeyLists
from foveate.transformers._patterns import Pattern

_TILE_ROWS = 128
_MOST_EXTRA_READS = 4  # what sparing the mask is worth


def attend(
    inputs: tuple[Tensor, Tensor, Tensor],
    lists: KeyLists,
    pattern: Pattern,
    bias: Tensor | None,
    options: Mapping[str, Any],
) -> Any:
    """What `attention` would return with `narrow_mask`, or None if the call must go that way.

    Takes (batch, length, heads, dim). A `bias` will do if it only hides keys, as a mask would.
    """
    q, k, v = inputs
    groups = lists.entries.size(1)
    planes = [x for x in (pattern.mask, bias) if x is not None]
    if options["dropout"] or pattern.window or pattern.chunk or not _repays_gathering(lists, q, k):
        return None
    if (groups % k.size(2) and k.size(2) % groups) or any(
        x.dim() != 4 or x.size(1) != 1 for x in planes
    ):
        return None
    if bias is not None and (bias.requires_grad or is_tracing(bias)):
        return None

    entries, block = _without_repeats(lists.entries.to(q.device)), lists.block
    if pattern.mask is None and pattern.real is not None:
        planes.append(pattern.real[:, None, None])
    if planes:
        entries, block = _keys_of(entries, block, k.size(1)), 1
    for plane in planes:
        whole = plane.to(q.device).expand(*entries.shape[:3], k.size(1))
        seen = whole.gather(3, entries.clamp_min(0))
        if seen.is_floating_point():
            hidden = seen <= torch.finfo(seen.dtype).min
            if not (hidden | (seen == 0)).all():
                return None
            seen = ~hidden
        entries = entries.where(seen, -1)
    return sparse_attention(
        *(q, k, v, entries.transpose(1, 2)),
        block=block,
        causal=pattern.causal,
        seqlens_k=None if pattern.lengths is None else pattern.lengths.to(q.device),
        **{name: x for name, x in options.items() if name != "dropout"},
    )


def _repays_gathering(lists: KeyLists, q: Tensor, k: Tensor) -> bool:
    """A gathered key serves one query's group of heads, and a streamed one a whole tile of rows.

    Many queries with few heads to a key, as expanded latents have, read far less through a mask.
    """
    _, groups, len_q, keep = lists.entries.shape
    heads, len_k, kv_heads = q.size(2), k.size(1), k.size(2)
    gathered = len_q * max(groups, kv_heads) * keep * lists.block
    tiles = (len_q * heads // kv_heads + _TILE_ROWS - 1) // _TILE_ROWS
    return 0 < gathered <= _MOST_EXTRA_READS * kv_heads * tiles * len_k


def _without_repeats(entries: Tensor) -> Tensor:
    """The models' own masks count a repeated entry once."""
    entries = entries.sort().values
    repeats = torch.nn.functional.pad(entries[..., 1:] == entries[..., :-1], (1, 0))
    return entries.masked_fill(repeats, -1)


def _keys_of(entries: Tensor, block: int, len_k: int) -> Tensor:
    """The same lists in single keys, with -1 for any that doesn't exist."""
    keys = entries.clamp(-1, len_k).long()[..., None] * block + torch.arange(
        block, device=entries.device
    )
    return keys.where((keys >= 0) & (keys < len_k), -1).flatten(3)

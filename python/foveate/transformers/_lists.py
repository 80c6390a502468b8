"""Layers that give each query a list of keys, or of blocks of keys, which their indexer chose.

Whether a model also puts that choice in its mask varies by release, so the list is always applied.
"""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from foveate.transformers import _documents, _layers

COUNTS = "foveate_token_counts"  # the keyword by which a layer's own mask reaches the hook
# These keep their mask, and so their padding, from any attention but eager and SDPA.
_WITHHOLDING = ("MiniMaxM3VLAttention",)
# Indexers that choose padding unless it is all on this side. MiniMax's was mended with the counts.
_PADDED_SIDES = {"Kolibri1_1Indexer": "left"}
if not hasattr(masking_utils, "create_compression_mask"):
    _PADDED_SIDES["MiniMaxM3VLIndexer"] = "right"


@dataclasses.dataclass
class KeyLists:
    entries: Tensor  # (batch, groups, len_q, keep); each group serves adjacent heads
    block: int  # Entry n names this many keys, from slot n * block of its row.
    counts: Tensor | None = None  # (batch, slots + 1), as `create_compression_mask` makes them


def read_lists(layer: Any, query: Tensor, kwargs: Mapping[str, Any]) -> KeyLists | None:
    """`query` is (batch, heads, len_q, dim)."""
    tokens, blocks = kwargs.get("indices"), kwargs.get("block_indices")
    if tokens is None and blocks is None:
        return None
    owner = type(layer).__name__
    if tokens is not None and blocks is not None:
        raise ValueError(f"{owner} gives both indices and block_indices; expected one of them")
    if tokens is not None:
        _check(f"{owner}'s indices", tokens, query, grouped=False)
        return KeyLists(tokens[:, None], 1)
    _check(f"{owner}'s block_indices", blocks, query, grouped=True)
    block = getattr(getattr(layer, "indexer", None), "block_size", None)
    if not isinstance(block, int) or block < 1:
        raise NotImplementedError(
            f"{owner}'s block_indices come without a positive indexer.block_size, "
            "so Foveate can't tell which keys they name"
        )
    assert blocks is not None
    return KeyLists(blocks, block, kwargs.get(COUNTS))


def narrow_mask(mask: Tensor | None, lists: KeyLists, q: Tensor, k: Tensor) -> Tensor:
    """What a bool mask keeps of the listed keys. This is the step whose memory is quadratic.

    Takes (batch, length, heads, dim). Entries that name no key are skipped.
    """
    heads, len_k, kv_heads = q.size(2), k.size(1), k.size(2)
    count = (len_k + lists.block - 1) // lists.block
    entries = lists.entries.to(q.device, torch.int64)
    columns = entries.where((entries >= 0) & (entries < count), count)  # The last is a spare.
    chosen = entries.new_zeros((*entries.shape[:3], count + 1), dtype=torch.bool)
    chosen.scatter_(3, columns, True)
    listed = chosen[..., torch.arange(len_k, device=q.device) // lists.block]
    groups = listed.size(1)
    # `attention` takes a mask for each KV head as it is.
    mask_has_heads = mask is not None and mask.dim() > 2 and mask.size(-3) not in (1, groups)
    if groups > 1 and (groups != kv_heads or mask_has_heads):
        listed = listed.repeat_interleave(heads // groups, 1)
    return listed if mask is None else listed & mask


def refuse_misread_padding(classes: _layers.Classes, mask: Any) -> None:
    """With any attention, real tokens would then depend on what the padding holds."""
    if mask is None:
        return
    for name in _layers.names_among(classes, tuple(_PADDED_SIDES)):
        side = _PADDED_SIDES[name]
        for steps in _steps_of_padding(mask):
            _documents.refuse(
                (steps < 0 if side == "left" else steps > 0).any(),
                f"{name} would give Foveate padding as keys; pad only on the {side}",
            )


def _steps_of_padding(mask: Any, made: bool = False) -> list[Tensor]:
    """1 where a token follows padding, and -1 where padding follows a token.

    For a static cache, `generate` has already made the masks, perhaps one for each kind of layer.
    """
    if isinstance(mask, dict):
        return [steps for each in mask.values() for steps in _steps_of_padding(each, True)]
    if isinstance(mask, Tensor) and mask.dim() == 2:
        if made:  # It holds counts, as `pattern_of_counts` reads them.
            mask = mask.clamp_min(0).diff()
        return [mask.bool().int().diff()]
    pattern = getattr(mask, "pattern", None)
    if pattern is None or pattern.padding is None:
        return []
    steps = pattern.padding.int().diff()
    if pattern.lengths is None:
        return [steps]
    slots = torch.arange(1, steps.size(1) + 1, device=steps.device)
    return [steps * (slots < pattern.lengths[:, None])]


def expose_masks(model: type, implementation: str) -> None:
    """Makes the model's layers that would withhold their mask pass it as `COUNTS`.

    The model's call has the padding too, but layers that checkpointing runs again see no call.
    """
    for base in model.__mro__:
        for name in _WITHHOLDING:
            layer = getattr(sys.modules.get(base.__module__), "__dict__", {}).get(name)
            if layer is not None:
                _expose_mask(layer, implementation)


@functools.cache
def _expose_mask(layer: Any, implementation: str) -> None:
    """Not in `forward`: a layer that accelerate has already hooked would keep the old one."""
    original = layer.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation == implementation:
            mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
            if isinstance(mask, Tensor) and mask.dim() == 2:
                kwargs[COUNTS] = mask
        return original(self, *args, **kwargs)

    layer.__call__ = call


def _check(name: str, entries: Any, query: Tensor, grouped: bool) -> None:
    if not isinstance(entries, Tensor) or entries.dtype not in (torch.int32, torch.int64):
        kind = entries.dtype if isinstance(entries, Tensor) else type(entries).__name__
        raise TypeError(f"{name} are of type {kind}; expected a tensor of int32 or int64")
    batch, heads, len_q, _ = query.shape
    shape = tuple(entries.shape)
    if grouped:
        fits = len(shape) == 4 and shape[1] > 0 and heads % shape[1] == 0
    else:
        fits = len(shape) == 3
    if not fits or (shape[0], shape[-2]) != (batch, len_q):
        groups = f"a divisor of {heads} heads, " if grouped else ""
        raise ValueError(f"{name} have shape {shape}; expected ({batch}, {groups}{len_q}, any)")

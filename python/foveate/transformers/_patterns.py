"""What a model's mask means, in memory linear in the length."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_cuda_stream_capturing, is_tracing

from foveate import _operands
from foveate.transformers._formulas import Rules

_UNSEEN_PACKING = (
    "position_ids mark a packed batch, which a compiled model would treat as one sequence; "
    "pass cu_seq_lens_q and cu_seq_lens_k"
)


@dataclasses.dataclass
class Pattern:
    causal: bool = False
    window: tuple[int, int | None] | None = None
    chunk: int | None = None
    mask: Tensor | None = None  # bool, with four axes: padded keys, or a pattern without a rule
    ruled: bool = True  # `mask` holds no more than the padding
    filled: Tensor | None = None  # (batch): the keys up to the last query, if a cache has more
    ends: Tensor | None = None  # (batch): the keys up to the last that isn't padding
    right_padded: bool = False  # `ends` says all that `mask` does
    fresh: bool = False  # the queries are the first keys, with no cached ones before them
    offsets: Tensor | None = None  # of packed sequences, among all the batch's tokens
    unread_positions: bool = False  # position ids may yet show that the batch is packed

    def arguments(self, training: bool, device: torch.device) -> dict[str, Any]:
        """Keyword arguments of `attention`, other than a packed batch's."""
        mask, seqlens_q, seqlens_k = self.mask, None, self.filled
        if self.ends is not None:
            # Only in causal training does nothing read the padding's own results.
            skip_queries = training and self.causal and self.fresh
            if skip_queries or not (self.causal or self.window or self.chunk):
                seqlens_q, seqlens_k = self.ends if skip_queries else None, self.ends
                mask = None if self.right_padded else mask
        tensors = _operands.given(mask=mask, seqlens_q=seqlens_q, seqlens_k=seqlens_k)
        rules = {"causal": self.causal, "window": self.window, "chunk": self.chunk}
        return {**rules, **{name: x.to(device) for name, x in tensors.items()}}

    def read_positions(self, position_ids: Tensor | None, rows: tuple[int, int]) -> None:
        """Looks for the restarts that transformers ignores beside a cache, and in some models."""
        if not self.unread_positions or position_ids is None:
            return
        if position_ids.dim() != 2 or position_ids.size(1) != rows[1]:
            return
        starts = position_ids.expand(rows) == 0
        if is_tracing(position_ids):
            torch._assert_async(~starts[:, 1:].any(), _UNSEEN_PACKING)
            return
        self.unread_positions = False  # It waits for the GPU, so later layers don't.
        if starts[:, 1:].any():
            self.offsets = _offsets(starts)


def pattern_of(
    rules: Rules,
    shape: tuple[int, int, int],
    q_offset: int | Tensor,
    kv_offset: int,
    padding: Tensor | None,
    device: torch.device | str,
) -> Pattern | None:
    """None if it takes a whole mask.

    Args:
        shape: The batch, queries and keys.
        q_offset: The first query's position.
        kv_offset: The first key's.
        padding: (batch, positions), with False for padding.
    """
    batch, len_q, len_k = shape
    pattern = Pattern(rules.causal, rules.window)
    pattern.fresh = not isinstance(q_offset, Tensor) and q_offset == 0 and kv_offset == 0
    filled = q_offset + len_q - kv_offset
    if isinstance(filled, Tensor) or filled != len_k:
        if rules.causal and (isinstance(filled, Tensor) or 0 <= filled < len_k):
            pattern.filled = torch.zeros(batch, dtype=torch.int32, device=device).add_(filled)
        elif rules.causal or rules.window or rules.chunk:
            return None

    if rules.chunk is not None and kv_offset + len_k > rules.chunk:
        assert rules.chunk_starts is not None
        shifted = padding is not None and (is_tracing(padding) or rules.chunk_starts.any())
        if shifted or kv_offset % rules.chunk != 0:
            return None
        pattern.chunk = rules.chunk

    if rules.segments is not None:
        captured = not torch.compiler.is_compiling() and is_cuda_stream_capturing()
        if captured or padding is not None or not pattern.fresh or len_q != len_k:
            return None
        pattern.offsets = _offsets(rules.segments != rules.segments.roll(1, -1))
        return pattern

    if padding is not None:
        _add_padding(pattern, padding[:, kv_offset : kv_offset + len_k], len_k)
    elif pattern.causal and pattern.fresh and len_q == len_k:
        pattern.unread_positions = True
    return pattern


def _add_padding(pattern: Pattern, real: Tensor, len_k: int) -> None:
    """Outside compilers and graphs this waits for the GPU, once for all layers."""
    real = torch.nn.functional.pad(real, (0, len_k - real.size(1)))  # A static cache is longer.
    if real.numel() == 0:
        return
    counts = torch.arange(1, len_k + 1, dtype=torch.int32, device=real.device)
    ends = (counts * real).amax(1)
    if pattern.filled is not None:
        real = real & (counts <= pattern.filled[:, None])
        ends = ends.minimum(pattern.filled)
    if not is_tracing(real):
        total = real.sum(1)
        wanted = len_k if pattern.filled is None else pattern.filled
        facts = torch.stack(((total == wanted).all(), (total == ends).all()))
        unpadded, pattern.right_padded = facts.tolist()
        if unpadded:
            return
    pattern.mask, pattern.ends = real[:, None, None], ends


def _offsets(starts: Tensor) -> Tensor:
    """Takes (batch, length), true at each sequence's first token other than a row's first."""
    flat = torch.nn.functional.pad(starts[:, 1:], (1, 0), value=True).flatten()
    return torch.nn.functional.pad(flat, (0, 1), value=True).nonzero()[:, 0].int()

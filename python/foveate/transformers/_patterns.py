"""What a model's mask means, in memory linear in the length."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from foveate._call import _operands
from foveate.transformers import _documents
from foveate.transformers._calls import Call
from foveate.transformers._documents import Documents, Marks
from foveate.transformers._formulas import Rules

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


@dataclasses.dataclass
class Place:
    """The queries and keys that a mask is for."""

    batch: int
    len_q: int
    len_k: int
    q_offset: int | Tensor  # the first query's position
    kv_offset: int  # the first key's
    device: torch.device | str


@dataclasses.dataclass
class Pattern:
    causal: bool = False
    window: tuple[int, int | None] | None = None
    chunk: int | None = None
    ruled: bool = True  # the rules and the padding say everything, and there is no `mask`
    mask: Tensor | None = None  # bool, with four axes
    blocks: "BlockMask | None" = None  # in place of `mask`, which `build` makes when it must
    build: Callable[[], Tensor] | None = None
    real: Tensor | None = None  # (batch, len_k), with False for padding, unless lengths say as much
    lengths: Tensor | None = None  # (batch): the keys that may be read
    padding: Tensor | None = None  # like `real`, whatever the lengths say
    fresh: bool = True  # the queries are the first keys, with no cached ones before them
    documents: Documents | None = None
    positions_read: bool = False  # a layer needn't look for documents in its position ids
    weights: bool = False  # the model was asked for them

    def hides_nothing(self) -> bool:
        parts = (self.window, self.chunk, self.mask, self.padding, self.lengths, self.documents)
        return not self.causal and self.blocks is None and all(x is None for x in parts)

    def arguments(self, device: torch.device) -> dict[str, Any]:
        """Keyword arguments of `attention`, for a batch that isn't packed."""
        mask = self.mask
        if mask is None and self.real is not None:
            mask = self.real[:, None, None]
        tensors = _operands.given(mask=mask, seqlens_k=self.lengths)
        return {**self.rules(), **{name: x.to(device) for name, x in tensors.items()}}

    def rules(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window, "chunk": self.chunk}

    def without_padding(self, keys: Tensor) -> Tensor:
        """Zeros the padding that kernels read: its weight is 0, but 0 times NaN is NaN."""
        if self.real is None:
            return keys
        return torch.where(self.real.to(keys.device)[:, :, None, None], keys, 0)

    def can_divide(self, marks: Marks, batch: int, len_q: int, len_k: int) -> bool:
        """Whether the marks are of these queries, and the keys are the same tokens."""
        aligned = len_k == len_q or (self.causal and len_k > len_q)
        return self.fresh and aligned and marks.fit(batch, len_q)

    def find_documents(
        self, marks: Marks, batch: int, len_q: int, device: torch.device | str
    ) -> Documents | None:
        real = None if self.padding is None else self.padding[:, :len_q].to(device)
        return _documents.documents_of(marks, batch, len_q, real, device)


def pattern_of(
    rules: Rules | None, place: Place, padding: Tensor | None, call: Call | None
) -> Pattern:
    """If the result isn't `ruled`, it lacks only its `mask`.

    Args:
        padding: (batch, positions), with False for padding.
    """
    fresh = not isinstance(place.q_offset, Tensor) and place.q_offset == 0 and place.kv_offset == 0
    pattern = Pattern(fresh=fresh)
    if rules is None or not _add_rules(pattern, rules, place):
        pattern = Pattern(fresh=fresh, ruled=False)
    if padding is not None:
        _add_padding(pattern, padding[:, place.kv_offset : place.kv_offset + place.len_k], place)

    segments = rules.segments if rules is not None and pattern.ruled else None
    marks = Marks() if call is None else call.marks_for(place.len_q)
    divisible = pattern.can_divide(marks, place.batch, place.len_q, place.len_k)
    if segments is not None and marks.offsets_q is None:
        pattern.documents = _from_segments(segments, call)
    elif divisible:
        pattern.documents = pattern.find_documents(marks, place.batch, place.len_q, place.device)
    if call is not None:
        pattern.positions_read, pattern.weights = True, call.weights
        call.kept_apart = call.kept_apart or divisible

    if pattern.chunk is not None and pattern.documents is None and padding is not None:
        assert rules is not None and rules.chunk_starts is not None
        if is_tracing(padding) or rules.chunk_starts.any():
            pattern.ruled, pattern.chunk = False, None  # Left padding moves the chunks.
    return pattern


def pattern_of_counts(counts: Tensor, len_k: int) -> Pattern:
    """Causal attention, from a (batch, slots + 1) running count of the tokens that aren't padding.

    The counts end at the last query. They start below 0 by as many slots as a cache has unused.
    """
    unused, slots = -counts[:, :1], counts.size(1) - 1
    rises = torch.nn.functional.pad(counts.diff() > 0, (0, 1))
    real = rises.gather(1, (torch.arange(len_k, device=counts.device) + unused).clamp_max(slots))
    lengths = (slots - unused[:, 0]).int()
    return Pattern(True, real=real, lengths=lengths, padding=real, fresh=False, positions_read=True)


def _add_rules(pattern: Pattern, rules: Rules, place: Place) -> bool:
    """False if they would place the queries elsewhere than the model does."""
    pattern.causal, pattern.window = rules.causal, rules.window
    filled = place.q_offset + place.len_q - place.kv_offset
    if isinstance(filled, Tensor) or filled != place.len_k:
        if rules.causal and (isinstance(filled, Tensor) or 0 <= filled < place.len_k):
            zeros = torch.zeros(place.batch, dtype=torch.int32, device=place.device)
            pattern.lengths = zeros.add_(filled)  # A static cache has more slots than keys.
        elif rules.causal or rules.window or rules.chunk:
            return False
    if rules.chunk is not None and place.kv_offset + place.len_k > rules.chunk:
        pattern.chunk = rules.chunk
        if place.kv_offset % rules.chunk != 0:
            return False
    return rules.segments is None or (pattern.fresh and place.len_q == place.len_k)


def _add_padding(pattern: Pattern, real: Tensor, place: Place) -> None:
    """Outside compilers and graphs this waits for the GPU, once for all layers."""
    len_k, filled = place.len_k, pattern.lengths
    real = torch.nn.functional.pad(real.bool(), (0, len_k - real.size(1)))  # for a static cache
    if real.numel() == 0:
        return
    counts = torch.arange(1, len_k + 1, dtype=torch.int32, device=real.device)
    if filled is not None:
        real = real & (counts <= filled[:, None])
    ends, right_padded = (counts * real).amax(1), False
    if not is_tracing(real):
        total = real.sum(1)
        wanted = len_k if filled is None else filled
        facts = torch.stack(((total == wanted).all(), (total == ends).all()))
        unpadded, right_padded = facts.tolist()
        if unpadded:
            return
    pattern.real = pattern.padding = real
    # Shorter keys would move the queries, which matters to every rule.
    if pattern.ruled and not (pattern.causal or pattern.window or pattern.chunk):
        pattern.lengths, pattern.real = ends, None if right_padded else real


def _from_segments(segments: Tensor, call: Call | None) -> Documents | None:
    """While it is traced, transformers gives segments whether or not there are several."""
    changes = segments[:, 1:] != segments[:, :-1]
    if call is not None and call.marks.positions is None and is_tracing(segments):
        message = "the model's own positions divide a row, which a graph can't follow; "
        _documents.refuse(changes.any(), message + "pass position_ids or an attention_mask")
        return None
    return _documents.from_starts(torch.nn.functional.pad(changes, (1, 0), value=True))

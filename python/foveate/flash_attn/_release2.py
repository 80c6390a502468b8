"""Runs FlashAttention-2's forward pass, and gives its results in FlashAttention-2's form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveate._call._operands import Operands, require_tensors
from foveate._call._options import Options, changed, query_hint
from foveate._torch import _routing
from foveate.flash_attn import _shared
from foveate.flash_attn._shared import Length

_S_DMASK_ROUNDING = 128


def attend(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    return_attn_probs: bool,
    max_seqlens: tuple[Length, Length] | None = None,
) -> Any:
    """Gives the output, or a tuple of it, the LSE and `S_dmask`. `max_seqlens` if packed."""
    if not return_attn_probs:
        return run(sources, operands, options, False, None, max_seqlens)[0]
    return attend_in_full(sources, operands, options, True, max_seqlens)


def attend_in_full(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_s_dmask: bool,
    max_seqlens: tuple[Length, Length] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, the LSE and `S_dmask`, which is empty unless wanted under dropout."""
    lengths = None
    if want_s_dmask and options.dropout > 0:
        require_tensors({"q": sources[0], "k": sources[-1]})
        len_q, len_k = max_seqlens or (sources[0].size(1), sources[-1].size(1))
        lengths = int(len_q), int(len_k)
    out, lse, weights = run(sources, operands, options, True, lengths, max_seqlens)
    assert lse is not None
    # A jagged `out` has no `new_empty`.
    empty = torch.empty(0, dtype=out.dtype, device=out.device)
    return out, flip_empty_rows(lse), empty if weights is None else _s_dmask(weights)


def flip_empty_rows(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row without keys by +inf, and Foveate by -inf."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def run(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: tuple[int, int] | None,
    max_seqlens: tuple[Length, Length] | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`_routing.attend`, which here also takes pages, and then gives no weights."""
    if "page_table" not in operands:
        return _routing.attend(sources, operands, options, want_lse, weights_lengths)[:3]

    if max_seqlens is not None:
        options = changed(options, max_seqlen_q=query_hint(max_seqlens[0]))
    operands = dict(operands)
    lengths = _shared.pop_paged_lengths(operands, options)
    q, k, v = sources
    out, lse = _shared.attend_to_cache(q, k, v, lengths, operands, options, want_lse)
    out, lse = _shared.without_backward("a block_table", [*sources, *operands.values()], out, lse)
    return out, lse, None


def _s_dmask(weights: Tensor) -> Tensor:
    """Scales each row so that its largest weight is 1, and rounds both lengths up."""
    len_q, len_k = weights.shape[-2:]
    margins = (0, -len_k % _S_DMASK_ROUNDING, 0, -len_q % _S_DMASK_ROUNDING)
    padded = functional.pad(weights.detach(), margins)
    if len_k == 0:
        return padded
    peaks = padded.abs().amax(-1, keepdim=True)
    return padded / peaks.masked_fill(peaks == 0, 1)

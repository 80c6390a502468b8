"""Runs FlashAttention-2's forward pass, and gives its results in FlashAttention-2's form."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from foveate import _routing
from foveate._operands import Operands
from foveate._options import Options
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
        return _run(sources, operands, options, False, None)[0]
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
        len_q, len_k = max_seqlens or (sources[0].size(1), sources[-1].size(1))
        lengths = int(len_q), int(len_k)
    out, lse, weights = _run(sources, operands, options, True, lengths)
    assert lse is not None
    return out, flip_empty_rows(lse), out.new_empty(0) if weights is None else _s_dmask(weights)


def flip_empty_rows(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row without keys by +inf, and Foveate by -inf."""
    return lse.nan_to_num(nan=math.nan, posinf=math.inf, neginf=math.inf)


def _run(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: tuple[int, int] | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if "page_table" not in operands:
        return _routing.attend(sources, operands, options, want_lse, weights_lengths)

    if options.dropout > 0:
        raise ValueError(f"dropout_p is {options.dropout}; expected 0 with a block_table")
    # With pages, the key offsets say only how long each sequence is.
    operands = dict(operands)
    offsets = operands.pop("cu_seqlens_k", None)
    lengths = operands.pop("seqlens_k", None)
    if lengths is None:
        if not isinstance(offsets, Tensor):
            raise TypeError(f"cu_seqlens_k is {offsets!r}; expected a torch.Tensor")
        lengths = offsets.diff()
    q, k, v = sources
    out, lse = _shared.attend_to_cache(q, k, v, lengths, operands, options, want_lse)
    if torch.is_grad_enabled() and any(x.requires_grad for x in sources):
        out = _WithoutBackward.apply(out, q, k, v)  # type: ignore[no-untyped-call]
    return out, lse, None


class _WithoutBackward(torch.autograd.Function):
    """Raises in the backward pass, where silence would train on a wrong gradient of 0."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError("attention with a block_table has no backward pass")


def _s_dmask(weights: Tensor) -> Tensor:
    """Scales each row so that its largest weight is 1, and rounds both lengths up."""
    len_q, len_k = weights.shape[-2:]
    margins = (0, -len_k % _S_DMASK_ROUNDING, 0, -len_q % _S_DMASK_ROUNDING)
    padded = functional.pad(weights.detach(), margins)
    if len_k == 0:
        return padded
    peaks = padded.abs().amax(-1, keepdim=True)
    return padded / peaks.masked_fill(peaks == 0, 1)

"""Moves tokens between a padded batch and the packed form that the varlen functions take.

Plain PyTorch, and differentiable. Unpadding waits for the GPU, as its results' sizes depend on
the mask.
"""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """A tensor of `first_axis_dim` rows that has `values` at `indices`, and 0 elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` at `indices`, and all of it."""
    return index_first_axis(input, indices), input


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, length, ...) that a (batch, length) mask marks.

    `unused_mask` marks more tokens to keep, which don't count as used.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, the longest sequence's
        length, and each sequence's used length.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input` without its last result, for rows that hold several sequences each.

    A row of the (batch, length) mask lists the lengths of that row's sequences, followed by zeros.
    """
    lengths = attention_mask_in_length
    columns = torch.arange(lengths.size(-1), device=lengths.device)
    return _pack(hidden_states, columns < lengths.sum(-1, keepdim=True), lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, giving (batch, seqlen, ...) with 0 in the padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *padded.shape[1:])


def _pack(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != states.shape[:2]:
        raise ValueError(
            f"the mask has shape {tuple(kept.shape)}; expected the batch and length of "
            f"hidden_states, {tuple(states.shape[:2])}"
        )
    indices = kept.flatten().nonzero().flatten()
    lengths = functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(states.flatten(0, 1), indices), indices, offsets, int(lengths.max())

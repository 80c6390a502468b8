"""Runs the samples of a `vmap` in one call, as more sequences or as more heads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate._call import _axes
from foveate._call._axes import Axes
from foveate._call._operands import Operands

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k")
_ANY_LAYOUT = ("q", "k", "v", "dq", "dk", "dv", "dout", "mask", "bias", "dbias")

# Gives each result under the name of a tensor that has its axes.
Run = Callable[[Operands], Operands]


class Samples(NamedTuple):
    size: int
    tensors: Operands  # The mapped ones have the samples on their first axis.
    mapped: Sequence[str]
    wanted: Sequence[str] = ()  # learned operands, of which each sample gets its own gradient

    def shape(self, name: str) -> Sequence[int]:
        """In one sample."""
        return self.tensors[name].shape[1 if name in self.mapped else 0 :]

    def stacked(self, name: str) -> Tensor:
        return self.tensors[name].expand(self.size, *self.shape(name))


def run_all(run: Run, samples: Samples) -> Operands:
    """Returns the results, with the samples on their first axis."""
    tensors, mapped = samples.tensors, samples.mapped
    table = _axes.PACKED if "cu_seqlens_q" in tensors else _axes.DENSE
    drops = "dropout_state" in tensors
    # A sink belongs to a head. Dropout's bits follow the fold, so both passes must choose alike.
    by_heads = "sinks" in tensors and (
        drops or not {"sinks", "dsinks"}.isdisjoint((*mapped, *samples.wanted))
    )
    if (
        samples.size == 0
        or (drops and "dropout_state" not in mapped)  # No two heads of a call get the same bits.
        or (by_heads and any(name in mapped for name in _LENGTHS))
        or not _is_well_formed(samples, table)  # The library then explains one sample's fault.
    ):
        return _run_each(run, samples)

    folded = {
        name: _fold(samples, name, table[name], by_heads)
        for name in tensors
        if name != "mask_summary"
    }
    if "mask_summary" in tensors and folded["mask"] is tensors["mask"]:
        folded["mask_summary"] = tensors["mask_summary"]
    if drops:
        folded["dropout_state"] = tensors["dropout_state"][0]
    if table is _axes.PACKED and not by_heads:
        folded |= _joined_offsets(samples, "q") | _joined_offsets(samples, "k")
    try:
        results = run(folded)
    except ValueError:
        _run_each(run, samples)  # Its error has the caller's sizes and offsets.
        raise
    return {name: _unfold(samples, name, x, table[name], by_heads) for name, x in results.items()}


def _is_well_formed(samples: Samples, table: dict[str, Axes]) -> bool:
    if any(len(samples.shape(name)) != table[name].rank for name in samples.tensors):
        return False
    if table is _axes.DENSE:
        return "cu_seqlens_k" not in samples.tensors
    count = samples.shape("cu_seqlens_q")[0]
    return "cu_seqlens_k" in samples.tensors and all(
        samples.shape(name)[0] == (count if name.startswith("cu_") else count - 1)
        and samples.tensors[name].dtype == torch.int32
        and count > 1
        for name in _LENGTHS
        if name in samples.tensors
    )


def _run_each(run: Run, samples: Samples) -> Operands:
    def sample(name: str, index: int) -> Tensor:
        tensor = samples.tensors[name]
        if name not in samples.mapped:
            return tensor
        # With no samples, one of zeros still gives the results' shapes.
        return tensor[index] if samples.size else tensor.new_zeros(samples.shape(name))

    results = [
        run({name: sample(name, index) for name in samples.tensors})
        for index in range(max(samples.size, 1))
    ]
    return {name: torch.stack([x[name] for x in results])[: samples.size] for name in results[0]}


def _fold(samples: Samples, name: str, axes: Axes, by_heads: bool) -> Tensor:
    axis, shares = (axes.heads, axes.shares_heads) if by_heads else (axes.batch, axes.shares_batch)
    if axis is None:
        return samples.tensors[name]
    shape = [*samples.shape(name)]
    if shares and shape[axis] == 1:
        if name not in samples.mapped and name not in samples.wanted:
            return samples.tensors[name]
        shape[axis] = samples.shape("k")[-2] if by_heads else _count_sequences(samples)
    stacked = samples.tensors[name].expand(samples.size, *shape)
    folded = stacked.movedim(0, axis).flatten(axis, axis + 1)
    return folded if name in _ANY_LAYOUT and name not in samples.wanted else folded.contiguous()


def _unfold(samples: Samples, name: str, result: Tensor, axes: Axes, by_heads: bool) -> Tensor:
    axis = axes.heads if by_heads else axes.batch
    assert axis is not None
    result = result.unflatten(axis, (samples.size, result.size(axis) // samples.size))
    result = result.movedim(axis, 0)
    if name in samples.wanted and result.size(axis + 1) != samples.shape(name)[axis]:
        return result.sum(axis + 1, keepdim=True)
    return result


def _count_sequences(samples: Samples) -> int:
    if "cu_seqlens_q" in samples.tensors:
        return samples.shape("cu_seqlens_q")[0] - 1
    return samples.shape("q")[0]


def _joined_offsets(samples: Samples, side: str) -> Operands:
    """Each sample's tokens follow the last one's. Lengths keep the rows between them unused."""
    offsets, tokens = samples.stacked(f"cu_seqlens_{side}"), samples.shape(side)[0]
    lengths = spans = offsets.diff()
    if f"seqlens_{side}" in samples.tensors:
        lengths = samples.stacked(f"seqlens_{side}")
    # What is bad index data in one sample must stay so, and not reach into its neighbour.
    inside = (offsets[:, :-1] >= 0) & (offsets[:, 1:] <= tokens) & (lengths <= spans)
    shifts = torch.arange(samples.size, dtype=torch.int32, device=offsets.device) * tokens
    offsets = offsets + shifts[:, None]
    return {
        f"cu_seqlens_{side}": torch.cat([offsets[:, :-1].flatten(), offsets[-1, -1:]]),
        f"seqlens_{side}": torch.where(inside, lengths, -1).flatten(),
    }

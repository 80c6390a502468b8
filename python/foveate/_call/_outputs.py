"""A tensor that the caller gives as `out`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from foveate import _native
from foveate._call import _eager


def refuse_derivatives(out: Tensor, inputs: Mapping[str, Tensor]) -> None:
    _eager.refuse_derivatives({**inputs, "out": out}, "a call with out= has no derivative")


def check_apart(out: Tensor, inputs: Mapping[str, Tensor]) -> None:
    """The library notices only a shared first address."""
    if _native.lie_apart(out, inputs.values()):
        return
    for name, tensor in inputs.items():
        if torch._C._is_alias_of(out, tensor) and _may_overlap(out, tensor):  # type: ignore[attr-defined]
            raise ValueError(f"out shares its memory with {name}; expected a tensor of its own")


def copy_into(out: Tensor, result: Tensor) -> Tensor:
    """For a route that can't write in place. `copy_` alone would broadcast and convert."""
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}; expected {result.dtype}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out has shape {tuple(out.shape)} on {out.device}; expected {tuple(result.shape)} on "
            f"{result.device}"
        )
    return out.copy_(result)


def mark_changed(out: Tensor) -> None:
    """So that autograd refuses to use what an earlier op saved in this memory."""
    if not out.is_inference():  # PyTorch 2.4 refuses those
        torch.autograd.graph.increment_version(out)


def _may_overlap(first: Tensor, second: Tensor) -> bool:
    """False if one ends before the other, or if they take turns, as a buffer's columns do."""
    if first.numel() == 0 or second.numel() == 0:
        return False
    steps = {step for x in (first, second) for _, step in _axes(x) if step > 0}
    distance = second.data_ptr() - first.data_ptr()
    # No two addresses lie as far apart as the last period, so it compares the whole ranges.
    return not any(
        _width(first, period) <= distance % period <= period - _width(second, period)
        for period in (*steps, 1 << 65)
    )


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Each axis's size, and its stride in bytes."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, step * tensor.element_size()) for size, step in axes]


def _width(tensor: Tensor, period: int) -> int:
    """The bytes from the tensor's start that hold all its addresses, taken modulo `period`."""
    return tensor.element_size() + sum((size - 1) * (step % period) for size, step in _axes(tensor))

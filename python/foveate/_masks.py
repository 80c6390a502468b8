"""A mask's summary, built once for many calls."""

import torch
from torch import Tensor

from foveate import _eager, _launch, _native, _operands, _schema
from foveate._operands import Operands


class MaskSummary:
    """A boolean mask with a record of its empty and full tiles. `summarize_mask` makes one."""

    def __init__(self, mask: Tensor, summary: Tensor | None) -> None:
        self._mask = mask
        self._summary = summary
        self._mask_version = _version_of(mask)


def summarize_mask(mask: Tensor) -> MaskSummary:
    """Does once the work that each call with this mask would repeat, in both passes.

    Args:
        mask: Any boolean mask that `attention` takes. It must not change afterwards.

    Returns:
        An object to pass as `mask`, on the same device. It refers to the mask.
    """
    _operands.require_tensors({"mask": mask})
    if mask.dim() > _operands.PLANE_RANK:
        raise ValueError(
            f"mask has {mask.dim()} dimensions; expected at most {_operands.PLANE_RANK}"
        )
    plane = _operands.as_plane(mask)
    if _eager.is_direct([mask]):
        return MaskSummary(mask, _summarize(plane, _blank_summary(plane)))
    # Only the library knows a summary's size, so under dynamic shapes each call makes its own.
    return MaskSummary(mask, summarize_op(plane) if _has_static_shape(plane) else None)


def _has_static_shape(tensor: Tensor) -> bool:
    from torch.fx.experimental import symbolic_shapes  # slow to import

    is_static = getattr(symbolic_shapes, "has_static_value", lambda size: isinstance(size, int))
    return all(is_static(size) for size in tensor.shape)


def operands_of(mask: Tensor | MaskSummary) -> Operands:
    if not isinstance(mask, MaskSummary):
        return {"mask": mask}
    versions = (mask._mask_version, _version_of(mask._mask))
    if None not in versions and versions[0] != versions[1]:
        raise ValueError("mask was changed in place after summarize_mask; summarize it again")
    return _operands.given(mask=mask._mask, mask_summary=mask._summary)


def _version_of(mask: Tensor) -> int | None:
    """PyTorch's count of the tensor's changes, where it can be had."""
    return None if torch.compiler.is_compiling() or mask.is_inference() else int(mask._version)


def _summarize(mask: Tensor, summary: Tensor) -> Tensor:
    _native.summarize_mask(mask, summary, *_launch.place_of("mask", mask))
    return summary


def _blank_summary(mask: Tensor) -> Tensor:
    words = _native.mask_summary_words([int(size) for size in mask.shape])
    return mask.new_empty(words, dtype=torch.int32)


summarize_op = _schema.register(
    "_summarize_mask",
    "(Tensor mask) -> Tensor",
    # An op's result must repeat, down to the padding that the library leaves alone.
    lambda mask: _summarize(mask, _blank_summary(mask).zero_()),
    _blank_summary,
)

"""Joins attention over disjoint sets of keys."""

from collections.abc import Sequence

from torch import Tensor

from foveate._call import _eager, _operands, _outputs
from foveate._torch import _merge_ops


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Turns the results of attention over disjoint sets of keys into the result over all of them.

    It is differentiable. A row of a part that saw no key counts for nothing. Give `sinks` to one
    part only.

    Args:
        outs: Each part's output, dense or packed; or one tensor that stacks them on its first axis.
        lses: Each part's LSE, likewise.
        out: Receives the output, in a dtype of its own if need be. It must not overlap a part, and
            the call has no gradient.

    Returns:
        The output, in the dtype of the parts, and the LSE.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"lses has {len(lses)} parts; expected {len(outs)} to match outs")
    if out is not None:
        return out, _merge_into(out, outs, lses)
    tensors = (*outs, *lses)
    direct = _eager.is_direct(tensors) and not _eager.needs_autograd(tensors)
    _eager.refuse_compiled_duals((*outs, *lses))
    forward = _merge_ops.forward if direct else _merge_ops.forward_op
    results: tuple[Tensor, Tensor] = forward(outs, lses)
    return results


def _merge_into(out: Tensor, outs: list[Tensor], lses: list[Tensor]) -> Tensor:
    tensors = (out, *outs, *lses)
    if _eager.is_direct(tensors) and not _eager.needs_autograd(tensors):
        return _merge_ops.forward_into(out, outs, lses)
    _operands.require_tensors({"out": out})
    parts = _merge_ops.named("outs", outs) | _merge_ops.named("lses", lses)
    _outputs.refuse_derivatives(out, parts)
    if _eager.is_transformed():
        merged, lse = merge(outs, lses)
        _outputs.copy_into(out, merged.to(out.dtype) if out.is_floating_point() else merged)
    else:
        lse = _merge_ops.into_op(out, outs, lses)
    return lse


def _parts(name: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(parts, Tensor) and parts.dim() > 0:
        parts = parts.unbind()
    if not isinstance(parts, Sequence):
        raise TypeError(f"{name} is {parts!r}; expected a sequence of tensors, or a stack of them")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty; expected at least one part")
    _operands.require_tensors(_merge_ops.named(name, parts))
    return list(parts)

"""Sends a call straight to the library, or through the registered ops when PyTorch must see it.

The dispatcher alone takes about as long as a small call, so plain eager calls go around it.

A call's `sources` are (q, k, v), (q, kv) or (qkv,). The last two are stacked along the axis
before the heads, and their gradients are written in place in the same form.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveate import _launch, _ops
from foveate._options import Indices, Options

_STACK_AXIS = -3
_SOURCE_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def attend(
    sources: Sequence[Tensor], indices: Indices, options: Options, want_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the LSE at least if it is wanted."""
    direct = not _is_intercepted() and _are_plain(sources) and _are_plain(indices, optional=True)
    if not direct:
        _require_tensors(sources, indices)
    if torch._C._is_any_autocast_enabled():
        sources = [_autocast(source) for source in sources]

    results: tuple[Tensor, Tensor | None]
    if not direct:
        transformed = torch._C._are_functorch_transforms_active()
        op = _ops.differentiable_forward if transformed else _ops.forward_op
        results = op(*_split(sources), *indices, *options)
    elif _needs_autograd(sources):
        results = _Attention.apply(indices, options, *sources)  # type: ignore[no-untyped-call]
    else:
        q, k, v = _split(sources)
        lse = _launch.allocate_lse(q) if want_lse else None
        results = _launch.forward(q, k, v, lse, indices, options), lse
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Indices, options: Options, *sources: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = _split(sources)
        lse = _launch.allocate_lse(q)
        out = _launch.forward(q, k, v, lse, indices, options)
        ctx.options = options
        ctx.save_for_backward(out, lse, *indices, *sources)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *saved = ctx.saved_tensors
        count = len(Indices._fields)
        indices, sources = Indices(*saved[:count]), saved[count:]
        inputs = _split(sources)
        if dout is None:
            dout = torch.zeros_like(out)

        # Grad mode is on here only under create_graph, which needs a node in the graph.
        if torch.is_grad_enabled() or _is_intercepted() or not _are_plain((dout, dlse), True):
            arguments = (*inputs, out, lse, dout, dlse, *indices, *ctx.options)
            gradients = _stack(_ops.differentiable_backward(*arguments), len(sources))
        else:
            gradients = [_launch.allocate(source, source.shape) for source in sources]
            _launch.backward(inputs, out, lse, dout, dlse, _split(gradients), indices, ctx.options)
        return (None, None, *gradients)


def _is_intercepted() -> bool:
    """Whether a compiler, tracer, mode or transform is watching the calls that PyTorch makes."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _are_plain(tensors: Sequence[Tensor | None], optional: bool = False) -> bool:
    """Whether each is an ordinary tensor, whose memory holds its values."""
    for tensor in tensors:
        if tensor is None:
            if not optional:
                return False
        elif type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
            return False
    return True


def _needs_autograd(sources: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for source in sources:
            if source.requires_grad:
                return True
    # In forward mode autograd must see the call, to refuse a tangent that would else be lost.
    return forward_ad._current_level >= 0


def _require_tensors(sources: Sequence[object], indices: Indices) -> None:
    given = list(zip(_SOURCE_NAMES[len(sources)], sources, strict=True))
    given += [(name, x) for name, x in zip(Indices._fields, indices, strict=True) if x is not None]
    for name, value in given:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} has type {type(value).__name__}; expected a torch.Tensor")


def _autocast(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _split(sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns q, k and v."""
    if len(sources) == 3:
        return sources
    *separate, stacked = sources
    parts = 3 - len(separate)
    if stacked.dim() < -_STACK_AXIS or stacked.size(_STACK_AXIS) != parts:
        raise ValueError(
            f"{_SOURCE_NAMES[len(sources)][-1]} has shape {tuple(stacked.shape)}; "
            f"expected (..., {parts}, heads, dim)"
        )
    return (*separate, *stacked.unbind(_STACK_AXIS))


def _stack(parts: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    """Undoes `_split`, giving `count` tensors."""
    if count == 3:
        return parts
    return (*parts[: count - 1], torch.stack(tuple(parts[count - 1 :]), _STACK_AXIS))

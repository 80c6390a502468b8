"""Decides whether a call may go straight to the library, or PyTorch must see it as an op.

The dispatcher alone takes about as long as a small call, so plain eager calls go around it.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveate import _native

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DUAL_LEVEL = 0  # PyTorch has no other
_STRIDED = torch.strided
# It may be unable to trace the question whether a torch.func transform is active.
_OLDER_DYNAMO = torch.__version__ < "2.11"

# What `is_grads_batched` hands to a backward pass looks like a plain tensor, but has no memory.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def is_watched() -> bool:
    """Whether a compiler, mode or transform needs to see PyTorch's calls."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0  # Only the ops see a tangent.
    )


def is_direct(tensors: Collection[Any]) -> bool:
    """Whether nothing watches, and each tensor's memory holds its values."""
    if is_watched():
        return False
    if _native.are_plain(tensors):  # the same question, in a third of the time
        return True
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN_TYPES
            or tensor.is_meta
            or tensor.is_nested
            or tensor.layout is not _STRIDED
            or tensor.is_neg()
        ):
            return False
    return True


def is_transformed() -> bool:
    if _OLDER_DYNAMO and torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active()


def is_creating_graph() -> bool:
    """Whether this runs within a backward pass under `create_graph`."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return torch._C._current_graph_task_id() != -1


def needs_autograd(tensors: Iterable[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def refuse_derivatives(named: dict[str, Tensor], reason: str) -> None:
    for name, tensor in named.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but {reason}; detach it, or use torch.no_grad()"
            )
        if forward_ad._current_level >= 0:
            refuse_tangent(name, tensor, reason)


def op_is_in_forward_mode() -> bool:
    """A compiled graph enters the mode without telling Python, but `torch.func.jvp` shows."""
    if forward_ad._current_level >= 0:
        return True
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() == torch._C._functorch.TransformType.Jvp


def has_tangent(tensor: Tensor) -> bool:
    """Only in forward mode."""
    while not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)  # PyTorch can't ask a mapped one
    return forward_ad.unpack_dual(tensor, level=DUAL_LEVEL).tangent is not None


def refuse_compiled_duals(tensors: Iterable[Tensor]) -> None:
    """The ops wouldn't notice these. Unless it must make one graph, Dynamo then runs the call."""
    if forward_ad._current_level >= 0 and torch.compiler.is_compiling() and not is_transformed():
        for tensor in tensors:
            refuse_tangent("an input", tensor, "a compiled graph can take one only by torch.func")


def refuse_tangent(name: str, tensor: Tensor, reason: str) -> None:
    """Only in forward mode."""
    if has_tangent(tensor):
        raise NotImplementedError(f"{name} has a forward mode tangent, but {reason}")


def autocast(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Casts to `dtype`, or else to autocast's own, if autocast is on and covers the tensor."""
    device = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if eligible and device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return tensor.to(dtype or torch.get_autocast_dtype(device))
    return tensor

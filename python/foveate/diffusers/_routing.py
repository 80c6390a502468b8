"""Sends a layer's calls of PyTorch's attention to Foveate, while that layer runs.

diffusers' list of back ends is closed, and its older processors bypass the list. Both end in
`scaled_dot_product_attention`, so one torch function mode serves both, and nothing global changes.
It wraps each layer rather than the model, as checkpointing runs layers again on their own.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from foveate._sdpa import scaled_dot_product_attention
from foveate.diffusers import _layers

_ON = "_foveate_enabled"  # of a layer
_FORMER = "_foveate_former_backend"  # of a processor
# diffusers' skip-layer guidance. It encloses this mode, and must get the call to replace it.
_SKIPPING = "AttentionScoreSkipFunctionMode"


class _ToFoveate(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # Dynamo can't follow that method's `super()` from a mode.
            return torch.unflatten(*args, **kwargs)
        if func is not functional.scaled_dot_product_attention or _is_skipping():
            return func(*args, **kwargs)
        try:
            return scaled_dot_product_attention(*args, **kwargs)
        except (NotImplementedError, TypeError) as error:  # a device, head size or dtype
            advice = "foveate.diffusers.disable(model) gives this model back to PyTorch"
            raise type(error)(f"{error}; {advice}") from None


def _is_skipping() -> bool:
    return _SKIPPING in [type(x).__name__ for x in _get_current_function_mode_stack()]


def _forward(layer: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(layer, _ON):
        return inner(*args, **kwargs)
    with _ToFoveate():
        return inner(*args, **kwargs)


def _announce_mode(module: nn.Module, args: object) -> None:
    """Dynamo refuses a graph's first use of a mode inside a checkpoint, so this comes before."""
    if torch.compiler.is_compiling():
        with _ToFoveate():
            pass


def prepare_checkpoints(model: nn.Module) -> None:
    """A compiled model's own hooks are outside its graph, but those of its embedders are inside."""
    for owner in model.modules():
        if not hasattr(owner, "gradient_checkpointing"):
            continue
        for module in (owner, *owner.children()):
            if _announce_mode not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_announce_mode)


def restore_checkpoints(model: nn.Module) -> None:
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _announce_mode]:
            del hooks[key]


def _wrapper_of(layer: nn.Module) -> functools.partial[Any] | None:
    forward = vars(layer).get("forward")
    return forward if isinstance(forward, functools.partial) and forward.func is _forward else None


def route(layer: nn.Module) -> None:
    setattr(layer, _ON, True)
    if _wrapper_of(layer) is None:
        # A partial, unlike a closure, follows the layer through deepcopy and pickle.
        wrapper = functools.partial(_forward, layer, layer.forward)
        # diffusers reads the signature, to learn which arguments a layer takes.
        layer.forward = functools.update_wrapper(wrapper, layer.forward)
    processor = _layers.processor_of(layer)
    if hasattr(processor, "_attention_backend") and not _layers.keeps_its_back_end(processor):
        if processor._attention_backend != "native" or not hasattr(processor, _FORMER):
            setattr(processor, _FORMER, processor._attention_backend)
        dispatcher = importlib.import_module("diffusers.models.attention_dispatch")
        processor._attention_backend = dispatcher.AttentionBackendName.NATIVE


def restore(layer: nn.Module) -> None:
    """A wrapper that a later hook has enclosed, as offloading's do, stays and does nothing."""
    if not hasattr(layer, _ON):
        return
    setattr(layer, _ON, False)
    wrapper = _wrapper_of(layer)
    if wrapper is not None:
        del layer.forward
        if wrapper.args[1] != layer.forward:
            layer.forward = wrapper.args[1]
    processor = _layers.processor_of(layer)
    if hasattr(processor, _FORMER):
        if processor._attention_backend == "native":  # or the user has chosen another since
            processor._attention_backend = getattr(processor, _FORMER)
        delattr(processor, _FORMER)

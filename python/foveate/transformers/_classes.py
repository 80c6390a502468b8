"""Changes the classes of a model's layers, also where they hold on to their old `forward`."""

import types
from collections.abc import Mapping

import torch


def change_classes(classes: Mapping[torch.nn.Module, type[torch.nn.Module]], caller: str) -> None:
    """Changes all or none.

    Args:
        caller: The public function, for the error.
    """
    holders = {module: _holder_of_forward(module, caller) for module in classes}
    for module, holder in holders.items():
        module.__class__ = classes[module]
        if holder is not None:
            setattr(module, holder, types.MethodType(type(module).forward, module))


def _holder_of_forward(module: torch.nn.Module, caller: str) -> str | None:
    """A `device_map` has accelerate hook each layer. A hook that is removed leaves `forward`."""
    name = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if name not in vars(module):
        return None
    if getattr(vars(module)[name], "__func__", None) is not type(module).forward:
        raise ValueError(
            f"model has a {type(module).__name__} whose forward has been replaced; "
            f"call {caller} before whatever replaces it"
        )
    return name

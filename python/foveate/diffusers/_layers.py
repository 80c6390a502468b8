"""Finds the modules that attend, by the names in their code. diffusers gives them no one base."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

# The dispatcher's native back end calls PyTorch's function too.
_CALLS = frozenset({"scaled_dot_product_attention", "dispatch_attention_fn"})
_FLEX = frozenset({"flex", "FLEX", "flex_attention"})


def attends(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or processor_of(module) is not None:
        return True
    kind: type = type(module)
    names, title = _names_in(kind), kind.__name__
    by_itself = "softmax" in names and ("Attention" in title or "Attn" in title)
    return by_itself or not _CALLS.isdisjoint(names)


def processor_of(module: nn.Module) -> Any:
    """The object that computes the attention of most layers, and that users may replace."""
    processor = getattr(module, "processor", None)
    return processor if callable(processor) else None


def is_on_flex(processor: Any) -> bool:
    return getattr(processor, "_attention_backend", None) == "flex"


def keeps_its_back_end(processor: Any) -> bool:
    """Only FlexAttention takes a block mask, and diffusers' default may be what selects it."""
    kind: type = type(processor)
    follows_default = processor._attention_backend is None
    return is_on_flex(processor) or (follows_default and "BlockMask" in _names_in(kind))


def why_unserved(layer: nn.Module) -> str:
    """Empty if all of its attention reaches Foveate."""
    processor = processor_of(layer)
    kind: type = type(layer if processor is None else processor)
    if isinstance(layer, nn.MultiheadAttention):
        return "torch.nn.MultiheadAttention has kernels of its own"
    if is_on_flex(processor) or not _FLEX.isdisjoint(_names_in(kind)):
        return f"{kind.__name__} gives its block masks to FlexAttention"
    if _CALLS.isdisjoint(_names_in(kind)):
        return f"{kind.__name__} calls neither diffusers' dispatcher nor PyTorch's attention"
    if getattr(processor, "_parallel_config", None) is not None:
        return "with context parallelism, diffusers has a backward pass of its own"
    return ""


@functools.cache
def _names_in(kind: type) -> frozenset[str]:
    """The names and strings in what a call of an instance can reach, in its own source files."""
    names: set[str] = set()
    methods = {
        name: member
        for base in reversed(kind.__mro__)
        if base is not nn.Module
        for name, member in vars(base).items()
    }
    pending, seen = [methods.get("forward"), methods.get("__call__")], set()
    while pending:
        member: Any = pending.pop()
        function = inspect.unwrap(getattr(member, "__func__", member))
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        for code in _with_nested(function.__code__):
            names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
            pending += [methods.get(name) for name in code.co_names]
            helpers = (function.__globals__.get(name) for name in code.co_names)
            pending += [x for x in helpers if getattr(x, "__module__", "") == function.__module__]
    return frozenset(names)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)

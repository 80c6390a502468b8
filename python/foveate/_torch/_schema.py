"""What the registered ops share: their trailing arguments, and how they are registered.

Programs saved by `torch.export` call the ops, so a released schema may only grow at its ends: by
arguments that have defaults, and by results.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library import autograd
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from foveate._call import _eager
from foveate._call._operands import Operands
from foveate._call._options import Options

_OPTIONS = (
    "float? scale, SymInt window_left, SymInt window_right, SymInt chunk, bool causal, "
    "bool deterministic, float softcap, float dropout, SymInt splits, bool batch_invariant, "
    "bool rotary_interleaved, SymInt keep"
)
_FIRST_OPTIONS = _OPTIONS.count(",") + 1
# The later fields of Options, which an op has only if it names them among its `added`.
_LATER_OPTIONS = {
    "max_seqlen_q": "SymInt max_seqlen_q=0",
    "key_stride": "SymInt key_stride=1",
    "key_offset": "SymInt key_offset=0",
    "max_scores": "bool max_scores=False",
}
RULE_OPERANDS = ("alibi_slopes", "bias", "mask", "mask_summary", "sinks")

_library = torch.library.Library("foveate", "FRAGMENT")
# What an op does when an argument has a tangent. A rule takes the op's autograd kernel for primal
# values, and the arguments. An op without one refuses.
forward_mode_rules: dict[Any, Callable[..., Any]] = {}


@dataclasses.dataclass(frozen=True)
class Tail:
    """An op's last arguments: each operand that it may take, then the fields of Options."""

    names: tuple[str, ...]
    added: tuple[str, ...] = ()  # what came after the op's release, and so stands last

    @property
    def options_end(self) -> int:
        return len(self.names) + _FIRST_OPTIONS

    def schema(self) -> str:
        first = (f"Tensor? {name}" for name in self.names)
        last = (_LATER_OPTIONS.get(name, f"Tensor? {name}=None") for name in self.added)
        return ", ".join([*first, _OPTIONS, *last])

    def flatten(self, operands: Operands, options: Options) -> tuple[Any, ...]:
        for name in operands:
            if name not in self.names and name not in self.added:
                raise ValueError(f"{name} is given, but has no meaning in this call")
        last = [getattr(options, x) if x in _LATER_OPTIONS else operands.get(x) for x in self.added]
        first = [*options][:_FIRST_OPTIONS]  # PyTorch 2.8's Dynamo can't slice a named tuple.
        return (*map(operands.get, self.names), *first, *last)

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        named = [
            *zip(self.names, arguments, strict=False),
            *zip(self.added, arguments[self.options_end :], strict=False),
        ]
        operands = {name: tensor for name, tensor in named if tensor is not None}
        later: dict[str, Any] = {x: operands.pop(x) for x in _LATER_OPTIONS if x in operands}
        return operands, Options(*arguments[len(self.names) : self.options_end], **later)


def register(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op in Foveate's namespace, and returns it."""
    qualified = f"foveate::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "CompositeExplicitAutograd", kernel)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.foveate, name).default


def register_composite(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """Defines an op that tracers replace with the ops that `function` calls, and returns it."""
    torch.library.define(f"foveate::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"foveate::{name}", "CompositeImplicitAutograd", function)
    return getattr(torch.ops.foveate, name).default


def register_kernel(op: Any, dispatch_key: str, kernel: Callable[..., Any]) -> None:
    _library.impl(op, kernel, dispatch_key)


def by_name(op: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """It lacks the last arguments if the dispatcher left them out for having their defaults."""
    return dict(zip((x.name for x in op._schema.arguments), arguments, strict=False))


def register_derivative(
    op: Any,
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Like `torch.library.register_autograd`, whose kernel would drop a forward mode tangent,
    and doesn't serve `torch.func`.

    Without `backward`, the op's results never require a gradient.
    """
    names = [argument.name for argument in op._schema.arguments]

    def without_derivative(keys: Any, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    inner: Callable[..., Any] = without_derivative
    transformed = inner
    if backward is not None:
        inner = autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))
        transformed = _at_one_level(op, backward, setup_context)

    def in_reverse_mode(keys: Any, *arguments: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            return transformed(keys, *arguments)
        return inner(keys, *arguments)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if _eager.op_is_in_forward_mode():
            for name, argument in zip(names, arguments, strict=False):
                for item in argument if isinstance(argument, list) else [argument]:
                    if not isinstance(item, Tensor):
                        continue
                    if op in forward_mode_rules and _eager.has_tangent(item):
                        primal = functools.partial(in_reverse_mode, keys)
                        return forward_mode_rules[op](primal, arguments)
                    _eager.refuse_tangent(name, item, "this function has only reverse mode")
        return in_reverse_mode(keys, *arguments)

    _library.impl(op, _hidden_from_dynamo(kernel), "Autograd", with_keyset=True)


def _hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break it would compile the kernel's own frame, where it sees no tangent."""
    # Its first call imports Dynamo, which is slow.
    disabled = torch._disable_dynamo(kernel)  # type: ignore[attr-defined]
    return lambda *arguments: (disabled if "torch._dynamo" in sys.modules else kernel)(*arguments)


def _at_one_level(
    op: Any, backward: Callable[..., Any], setup_context: Callable[..., None] | None
) -> Callable[..., Any]:
    """An autograd kernel that acts as a built-in op's does: `torch.func` runs it at each level.

    An `autograd.Function` around the op would serve eager calls, but not under Dynamo.
    """
    defaults = [argument.default_value for argument in op._schema.arguments]

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, keys = arguments
        # A Function turns both modes off, but the outer levels must see the op too.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            results = op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)
        if setup_context is not None:
            setup_context(ctx, tuple(inputs), results)
        return results

    def differentiate(ctx: Any, *gradients: Any) -> Any:
        return *backward(ctx, *gradients), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    node: Any = type(op._opname, (torch.autograd.function._SingleLevelFunction,), methods)
    if any(isinstance(argument.type, torch.ListType) for argument in op._schema.arguments):
        node = autograd.supports_tensorlist(node)

    def kernel(keys: Any, *arguments: Any) -> Any:
        if _eager.needs_autograd(x for x in tree_leaves(arguments) if isinstance(x, Tensor)):
            with enable_single_level_autograd_function():
                return node.apply(*arguments, *defaults[len(arguments) :], keys)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return kernel


def refuse_second_derivative(*_: object) -> NoReturn:
    """Either derivative of a backward or tangent op. Silence would give a wrong zero."""
    raise NotImplementedError("Foveate has no second derivative of attention")


def check_one_device(named: Mapping[str, Tensor]) -> None:
    """For fake kernels, to which the dispatcher comes if any one tensor is on the meta device."""
    (first_name, first), *others = named.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}, but {first_name} is on {first.device}; "
                "expected all tensors on one device"
            )

"""Registers a way to attend across ranks as a pair of PyTorch ops."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from foveate._call import _operands
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _costs, _schema
from foveate.distributed import _kernels
from foveate.distributed._kernels import Result

_INPUTS = "Tensor q, Tensor k, Tensor v, str group"
_FIELDS = len(Result._fields)


class Method(Protocol):
    def forward(self) -> Result: ...

    def backward(self, result: Result, dout: Tensor) -> tuple[list[Tensor], Tensor | None]: ...


# From q, k and v; the group's name; whether to compare calls; and the tail's two parts.
MakeMethod = Callable[[Sequence[Tensor], str, bool, Operands, Options], Method]


def operands_for(q: Tensor, k: Tensor, sinks: Tensor | None) -> Operands:
    operands = _operands.given(sinks=sinks)
    _operands.require_tensors(operands)
    return _operands.translated(operands, q, k)


def register(
    name: str, tail: _schema.Tail, make: MakeMethod, count_pairs: _costs.CountPairs
) -> tuple[Any, Any]:
    """Returns the forward op and the backward op. The tail starts with the sinks."""

    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, group, check, *rest = arguments
        return tuple(make((q, k, v), group, check, *tail.unflatten(rest)).forward())

    def backward(*arguments: Any) -> tuple[Tensor, ...]:
        q, k, v, group, dout, *rest = arguments
        method = make((q, k, v), group, False, *tail.unflatten(rest[_FIELDS:]))
        gradients, dsinks = method.backward(Result(*rest[:_FIELDS]), dout)
        return *gradients, q.new_empty(0) if dsinks is None else dsinks

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        q, k, v, ctx.group, _, *rest = inputs
        operands, ctx.options = rest[: len(tail.names)], rest[len(tail.names) :]
        ctx.save_for_backward(q, k, v, *output, *operands)
        ctx.mark_non_differentiable(*output[1:])

    def differentiate(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *rest = ctx.saved_tensors
        *gradients, dsinks = backward_op(q, k, v, ctx.group, dout, *rest, *ctx.options)
        others = [None] * (len(tail.names) - 1 + len(ctx.options))
        return *gradients, None, None, None if rest[_FIELDS] is None else dsinks, *others

    forward_op = _schema.register(
        f"{name}_forward",
        f"({_INPUTS}, bool check, {tail.schema()}) -> ({_kernels.RESULT_TYPES})",
        forward,
        _fake_forward,
    )
    backward_op = _schema.register(
        f"{name}_backward",
        f"({_INPUTS}, Tensor dout, {_kernels.RESULT_ARGUMENTS}, {tail.schema()}) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        backward,
        _fake_backward,
    )
    _schema.register_derivative(forward_op, differentiate, save)
    _schema.register_derivative(backward_op, _schema.refuse_second_derivative)
    _costs.declare([forward_op], [backward_op], count_pairs)
    return forward_op, backward_op


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_kernels.allocate(q, v))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, *rest = arguments
    sinks = rest[_FIELDS]
    dsinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
    return *(x.new_empty(x.shape) for x in (q, k, v)), dsinks

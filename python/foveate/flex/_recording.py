"""Calls a score_mod and a mask_mod on symbols, afresh for each attention call.

That takes microseconds, and unlike a cache of functions it never misses a value that has changed.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.flex import _symbols
from foveate.flex._passes import Graph
from foveate.flex._record import BOOL, FLOAT, INDICES, MOST_TENSORS, SCORE, Node, Record, refuse
from foveate.flex._symbols import Symbol

Function = Callable[..., Any]

_OF_SCORE = (SCORE, *INDICES)
# Asked of a stand-in, these say the same as they would of its symbol.
_QUESTIONS = ("__get__", "size", "dim", "numel", "is_floating_point")
# Beside a number that may change, Dynamo may call these in place of a tensor's methods.
_OPERATORS = {getattr(operator, x): x for x in _symbols.OPERATORS if hasattr(operator, x)}


def record_score(record: Record, score_mod: Function, anchor: Tensor | None) -> None:
    """`anchor` is for the compiler: any tensor that requires a gradient if the scores do."""
    record.differentiable = torch.is_grad_enabled()
    result = _result_of(record, "score_mod", score_mod, _OF_SCORE, FLOAT, anchor)
    record.results.append(f"logit({result.number})")
    record.differentiable = False


def record_mask(record: Record, mask_mod: Function) -> None:
    first = len(record.tensors)
    result = _result_of(record, "mask_mod", mask_mod, INDICES, BOOL, None)
    record.results.append(f"keep({result.number})")
    for slot in range(first, len(record.tensors)):
        if record.tensors[slot].requires_grad:
            record.tensors[slot] = record.tensors[slot].detach()


def finished(
    record: Record, without_scores: bool, lists: list[Tensor], block_size: Sequence[int]
) -> Graph:
    if record.reals and torch.compiler.is_compiling():
        _free_reals(record)
    tensors = record.tensors
    if without_scores:  # The library wants an element in every tensor, even if it reads none.
        tensors = [x.new_zeros([1] * x.dim()) if x.numel() == 0 else x for x in tensors]
    return Graph(record.text(), tensors, record.integers, record.reals, lists, block_size)


def _free_reals(record: Record) -> None:
    """For a compiler, which would compile an op anew for each value of a float that it is given.

    So those that may change become tensors, while there is room for more.
    """
    from torch.fx.experimental import symbolic_shapes

    if not hasattr(symbolic_shapes, "has_static_value"):  # in older releases
        return
    reals, record.reals = record.reals, []
    for number, statement in enumerate([*record.statements]):
        if not statement.startswith("real."):
            continue
        value = reals.pop(0)
        if symbolic_shapes.has_static_value(value) or len(record.tensors) == MOST_TENSORS:
            record.statements[number] = f"real.{len(record.reals)}"
            record.reals.append(value)
        else:
            record.statements[number] = f"load_float32.{len(record.tensors)}"
            record.tensors.append(torch.ones((), dtype=torch.float32, device=record.device) * value)


def _result_of(
    record: Record,
    name: str,
    function: Function,
    inputs: Sequence[Node],
    kind: int,
    anchor: Tensor | None,
) -> Node:
    if not callable(function):
        raise TypeError(f"{name} is {function!r}; expected a function")
    symbols = [Symbol(record, node) for node in inputs]
    if torch.compiler.is_dynamo_compiling():
        result = _StandIns(record, anchor).call(function, symbols)
    else:
        result = function(*symbols)
    if type(result) is Symbol and result.record is record:
        node = result.value
        if type(node) is Node and node.kind == kind:
            return node  # the usual case, by a short cut
    return record.cast(_symbols.single(record, result, f"the result of {name}"), kind)


class _StandIns(TorchFunctionMode):
    """Dynamo can't apply every operator to a symbol, so there each has a tensor in its place.

    Nothing reads those tensors, and so the compiler drops them.
    """

    def __init__(self, record: Record, anchor: Tensor | None) -> None:
        super().__init__()
        self.record = record
        self.anchor = anchor
        self.pairs: list[tuple[Tensor, Symbol]] = []

    def call(self, function: Function, symbols: Sequence[Symbol]) -> Any:
        arguments = [self._tensor_for(symbol) for symbol in symbols]
        with self:
            result = function(*arguments)
        return self._with_symbols(result)

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = _OPERATORS[func] if func in _OPERATORS else _symbols.name_of(func)
        symbolic = [self._with_symbols(x) for x in args]
        named = {key: self._with_symbols(x) for key, x in kwargs.items()}
        if name in _QUESTIONS or not _has_symbol([*symbolic, *named.values()]):
            return func(*args, **kwargs)
        return self._tensor_for(_symbols.call(self.record, name, symbolic, named))

    def _tensor_for(self, symbol: Symbol) -> Tensor:
        filler = torch.nan if symbol.dtype.is_floating_point else 0  # shows if `data` reads it
        tensor = torch.full(symbol.shape, filler, dtype=symbol.dtype, device=symbol.device)
        # Dynamo would inline a custom autograd.Function whose inputs need no gradient.
        if self.anchor is not None and symbol.dtype.is_floating_point:
            tensor = tensor + self.anchor[..., :0].sum().to(symbol.dtype)
        self.pairs.append((tensor, symbol))
        return tensor

    def _with_symbols(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            items = [self._with_symbols(item) for item in value]
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, Tensor):
            for tensor, symbol in self.pairs:
                if tensor is value:
                    return symbol
            base = value._base  # Dynamo makes these views without asking the mode.
            if any(tensor is base for tensor, _ in self.pairs):
                refuse("an attribute such as T")
        return value


def _has_symbol(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_has_symbol(item) for item in value)
    return isinstance(value, Symbol)

"""What a function gets in place of tensors. Each operation on a symbol adds to its record."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveate.flex._operations import IN_PLACE, OPERATIONS, REDUCTIONS, mul
from foveate.flex._record import (
    BOOL,
    DTYPES,
    FLOAT,
    Node,
    Record,
    RecordingError,
    kind_of,
    refuse,
)

_DOTS = ("dot", "inner", "matmul", "__matmul__", "__rmatmul__")
_NAMES_OF_AXIS = ("dim", "axis")
_LONGEST_AXIS = 64


@dataclasses.dataclass
class Lookup:
    """A tensor that is indexed along some of its axes. The others have None."""

    tensor: Tensor
    indices: list[Node | None]

    def open_axes(self) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index is None]


@dataclasses.dataclass
class Vector:
    """The elements along one short axis, each with nodes of its own."""

    elements: list[Node]


class Symbol:
    def __init__(self, record: Record, value: Node | Lookup | Vector) -> None:
        self.record = record
        self.value = value

    @property
    def device(self) -> torch.device:
        return self.record.device

    @property
    def dtype(self) -> torch.dtype:
        if isinstance(self.value, Lookup):
            return self.value.tensor.dtype
        return DTYPES[(self.value if isinstance(self.value, Node) else self.value.elements[0]).kind]

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.value, Lookup):
            return tuple([self.value.tensor.size(axis) for axis in self.value.open_axes()])
        return () if isinstance(self.value, Node) else (len(self.value.elements),)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "Symbol":
        kwargs = kwargs or {}
        return call(_record_in([*args, *kwargs.values()]), func.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name, None)):
            refuse(f"the attribute {name}")
        if name == "where":  # The method has its condition second.
            return lambda condition, other: call(self.record, name, (condition, self, other), {})
        return lambda *args, **kwargs: call(self.record, name, (self, *args), kwargs)

    def __iter__(self) -> Iterator["Symbol"]:
        if not self.shape:
            refuse("iterating over a single number")
        return (call(self.record, "__getitem__", (self, i), {}) for i in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        refuse(
            "`if`, `and`, `or`, `not`, a chained comparison or Python's min or max of an index",
            "use torch.where, &, |, ~, torch.minimum and torch.maximum",
        )

    def __index__(self) -> NoReturn:
        refuse(
            "an index used as a Python number, as for a list, int(), float() or the math module,",
            "index a tensor, and use PyTorch's functions",
        )

    __int__ = __float__ = __index__
    __hash__ = None  # type: ignore[assignment]


def _operator(name: str) -> Callable[..., Symbol]:
    operation = OPERATIONS.get(name)

    def apply(self: Symbol, *others: Any) -> Symbol:
        record, value = self.record, self.value
        # Most of a function is operators on two numbers, so those take a short cut.
        if operation is not None and others and type(value) is Node:
            other = others[0]
            if type(other) is Symbol and other.record is record:
                other = other.value
            if type(other) in (Node, int, float):
                return Symbol(record, operation(record, value, other))
        return call(record, name, (self, *others), {})

    return apply


for _name in (*OPERATIONS, *IN_PLACE, *_DOTS, "__getitem__"):
    if _name.startswith("__"):
        setattr(Symbol, _name, _operator(_name))


def call(record: Record, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
    """Records PyTorch's function or method of that name."""
    if name == "__getitem__":
        return Symbol(record, _indexed(record, args[0], args[1]))
    if name in IN_PLACE:
        result = call(record, IN_PLACE[name], args, kwargs)
        if not isinstance(args[0], Symbol):
            refuse(f"changing a captured tensor in place, by {name},", "write x = x + y for x += y")
        args[0].value = result.value
        return args[0]
    if name == "stack" and len(args) == 1:
        return Symbol(record, Vector([single(record, item, "stack") for item in args[0]]))
    if name in ("to", "type_as") and isinstance(args[-1], Tensor):
        args = (*args[:-1], args[-1].dtype)

    operands = [_operand(record, argument) for argument in args]
    named = {key: _operand(record, x) for key, x in kwargs.items()} if kwargs else {}
    if name in ("min", "max") and len(args) == 1 and not kwargs:
        name = f"a{name}"
    if name in REDUCTIONS:
        if any(key not in _NAMES_OF_AXIS for key in named):
            refuse(f"{name} with {', '.join(named)}")
        return Symbol(record, _reduced(record, name, operands[0]))
    if name in _DOTS:
        return Symbol(record, _reduced(record, "sum", _mapped(record, mul, operands, named)))
    if name in ("min", "max") and not (len(args) == 2 and isinstance(args[1], (Symbol, Tensor))):
        refuse(f"{name} along an axis", f"use a{name}")
    if name not in OPERATIONS:
        refuse(f"the operation {name}")
    try:
        return Symbol(record, _mapped(record, OPERATIONS[name], operands, named))
    except TypeError as error:
        raise RecordingError(f"{name} can't be recorded with these arguments: {error}") from error


def single(record: Record, value: Any, what: str) -> Node:
    """The one number that a value must be."""
    operand = _operand(record, value)
    if isinstance(operand, Vector):
        if len(operand.elements) != 1:
            raise ValueError(f"{what} has {len(operand.elements)} elements; expected one")
        return operand.elements[0]
    if not isinstance(operand, (Node, bool, int, float, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{what} is {value!r}; expected a number")
    return record.cast(operand, kind_of(operand))  # type: ignore[arg-type]


def _record_in(values: Sequence[Any]) -> Record:
    for value in values:
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(item, Symbol):
                return item.record
    raise RecordingError("an index inside a slice or a nested list can't be recorded")


def _operand(record: Record, value: Any) -> Any:
    """A node, a vector or a Python number. Anything else is an option, and stays as it is."""
    if isinstance(value, Symbol):
        if value.record is not record:
            refuse("an index that was kept from another call")
        value = value.value
    elif isinstance(value, Tensor):
        value = Lookup(value, [None] * value.dim())
    elif not isinstance(value, (int, float)) and isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return _read(record, value) if isinstance(value, Lookup) else value


def _read(record: Record, lookup: Lookup) -> Node | Vector:
    axes, tensor = lookup.open_axes(), lookup.tensor
    long_axes = [axis for axis in axes if tensor.size(axis) != 1]
    size = tensor.size(long_axes[0]) if long_axes else 1
    if len(long_axes) > 1 or not 0 < size <= _LONGEST_AXIS:
        refuse(
            f"computing with a tensor of shape {tuple([tensor.size(axis) for axis in axes])}",
            f"index it down to one number, or to one axis of at most {_LONGEST_AXIS} to reduce",
        )
    elements = []
    for place in range(size):
        indices = [
            record.position(place if axis in long_axes else 0) if index is None else index
            for axis, index in enumerate(lookup.indices)
        ]
        elements.append(record.load(tensor, indices))
    return Vector(elements) if axes else elements[0]


def _mapped(
    record: Record, operation: Callable[..., Node], operands: list[Any], named: dict[str, Any]
) -> Node | Vector:
    sizes = [len(x.elements) for x in (*operands, *named.values()) if isinstance(x, Vector)]
    if not sizes:
        return operation(record, *operands, **named)
    if any(size not in (1, max(sizes)) for size in sizes):
        raise ValueError(f"axes of sizes {sizes} don't broadcast")
    return Vector(
        [
            operation(
                record,
                *[_element(x, place) for x in operands],
                **{key: _element(x, place) for key, x in named.items()},
            )
            for place in range(max(sizes))
        ]
    )


def _element(operand: Any, place: int) -> Any:
    if not isinstance(operand, Vector):
        return operand
    return operand.elements[place % len(operand.elements)]


def _reduced(record: Record, name: str, operand: Node | Vector) -> Node:
    join, least = REDUCTIONS[name]
    first, *rest = operand.elements if isinstance(operand, Vector) else [operand]
    result = record.cast(first, BOOL if name in ("any", "all") else max(first.kind, least))
    for element in rest:
        result = join(record, result, element)
    return result


def _indexed(record: Record, target: Any, given: Any) -> Node | Lookup | Vector:
    keys = list(given) if isinstance(given, tuple) else [given]
    if not isinstance(target, Symbol) and len(keys) == target.dim():
        nodes = [key.value for key in keys if _is_whole_number(record, key)]
        if len(nodes) == len(keys):  # the usual case, by a short cut
            return record.load(target, nodes)
    value = target.value if isinstance(target, Symbol) else Lookup(target, [None] * target.dim())
    if not isinstance(value, Lookup):
        keys = [key for key in keys if key is not Ellipsis]
        if not isinstance(value, Vector) or len(keys) != 1 or not isinstance(keys[0], int):
            refuse("indexing a result that is computed from the indices", "index its inputs")
        return value.elements[keys[0]]

    tensor, indices, axes = value.tensor, list(value.indices), value.open_axes()
    spare = len(axes) - len([key for key in keys if key is not Ellipsis])
    if spare < 0:
        raise IndexError(f"{len(keys)} indices are too many for a tensor with {len(axes)} axes")
    for key in keys:
        if key is Ellipsis:
            axes = axes[spare:]
            continue
        axis, *axes = axes
        if not isinstance(key, slice):
            indices[axis] = _index(record, key, tensor.size(axis))
        elif any(isinstance(end, Symbol) for end in (key.start, key.stop, key.step)):
            refuse("a slice whose ends are computed from the indices")
        else:
            tensor = tensor[(slice(None),) * axis + (key,)]
    lookup = Lookup(tensor, indices)
    return lookup if lookup.open_axes() else _read(record, lookup)


def _is_whole_number(record: Record, key: Any) -> bool:
    own = isinstance(key, Symbol) and key.record is record
    return own and isinstance(key.value, Node) and BOOL < key.value.kind < FLOAT


def _index(record: Record, key: Any, size: int) -> Node:
    if key is None or isinstance(key, list):
        refuse(f"the index {key!r}")
    if isinstance(key, int) and not -size <= key < size:
        raise IndexError(f"index {key} is outside an axis of size {size}")
    index = single(record, key, "an index")
    if index.kind in (BOOL, FLOAT):
        refuse(f"an index of dtype {DTYPES[index.kind]}", "cast it to an integer")
    return index

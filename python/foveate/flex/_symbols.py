"""What a function gets in place of tensors. Each operation on a symbol adds to its record."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveate.flex._operations import CASTS, IN_PLACE, OPERATIONS, REDUCTIONS, mul, narrowed
from foveate.flex._record import (
    BOOL,
    FLOAT,
    NARROW,
    Node,
    Record,
    RecordingError,
    dtype_of,
    kind_of,
    refuse,
    refuse_own_derivative,
)

_DOTS = ("dot", "inner", "matmul", "__matmul__", "__rmatmul__")
OPERATORS = [x for x in (*OPERATIONS, *IN_PLACE, *_DOTS, "__getitem__") if x.startswith("__")]
_ALONG_AN_AXIS = ("min", "max")  # unless they get two tensors
_MAY_ALIAS = ("to", "contiguous", "positive", "__pos__")
_NAMES_OF_AXIS = ("dim", "axis")
_LONGEST_AXIS = 64
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_SIMPLE = (Node, int, float)  # operands that need no reading, broadcasting or wrapping
_GETITEM = Tensor.__getitem__
_APPLY = torch.autograd.Function.apply.__code__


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


class Stale(Node):
    """In PyTorch, an in-place operation may or may not have changed it through a cast."""

    __slots__ = ()


class Symbol:
    __slots__ = ("record", "value")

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
        return dtype_of(self.value if isinstance(self.value, Node) else self.value.elements[0])

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.value, Lookup):
            return tuple([self.value.tensor.size(axis) for axis in self.value.open_axes()])
        return () if isinstance(self.value, Node) else (len(self.value.elements),)

    @property  # type: ignore[misc]
    def __class__(self) -> type["Symbol"]:
        """A custom autograd.Function asks whether each argument is a tensor, and so comes here.

        Nothing else gives one away whose forward returns its argument, as one that scales or
        reverses gradients does.
        """
        if (
            sys._getframe(1).f_code is _APPLY
            and self.record.differentiable
            and self.dtype.is_floating_point
        ):
            refuse_own_derivative()
        return Symbol

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> "Symbol":
        if func is _GETITEM and (loaded := _load(args[0], args[1])) is not None:
            return loaded
        record = _record_in([*args, *kwargs.values()] if kwargs else args)
        return call(record, name_of(func), args, kwargs or {})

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
            if type(other) in _SIMPLE:
                return Symbol(record, operation(record, value, other))
        return call(record, name, (self, *others), {})

    return apply


def _attribute(name: str) -> object:
    if not callable(getattr(Tensor, name)):
        return property(lambda _: refuse(f"the attribute {name}"))
    called = "Tensor.where" if name == "where" else name
    operation = None if name in (*_ALONG_AN_AXIS, *_MAY_ALIAS) else OPERATIONS.get(called)

    def apply(self: Symbol, *args: Any, **kwargs: Any) -> Symbol:
        record, value = self.record, self.value
        # The same short cut, for such as `abs()` and `clamp(0, 9)`.
        if operation is not None and type(value) is Node and not kwargs:
            for other in args:
                if type(other) not in _SIMPLE:
                    break
            else:
                return Symbol(record, _applied(called, operation, record, value, *args))
        return call(record, called, (self, *args), kwargs)

    return apply


def name_of(function: Any) -> str:
    """What `call` knows one of PyTorch's functions or methods by."""
    name: str = function.__name__
    return "Tensor.where" if name == "where" and function is Tensor.where else name


for _name in OPERATORS:
    setattr(Symbol, _name, _operator(_name))
# A __getattr__ would be shorter, but slows down every attribute.
for _name in dir(Tensor):
    if not _name.startswith("_") and not hasattr(Symbol, _name):
        setattr(Symbol, _name, _attribute(_name))


def call(record: Record, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
    """Records PyTorch's function or method of that name."""
    if name == "__getitem__":
        return Symbol(record, _indexed(record, args[0], args[1]))
    if name in IN_PLACE:
        return _in_place(record, name, args, kwargs)
    if name == "stack":
        return Symbol(record, _stacked(record, args[0] if args else kwargs["tensors"]))
    if name in CASTS:
        targets = (*args[1:], *kwargs.values(), *CASTS[name])
        targets = tuple([x.dtype if isinstance(x, (Symbol, Tensor)) else x for x in targets])
        name, args, kwargs = "to", (args[0], *targets), {}

    operands = [_operand(record, argument) for argument in args]
    named = {key: _operand(record, x) for key, x in kwargs.items()} if kwargs else {}
    if name in _ALONG_AN_AXIS and len(args) == 1 and not kwargs:
        name = f"a{name}"
    if name in _DOTS:
        return Symbol(record, _reduced(record, "dot", _mapped(record, mul, operands, named)))
    if name in REDUCTIONS:
        if any(key not in _NAMES_OF_AXIS for key in named):
            refuse(f"{name} with {', '.join(named)}")
        return Symbol(record, _reduced(record, name, operands[0]))
    if name in _ALONG_AN_AXIS:
        other = args[1] if len(args) == 2 else kwargs.get("other")
        if not isinstance(other, (Symbol, Tensor)):
            refuse(f"{name} along an axis", f"use a{name}")
    if name not in OPERATIONS:
        refuse(f"the operation {name}")
    result = Symbol(record, _applied(name, _mapped, record, OPERATIONS[name], operands, named))
    if name in _MAY_ALIAS and args and type(args[0]) is Symbol and _is_same(args[0], result):
        record.aliases += [args[0], result]
    return result


def _applied(name: str, function: Callable[..., Node | Vector], *args: Any) -> Node | Vector:
    try:
        return function(*args)
    except TypeError as error:
        raise RecordingError(f"{name} can't be recorded with these arguments: {error}") from error


def _is_same(a: Symbol, b: Symbol) -> bool:
    first, second = a.value, b.value
    return isinstance(first, Node) and isinstance(second, Node) and first.number == second.number


def _in_place(record: Record, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
    target, result = args[0], call(record, IN_PLACE[name], args, kwargs)
    if isinstance(target, Tensor):
        refuse(f"changing a captured tensor in place, by {name},", "write x = x + y for x += y")
    if not isinstance(target, Symbol):  # Dynamo hands over `number += symbol` too.
        return result
    if target.dtype in NARROW:
        result = call(record, "to", (result, target.dtype), {})
    if any(x is target for x in record.aliases):
        for other in record.aliases:
            if other is not target and _is_same(other, target):
                other.value = Stale(other.value.number, other.value.kind)
    target.value = result.value
    return target


def _stacked(record: Record, items: Sequence[Any]) -> Vector:
    nodes = [single(record, item, "an item of stack") for item in items]
    kind = max([node.kind for node in nodes])
    return Vector([narrowed(record, record.cast(node, kind), nodes) for node in nodes])


def single(record: Record, value: Any, what: str) -> Node:
    """The one number that a value must be."""
    operand = _operand(record, value)
    if isinstance(operand, Node):
        return operand
    if isinstance(operand, Vector):
        if len(operand.elements) != 1:
            raise ValueError(f"{what} has {len(operand.elements)} elements; expected one")
        return operand.elements[0]
    if not isinstance(operand, _NUMBERS):
        raise TypeError(f"{what} is {value!r}; expected a number")
    return record.cast(operand, kind_of(operand))  # type: ignore[arg-type]


def _record_in(values: Sequence[Any]) -> Record:
    for value in values:
        if type(value) is Symbol:
            return value.record
        if isinstance(value, (tuple, list)):
            for item in value:
                if type(item) is Symbol:
                    return item.record
    raise RecordingError("an index inside a slice or a nested list can't be recorded")


def _operand(record: Record, value: Any) -> Any:
    """A node, a vector or a Python number. Anything else is an option, and stays as it is."""
    if type(value) is Symbol:
        if value.record is not record:
            refuse("an index that was kept from another call")
        if type(value.value) is Stale:
            refuse("a value whose cast was changed in place", "write x = x + y for x += y")
        return _read(record, value.value) if type(value.value) is Lookup else value.value
    if type(value) in _SIMPLE:
        return value
    value = _plain(value)
    return (
        _read(record, Lookup(value, [None] * value.dim())) if isinstance(value, Tensor) else value
    )


def _plain(value: Any) -> Any:
    """Turns the numbers of other libraries into Python's, or into tensors."""
    if isinstance(value, (int, float, Symbol, Tensor)):
        return value
    if type(value).__module__ == "numpy":
        # To Dynamo, NumPy's numbers are data.
        number = value.ndim == 0 and not torch.compiler.is_dynamo_compiling()
        return value.item() if number else torch.as_tensor(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value


def _read(record: Record, lookup: Lookup) -> Node | Vector:
    axes, tensor = lookup.open_axes(), lookup.tensor
    shape = tuple([tensor.size(axis) for axis in axes])
    size = shape[0] if len(shape) == 1 else 1
    if not 0 < size <= _LONGEST_AXIS or any(other != 1 for other in shape if len(shape) > 1):
        refuse(
            f"computing with a tensor of shape {shape}",
            f"index it down to one number, or to one axis of at most {_LONGEST_AXIS} to reduce",
        )
    elements = []
    for place in range(size):
        indices = [record.position(place) if x is None else x for x in lookup.indices]
        elements.append(record.load(tensor, indices))
    return Vector(elements) if axes else elements[0]


def _mapped(
    record: Record, operation: Callable[..., Node], operands: list[Any], named: dict[str, Any]
) -> Node | Vector:
    given = [*operands, *named.values()]
    for operand in given:
        if type(operand) not in _SIMPLE:
            break
    else:
        return operation(record, *operands, **named)
    sizes = [len(x.elements) for x in given if isinstance(x, Vector)]
    if not sizes:
        return narrowed(record, operation(record, *operands, **named), given)
    if any(size not in (1, max(sizes)) for size in sizes):
        raise ValueError(f"axes of sizes {sizes} don't broadcast")
    elements = []
    for place in range(max(sizes)):
        own = [_element(x, place) for x in operands]
        own_named = {key: _element(x, place) for key, x in named.items()}
        result = operation(record, *own, **own_named)
        elements.append(narrowed(record, result, [*own, *own_named.values()]))
    return Vector(elements)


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
    return narrowed(record, result, [first])


def _load(tensor: Tensor, given: Any) -> Symbol | None:
    """A short cut for the usual indexing, with a position or a loaded integer for each axis."""
    keys = given if type(given) is tuple else (given,)
    if len(keys) != tensor.ndim or type(keys[0]) is not Symbol:
        return None
    record, nodes = keys[0].record, []
    for key in keys:
        node = key.value if type(key) is Symbol and key.record is record else None
        if type(node) is not Node or not BOOL < node.kind < FLOAT:
            return None
        nodes.append(node)
    return Symbol(record, record.load(tensor, nodes))


def _indexed(record: Record, target: Any, given: Any) -> Node | Lookup | Vector:
    given = (given,) if type(given) is Symbol or not isinstance(given, tuple) else given
    keys = [_plain(key) for key in given]
    value = target.value if isinstance(target, Symbol) else Lookup(target, [None] * target.dim())
    if not isinstance(value, Lookup):
        keys = [key for key in keys if key is not Ellipsis]
        if not isinstance(value, Vector) or len(keys) != 1 or not isinstance(keys[0], int):
            refuse("indexing a result that is computed from the indices", "index its inputs")
        _check_place(keys[0], len(value.elements))
        return value.elements[keys[0]]

    tensor, indices, axes = value.tensor, list(value.indices), value.open_axes()
    if any(key is None or isinstance(key, list) for key in keys):
        refuse("None or a list as an index")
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


def _check_place(place: int, size: int) -> None:
    if not -size <= place < size:
        raise IndexError(f"index {place} is outside an axis of size {size}")


def _index(record: Record, key: Any, size: int) -> Node:
    if isinstance(key, int):
        _check_place(key, size)
    index = single(record, key, "an index")
    if index.kind in (BOOL, FLOAT):
        refuse(f"an index of dtype {dtype_of(index)}", "cast it to an integer")
    return index

"""The expression graph that a call's functions leave, in the C API's text, with its arguments."""

from typing import Any, NoReturn

import torch
from torch import Tensor

# The types of a graph, in the order in which PyTorch promotes them.
BOOL, INT, LONG, FLOAT = range(4)
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
# The integers that a graph holds as ints, and their bits.
NARROW = {torch.uint8: 8, torch.int8: 8, torch.int16: 16}

# Limits of the library's, which would else let a recording run on before it is refused.
MOST_NODES = 256
MOST_TENSORS = 10
MOST_AXES = 4

_CASTS = ("to_bool", "to_int", "to_long", "to_float")
_LOADS = {
    torch.float32: ("load_float32", FLOAT),
    torch.float16: ("load_float16", FLOAT),
    torch.bfloat16: ("load_bfloat16", FLOAT),
    torch.bool: ("load_bool", BOOL),
    torch.int8: ("load_int8", INT),
    torch.int32: ("load_int32", INT),
    torch.int64: ("load_int64", LONG),
}


class RecordingError(NotImplementedError):
    """A function does something that no graph can express."""


def refuse(what: str, advice: str = "") -> NoReturn:
    raise RecordingError(
        f"{what} can't be recorded in a score_mod or mask_mod{'; ' if advice else ''}{advice}"
    )


def refuse_own_derivative() -> NoReturn:
    refuse(
        "a custom autograd.Function, or other code that turns gradients off,",
        "write it with PyTorch's own operations",
    )


class Node:
    __slots__ = ("kind", "number")

    def __init__(self, number: int, kind: int) -> None:
        self.number = number
        self.kind = kind


class Narrow(Node):
    """An int that has fewer bits in PyTorch, so that its arithmetic wraps around sooner."""

    __slots__ = ("dtype",)

    def __init__(self, number: int, dtype: torch.dtype) -> None:
        self.number = number
        self.kind = INT
        self.dtype = dtype


Number = bool | int | float
Operand = Node | Number

# By kind and number. A node never changes, and finding one is quicker than making it.
_NODES = [[Node(number, kind) for number in range(MOST_NODES)] for kind in range(len(DTYPES))]
SCORE = _NODES[FLOAT][0]
INDICES = tuple(_NODES[INT][1:5])


def kind_of(operand: Operand) -> int:
    if isinstance(operand, Node):
        return operand.kind
    if isinstance(operand, int) and type(operand) is not bool:
        return INT if -(1 << 31) <= operand < 1 << 31 else LONG
    if isinstance(operand, (float, torch.SymFloat)):
        return FLOAT
    if isinstance(operand, (bool, torch.SymBool)):
        return BOOL
    if isinstance(operand, torch.SymInt):  # a size, on which to branch would limit an export
        return INT
    raise TypeError(f"an operand has type {type(operand).__name__}; expected a number or a tensor")


def dtype_of(node: Node) -> torch.dtype:
    return node.dtype if isinstance(node, Narrow) else DTYPES[node.kind]


class Record:
    """No number's value shows in the statements, so equal ones never share a slot."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.statements = ["score", "batch", "head", "query", "key"]
        self.results: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.differentiable = False  # whether gradients pass through what is recorded now
        self.aliases: list[Any] = []  # symbols that PyTorch may have made one tensor
        self._originals: list[Tensor] = []
        self._positions: dict[int, Node] = {}

    def text(self) -> str:
        return ";".join(self.statements + self.results)

    def add(self, statement: str, kind: int) -> Node:
        number = len(self.statements)
        if number == MOST_NODES:
            _refuse_size(MOST_NODES, "operations")
        if kind == FLOAT and self.differentiable and not torch.is_grad_enabled():
            refuse_own_derivative()
        self.statements.append(statement)
        return _NODES[kind][number]

    def unary(self, name: str, a: Operand, kind: int) -> Node:
        return self.add(f"{name}({self.cast(a, kind).number})", kind)

    def binary(self, name: str, a: Operand, b: Operand, kind: int, result: int = -1) -> Node:
        first = a if isinstance(a, Node) and a.kind == kind else self.cast(a, kind)
        second = b if isinstance(b, Node) and b.kind == kind else self.cast(b, kind)
        return self.add(f"{name}({first.number},{second.number})", kind if result < 0 else result)

    def on_ints(self, name: str, a: Node, b: Node | int, result: int) -> Node:
        """A short cut for `binary`, where both are ints. A number must fit in one."""
        statements = self.statements
        if isinstance(b, Node):
            second = b.number
        else:
            second = len(statements)
            statements.append(f"int.{len(self.integers)}")
            self.integers.append(b)
        number = len(statements)
        if number >= MOST_NODES:
            _refuse_size(MOST_NODES, "operations")
        statements.append(f"{name}({a.number},{second})")
        return _NODES[result][number]

    def cast(self, operand: Operand, kind: int) -> Node:
        if isinstance(operand, Node):
            if operand.kind == kind:
                return operand
            return self.add(f"{_CASTS[kind]}({operand.number})", kind)
        if kind == BOOL:
            return self.add("true" if operand else "false", BOOL)
        if kind != FLOAT:
            return self.integer("int" if kind == INT else "long", operand, kind)
        self.reals.append(operand if isinstance(operand, float) else operand * 1.0)
        return self.add(f"real.{len(self.reals) - 1}", FLOAT)

    def integer(self, name: str, value: Number, kind: int) -> Node:
        if not isinstance(value, torch.SymInt):
            end = 1 << 31 if kind == INT else 1 << 63
            if not -end <= value < end:
                refuse(f"the number {value}", f"it must fit in {DTYPES[kind]}")
        self.integers.append(value if isinstance(value, (int, torch.SymInt)) else int(value))
        return self.add(f"{name}.{len(self.integers) - 1}", kind)

    def wrapped(self, node: Node, dtype: torch.dtype) -> Narrow:
        """An int's lowest bits, read as one of the NARROW dtypes."""
        if dtype == torch.uint8:
            return Narrow(self.binary("bit_and", node, 0xFF, INT).number, dtype)
        spare = self.cast(32 - NARROW[dtype], INT)
        raised = self.binary("shift_left", node, spare, INT)
        return Narrow(self.binary("shift_right", raised, spare, INT).number, dtype)

    def position(self, place: int) -> Node:
        """An index along an axis that is read whole."""
        if place not in self._positions:
            self._positions[place] = self.cast(place, INT)
        return self._positions[place]

    def load(self, tensor: Tensor, indices: list[Node]) -> Node:
        slot = self._slot_of(tensor)
        name, kind = _LOADS[self.tensors[slot].dtype]
        inputs = ""
        for index in indices:
            inputs += f",{index.number}"
        node = self.add(f"{name}.{slot}({inputs[1:]})" if indices else f"{name}.{slot}", kind)
        if kind != INT or tensor.dtype not in NARROW:
            return node
        signed = tensor.dtype != torch.uint8
        return Narrow(node.number, tensor.dtype) if signed else self.wrapped(node, tensor.dtype)

    def _slot_of(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self._originals):
            if known is tensor:
                return slot
        if len(self.tensors) == MOST_TENSORS:
            _refuse_size(MOST_TENSORS, "captured tensors")
        if tensor.ndim > MOST_AXES:
            refuse(f"a tensor with {tensor.dim()} axes", f"at most {MOST_AXES} can be indexed")
        if tensor.layout != torch.strided:
            refuse(f"a tensor with the layout {tensor.layout}", "make it dense")
        self._originals.append(tensor)
        if tensor.dtype not in _LOADS:
            tensor = _in_loaded_dtype(tensor)
        self.tensors.append(tensor if tensor.ndim > 0 else tensor.to(self.device))
        return len(self.tensors) - 1


def _in_loaded_dtype(tensor: Tensor) -> Tensor:
    if tensor.is_complex() or tensor.is_quantized:
        refuse(f"a tensor of dtype {tensor.dtype}")
    if tensor.is_floating_point():
        return tensor.float()
    if tensor.dtype == torch.uint8:
        return tensor.view(torch.int8)
    return tensor.int() if tensor.dtype in NARROW else tensor.long()


def _refuse_size(limit: int, what: str) -> NoReturn:
    raise RecordingError(
        f"score_mod and mask_mod together use more than {limit} {what}, which is the limit; "
        "compute part of them beforehand, as a tensor to index"
    )

"""The expression graph that a call's functions leave, in the C API's text, with its arguments."""

from typing import NoReturn

import torch
from torch import Tensor

# The types of a graph, in the order in which PyTorch promotes them.
BOOL, INT, LONG, FLOAT = range(4)
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)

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


class Node:
    def __init__(self, number: int, kind: int) -> None:
        self.number = number
        self.kind = kind


Number = bool | int | float
Operand = Node | Number

SCORE = Node(0, FLOAT)
INDICES = (Node(1, INT), Node(2, INT), Node(3, INT), Node(4, INT))


def kind_of(operand: Operand) -> int:
    if isinstance(operand, Node):
        return operand.kind
    if isinstance(operand, bool):
        return BOOL
    if isinstance(operand, (float, torch.SymFloat)):
        return FLOAT
    return INT if -(1 << 31) <= operand < 1 << 31 else LONG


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
        self._originals: list[Tensor] = []
        self._positions: dict[int, Node] = {}

    def text(self) -> str:
        return ";".join(self.statements + self.results)

    def add(self, statement: str, kind: int) -> Node:
        number = len(self.statements)
        if number == MOST_NODES:
            _refuse_size(MOST_NODES, "operations")
        if kind == FLOAT and self.differentiable and not torch.is_grad_enabled():
            refuse(
                "a custom autograd.Function, or other code that turns gradients off,",
                "write it with PyTorch's own operations",
            )
        self.statements.append(statement)
        return Node(number, kind)

    def unary(self, name: str, a: Operand, kind: int) -> Node:
        return self.add(f"{name}({self.cast(a, kind).number})", kind)

    def binary(self, name: str, a: Operand, b: Operand, kind: int, result: int = -1) -> Node:
        first = a if isinstance(a, Node) and a.kind == kind else self.cast(a, kind)
        second = b if isinstance(b, Node) and b.kind == kind else self.cast(b, kind)
        return self.add(f"{name}({first.number},{second.number})", kind if result < 0 else result)

    def cast(self, operand: Operand, kind: int) -> Node:
        if isinstance(operand, Node):
            if operand.kind == kind:
                return operand
            return self.add(f"{_CASTS[kind]}({operand.number})", kind)
        if kind == BOOL:
            return self.add("true" if operand else "false", BOOL)
        if kind != FLOAT:
            return self.integer("int" if kind == INT else "long", int(operand), kind)
        self.reals.append(operand * 1.0)
        return self.add(f"real.{len(self.reals) - 1}", FLOAT)

    def integer(self, name: str, value: int, kind: int) -> Node:
        if kind == LONG and not -(1 << 63) <= value < 1 << 63:
            refuse(f"the integer {value}", "it must fit in 64 bits")
        self.integers.append(value)
        return self.add(f"{name}.{len(self.integers) - 1}", kind)

    def position(self, place: int) -> Node:
        """An index along an axis that is read whole."""
        if place not in self._positions:
            self._positions[place] = self.cast(place, INT)
        return self._positions[place]

    def load(self, tensor: Tensor, indices: list[Node]) -> Node:
        slot = self._slot_of(tensor)
        name, kind = _LOADS[self.tensors[slot].dtype]
        inputs = ",".join([str(index.number) for index in indices])
        return self.add(f"{name}.{slot}({inputs})" if indices else f"{name}.{slot}", kind)

    def _slot_of(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self._originals):
            if known is tensor:
                return slot
        if len(self.tensors) == MOST_TENSORS:
            _refuse_size(MOST_TENSORS, "captured tensors")
        if tensor.dim() > MOST_AXES:
            refuse(f"a tensor with {tensor.dim()} axes", f"at most {MOST_AXES} can be indexed")
        self._originals.append(tensor)
        if tensor.dtype not in _LOADS:
            if tensor.is_complex():
                refuse(f"a tensor of dtype {tensor.dtype}")
            tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
        self.tensors.append(tensor if tensor.dim() > 0 else tensor.to(self.device))
        return len(self.tensors) - 1


def _refuse_size(limit: int, what: str) -> NoReturn:
    raise RecordingError(
        f"score_mod and mask_mod together use more than {limit} {what}, which is the limit; "
        "compute part of them beforehand, as a tensor to index"
    )

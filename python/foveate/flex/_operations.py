"""PyTorch's operations on single numbers, as nodes of a record. Each keeps its argument names."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foveate.flex._record import (
    BOOL,
    FLOAT,
    INT,
    LONG,
    NARROW,
    Narrow,
    Node,
    Operand,
    Record,
    dtype_of,
    kind_of,
    refuse,
    refuse_own_derivative,
)

Operation = Callable[..., Node]

_KINDS: dict[object, int] = {
    bool: BOOL,
    int: LONG,
    float: FLOAT,
    torch.bool: BOOL,
    **dict.fromkeys(NARROW, INT),
    torch.int32: INT,
    torch.int64: LONG,
    torch.float16: FLOAT,
    torch.bfloat16: FLOAT,
    torch.float32: FLOAT,
    torch.float64: FLOAT,
}
_MOST_PRODUCTS = 8  # of a power that is multiplied out
_SOFTPLUS_IS_LINEAR = 20  # from here on, in fp32


def _shared(a: Operand, b: Operand, least: int = BOOL) -> int:
    """Python's integers take the width of an integer tensor, and are 64 bits wide without one."""
    first = a.kind if isinstance(a, Node) else kind_of(a)
    second = b.kind if isinstance(b, Node) else kind_of(b)
    kind = first if first > second else second
    if kind > INT or kind == least == BOOL:
        return kind
    has_width = (first == INT and isinstance(a, Node)) or (second == INT and isinstance(b, Node))
    return INT if has_width else LONG


def _joined(
    r: Record, name: str, a: Operand, b: Operand, of_bools: str = "", result: int = -1
) -> Node:
    """In the type that the operands share. Two bools take `of_bools`, or else count as integers."""
    # Most of a function works on positions, so those take a short cut.
    fits = b.kind == INT if type(b) is Node else type(b) is int and -(1 << 31) <= b < 1 << 31
    if fits and type(a) is Node and a.kind == INT:
        return r.on_ints(name, a, b, INT if result < 0 else result)  # type: ignore[arg-type]
    kind = _shared(a, b, BOOL if of_bools else INT)
    return r.binary(of_bools if kind == BOOL else name, a, b, kind, result)


def narrowed(r: Record, result: Node, operands: Sequence[Any]) -> Node:
    """Gives an int the dtype that is named among the operands, or else that of their widest int."""
    if result.kind != INT:
        return result
    dtypes = [x for x in operands if isinstance(x, torch.dtype)]
    dtypes = dtypes or [dtype_of(x) for x in operands if isinstance(x, Node) and x.kind == INT]
    if not dtypes or torch.int32 in dtypes:
        return Node(result.number, INT)
    dtype = dtypes[0] if all(x == dtypes[0] for x in dtypes) else torch.int16
    return (
        result if isinstance(result, Narrow) and result.dtype == dtype else r.wrapped(result, dtype)
    )


def add(r: Record, input: Operand, other: Operand, *, alpha: Operand | None = None) -> Node:
    if alpha is not None:
        other = mul(r, r.cast(other, _shared(input, other)), alpha)
    return _joined(r, "add", input, other, "bit_or")


def sub(r: Record, input: Operand, other: Operand, *, alpha: Operand | None = None) -> Node:
    if alpha is not None:
        other = mul(r, r.cast(other, _shared(input, other)), alpha)
    return _joined(r, "sub", input, other)


def mul(r: Record, input: Operand, other: Operand) -> Node:
    return _joined(r, "mul", input, other, "bit_and")


def div(r: Record, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return r.binary("div", input, other, FLOAT)
    if rounding_mode == "floor":
        return floor_divide(r, input, other)
    if rounding_mode != "trunc":
        refuse(f"div with rounding_mode={rounding_mode!r}")
    if _shared(input, other) == FLOAT:
        return trunc(r, div(r, input, other))
    size = floor_divide(r, absolute(r, input), absolute(r, other))
    return where(r, ne(r, lt(r, input, 0), lt(r, other, 0)), neg(r, size), size)


def _divided(r: Record, name: str, a: Operand, b: Operand, kind: int) -> Node:
    if kind == INT and not isinstance(b, Node) and b > 0:
        return r.binary(name, a, r.integer("divisor", b, INT), INT)
    return r.binary(name, a, b, kind)


def floor_divide(r: Record, input: Operand, other: Operand) -> Node:
    kind = _shared(input, other, INT)
    if kind == FLOAT:
        return r.unary("floor", div(r, input, other), FLOAT)
    return _divided(r, "floor_div", input, other, kind)


def remainder(r: Record, input: Operand, other: Operand) -> Node:
    kind = _shared(input, other, INT)
    if kind == FLOAT:
        times = floor_divide(r, input, other)  # The divisor may be infinite.
        return where(r, eq(r, times, 0), input, sub(r, input, mul(r, times, other)))
    return _divided(r, "mod", input, other, kind)


def power(r: Record, input: Operand, exponent: Operand) -> Node:
    kind = _shared(input, exponent, INT)
    if isinstance(input, Node) and not isinstance(exponent, Node):
        if exponent == 0.5:
            return r.unary("sqrt", input, FLOAT)
        for factors in range(1, _MOST_PRODUCTS + 1):  # which is exact, unlike pow
            if exponent == factors:
                result = base = r.cast(input, kind)
                for _ in range(factors - 1):
                    result = mul(r, result, base)
                return result
    if kind == FLOAT:
        return r.binary("pow", input, exponent, FLOAT)
    if isinstance(input, Node) or input != 2:
        refuse("pow of two integers", "index a tensor of the powers")
    return r.binary("shift_left", 1, exponent, kind)


def neg(r: Record, input: Operand) -> Node:
    return r.unary("neg", input, max(kind_of(input), INT))


def absolute(r: Record, input: Operand) -> Node:
    return r.unary("abs", input, max(kind_of(input), INT))


def minimum(r: Record, input: Operand, other: Operand) -> Node:
    return _joined(r, "min", input, other, "bit_and")


def maximum(r: Record, input: Operand, other: Operand) -> Node:
    return _joined(r, "max", input, other, "bit_or")


def clamp(
    r: Record, input: Operand, min: Operand | None = None, max: Operand | None = None
) -> Node:
    """A float that meets a bound keeps its whole gradient, as in PyTorch."""
    result = input if isinstance(input, Node) else r.cast(input, kind_of(input))
    for bound, is_low in ((min, True), (max, False)):
        if bound is None:
            continue
        if result.kind != FLOAT and (type(bound) is int or kind_of(bound) != FLOAT):
            result = maximum(r, result, bound) if is_low else minimum(r, result, bound)
        else:
            edge = r.cast(bound, FLOAT)
            beyond = lt(r, result, edge) if is_low else lt(r, edge, result)
            if bound is edge:  # It may be NaN, which must show.
                beyond = r.binary("bit_or", beyond, ne(r, edge, edge), BOOL)
            result = where(r, beyond, edge, result)
    return result


def where(r: Record, condition: Operand, input: Operand, other: Operand) -> Node:
    kind = _shared(input, other)
    inputs = (r.cast(condition, BOOL), r.cast(input, kind), r.cast(other, kind))
    return r.add(f"where({inputs[0].number},{inputs[1].number},{inputs[2].number})", kind)


def _comparison(name: str) -> Operation:
    def compare(r: Record, input: Operand, other: Operand) -> Node:
        return _joined(r, name, input, other, name, BOOL)

    return compare


def _on_bits(name: str, least: int) -> Operation:
    def combine(r: Record, input: Operand, other: Operand) -> Node:
        kind = _shared(input, other, least)
        if kind == FLOAT:
            refuse(f"{name} of a float")
        return r.binary(name, input, other, kind)

    return combine


def _logical(name: str) -> Operation:
    return lambda r, input, other: r.binary(name, input, other, BOOL)


def _function(name: str) -> Operation:
    return lambda r, input: r.unary(name, input, FLOAT)


def swapped(operation: Operation) -> Operation:
    return lambda r, input, other: operation(r, other, input)


lt, le, eq, ne = (_comparison(name) for name in ("lt", "le", "eq", "ne"))
exp, log, sqrt, tanh, sigmoid = (_function(x) for x in ("exp", "log", "sqrt", "tanh", "sigmoid"))


def invert(r: Record, input: Operand) -> Node:
    if kind_of(input) == FLOAT:
        refuse("bitwise_not of a float")
    return r.unary("bit_not", input, kind_of(input))


def floor(r: Record, input: Operand) -> Node:
    kind = kind_of(input)
    return r.unary("floor", input, FLOAT) if kind == FLOAT else r.cast(input, kind)


def ceil(r: Record, input: Operand) -> Node:
    return neg(r, floor(r, neg(r, input)))


def trunc(r: Record, input: Operand) -> Node:
    return where(r, lt(r, input, 0), ceil(r, input), floor(r, input))


def sign(r: Record, input: Operand) -> Node:
    return r.cast(r.binary("sub", lt(r, 0, input), lt(r, input, 0), INT), kind_of(input))


def relu(r: Record, input: Operand, inplace: bool = False) -> Node:
    if inplace:
        refuse("relu with inplace=True")
    zero = r.cast(0, max(kind_of(input), INT))
    return where(r, le(r, input, zero), zero, input)


def _log1p_in_parts(r: Record, x: Node) -> tuple[Node, Node]:
    """log(1 + x), and what rounding took from the sum, which belongs to it for an x up to 1."""
    one = r.cast(1, FLOAT)
    total = add(r, x, one)
    return log(r, total), sub(r, x, sub(r, total, one))


def log1p(r: Record, input: Operand) -> Node:
    x = r.cast(input, FLOAT)
    rough, lost = _log1p_in_parts(r, x)
    return where(r, lt(r, x, 1), add(r, rough, lost), rough)


def log_sigmoid(r: Record, input: Operand) -> Node:
    x = r.cast(input, FLOAT)
    rest = add(r, *_log1p_in_parts(r, exp(r, neg(r, absolute(r, x)))))
    return sub(r, minimum(r, x, 0.0), rest)


def softplus(
    r: Record, input: Operand, beta: float = 1, threshold: float = _SOFTPLUS_IS_LINEAR
) -> Node:
    scaled = input if beta == 1 else mul(r, r.cast(input, FLOAT), beta)
    result = neg(r, log_sigmoid(r, neg(r, scaled)))
    result = result if beta == 1 else div(r, result, beta)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return result
    return where(r, lt(r, threshold, scaled), input, result)


def gelu(r: Record, input: Operand, approximate: str = "none") -> Node:
    if approximate == "tanh":
        inner = mul(r, input, add(r, mul(r, mul(r, input, input), 0.044715), 1))
        step = tanh(r, mul(r, inner, math.sqrt(2 / math.pi)))
    elif approximate == "none":
        step = r.unary("erf", mul(r, input, math.sqrt(0.5)), FLOAT)
    else:
        refuse(f"gelu with approximate={approximate!r}")
    return mul(r, mul(r, input, 0.5), add(r, step, 1))


def silu(r: Record, input: Operand, inplace: bool = False) -> Node:
    if inplace:
        refuse("silu with inplace=True")
    return mul(r, input, sigmoid(r, input))


def _kind_for(dtype: object, otherwise: Operand) -> int:
    if dtype is None:
        return kind_of(otherwise)
    if dtype not in _KINDS:
        refuse(f"a cast to {dtype}", "name a dtype such as torch.int64 or torch.float32")
    return _KINDS[dtype]


def to(r: Record, input: Operand, *targets: Any, **options: Any) -> Node:
    """Devices mean nothing here, and every float has 32 bits."""
    dtype = None
    for target in (*targets, *options.values()):
        # `type` also takes a class of tensors, or its name.
        if isinstance(target, (torch.dtype, type)) or (isinstance(target, str) and "." in target):
            dtype = target
    return r.cast(input, _kind_for(dtype, input))


def clone(r: Record, input: Operand, memory_format: object = None) -> Node:
    if kind_of(input) == FLOAT and r.differentiable and not torch.is_grad_enabled():
        refuse_own_derivative()
    return r.cast(input, kind_of(input))


def full_like(
    r: Record, input: Operand, fill_value: Operand, *, dtype: torch.dtype | None = None, **_: Any
) -> Node:
    return r.cast(fill_value, _kind_for(dtype, input))


def new_full(r: Record, input: Operand, size: Any, fill_value: Operand, **options: Any) -> Node:
    if size not in ((), [], (1,), [1], 1):
        refuse(f"a new tensor of size {size}", "expected ()")
    return full_like(r, input, fill_value, **options)


OPERATIONS: dict[str, Operation] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": div,
    "floor_divide": floor_divide,
    "remainder": remainder,
    "pow": power,
    "square": lambda r, input: power(r, input, 2),
    "reciprocal": lambda r, input: div(r, 1, input),
    "neg": neg,
    "abs": absolute,
    "sign": sign,
    "minimum": minimum,
    "maximum": maximum,
    "clamp": clamp,
    "clamp_min": lambda r, input, min: clamp(r, input, min),
    "clamp_max": lambda r, input, max: clamp(r, input, None, max),
    "where": where,
    "Tensor.where": lambda r, input, condition, other: where(r, condition, input, other),
    "masked_fill": lambda r, input, mask, value: where(r, mask, full_like(r, input, value), input),
    "lt": lt,
    "le": le,
    "gt": swapped(lt),
    "ge": swapped(le),
    "eq": eq,
    "ne": ne,
    "bitwise_and": _on_bits("bit_and", BOOL),
    "bitwise_or": _on_bits("bit_or", BOOL),
    "bitwise_xor": _on_bits("bit_xor", BOOL),
    "bitwise_not": invert,
    "bitwise_left_shift": _on_bits("shift_left", INT),
    "bitwise_right_shift": _on_bits("shift_right", INT),
    "logical_and": _logical("bit_and"),
    "logical_or": _logical("bit_or"),
    "logical_xor": _logical("bit_xor"),
    "logical_not": lambda r, input: r.unary("bit_not", input, BOOL),
    "floor": floor,
    "ceil": ceil,
    "trunc": trunc,
    "exp": exp,
    "exp2": _function("exp2"),
    "log": log,
    "log2": _function("log2"),
    "log1p": log1p,
    "sqrt": sqrt,
    "rsqrt": lambda r, input: div(r, 1, sqrt(r, input)),
    "tanh": tanh,
    "erf": _function("erf"),
    "sigmoid": sigmoid,
    "log_sigmoid": log_sigmoid,
    "softplus": softplus,
    "relu": relu,
    "gelu": gelu,
    "silu": silu,
    "to": to,
    "clone": clone,
    "full_like": full_like,
    "ones_like": lambda r, input, **options: full_like(r, input, 1, **options),
    "zeros_like": lambda r, input, **options: full_like(r, input, 0, **options),
    "new_full": new_full,
    "new_ones": lambda r, input, size, **options: new_full(r, input, size, 1, **options),
    "new_zeros": lambda r, input, size, **options: new_full(r, input, size, 0, **options),
}

# The methods that mean `to`, with the dtype that each implies.
CASTS: dict[str, tuple[torch.dtype, ...]] = {
    **dict.fromkeys(("to", "type", "type_as"), ()),
    **dict.fromkeys(("half", "bfloat16", "float", "double"), (torch.float32,)),
    "bool": (torch.bool,),
    "byte": (torch.uint8,),
    "char": (torch.int8,),
    "short": (torch.int16,),
    "int": (torch.int32,),
    "long": (torch.int64,),
}

# Python's operators, without their underscores.
OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_SYNONYMS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "min": "minimum",
    "max": "maximum",
    "clip": "clamp",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "contiguous": "clone",
    "positive": "clone",
    "__pos__": "clone",
    "__invert__": "bitwise_not",
    **{f"__{name}__": name for name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    **{f"__{operator}__": name for operator, name in OPERATORS.items()},
}
OPERATIONS |= {synonym: OPERATIONS[name] for synonym, name in _SYNONYMS.items()}
OPERATIONS |= {f"__r{x}__": swapped(OPERATIONS[name]) for x, name in OPERATORS.items()}
OPERATIONS |= {"__rdiv__": swapped(div), "rsub": swapped(sub)}

# Each in-place operation, and the one that gives its result.
IN_PLACE = {f"__i{operator}__": name for operator, name in OPERATORS.items()}
IN_PLACE |= {"__idiv__": "div", **{f"{name}_": name for name in OPERATIONS if name[0] != "_"}}

# How a reduction joins two elements, and the least type of its result.
REDUCTIONS: dict[str, tuple[Operation, int]] = {
    "any": (_logical("bit_or"), BOOL),
    "all": (_logical("bit_and"), BOOL),
    "sum": (add, LONG),
    "dot": (add, INT),  # of the products
    "amin": (minimum, BOOL),
    "amax": (maximum, BOOL),
}

"""Turns a caller's options into the C API's. Ranges, shapes and dtypes are checked there."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from foveate._call import _eager

UNBOUNDED = -1
LARGEST_INT32 = (1 << 31) - 1
_NO_CHUNKS = 0
_AUTOMATIC = 0
_DROPOUT_STEPS = 1 << 16
_LARGEST_INTEGER = (1 << 63) - 1


class Options(NamedTuple):
    """The scalars of a problem. The binding and the registered ops take them in this order."""

    scale: float | None
    window_left: int
    window_right: int
    chunk: int
    causal: bool
    deterministic: bool
    softcap: float
    dropout: float  # a multiple of 2^-16
    splits: int
    batch_invariant: bool
    rotary_interleaved: bool
    keep: int = 0
    max_seqlen_q: int = 0
    key_stride: int = 1
    key_offset: int = 0
    max_scores: bool = False  # whether forward returns them
    tangent: bool = False  # whether this is that pass


def make_options(
    scale: float | None,
    window: Sequence[int | None] | None,
    chunk: int | None,
    causal: bool,
    deterministic: bool,
    softcap: float | None = None,
    dropout: float = 0.0,
    splits: int | None = None,
    batch_invariant: bool = False,
    rotary_interleaved: bool = False,
    max_seqlen_q: int | Tensor | None = None,
) -> Options:
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else window_bounds("window", window)
    return Options(
        None if scale is None else _scale(scale),
        left,
        right,
        _NO_CHUNKS if chunk is None else positive_integer("chunk", chunk),
        bool(causal),
        bool(deterministic),
        0.0 if softcap is None else _real("softcap", softcap),
        0.0 if type(dropout) is float and not dropout else dropout_rate("dropout", dropout),
        _AUTOMATIC if splits is None else min(positive_integer("splits", splits), LARGEST_INT32),
        bool(batch_invariant),
        bool(rotary_interleaved),
        0,
        0 if max_seqlen_q is None else query_hint(max_seqlen_q),
    )


def changed(options: Options, **fields: Any) -> Options:
    """`_replace`, which PyTorch 2.4's Dynamo can't trace."""
    values: list[Any] = [*options]
    for name, value in fields.items():
        values[Options._fields.index(name)] = value
    return Options(*values)


def with_shard(options: Options, stride: int, offset: int) -> Options:
    """The C API would take a stride of 0 for its default."""
    return changed(
        options,
        key_stride=at_least_one("key_stride", stride),
        key_offset=integer("key_offset", offset),
    )


def window_bounds(name: str, window: Sequence[int | None]) -> tuple[int, int]:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {window!r}; expected a pair (left, right)") from None
    return (
        UNBOUNDED if left is None else integer(name, left),
        UNBOUNDED if right is None else integer(name, right),
    )


def positive_integer(name: str, value: int, expected: str = "a positive integer or None") -> int:
    value = integer(name, value)
    if value < 1:
        raise ValueError(f"{name} is {value}; expected {expected}")
    return value


def at_least_one(name: str, value: int) -> int:
    return positive_integer(name, value, "at least 1")


def check_length_hints(max_seqlen_q: object, max_seqlen_k: object = None) -> None:
    """The kernels find the true lengths themselves, so any value will do."""
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if hint is not None and not isinstance(hint, (int, Tensor, Integral, torch.SymInt)):
            raise TypeError(f"{name} is {hint!r}; expected an integer, a tensor or None")


def query_hint(max_seqlen_q: object) -> int:
    """0, for unknown, if it is a tensor: reading that would wait for its device."""
    if type(max_seqlen_q) is int or isinstance(max_seqlen_q, torch.SymInt):
        return cast(int, max_seqlen_q)
    check_length_hints(max_seqlen_q)
    return int(max_seqlen_q) if isinstance(max_seqlen_q, Integral) else 0


def dropout_rate(name: str, rate: float) -> float:
    """The rate that dropout realises: the nearest multiple of 2^-16 below 1."""
    rate = _real(name, rate)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} is {rate}; expected a rate in [0, 1)")
    return min(int(rate * _DROPOUT_STEPS + 0.5), _DROPOUT_STEPS - 1) / _DROPOUT_STEPS


def unsupported(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported by this version of Foveate")


def _scale(scale: float) -> float:
    scale = _real("scale", scale)
    if scale != scale:  # The C API would take NaN for its default.
        raise ValueError("scale is nan; expected a finite number or None")
    return scale


def _unwrapped(name: str, value: object) -> object:
    """As in PyTorch, a tensor of one element stands for its value."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    _eager.refuse_derivatives({name: value}, "options get none")
    return value.item()


def _real(name: str, value: object) -> float:
    if isinstance(value, float):
        return value
    value = _unwrapped(name, value)
    if isinstance(value, torch.SymFloat):
        return cast(float, value)
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def integer(name: str, value: object) -> int:
    if type(value) is not int:
        value = _unwrapped(name, value)
        if isinstance(value, torch.SymInt):
            return cast(int, value)
        if not isinstance(value, Integral):
            raise TypeError(f"{name} has the value {value!r}; expected an integer")
        value = int(value)
    if not -_LARGEST_INTEGER <= value <= _LARGEST_INTEGER:
        raise ValueError(f"{name} has the value {value}; expected an integer that fits 64 bits")
    return value

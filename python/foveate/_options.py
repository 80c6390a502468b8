"""Turns a caller's options into the C API's. Ranges, shapes and dtypes are checked there."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple, NoReturn, cast

import torch
from torch import Tensor

UNBOUNDED = -1
_NO_CHUNKS = 0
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


class Indices(NamedTuple):
    """Where the sequences of a batch lie."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None


def make_options(
    scale: float | None,
    window: Sequence[int | None] | None,
    chunk: int | None,
    causal: bool,
    deterministic: bool,
) -> Options:
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else window_bounds("window", window)
    return Options(
        None if scale is None else _scale(scale),
        left,
        right,
        _NO_CHUNKS if chunk is None else positive_integer("chunk", chunk),
        bool(causal),
        bool(deterministic),
    )


def window_bounds(name: str, window: Sequence[int | None]) -> tuple[int, int]:
    try:
        left, right = window
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {window!r}; expected a pair (left, right)") from None
    return (
        UNBOUNDED if left is None else _integer(name, left),
        UNBOUNDED if right is None else _integer(name, right),
    )


def positive_integer(name: str, value: int) -> int:
    value = _integer(name, value)
    if value < 1:
        raise ValueError(f"{name} is {value}; expected a positive integer or None")
    return value


def check_length_hint(name: str, hint: object) -> None:
    """The kernels find the true lengths themselves, so a hint's value is never read."""
    if hint is not None and not isinstance(hint, (int, Tensor, Integral, torch.SymInt)):
        raise TypeError(f"{name} is {hint!r}; expected an integer, a tensor or None")


def check_no_dropout(name: str, rate: float) -> None:
    """Accepts only the rates that are 0 at dropout's 16-bit resolution."""
    rate = _real(name, rate)
    if not 0 <= rate < 1:
        raise ValueError(f"{name} is {rate}; expected a rate in [0, 1)")
    if rate * _DROPOUT_STEPS >= 0.5:
        unsupported(name)


def unsupported(name: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported by this version of Foveate")


def _scale(scale: float) -> float:
    scale = _real("scale", scale)
    if scale != scale:  # The C API would take NaN for its default.
        raise ValueError("scale is nan; expected a finite number or None")
    return scale


def _real(name: str, value: object) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, torch.SymFloat):
        return cast(float, value)
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def _integer(name: str, value: object) -> int:
    if type(value) is not int:
        if isinstance(value, torch.SymInt):
            return cast(int, value)
        if not isinstance(value, Integral):
            raise TypeError(f"{name} has the value {value!r}; expected an integer")
        value = int(value)
    if not -_LARGEST_INTEGER <= value <= _LARGEST_INTEGER:
        raise ValueError(f"{name} has the value {value}; expected an integer that fits 64 bits")
    return value

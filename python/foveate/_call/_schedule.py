"""A step's schedule as Python holds it, and whether it fits a call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _layout, _operands
from foveate._call._operands import Operands
from foveate._call._options import Options

OPERAND = "step_schedule"
# Layers that share a schedule may have these or not.
_FREE_OPERANDS = ("sinks", "v_new", "cache_seqlens", *_operands.SCALES)
_PLANES = ("mask", "bias")
# The division of the work depends on these operands' layouts.
_OUTLINED = ("page_table", "tail_mask", *_PLANES, *_operands.SCALES)
_UNKNOWN = "unknown"  # a trait that agrees with any
_TYPES_WITH_MEMORY = (Tensor, torch.nn.Parameter)

# All that the host knows of a call. It is quick to make and compare, and `_traits` reads it.
Call = tuple[Any, ...]


class Accepted(NamedTuple):
    """What a call's checks found, which holds for any other with its outline."""

    unread: list[str]  # the tensors that the library doesn't get
    out_is_like_q: bool


class Schedule:
    """The division of one step's work, for all layers of a kind. `foveate.schedule` makes it."""

    def __init__(self, buffer: Tensor, call: Call) -> None:
        self._buffer = buffer
        self._call = call
        self._most_sequences = _sequences(call)
        self._accepted: dict[tuple[Any, ...], Accepted] = {}  # by the call's outline

    def __repr__(self) -> str:
        return (
            f"<foveate.Schedule of {_sequences(self._call)} sequences, in "
            f"{self._buffer.numel()} bytes on {self._buffer.device}>"
        )


class Request:
    """As `schedule=`, it makes `attention_with_cache` fill a schedule, and do nothing else."""

    def __init__(self, old: Schedule | None) -> None:
        self.old = old


def call_of(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, operands: Operands, options: Options
) -> Call:
    new = operands.get("k_new")
    try:
        shapes = (q.shape, k_cache.shape, v_cache.shape, operands["cache_seqlens"].shape)
        new_shape = None if new is None else new.shape
        outlines = {
            name: (x.shape, x.stride(), x.dtype)
            for name in _OUTLINED
            if name in operands
            and (isinstance(x := operands[name], Tensor) or name not in _operands.SCALES)
        }
        layouts = (k_cache.stride(), v_cache.stride(), outlines, _addresses(k_cache, v_cache))
        # Dynamo would compile anew for each value in a named tuple that it compares.
        return shapes, new_shape, q.dtype, k_cache.dtype, tuple(operands), tuple(options), layouts
    except (AttributeError, RuntimeError):
        _operands.require_tensors(_operands.given(k=new) | {"q": q, "k_cache": k_cache})
        others = {name: x for name, x in operands.items() if name not in _operands.SCALES}
        _operands.require_tensors({"v_cache": v_cache} | others)
        raise


def buffer_to_read(schedule: Schedule, call: Call, q: Tensor) -> Tensor:
    _check_kind(schedule, q)
    if call != schedule._call:
        now, before = _traits(call), _traits(schedule._call)
        for name in {**now, **before}:
            pair = (now.get(name), before.get(name))
            if pair[0] != pair[1] and _UNKNOWN not in pair:
                raise ValueError(
                    f"{name} is {now.get(name)}, but was {before.get(name)} when schedule was "
                    "made; expected a schedule for this step and this kind of layer"
                )
    return schedule._buffer


def buffer_to_refill(schedule: Schedule, call: Call, q: Tensor) -> Tensor:
    """The binding checks the bytes. This check holds also on a back end that needs none."""
    _check_kind(schedule, q)
    if _sequences(call) > schedule._most_sequences:
        raise ValueError(
            f"schedule is too small: it has room for {schedule._most_sequences} sequences, but "
            f"the step has {_sequences(call)}; expected one first made for the largest batch"
        )
    return schedule._buffer


def filled(old: Schedule | None, buffer: Tensor, call: Call) -> Schedule:
    if old is None:
        return Schedule(buffer, call)
    old._call = call
    old._accepted = {}
    return old


def _check_kind(schedule: Schedule, q: Tensor) -> None:
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedule has type {type(schedule).__name__}; expected what foveate.schedule returns"
        )
    if schedule._buffer.device != q.device:
        raise ValueError(
            f"schedule is on {schedule._buffer.device}, but q is on {q.device}; expected a "
            "schedule made on q's device"
        )


def _sequences(call: Call) -> int:
    lengths = call[0][3]
    return lengths[0] if lengths else 0  # The library explains a wrong rank.


def _addresses(k_cache: Tensor, v_cache: Tensor) -> tuple[bool, bool] | None:
    """Whether the caches start at one address, and on lines. Traced tensors have none."""
    if torch.compiler.is_compiling() or _eager.is_transformed():
        return None
    if any(type(x) not in _TYPES_WITH_MEMORY or x.is_meta for x in (k_cache, v_cache)):
        return None
    keys, values = k_cache.data_ptr(), v_cache.data_ptr()
    return keys == values != 0, (keys | values) % _layout.ALIGNMENT == 0


def _traits(call: Call) -> dict[str, Any]:
    """What the calls that share a schedule have in common, under the caller's names."""
    (q, keys, values, _), new, dtype, cache_dtype, names, values_of_options, _ = call
    options = Options(*values_of_options)
    traits: dict[str, Any] = {"the number of sequences": _sequences(call)}
    traits |= {
        _launch.CACHE_ARGUMENTS.get(name, name): "given"
        for name in names
        if name not in _FREE_OPERANDS
    }
    traits |= {name: getattr(options, name) for name in Options._fields}
    del traits["scale"]
    traits |= {
        "window": (traits.pop("window_left"), traits.pop("window_right")),
        "softcap": "given" if options.softcap else None,
        "max_seqlen_q": options.max_seqlen_q or None if "cu_seqlens_q" in names else None,
        "the shape of q": tuple(q),
        "the shape of k": None if new is None else tuple(new),
        "the dtype of q": dtype,
        "the dtype of k_cache": cache_dtype,
        "the (kv_heads, dim) of k_cache": tuple(keys[-2:]),
        "the (kv_heads, dim) of v_cache": tuple(values[-2:]),
        "the page size": keys[1] if "page_table" in names and len(keys) > 1 else None,
    }
    return traits | _layout_traits(call)


def _layout_traits(call: Call) -> dict[str, Any]:
    (_, keys, values, _), _, _, dtype, _, _, (k_strides, v_strides, outlines, addresses) = call
    traits: dict[str, Any] = {}
    if "page_table" in outlines:
        traits["the shape of page_table"] = tuple(outlines["page_table"][0])
    else:
        traits["the (rows, capacity) of k_cache"] = tuple(keys[:2])
    for name, shape, strides in (("k_cache", keys, k_strides), ("v_cache", values, v_strides)):
        aligned = _layout.has_aligned_rows(shape, strides, dtype.itemsize)
        expanded = len(shape) > 1 and shape[1] > 1 and strides[1] == 0
        traits[f"the layout of {name}"] = (
            "aligned" if aligned else "expanded" if expanded else "unaligned"
        )
    shared, on_lines = addresses or (None, None)
    traits["v_cache"] = {True: "a view of k_cache", False: "apart", None: _UNKNOWN}[shared]
    traits["the caches' start"] = {True: "aligned", False: "unaligned", None: _UNKNOWN}[on_lines]

    for name in (*_PLANES, "tail_mask"):
        if name in outlines:
            shape, strides, _ = outlines[name]
            narrowed = [n if step != 0 else 1 for n, step in zip(shape, strides, strict=True)]
            sizes = shape if name == "tail_mask" else (1, 1, *narrowed)
            traits[f"the room in {name}"] = tuple(sizes[-2:])
    # Any other dtype is converted, which fills in an expanded axis.
    by_request = [
        len(shape) > 1 and shape[0] > 1 and (strides[0] != 0 or kind != torch.float32)
        for name, (shape, strides, kind) in outlines.items()
        if name in _operands.SCALES
    ]
    if "page_table" in outlines:
        traits["an FP8 scale for each sequence"] = "given" if any(by_request) else None
    return traits

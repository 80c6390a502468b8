"""Attention over a KV cache: straight to the library, or through its registered ops."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _layout, _operands, _options, _outputs, _schedule
from foveate._call._operands import Operands
from foveate._call._options import LARGEST_INT32, Options
from foveate._torch import _schema

TAIL = _schema.Tail(
    (
        *("cache_seqlens", "cu_seqlens_q", "seqlens_q", "page_table", "cache_rows", "leftpad"),
        *("k_scale", "v_scale", "k_new", "v_new", "cu_seqlens_new"),
        *("rotary_cos", "rotary_sin", "rotary_positions"),
        *_schema.RULE_OPERANDS,
    ),
    added=(
        *("tail_mask", "q_scale", "max_seqlen_q", _schedule.OPERAND, "q_rope"),
        *("total_seqlens", "key_stride", "key_offset"),
    ),
)


def same_lengths(length: int, q: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """A `cache_seqlens` that gives every sequence this length."""
    if not isinstance(length, (int, torch.SymInt, Integral)):
        raise TypeError(
            f"cache_seqlens has the value {length!r}; expected an int32 tensor, or one integer"
        )
    length = _options.integer("cache_seqlens", length)
    if not 0 <= length <= LARGEST_INT32:
        raise ValueError(f"cache_seqlens is {length}; expected a length that fits int32")
    _operands.require_tensors({"q": q, **_operands.given(cu_seqlens_q=cu_seqlens_q)})
    return q.new_full((_operands.count_sequences(q, cu_seqlens_q),), length, dtype=torch.int32)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None = None,
    schedules: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the LSE at least if it is wanted.

    With packed queries, the new keys have the same offsets unless there is a `cu_seqlens_new`. With
    `schedules` it only fills the schedule among the operands, or a new one, and returns that first.
    """
    tensors = [q, k_cache, v_cache, *operands.values()]
    changed = [k_cache, v_cache] if "k_new" in operands else []
    if out is not None:
        tensors.append(out)
        changed.append(out)
    direct = _eager.is_direct(tensors)
    if not direct and _operands.has_plain_scales(operands):
        operands = _operands.with_scale_tensors(operands, q)
        return attend(q, k_cache, v_cache, operands, options, want_lse, out, schedules)
    if not direct or _eager.needs_autograd(tensors):
        named = {"q": q, "k_cache": k_cache, "v_cache": v_cache, **_operands.given(out=out)}
        named.update({_launch.CACHE_ARGUMENTS.get(name, name): x for name, x in operands.items()})
        _operands.require_tensors(named)
        _eager.refuse_derivatives(named, "attention with a cache has no derivative")

    if torch._C._is_any_autocast_enabled():
        q, operands = _autocast(q, k_cache, operands)
    if "cu_seqlens_q" in operands and "k_new" in operands:
        operands = {"cu_seqlens_new": operands["cu_seqlens_q"], **operands}
    operands = _operands.translated(operands, q, k_cache)
    if out is None:
        allocate = _launch.allocate if direct else Tensor.new_empty
        out = allocate(q, _launch.out_shape(q, v_cache), dtype=_launch.out_dtype(q))
    elif out.shape[-1:] != v_cache.shape[-1:]:  # The library may not see v_cache.
        raise ValueError(
            f"out has shape {tuple(out.shape)}; expected {tuple(_launch.out_shape(q, v_cache))}"
        )
    elif direct:
        _check_apart(out, q, k_cache, v_cache, operands)

    if schedules:
        return _fill_schedule((q, k_cache, v_cache), out, operands, options, want_lse, direct), None
    if not direct:
        op = append_once_op if "k_new" in operands else read_op
        return out, op(q, k_cache, v_cache, out, *TAIL.flatten(operands, options))
    lse = _launch.forward_with_cache((q, k_cache, v_cache), out, operands, options, want_lse)
    for tensor in changed:
        _outputs.mark_changed(tensor)
    return out, lse


def _fill_schedule(
    inputs: Sequence[Tensor],
    out: Tensor,
    operands: Operands,
    options: Options,
    want_lse: bool,
    direct: bool,
) -> Tensor:
    if direct:
        return _launch.fill_schedule(inputs, out, operands, options, want_lse)
    others = {name: tensor for name, tensor in operands.items() if name != _schedule.OPERAND}
    arguments = (*inputs, out, *TAIL.flatten(others, options))
    if _schedule.OPERAND not in operands:
        made: Tensor = make_schedule_op(*arguments)
        return made
    refill_schedule_op(operands[_schedule.OPERAND], *arguments)
    return operands[_schedule.OPERAND]


def _check_apart(
    out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, operands: Operands
) -> None:
    inputs = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    if "k_new" in operands:
        inputs |= _operands.given(k=operands["k_new"], v=operands.get("v_new"))
    if "q_rope" in operands:
        inputs["q_rope"] = operands["q_rope"]
    _outputs.check_apart(out, inputs)


def _autocast(q: Tensor, k_cache: Tensor, operands: Operands) -> tuple[Tensor, Operands]:
    """A cache can't be cast, so the other inputs take its dtype unless that is FP8."""
    quantized = q.dtype in _operands.FP8
    dtype = k_cache.dtype if k_cache.element_size() > 1 else None
    if quantized:
        dtype = _launch.out_dtype(q)
    names = ("k_new", "v_new") if quantized else ("k_new", "v_new", "q_rope")
    new = {x: _eager.autocast(operands[x], dtype) for x in operands if x in names}
    return q if quantized else _eager.autocast(q, dtype), {**operands, **new}


def _kernel(q: Tensor, k_cache: Tensor, v_cache: Tensor | None, out: Tensor, *tail: Any) -> Any:
    inputs = (q, k_cache, k_cache if v_cache is None else v_cache)
    operands, options = TAIL.unflatten(tail)
    _check_apart(out, *inputs, operands)
    return _launch.forward_with_cache(inputs, out, operands, options, True)


def _fake(q: Tensor, k_cache: Tensor, v_cache: Tensor | None, out: Tensor, *tail: Any) -> Tensor:
    operands, _ = TAIL.unflatten(tail)
    _schema.check_one_device(
        _operands.given(q=q, k_cache=k_cache, v_cache=v_cache, out=out) | operands
    )
    return _launch.allocate_lse(q)


def _make_schedule(q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, *tail: Any) -> Tensor:
    return _launch.fill_schedule((q, k_cache, v_cache), out, *TAIL.unflatten(tail), True)


def _fake_schedule(q: Tensor, *rest: Any) -> Tensor:
    """Only the plan knows the size."""
    _fake(q, *rest)
    size = 0 if q.device.type == "meta" else torch.library.get_ctx().new_dynamic_size()
    return q.new_empty(size, dtype=torch.int8)


def _refill_schedule(
    buffer: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor, *tail: Any
) -> None:
    operands, options = TAIL.unflatten(tail)
    operands[_schedule.OPERAND] = buffer
    _launch.fill_schedule((q, k_cache, v_cache), out, operands, options, True)


def _fake_refill(buffer: Tensor, *rest: Any) -> None:
    _fake(*rest)


def _append_once(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> Any:
    """Compilers lose track of a changed view of another changed argument, so this hides it."""
    latent = _layout.is_first_columns(v_cache, k_cache)
    return append_op(q, k_cache, None if latent else v_cache, *rest)


def _schema_with(caches: str) -> str:
    return f"(Tensor q, {caches}, Tensor(c!) out, {TAIL.schema()}) -> Tensor"


# All return the LSE. A compiler may copy what an op mutates, so a mere read has an op of its own.
read_op = _schema.register(
    "_read_cache", _schema_with("Tensor k_cache, Tensor v_cache"), _kernel, _fake
)
append_op = _schema.register(
    "_append_to_cache", _schema_with("Tensor(a!) k_cache, Tensor(b!)? v_cache"), _kernel, _fake
)
_TO_SCHEDULE = f"Tensor q, Tensor k_cache, Tensor v_cache, Tensor out, {TAIL.schema()}"
make_schedule_op = _schema.register(
    "_make_schedule", f"({_TO_SCHEDULE}) -> Tensor", _make_schedule, _fake_schedule
)
refill_schedule_op = _schema.register(
    "_refill_schedule", f"(Tensor(a!) buffer, {_TO_SCHEDULE}) -> ()", _refill_schedule, _fake_refill
)
for _op in (read_op, append_op, make_schedule_op, refill_schedule_op):
    _schema.register_derivative(_op)
# Dynamo can't compare two tensors' memory, but the tracer that looks inside this op can.
append_once_op = _schema.register_composite(
    "_append_once", _schema_with("Tensor(a!) k_cache, Tensor(b!) v_cache"), _append_once
)

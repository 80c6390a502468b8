"""Attention over a KV cache with a schedule. A step's first layer is checked for all the rest."""

import torch
from torch import Tensor

from foveate import _native
from foveate._call import _eager, _launch, _operands, _outputs, _schedule
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._call._schedule import Accepted, Request, Schedule
from foveate._torch import _cache

Inputs = tuple[Tensor, Tensor, Tensor]
_MOST_ACCEPTED = 256  # for each schedule


def fill(
    request: Request,
    inputs: Inputs,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None,
) -> Schedule:
    call = _schedule.call_of(*inputs, operands, options)
    if request.old is not None:
        operands[_schedule.OPERAND] = _schedule.buffer_to_refill(request.old, call, inputs[0])
    buffer, _ = _cache.attend(*inputs, operands, options, want_lse, out, True)
    return _schedule.filled(request.old, buffer, call)


def attend(
    schedule: Schedule,
    inputs: Inputs,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if _eager.is_watched() or type(schedule) is not Schedule or torch._C._is_any_autocast_enabled():
        return _attend_checked(schedule, inputs, operands, options, want_lse, out)
    q, k_cache, v_cache = inputs
    tensors = {"q": q, "k": k_cache, "v": v_cache, **operands}
    outline = _native.outline(tensors, out, torch.is_grad_enabled())
    key = (outline, options, *operands)
    accepted = schedule._accepted.get(key)
    if accepted is None:
        results = _attend_checked(schedule, inputs, operands, options, want_lse, out)
        repeats = outline is not None and _operands.need_no_translation(operands)
        if repeats and len(schedule._accepted) < _MOST_ACCEPTED:
            read = _launch.cache_tensors(inputs, results[0], operands)
            unread = [name for name in tensors if name not in read]
            schedule._accepted[key] = Accepted(unread, _launch.is_like_its_out(q, v_cache))
        return results

    for name in accepted.unread:
        del tensors[name]
    tensors[_schedule.OPERAND] = schedule._buffer
    result = _launch.allocate_out(q, v_cache, accepted.out_is_like_q) if out is None else out
    tensors["out"] = result
    appends = "k_new" in operands
    if appends and "cu_seqlens_q" in operands:
        tensors["cu_seqlens_new"] = operands["cu_seqlens_q"]
    lse = _launch.run_on_cache(tensors, options, want_lse)
    if out is not None:
        _outputs.mark_changed(out)
    if appends:
        _outputs.mark_changed(k_cache)
        _outputs.mark_changed(v_cache)
    return result, lse


def _attend_checked(
    schedule: Schedule,
    inputs: Inputs,
    operands: Operands,
    options: Options,
    want_lse: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    call = _schedule.call_of(*inputs, operands, options)
    buffer = _schedule.buffer_to_read(schedule, call, inputs[0])
    return _cache.attend(*inputs, {**operands, _schedule.OPERAND: buffer}, options, want_lse, out)

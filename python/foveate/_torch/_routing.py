"""Attention without a cache: straight to the library, or through the registered ops.

A call's `sources` are (q, k, v), (q, kv) or (qkv,). The last two are stacked along the axis
before the heads, and their gradients are written in place in the same form.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch, _operands, _outputs
from foveate._call._operands import LEARNED, Operands
from foveate._call._options import Options
from foveate._torch import _costs, _dropout, _jagged, _ops, _sharded, _vmap

_STACK_AXIS = -3
_SOURCE_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}

_costs.register()
_vmap.register()


def attend(
    sources: Sequence[Tensor],
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> _launch.Results:
    """The results have the LSE at least if it is wanted, and the weights if they have lengths.

    The weights are the softmax's own, with the sign bit set where dropout dropped one. Dropout
    draws its state unless `operands` has a `dropout_state`.
    """
    tensors = (*sources, *operands.values()) if operands else sources
    if out is not None:
        tensors = (*tensors, out)
    direct = _eager.is_direct(tensors)
    if not direct:
        if _jagged.any_jagged(sources) and weights_lengths is None:
            return _jagged.attend(attend, _by_name(sources), operands, options, want_lse, out)
        if _sharded.any_sharded(tensors):
            call = (_by_name(sources), operands, options, want_lse, weights_lengths, out)
            return _sharded.attend(attend, *call)
        if _operands.has_plain_scales(operands):
            operands = _operands.with_scale_tensors(operands, sources[0])
            return attend(sources, operands, options, want_lse, weights_lengths, out)
        _operands.require_tensors({**_by_name(sources), **operands, **_operands.given(out=out)})
        _eager.refuse_compiled_duals(tensors)
    if sources[0].dtype in _operands.FP8:
        _eager.refuse_derivatives(
            {**_by_name(sources), **operands}, "FP8 inputs have no derivative"
        )
    elif torch._C._is_any_autocast_enabled():
        sources = [_eager.autocast(source) for source in sources]
    if operands or options.dropout:
        operands = _prepared(operands, options, sources)

    results: _launch.Results
    if out is not None:
        if not direct or _eager.needs_autograd(tensors):
            _outputs.refuse_derivatives(out, {**_by_name(sources), **operands})
        arguments = (out, _split(sources), operands, options)
        if direct:
            results = _launch.forward_into(*arguments, want_lse, weights_lengths)
        else:
            results = _ops.forward_into(*arguments, weights_lengths)
    elif not direct:
        results = _ops.forward(_split(sources), operands, options, weights_lengths)[:4]
    elif _eager.needs_autograd(tensors):
        learned = map(operands.get, LEARNED)
        results = _Attention.apply(operands, options, weights_lengths, *learned, *sources)  # type: ignore[no-untyped-call]
    else:
        results = _launch.forward(_split(sources), operands, options, want_lse, weights_lengths)
    return results


def backward_into(
    gradients: Sequence[Tensor],
    inputs: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    operands: Operands,
    options: Options,
) -> None:
    """Fills the `gradients` of the `inputs` q, k and v, in a backward pass of the caller's."""
    names = ("dq", "dk", "dv", "q", "k", "v", "out", "lse", "dout")
    named = dict(zip(names, (*gradients, *inputs, out, lse, dout), strict=True), **operands)
    _operands.require_tensors(named)
    if options.dropout and "dropout_state" not in operands:
        raise ValueError("dropout's state is missing; expected the one that forward used")
    recorded = _eager.is_creating_graph()  # A second derivative must then meet the op's refusal.
    with torch.set_grad_enabled(recorded):
        operands = _prepared(operands, options, inputs)
        arguments = (inputs, (out, lse), dout, None, operands, options, [False for _ in LEARNED])
        if not recorded and _eager.is_direct(named.values()):
            _launch.backward(gradients, *arguments)
        else:
            for gradient, result in zip(gradients, _ops.backward(*arguments)[:3], strict=True):
                assert result is not None
                gradient.copy_(result)


def _by_name(sources: Sequence[Tensor]) -> Operands:
    return dict(zip(_SOURCE_NAMES[len(sources)], sources, strict=True))


def _prepared(operands: Operands, options: Options, sources: Sequence[Tensor]) -> Operands:
    if "alibi_slopes" in operands:
        _eager.refuse_derivatives({"alibi_slopes": operands["alibi_slopes"]}, "slopes get none")
    if options.dropout and "dropout_state" not in operands:
        operands = {**operands, "dropout_state": _dropout.draw_state(sources[0].device)}
    elif not options.dropout and "dropout_state" in operands:
        operands = {name: x for name, x in operands.items() if name != "dropout_state"}
    q, k, _ = _split(sources)
    return _operands.translated(operands, q, k)


class _Attention(torch.autograd.Function):
    """Takes the learned operands a second time, since autograd doesn't look inside a dict."""

    @staticmethod
    def forward(
        ctx: Any,
        operands: Operands,
        options: Options,
        weights_lengths: Sequence[int] | None,
        *tensors: Tensor,
    ) -> _launch.Results:
        sources = tensors[len(LEARNED) :]
        q, k, v = _split(sources)
        operands = {**operands, **_launch.allocate_kept(q, v)}
        results = _launch.forward((q, k, v), operands, options, True, weights_lengths)
        out, lse, _, max_scores = results
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)
        assert lse is not None
        ctx.shapes = [source.shape for source in sources]
        _ops.save(ctx, (q, k, v, out, lse), operands, options)
        return results

    @staticmethod
    def backward(
        ctx: Any, dout: Tensor | None, dlse: Tensor | None, dweights: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *saved = ctx.saved_tensors
        operands = dict(zip(ctx.names, saved, strict=True))
        if dout is None:
            dout = torch.zeros_like(out)
        wanted = ctx.needs_input_grad[3 : 3 + len(LEARNED)]
        arguments = ((q, k, v), (out, lse), dout, dlse, operands, ctx.options, wanted)

        # Grad mode is on here only under create_graph, which needs a node in the graph.
        if (
            torch.is_grad_enabled()
            or dweights is not None
            or not _is_direct_gradient(dout)
            or (dlse is not None and not _is_direct_gradient(dlse))
        ):
            dq, dk, dv, *learned = _ops.backward(*arguments, dweights)
            gradients = _stack((dq, dk, dv), len(ctx.shapes))
        else:
            gradients = [_launch.allocate(q, shape) for shape in ctx.shapes]
            learned = _launch.backward(_split(gradients), *arguments)
        return (None, None, None, *learned, *gradients)


def _is_direct_gradient(gradient: Tensor) -> bool:
    return _eager.is_direct((gradient,)) and not _eager.is_batched_gradient(gradient)


def _split(sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns q, k and v."""
    if len(sources) == 3:
        return sources
    *separate, stacked = sources
    parts = 3 - len(separate)
    if stacked.dim() < -_STACK_AXIS or stacked.size(_STACK_AXIS) != parts:
        raise ValueError(
            f"{_SOURCE_NAMES[len(sources)][-1]} has shape {tuple(stacked.shape)}; "
            f"expected (..., {parts}, heads, dim)"
        )
    return (*separate, *stacked.unbind(_STACK_AXIS))


def _stack(parts: Sequence[Any], count: int) -> Sequence[Tensor]:
    """Undoes `_split`, giving `count` tensors."""
    if count == 3:
        return parts
    return (*parts[: count - 1], torch.stack(tuple(parts[count - 1 :]), _STACK_AXIS))

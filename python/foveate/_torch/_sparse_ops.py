"""Both passes of sparse attention, as registered ops.

A result that wasn't asked for is an empty tensor. Without `v`, the values are the first `dim_v`
columns of `k`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _launch, _operands, _sparse
from foveate._call._operands import Operands
from foveate._torch import _schema

TENSORS = (
    *("q", "k", "v", "sinks", "indices"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqlens_q", "seqlens_k"),
)
_LEARNED = TENSORS[:4]
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor? v, Tensor? sinks, Tensor indices, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? seqlens_q, Tensor? seqlens_k, SymInt block, bool causal, "
    "float? scale, float softcap, bool deterministic"
)


def _unflatten(arguments: Sequence[Any]) -> tuple[Operands, _sparse.AttentionOptions]:
    tensors = _operands.given(**dict(zip(TENSORS, arguments, strict=False)))
    return tensors, _sparse.AttentionOptions(*arguments[len(TENSORS) :])


def _allocate_results(
    dim_v: int, wants_mass: bool, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    tensors, _ = _unflatten(arguments)
    q = tensors["q"]
    mass = _launch.allocate(q, tensors["indices"].shape if wants_mass else (0,), torch.float32)
    return _launch.allocate(q, (*q.shape[:-1], dim_v)), _launch.allocate_lse(q), mass


def forward(dim_v: int, wants_mass: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    tensors, options = _unflatten(arguments)
    out, lse, mass = _allocate_results(dim_v, wants_mass, *arguments)
    results = _operands.given(out=out, lse=lse, mass=mass if wants_mass else None)
    _sparse.attend(tensors | results, options)
    return out, lse, mass


def _fake_forward(dim_v: int, wants_mass: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _schema.check_one_device(_unflatten(arguments)[0])
    return _allocate_results(dim_v, wants_mass, *arguments)


def _backward(dout: Tensor, dlse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _unflatten(arguments)
    tensors |= {"dout": dout, "dlse": dlse}
    return _sparse.backward(_sparse.attend, _LEARNED, tensors, options)


def _fake_backward(dout: Tensor, dlse: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _sparse.allocate_gradients(_LEARNED, _unflatten(arguments)[0])


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    arguments = inputs[2:]
    ctx.save_for_backward(*arguments[: len(TENSORS)])
    ctx.options = arguments[len(TENSORS) :]
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, dout: Tensor, dlse: Tensor, _: object) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    gradients = backward_op(dout, dlse, *saved, *ctx.options)
    learned = (None if x is None else dx for x, dx in zip(saved, gradients, strict=False))
    others = len(TENSORS) - len(_LEARNED) + len(ctx.options)
    return (None, None, *learned, *(None for _ in range(others)))


forward_op = _schema.register(
    "_sparse_forward",
    f"(SymInt dim_v, bool wants_mass, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    forward,
    _fake_forward,
)
backward_op = _schema.register(
    "_sparse_backward",
    f"(Tensor dout, Tensor dlse, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
_schema.register_derivative(forward_op, _differentiate, _save_inputs)
_schema.register_derivative(backward_op, _schema.refuse_second_derivative)

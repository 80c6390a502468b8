"""An indexer with its selection, and the gradient of its scores, as registered ops.

A result that wasn't asked for is an empty tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _launch, _operands, _sparse
from foveate._call._operands import Operands
from foveate._torch import _schema

TENSORS = (
    *("q", "k", "weights", "key_factors", "cu_seqlens_q", "cu_seqlens_k", "seqlens_q"),
    *("seqlens_k", "cache_seqlens", "cache_rows", "page_table", "total_seqlens"),
)
_LEARNED = TENSORS[:3]
_ARGUMENTS = ", ".join(
    [
        "Tensor q, Tensor k",
        *(f"Tensor? {name}" for name in TENSORS[2:]),
        "SymInt block, bool causal, SymInt ratio, SymInt always_first, SymInt always_last",
        "bool deterministic",
    ]
)


def _unflatten(arguments: Sequence[Any]) -> tuple[Operands, _sparse.IndexerOptions]:
    tensors = _operands.given(**dict(zip(TENSORS, arguments, strict=False)))
    return tensors, _sparse.IndexerOptions(*arguments[len(TENSORS) :])


def _allocate_results(
    keep: int, wants_scores: bool, *arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Accepts any rank, so that a wrong one reaches the library, which explains it."""
    tensors, options = _unflatten(arguments)
    q = tensors["q"]
    lists = tensors["k" if "weights" in tensors else "q"].shape[-2:-1]
    shape = (*q.shape[:-2], *lists, keep)
    return (
        _launch.allocate(q, shape if wants_scores else (0,), torch.float32),
        _launch.allocate(q, shape, torch.int32),
        _launch.allocate(q, shape if wants_scores and options.block != 1 else (0,), torch.int32),
    )


def forward(keep: int, wants_scores: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scores, the lists, and with blocks the keys that gave the scores."""
    tensors, options = _unflatten(arguments)
    scores, tensors["indices"], peaks = results = _allocate_results(keep, wants_scores, *arguments)
    if wants_scores:
        tensors |= _operands.given(scores=scores, peaks=None if options.block == 1 else peaks)
    _sparse.index(tensors, options)
    return results


def _fake_forward(keep: int, wants_scores: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _schema.check_one_device(_unflatten(arguments)[0])
    return _allocate_results(keep, wants_scores, *arguments)


def _backward(dscores: Tensor, peaks: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _unflatten(arguments)
    tensors |= {"dscores": dscores, "peaks": peaks}
    return _sparse.backward(_sparse.index, _LEARNED, tensors, options)


def _fake_backward(dscores: Tensor, peaks: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _sparse.allocate_gradients(_LEARNED, _unflatten(arguments)[0])


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    arguments = inputs[2:]
    ctx.options = _unflatten(arguments)[1]
    _, indices, peaks = output
    ctx.save_for_backward(indices if ctx.options.block == 1 else peaks, *arguments[: len(TENSORS)])


def _differentiate(ctx: Any, dscores: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    peaks, *saved = ctx.saved_tensors
    gradients = backward_op(dscores, peaks, *saved, *ctx.options)
    learned = (None if x is None else dx for x, dx in zip(saved, gradients, strict=False))
    others = len(TENSORS) - len(_LEARNED) + len(ctx.options)
    return (None, None, *learned, *(None for _ in range(others)))


forward_op = _schema.register(
    "_top_keys",
    f"(SymInt keep, bool wants_scores, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    forward,
    _fake_forward,
)
backward_op = _schema.register(
    "_top_keys_backward",
    f"(Tensor dscores, Tensor peaks, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
_schema.register_derivative(forward_op, _differentiate, _save_inputs)
_schema.register_derivative(backward_op, _schema.refuse_second_derivative)

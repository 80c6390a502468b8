"""Attention with a graph: straight to the library, or through the registered ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _dropout
from foveate.flex import _ops, _passes
from foveate.flex._passes import Graph, Results


def attend(inputs: Sequence[Tensor], graph: Graph, options: Options, want_lse: bool) -> Results:
    """The results have the LSE at least if it is wanted."""
    operands = {"dropout_state": _dropout.draw_state(inputs[0].device)} if options.dropout else {}
    tensors = (*inputs, *graph.tensors)
    if not _eager.is_direct((*tensors, *graph.lists)):
        return _ops.forward(inputs, graph, operands, options)
    if not _eager.needs_autograd(tensors):
        return _passes.forward(inputs, graph, operands, options, want_lse)
    results: Results = _FlexAttention.apply(graph, operands, options, *tensors)  # type: ignore[no-untyped-call]
    return results


class _FlexAttention(torch.autograd.Function):
    """Takes the graph's tensors a second time, since autograd doesn't look inside a tuple."""

    @staticmethod
    def forward(
        ctx: Any, graph: Graph, operands: Operands, options: Options, *tensors: Tensor
    ) -> Results:
        inputs = tensors[:3]
        operands = operands | _passes.allocate_kept(inputs[0], inputs[2])
        out, lse, max_scores = _passes.forward(inputs, graph, operands, options, True)
        assert lse is not None
        _ops.save(ctx, (*inputs, out, lse), graph, operands, options)
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)
        return out, lse, max_scores

    @staticmethod
    def backward(
        ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        given = [x for x in (dout, dlse) if x is not None]
        # Grad mode is on here only under create_graph, which needs a node in the graph.
        direct = (
            not torch.is_grad_enabled()
            and _eager.is_direct(given)
            and not any(map(_eager.is_batched_gradient, given))
        )
        gradients, learned = _ops.differentiate(ctx, dout, dlse, ctx.needs_input_grad[6:], direct)
        return (None, None, None, *gradients, *learned)

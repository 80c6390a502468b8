"""Calls the library with a graph, on real tensors that are (batch, heads, length, dim)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import _native
from foveate._call import _launch, _layout
from foveate._call._operands import LEARNED, Operands
from foveate._call._options import Options

# The output, the LSE and the largest scores.
Results = tuple[Tensor, Tensor | None, Tensor | None]


class Graph(NamedTuple):
    """The fields of a foveate_flex."""

    text: str
    tensors: list[Tensor]
    integers: list[int]
    reals: list[float]
    lists: list[Tensor]  # none, the counts and indices of partial blocks, or those of full ones too
    block_size: Sequence[int]

    def with_tensors(self, tensors: list[Tensor], lists: list[Tensor]) -> "Graph":
        return Graph(self.text, tensors, self.integers, self.reals, lists, self.block_size)

    def native(self, like: Tensor, gradients: Sequence[Tensor | None] = ()) -> _native.Flex:
        text, tensors, integers, reals, lists, sizes = self
        for slot, gradient in enumerate(gradients):
            if gradient is not None:
                text += f";learn.{slot}"
        return _native.Flex(like, text, [*tensors], [*gradients], integers, reals, [*lists], *sizes)


def allocate_like(tensor: Tensor, dim: int) -> Tensor:
    return _launch.poisoned(_layout.empty_in_layout_of(tensor, dim, tensor.dtype))


def allocate_lse(query: Tensor) -> Tensor:
    return _launch.allocate(query, query.shape[:3], torch.float32)


def allocate_kept(query: Tensor, value: Tensor) -> Operands:
    return _launch.allocate_kept(query.transpose(1, 2), value)


def forward(
    inputs: Sequence[Tensor], graph: Graph, operands: Operands, options: Options, want_lse: bool
) -> Results:
    query, key, value = inputs
    out = allocate_like(query, value.shape[3])
    tensors = {"q": query, "k": key, "v": value, "out": out, **_with_graph(operands, graph, query)}
    lse = max_scores = None
    if want_lse:
        tensors["lse"] = lse = allocate_lse(query)
    if options.max_scores:
        tensors["max_scores"] = max_scores = allocate_lse(query)
    _launch.forward_heads_first(tensors, options)
    return out, lse, max_scores


def backward(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
    graph: Graph,
    operands: Operands,
    options: Options,
    learned: Sequence[int],
) -> list[Tensor]:
    """Returns the gradients of the inputs, then of the graph's tensors at the `learned` slots."""
    out, lse = results
    gradients = [_launch.poisoned(torch.empty_like(x)) for x in inputs]
    sums = [
        _launch.allocate(x, x.shape, torch.float32) if slot in learned else None
        for slot, x in enumerate(graph.tensors)
    ]
    _launch.backward(
        [x.transpose(1, 2) for x in gradients],
        [x.transpose(1, 2) for x in inputs],
        (out.transpose(1, 2), lse),
        dout.transpose(1, 2),
        dlse,
        _with_graph(operands, graph, inputs[0], sums),
        options,
        [False for _ in LEARNED],
    )
    pairs = zip(sums, graph.tensors, strict=True)
    return gradients + [total.to(x.dtype) for total, x in pairs if total is not None]


def classify(states: Tensor, graph: Graph, len_q: int, len_k: int) -> None:
    place = _launch.place_of("the mask", states)
    _native.classify_blocks(graph.native(states), len_q, len_k, states, *place)


def _with_graph(
    operands: Operands, graph: Graph, like: Tensor, gradients: Sequence[Tensor | None] = ()
) -> Operands:
    """A call without functions is plain attention."""
    if not graph.text:
        return operands
    return {**operands, "flex": graph.native(like, gradients)}  # type: ignore[dict-item]

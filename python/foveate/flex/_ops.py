"""FlexAttention as registered PyTorch ops, for compilers, tensor subclasses and transforms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _eager, _launch
from foveate._call._operands import KEPT, Operands
from foveate._call._options import Options
from foveate._torch import _schema
from foveate.flex import _passes
from foveate.flex._passes import Graph, Results

_GRAPH = (
    "str graph, Tensor[] tensors, SymInt[] integers, float[] reals, Tensor[] lists, "
    "SymInt[] block_size"
)
_FIELDS = len(Graph._fields)
_TAIL = _schema.Tail(("dropout_state",), added=("max_scores",))
_BACKWARD_TAIL = _schema.Tail((*_TAIL.names, *KEPT))


def forward(
    inputs: Sequence[Tensor], graph: Graph, operands: Operands, options: Options
) -> Results:
    hidden = _eager.is_transformed() and torch.is_grad_enabled()
    keeps = hidden or _eager.needs_autograd([*inputs, *graph.tensors])
    out, lse, max_scores, *_ = forward_op(*inputs, keeps, *graph, *_TAIL.flatten(operands, options))
    return out, lse, max_scores if options.max_scores else None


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
    """`_passes.backward`, as an op."""
    tail = _BACKWARD_TAIL.flatten(operands, options)
    return [*backward_op(*inputs, *results, dout, dlse, learned, *graph, *tail)]


def _split(tail: _schema.Tail, rest: Sequence[Any]) -> tuple[Graph, Operands, Options]:
    return Graph(*rest[:_FIELDS]), *tail.unflatten(rest[_FIELDS:])


def _forward(q: Tensor, k: Tensor, v: Tensor, keeps: bool, *rest: Any) -> tuple[Tensor, ...]:
    graph, operands, options = _split(_TAIL, rest)
    kept = _passes.allocate_kept(q, v) if keeps else {}
    results = _passes.forward((q, k, v), graph, operands | kept, options, True)
    return _or_empty(q, (*results, *map(kept.get, KEPT)))


def _or_empty(q: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(q.new_empty(0) if result is None else result for result in results)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, keeps: bool, *rest: Any) -> tuple[Tensor, ...]:
    graph, _, options = _split(_TAIL, rest)
    others = {f"captured tensor {slot}": x for slot, x in enumerate(graph.tensors)}
    others |= {f"list {place} of block_mask": x for place, x in enumerate(graph.lists)}
    _schema.check_one_device({"query": q, "key": k, "value": v, **others})
    kept = _passes.allocate_kept(q, v) if keeps else {}
    results = _passes.allocate_like(q, v.size(3)), _passes.allocate_lse(q)
    max_scores = _passes.allocate_lse(q) if options.max_scores else None
    return _or_empty(q, (*results, max_scores, *map(kept.get, KEPT)))


def _backward(*arguments: Any) -> list[Tensor]:
    q, k, v, out, lse, dout, dlse, learned, *rest = arguments
    call = _split(_BACKWARD_TAIL, rest)
    return _passes.backward((q, k, v), (out, lse), dout, dlse, *call, learned)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    q, k, v, _, _, _, _, learned, *rest = arguments
    tensors = [Graph(*rest[:_FIELDS]).tensors[slot] for slot in learned]
    gradients = [_passes.allocate_like(x, x.size(3)) for x in (q, k, v)]
    return gradients + [x.new_empty(x.shape) for x in tensors]


def save(
    ctx: Any, tensors: Sequence[Tensor], graph: Graph, operands: Operands, options: Options
) -> None:
    """`tensors` are q, k, v, the output and the LSE."""
    ctx.graph, ctx.options = graph.with_tensors([], []), options
    ctx.names, ctx.captured = tuple(operands), len(graph.tensors)
    ctx.save_for_backward(*tensors, *operands.values(), *graph.tensors, *graph.lists)
    ctx.set_materialize_grads(False)


def differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, wanted: Sequence[bool], direct: bool
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The gradients of q, k and v, and those of the graph's tensors as `wanted`."""
    q, k, v, out, lse, *saved = ctx.saved_tensors
    operands, saved = dict(zip(ctx.names, saved, strict=False)), saved[len(ctx.names) :]
    graph = ctx.graph.with_tensors(saved[: ctx.captured], saved[ctx.captured :])
    dout = torch.zeros_like(out) if dout is None else dout
    learned = [slot for slot, want in enumerate(wanted) if want]
    run = _passes.backward if direct else backward
    gradients = run((q, k, v), (out, lse), dout, dlse, graph, operands, ctx.options, learned)
    by_slot = dict(zip(learned, gradients[3:], strict=True))
    return gradients[:3], [by_slot.get(slot) for slot in range(ctx.captured)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _, *rest = inputs
    out, lse, max_scores, *kept = output
    graph, operands, options = _split(_TAIL, rest)
    operands |= {name: x for name, x in zip(KEPT, kept, strict=True) if x.dim() > 1}
    save(ctx, (q, k, v, out, lse), graph, operands, options)
    ctx.mark_non_differentiable(max_scores, *kept)
    ctx.arguments = len(inputs)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    place = 4 + Graph._fields.index("tensors")
    gradients, learned = differentiate(ctx, dout, dlse, ctx.needs_input_grad[place], False)
    rest: list[Any] = [
        [None for _ in need] if isinstance(need, list) else None
        for need in ctx.needs_input_grad[3 : ctx.arguments]
    ]
    rest[place - 3] = learned
    return (*gradients, *rest)


def _classify(like: Tensor, shape: Sequence[int], len_q: int, len_k: int, *graph: Any) -> Tensor:
    states = _launch.allocate(like, shape, torch.int8)
    _passes.classify(states, Graph(*graph), len_q, len_k)
    return states


def classify(like: Tensor, shape: Sequence[int], len_q: int, len_k: int, graph: Graph) -> Tensor:
    """The state of each block, as foveate_classify_blocks gives it, on the device of `like`."""
    direct = _eager.is_direct([like, *graph.tensors])
    states: Tensor = (_classify if direct else classify_op)(like, shape, len_q, len_k, *graph)
    return states


forward_op = _schema.register(
    "flex_forward",
    f"(Tensor q, Tensor k, Tensor v, bool keeps, {_GRAPH}, {_TAIL.schema()}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward_op = _schema.register(
    "flex_backward",
    "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"int[] learned, {_GRAPH}, {_BACKWARD_TAIL.schema()}) -> Tensor[]",
    _backward,
    _fake_backward,
)
classify_op = _schema.register(
    "classify_blocks",
    f"(Tensor like, SymInt[] shape, SymInt len_q, SymInt len_k, {_GRAPH}) -> Tensor",
    _classify,
    lambda like, shape, *_: like.new_empty(shape, dtype=torch.int8),
)
_schema.register_derivative(forward_op, _differentiate, _save)
_schema.register_derivative(backward_op, _schema.refuse_second_derivative)
_schema.register_derivative(classify_op)

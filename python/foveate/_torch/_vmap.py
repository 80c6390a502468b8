"""The ops' batching rules, for `torch.vmap` and for the older one behind `is_grads_batched`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from foveate._call import _eager
from foveate._call._operands import KEPT, LEARNED, Operands
from foveate._torch import _batching, _dropout, _merge_ops, _ops, _schema, _tangents

# From the number of samples, the mapped axes and the op's arguments, to its results and their axes.
_Rule = Callable[[int, Sequence[Any], Sequence[Any]], tuple[Any, Any]]


def register() -> None:
    forward_rules: dict[Any, _Rule] = {
        _ops.forward_op: _forward,
        _tangents.tangent_op: functools.partial(_attention, _tangents.tangent_op, ("out", "lse")),
        _merge_ops.forward_op: functools.partial(_merge, _merge_ops.forward_op),
        _dropout.copy_op: lambda count, axes, arguments: (_dropout.copy_op(*arguments), axes[0]),
    }
    backward_rules: dict[Any, _Rule] = {
        _ops.backward_op: _backward,
        _merge_ops.backward_op: functools.partial(_merge, _merge_ops.backward_op),
    }
    if hasattr(torch.library, "register_vmap"):  # Before PyTorch 2.5, vmap loops.
        for op, rule in (forward_rules | backward_rules).items():
            torch.library.register_vmap(op, functools.partial(_for_vmap, rule))
    for op, rule in backward_rules.items():
        _schema.register_kernel(op, "Batched", functools.partial(_for_batched_gradients, rule))


def _for_vmap(rule: _Rule, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    return rule(info.batch_size, axes, arguments)


def _for_batched_gradients(rule: _Rule, *arguments: Any) -> Any:
    leaves, structure = pytree.tree_flatten(arguments)
    levels = [_level_of(x) if isinstance(x, Tensor) else 0 for x in leaves]
    level = max(levels)
    axes = [0 if own == level else None for own in levels]
    opened = [
        x if axis is None else torch._remove_batch_dim(x, level, 1, 0)
        for x, axis in zip(leaves, axes, strict=True)
    ]
    count = opened[levels.index(level)].size(0)
    results = rule(count, *(pytree.tree_unflatten(x, structure) for x in (axes, opened)))
    return pytree.tree_map(
        lambda x, axis: x if axis is None else torch._add_batch_dim(x, axis, level), *results
    )


def _level_of(tensor: Tensor) -> int:
    """The innermost that maps it. PyTorch's own count doesn't reach a GPU's autograd thread."""
    level = 0
    while _eager.is_batched_gradient(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return level


def _forward(count: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    names = ("out", "lse", "weights", *KEPT, "max_scores")
    return _attention(_ops.forward_op, names, count, axes, arguments)


def _backward(count: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    return _attention(_ops.backward_op, ("q", "k", "v", *LEARNED), count, axes, arguments)


def _attention(
    op: Any, names: Sequence[str], count: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> tuple[Any, Any]:
    """`names` are those of the tensors that have the axes of the op's results."""
    named, axis_of = _schema.by_name(op, arguments), _schema.by_name(op, axes)
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    mapped = [name for name in tensors if axis_of[name] is not None]
    tensors |= {name: tensors[name].movedim(axis_of[name], 0) for name in mapped}
    wanted = [name for name in LEARNED if named.get(f"want_d{name}")]
    others = {name: None if name in tensors else x for name, x in named.items()}

    def run(operands: Operands) -> Operands:
        results = zip(names, op(*(others | operands).values()), strict=True)
        # One that wasn't asked for has one empty axis.
        return {name: x for name, x in results if x.dim() > 1 or name in wanted}

    results = _batching.run_all(run, _batching.Samples(count, tensors, mapped, wanted))
    return (
        tuple(results[name] if name in results else tensors["q"].new_empty(0) for name in names),
        tuple(0 if name in results else None for name in names),
    )


def _merge(op: Any, count: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    """The samples become a batch axis, or more of one."""
    packed = arguments[0][0].dim() - (axes[0][0] is not None) == 3

    def fold(tensor: Any, axis: Any) -> Any:
        if isinstance(tensor, list):
            return [fold(*pair) for pair in zip(tensor, axis, strict=True)]
        stacked = tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return stacked if packed else stacked.flatten(0, 1)

    def unfold(result: Any) -> Any:
        if isinstance(result, list):
            return [unfold(part) for part in result]
        return result if packed else result.unflatten(0, (count, result.size(0) // max(count, 1)))

    results = tuple(map(unfold, op(*map(fold, arguments, axes))))
    return results, pytree.tree_map(lambda _: 0, results)

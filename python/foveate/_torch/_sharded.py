"""DTensor inputs: each rank attends to its own sequences and heads, with no communication.

It works on the local tensors, and not by a sharding rule on the ops, as a rule can neither give a
rank the one KV head that its queries share with other ranks, nor a dropout seed of its own.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate._call import _axes, _launch, _operands, _outputs
from foveate._call._axes import Axes
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _dropout

_BATCH, _HEADS, _WHOLE = "batch", "heads", "whole"


def is_sharded(value: object) -> bool:
    """By name, as DTensor's module is slow to import."""
    return type(value).__name__ == "DTensor"


def any_sharded(values: Iterable[object]) -> bool:
    return any(is_sharded(value) for value in values)


class _Plan(NamedTuple):
    mesh: Any
    splits: list[str]  # what each dimension of the mesh divides
    batch: int
    heads: int
    kv_heads: int


def attend(
    attend_locally: Callable[..., _launch.Results],
    sources: Operands,
    operands: Operands,
    options: Options,
    want_lse: bool,
    weights_lengths: Sequence[int] | None,
    out: Tensor | None,
) -> _launch.Results:
    table = _axes.PACKED if "cu_seqlens_q" in operands else _axes.DENSE
    _check_tensors(sources, operands, table)
    plan = _make_plan(sources, table)
    parts = [_local_part(name, x, table[name], plan) for name, x in sources.items()]
    local = {
        name: _local_part(name, x, table[name], plan) if isinstance(x, Tensor) else x
        for name, x in operands.items()
    }
    if "mask_summary" in local and not _is_same_everywhere(operands["mask"], plan):
        del local["mask_summary"]
    if options.dropout:
        local["dropout_state"] = _own_state(local.get("dropout_state"), parts[0].device, plan)
    local_out = None if out is None else _local_out(out, table["out"], plan)

    result, lse, weights, max_scores = attend_locally(
        parts, local, options, want_lse, weights_lengths, local_out
    )
    if out is not None and not torch.compiler.is_compiling():
        _outputs.mark_changed(out)  # A DTensor counts its changes apart from its local tensor's.
    return (
        _joined(result, table["out"], plan) if out is None else out,
        _joined(lse, table["lse"], plan) if want_lse and lse is not None else None,
        None if weights is None else _joined(weights, table["weights"], plan),
        None if max_scores is None else _joined(max_scores, table["max_scores"], plan),
    )


def _check_tensors(sources: Operands, operands: Operands, table: dict[str, Axes]) -> None:
    _operands.require_tensors(sources)
    for name, tensor in sources.items():
        if not is_sharded(tensor):
            raise TypeError(f"{name} is a plain tensor, but another is a DTensor; expected one too")
        if tensor.dim() != table[name].rank:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected {table[name].rank} dimensions"
            )
    for name in ("mask", "bias"):
        if name in operands:
            _operands.require_tensors({name: operands[name]})
            _operands.check_plane(name, operands[name], sources["q"], sources["k"], operands)


def _make_plan(sources: Operands, table: dict[str, Axes]) -> _Plan:
    tensors: list[Any] = list(sources.values())
    first, mesh = tensors[0], tensors[0].device_mesh
    for name, tensor in sources.items():
        _check_mesh(name, tensor, mesh)
    splits = []
    for dim in range(mesh.ndim):
        choices = [_split_of(name, x, dim, table) for name, x in sources.items()]
        splits.append([*(choice for choice in choices if choice != _WHOLE), _WHOLE][0])

    plan = _Plan(mesh, splits, first.size(0), first.size(-2), tensors[-1].size(-2))
    if plan.kv_heads == 0 or plan.heads % plan.kv_heads != 0:
        raise ValueError(
            f"q has {plan.heads} heads; expected a multiple of the {plan.kv_heads} of k and v"
        )
    if plan.heads % _ranks(plan, _HEADS) != 0:
        raise ValueError(
            f"q has {plan.heads} heads; expected a multiple of the {_ranks(plan, _HEADS)} ranks "
            "that they are sharded over"
        )
    return plan


def _check_mesh(name: str, tensor: Any, mesh: Any) -> None:
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on another device mesh than q; expected one mesh for all")


def _split_of(name: str, source: Any, dim: int, table: dict[str, Axes]) -> str:
    placement = source.placements[dim]
    if placement.is_replicate():
        return _WHOLE
    if _shards(placement, table[name].heads):
        return _HEADS
    if _shards(placement, table[name].batch) and table["q"].rank == _axes.DENSE["q"].rank:
        return _BATCH
    raise ValueError(
        f"{name} has an unsupported placement on mesh dimension {dim}; expected it to be "
        "replicated, or sharded by heads or by a dense batch. Redistribute it, or see "
        "foveate.distributed for sequences that are spread over ranks"
    )


def _shards(placement: Any, axis: int | None) -> bool:
    """A strided shard holds other rows than a plain one."""
    return axis is not None and type(placement).__name__ == "Shard" and placement.dim == axis


def _ranks(plan: _Plan, split: str) -> int:
    return math.prod([plan.mesh.size(dim) for dim, x in enumerate(plan.splits) if x == split])


def _axis_of(axes: Axes, split: str, rank: int) -> int | None:
    """In a tensor of this rank, which lacks the first axes if that is lower than the C API's."""
    axis = {_BATCH: axes.batch, _HEADS: axes.heads, _WHOLE: None}[split]
    return None if axis is None or axis + rank < axes.rank else axis + rank - axes.rank


def _local_part(name: str, tensor: Tensor, axes: Axes, plan: _Plan) -> Tensor:
    """What this rank's work needs of the tensor. A plain one counts as replicated."""
    _check_sizes(name, tensor, axes, plan)
    held = [False for _ in plan.splits]
    if is_sharded(tensor):
        _check_mesh(name, tensor, plan.mesh)
        held = _useful_shards(tensor, axes, plan)
        tensor = _to_local(tensor, held, plan)
    elif tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            f"{name} is a plain tensor that requires a gradient, of which each rank would get only "
            "a part; expected a DTensor, as q is one"
        )
    if name in ("mask", "bias"):
        tensor = _operands.broadcast_view(tensor)

    heads = plan.heads
    for dim, split in enumerate(plan.splits):
        axis = _axis_of(axes, split, tensor.dim())
        ranks, index = plan.mesh.size(dim), plan.mesh.get_local_rank(dim)
        if axis is not None and not held[dim]:
            if split == _HEADS:
                tensor = _own_heads(tensor, axis, heads, ranks, index)
            elif not (axes.shares_batch and tensor.size(axis) == 1):
                tensor = _own_sequences(tensor, axis, ranks, index)
        if split == _HEADS:
            heads = heads // ranks
    return tensor


def _check_sizes(name: str, tensor: Tensor, axes: Axes, plan: _Plan) -> None:
    """On the whole tensor, so that all ranks raise, and no cut hides a wrong size."""
    allowed = {
        _BATCH: [plan.batch, *([1] if axes.shares_batch else [])],
        _HEADS: [
            plan.heads,
            *([plan.kv_heads] if axes.grouped else []),
            *([1] if axes.shares_heads else []),
        ],
    }
    if name in ("k", "v"):
        allowed[_HEADS] = [plan.kv_heads]
    for split, sizes in allowed.items():
        axis = _axis_of(axes, split, tensor.dim())
        if split in plan.splits and axis is not None and all(tensor.size(axis) != x for x in sizes):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected {sizes[0]} on axis {axis}, the "
                f"{split} of all ranks together"
            )


def _useful_shards(tensor: Any, axes: Axes, plan: _Plan) -> list[bool]:
    """The dimensions of the mesh on which each rank holds just the part that it needs."""
    held: list[bool] = []
    ranks = {_BATCH: 1, _HEADS: 1, _WHOLE: 1}
    for dim, split in enumerate(plan.splits):
        axis = _axis_of(axes, split, tensor.dim())
        ranks[split] *= plan.mesh.size(dim)
        # Later dimensions divide the shards of earlier ones.
        useful = _shards(tensor.placements[dim], axis) and all(
            kept for kept, earlier in zip(held, plan.splits[:dim], strict=True) if earlier == split
        )
        if useful and split == _HEADS:
            useful = bool(tensor.size(axis) % ranks[split] == 0)
        elif useful:
            useful = bool(tensor.size(axis) == plan.batch)
        held.append(useful)
    return held


def _to_local(tensor: Any, held: list[bool], plan: _Plan) -> Tensor:
    from torch.distributed.tensor import Partial, Replicate

    placements, of_gradient, gathers = [], [], False
    for placement, kept, split in zip(tensor.placements, held, plan.splits, strict=True):
        gathers = gathers or not (kept or placement.is_replicate())
        placements.append(placement if kept else Replicate())
        # Ranks that use one tensor for different work each get a term of its gradient.
        of_gradient.append(placements[-1] if kept or split == _WHOLE else Partial())
    if gathers:
        tensor = tensor.redistribute(placements=placements)
    local: Tensor = tensor.to_local(grad_placements=of_gradient)
    if local.requires_grad and not torch.compiler.is_compiling():
        local.register_hook(_refuse_graph)
    return local


def _refuse_graph(_: Tensor) -> None:
    """`to_local` cuts a gradient off from its graph, so a second derivative would be 0."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "create_graph is True, but Foveate has no second derivative of attention; with "
            "DTensor inputs, expected False"
        )


def _is_same_everywhere(mask: Tensor, plan: _Plan) -> bool:
    batch, heads, *_ = _operands.broadcast_view(mask).shape
    return (batch == 1 or _BATCH not in plan.splits) and (heads == 1 or _HEADS not in plan.splits)


def _own_sequences(tensor: Tensor, axis: int, ranks: int, index: int) -> Tensor:
    """As `Shard` cuts them: the last ranks may get fewer, or none."""
    size = tensor.size(axis)
    most = (size + ranks - 1) // ranks
    start = min(index * most, size)
    return tensor.narrow(axis, start, min(most, size - start))


def _own_heads(tensor: Tensor, axis: int, heads: int, ranks: int, index: int) -> Tensor:
    """Those that serve this rank's share of the query's `heads`."""
    size = tensor.size(axis)
    if ranks % size == 0:
        return tensor.narrow(axis, index * size // ranks, 1)
    if size % ranks != 0:  # A rank's queries begin or end within a group.
        tensor, size = tensor.repeat_interleave(heads // size, axis), heads
    return tensor.narrow(axis, index * size // ranks, size // ranks)


def _own_state(state: Tensor | None, device: torch.device, plan: _Plan) -> Tensor:
    """Ranks usually share a seed, and each counts its sequences and heads from 0."""
    shard = 0
    for dim, split in enumerate(plan.splits):
        if split != _WHOLE:
            shard = shard * plan.mesh.size(dim) + plan.mesh.get_local_rank(dim)
    return (_dropout.draw_state(device) if state is None else state) ^ shard


def _local_out(out: Any, axes: Axes, plan: _Plan) -> Tensor:
    if not is_sharded(out):
        raise TypeError(f"out has type {type(out).__name__}; expected a DTensor, as q is one")
    _check_mesh("out", out, plan.mesh)
    _check_sizes("out", out, axes, plan)
    for placement, split in zip(out.placements, plan.splits, strict=True):
        axis = _axis_of(axes, split, axes.rank)
        if not (placement.is_replicate() if axis is None else _shards(placement, axis)):
            raise ValueError("out has other placements than the inputs; expected the same")
    local: Tensor = out.to_local()
    return local


def _joined(local: Tensor, axes: Axes, plan: _Plan) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    sharded = [_axis_of(axes, split, axes.rank) for split in plan.splits]
    placements = [Replicate() if axis is None else Shard(axis) for axis in sharded]
    if plan.batch % _ranks(plan, _BATCH) == 0:
        return DTensor.from_local(local, plan.mesh, placements, run_check=False)
    # A rank can't tell the whole from an uneven part. Dynamo takes only constants here.
    shape = [int(size) for size in (plan.batch, *local.shape[1:])]
    assert axes.heads is not None
    shape[axes.heads] = int(plan.heads)
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(axes.rank))
    return DTensor.from_local(
        local, plan.mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )

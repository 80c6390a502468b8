"""Process groups as arguments of ops, and the check that their ranks make the same call."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from foveate._call import _eager, _operands


def joined(group: ProcessGroup | None) -> ProcessGroup:
    """The group, or the default one."""
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise RuntimeError(
                "there is no process group; call torch.distributed.init_process_group first"
            )
    if isinstance(group, int):  # what new_group gives to the ranks that it leaves out
        raise ValueError(f"group is {group}; expected a process group that holds this rank")
    return group


def named(name: Any) -> ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]


def agreed_inputs(
    group: ProcessGroup, check: bool, inputs: Mapping[str, Tensor], **options: object
) -> list[Tensor]:
    """Returns q, k and v, autocast.

    The ranks compare notes before any can raise, so that none is left waiting for another. A
    compiled call can't do so here, and leaves it to its first op.
    """
    cast = autocast(inputs)
    if check and not torch.compiler.is_compiling():
        agree(group, cast | options)
    for name, tensor in zip(cast, wide_tensors(cast), strict=True):
        if tensor.dim() != 4 or tensor.size(1) % 2 != 0:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected (batch, length, heads, dim) "
                "with an even length, as `shard` makes it"
            )
    return [*cast.values()]


def autocast(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leaves what is no tensor for the ranks to compare."""
    return {name: _eager.autocast(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def wide_tensors(inputs: Mapping[str, Tensor]) -> list[Tensor]:
    _operands.require_tensors(inputs)
    for name, tensor in inputs.items():
        if tensor.dtype in _operands.FP8:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected a wider one across ranks")
    return [*inputs.values()]


class _Part(NamedTuple):
    tensor: Tensor
    axis: int


def as_parts(tensors: Mapping[str, object], axis: int, rows: int) -> dict[str, object]:
    """Within `agreeing`: each needs this rank's `rows` on the axis, which may differ by rank."""
    for name, x in tensors.items():
        if isinstance(x, Tensor) and not (-x.dim() <= axis < x.dim() and x.size(axis) == rows):
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected on axis {axis} the {rows} tokens "
                "that the layout gives this rank"
            )
    return {name: _Part(x, axis) if isinstance(x, Tensor) else x for name, x in tensors.items()}


def agree(group: ProcessGroup, arguments: Mapping[str, object]) -> None:
    """Raises on every rank if any two describe their arguments differently."""
    with agreeing(group) as call:
        call |= arguments


@contextlib.contextmanager
def agreeing(group: ProcessGroup) -> Iterator[dict[str, object]]:
    """Compares the arguments that the body records. If it raises on any rank, all ranks raise."""
    arguments: dict[str, object] = {}
    try:
        yield arguments
    except Exception as error:
        _gathered(str(error), group)
        raise
    calls = _gathered({name: _described(x) for name, x in arguments.items()}, group)
    for rank, call in enumerate(calls):
        if isinstance(call, str):
            raise ValueError(f"rank {rank} of the group refused its call: {call}")
        for name in (*calls[0], *call):
            if call.get(name) != calls[0].get(name):
                raise ValueError(
                    f"{name} is {call.get(name)} on rank {rank} of the group, but "
                    f"{calls[0].get(name)} on rank 0; expected the same call on every rank"
                )


def _gathered(own: object, group: ProcessGroup) -> list[Any]:
    everyone: list[Any] = [None] * group.size()
    with torch._C._DisableFuncTorch():  # whose tensors have no memory to unpickle
        dist.all_gather_object(everyone, own, group)
    return everyone


def _described(value: object) -> str:
    if isinstance(value, (Tensor, _Part)):
        tensor = value.tensor if isinstance(value, _Part) else value
        sizes = [*map(str, tensor.shape)]
        if isinstance(value, _Part):
            sizes[value.axis] = "its tokens"
        # A rank that skipped the backward pass would leave the others waiting there.
        learned = " with a gradient" if tensor.requires_grad and torch.is_grad_enabled() else ""
        return f"{tensor.dtype} ({', '.join(sizes)}) ({tensor.device.type}){learned}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_described, value))})"
    return repr(value)

"""How a sequence is spread over ranks.

It is cut into two pieces for each rank, and rank r holds the r-th from the start and the r-th from
the end. Under causal attention, early pieces are cheap and late ones dear, so all get equal work.
"""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from foveate import _operands
from foveate.distributed import _groups

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def shard(x: Tensor, dim: int = 1, *, group: "ProcessGroup | None" = None) -> Tensor:
    """Copies this rank's part out of whole sequences. It is differentiable and sends nothing.

    Args:
        x: Tokens, positions, labels or activations, the same on every rank.
        dim: The axis of the length, which twice the number of ranks must divide.
        group: The ranks that share the sequences. The default is all.
    """
    _operands.require_tensors({"x": x})
    group = _groups.joined(group)
    rank, pieces = group.rank(), 2 * group.size()
    if x.size(dim) % pieces != 0:
        raise ValueError(
            f"x has length {x.size(dim)} on axis {dim}; expected a multiple of {pieces}, "
            "twice the number of ranks"
        )
    length = x.size(dim) // pieces
    return torch.cat([x.narrow(dim, i * length, length) for i in (rank, pieces - 1 - rank)], dim)


def unshard(x: Tensor, dim: int = 1, *, group: "ProcessGroup | None" = None) -> Tensor:
    """Gathers every rank's part into whole sequences, on every rank. The result has no gradient.

    Args:
        x: This rank's part.
        dim: The axis of the length.
        group: The ranks that share the sequences. The default is all.
    """
    group = _groups.joined(group)
    with torch.no_grad():
        _groups.agree(group, {"x": x, "dim": dim})
    _operands.require_tensors({"x": x})
    if x.size(dim) % 2 != 0:
        raise ValueError(f"x has length {x.size(dim)} on axis {dim}; expected an even one")
    x = x.detach().contiguous()
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x, group)
    return in_order(parts, dim)


def in_order(parts: list[Tensor], dim: int) -> Tensor:
    """Joins the parts of all ranks."""
    halves = [part.tensor_split(2, dim) for part in parts]
    return torch.cat([early for early, _ in halves] + [late for _, late in halves[::-1]], dim)


def by_rank(whole: Tensor, ranks: int, dim: int) -> Tensor:
    """Undoes `in_order`, and stacks the parts on a new first axis."""
    shape = [*whole.shape]
    shape[dim] //= ranks
    parts = whole.new_empty(ranks, *shape)
    pieces = whole.tensor_split(2 * ranks, dim)
    for rank, part in enumerate(parts):
        torch.cat((pieces[rank], pieces[-1 - rank]), dim, out=part)
    return parts

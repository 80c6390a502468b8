"""How a sequence is spread over ranks.

Without a layout it is cut into two pieces for each rank, and rank r holds the r-th from the start
and the r-th from the end. Under causal attention, early pieces are cheap and late ones dear, so all
get equal work.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from foveate._call import _operands
from foveate.distributed import _groups
from foveate.distributed._layout import Layout, require_layout


def shard(
    x: Tensor,
    dim: int | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: Layout | None = None,
) -> Tensor:
    """Copies this rank's part out of whole sequences. It is differentiable and sends nothing.

    Args:
        x: Tokens, positions, labels or activations, the same on every rank.
        dim: The axis of the length: by default 1, or 0 with a layout. Without one, twice the
            number of ranks must divide the length.
        group: The ranks that share the sequences. The default is the layout's, or else all.
        layout: From `balance`, for a packed batch.
    """
    _operands.require_tensors({"x": x})
    group, dim = _group_and_axis(group, dim, layout)
    if layout is not None:
        if x.size(dim) != layout.length:
            raise ValueError(
                f"x has length {x.size(dim)} on axis {dim}; expected the layout's {layout.length}"
            )
        return x.index_select(dim, layout._tokens.to(x.device))
    rank, pieces = group.rank(), 2 * group.size()
    if x.size(dim) % pieces != 0:
        raise ValueError(
            f"x has length {x.size(dim)} on axis {dim}; expected a multiple of {pieces}, "
            "twice the number of ranks"
        )
    length = x.size(dim) // pieces
    return torch.cat([x.narrow(dim, i * length, length) for i in (rank, pieces - 1 - rank)], dim)


def unshard(
    x: Tensor,
    dim: int | None = None,
    *,
    group: ProcessGroup | None = None,
    layout: Layout | None = None,
) -> Tensor:
    """Gathers every rank's part into whole sequences, on every rank. The result has no gradient.

    Args:
        x: This rank's part.
        dim: As for `shard`.
        group: Likewise.
        layout: Likewise.
    """
    group, dim = _group_and_axis(group, dim, layout)
    with torch.no_grad(), _groups.agreeing(group) as call:
        call |= {"function": "unshard", "layout": layout, "x": x, "dim": dim}
        if layout is not None:
            call |= _groups.as_parts({"x": x}, dim, len(layout.positions))
    _operands.require_tensors({"x": x})
    if layout is not None:
        return _unshard_packed(x.detach(), dim, layout)
    if x.size(dim) % 2 != 0:
        raise ValueError(f"x has length {x.size(dim)} on axis {dim}; expected an even one")
    return in_order(_gathered(x.detach().contiguous(), group), dim)


def _group_and_axis(
    group: ProcessGroup | None, dim: int | None, layout: Layout | None
) -> tuple[ProcessGroup, int]:
    if layout is None:
        return _groups.joined(group), 1 if dim is None else dim
    require_layout(layout)
    if group is not None and group is not layout.group:
        raise ValueError("group is not the layout's; expected that one, or None")
    return layout.group, 0 if dim is None else dim


def _unshard_packed(x: Tensor, dim: int, layout: Layout) -> Tensor:
    rows, ranks = len(layout.positions), layout.group.size()
    shape = [*x.shape]
    shape[dim] = -(-layout.length // ranks)  # Some ranks hold one token fewer.
    padded = x.new_zeros(shape)
    padded.narrow(dim, 0, rows).copy_(x)
    runs = {}
    for rank, part in enumerate(_gathered(padded, layout.group)):
        row = 0
        for tokens in layout.held(rank):
            runs[tokens.start] = part.narrow(dim, row, len(tokens))
            row += len(tokens)
    return torch.cat([runs[start] for start in sorted(runs)] or [padded], dim)


def _gathered(x: Tensor, group: ProcessGroup) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x, group)
    return parts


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

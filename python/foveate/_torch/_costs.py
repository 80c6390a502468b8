"""Tells PyTorch what attention costs: for `FlopCounterMode`, and for a compiler's memory budget.

Both modules load Triton or Dynamo, which takes longer than all of Foveate, so this waits for them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._torch import _cache, _imports, _ops, _schema, _tangents

# From an op's arguments by name, to the number of pairs of a query and a key of its sequence.
CountPairs = Callable[[dict[str, Any]], int]


def register() -> None:
    passes = (_ops.forward_op, _ops.into_op, _cache.read_op, _cache.append_op)
    declare(passes, (_ops.backward_op, _tangents.tangent_op), _count_pairs)


def declare(passes: Sequence[Any], derivatives: Sequence[Any], count_pairs: CountPairs) -> None:
    """Forward `passes` take two products, and `derivatives` five. Backward may rerun the first."""

    def register_formulas(flop_counter: Any) -> None:
        for op in (*passes, *derivatives):
            formula = functools.partial(_flops, op, op in derivatives, count_pairs)
            flop_counter.register_flop_formula(op.overloadpacket, get_raw=True)(formula)

    _imports.when_imported("torch.utils.flop_counter", register_formulas)
    costly = functools.partial(_declare_costly, passes[0])
    _imports.when_imported("torch._functorch.partitioners", costly)


def _declare_costly(op: Any, partitioners: Any) -> None:
    """Under a budget, an op outside this list is rerun as if it were free, whatever its FLOPs.

    PyTorch has no public way onto the list. A MUST_SAVE mark would break a small budget instead.
    """
    usual = getattr(partitioners, "get_default_op_list", None)
    if usual is None:
        return

    def with_attention() -> Any:
        ops = usual()
        if hasattr(ops, "compute_intensive_ops"):
            ops.compute_intensive_ops.add(op.overloadpacket)
        return ops

    partitioners.get_default_op_list = with_attention


def _flops(
    op: Any, derivative: bool, count_pairs: CountPairs, *arguments: Any, **keywords: Any
) -> int:
    """As PyTorch counts SDPA's: the matrix products alone, with no discount for hidden keys."""
    named = _schema.by_name(op, arguments) | keywords
    q = named["q"]
    dim, dim_v = q.size(-1), named["v" if "v" in named else "out"].size(-1)
    columns = 3 * dim + 2 * dim_v if derivative else dim + dim_v
    flops: int = 2 * q.size(-2) * count_pairs(named) * columns
    return flops


def _count_pairs(named: dict[str, Any]) -> int:
    queries = _lengths(named["q"], named["cu_seqlens_q"], named["seqlens_q"])
    if "k_cache" in named:
        keys = _cached_lengths(named, len(queries))
    else:
        keys = _lengths(named["k"], named["cu_seqlens_k"], named["seqlens_k"])
    if named["keep"]:
        keys = [min(length, named["keep"]) for length in keys]
    return sum(rows * length for rows, length in zip(queries, keys, strict=True))


def _lengths(tensor: Tensor, offsets: Tensor | None, used: Tensor | None) -> list[int]:
    """Where the lengths have no data, the sequences share the rows equally."""
    if has_data(used):
        return _values(used)
    if offsets is None:
        return [tensor.size(1)] * tensor.size(0)
    if has_data(offsets):
        return _values(offsets.diff())
    count = offsets.size(0) - 1
    return [tensor.size(0) // max(count, 1)] * count


def _cached_lengths(named: dict[str, Any], count: int) -> list[int]:
    if not has_data(named["cache_seqlens"]):
        pages = 1 if named["page_table"] is None else named["page_table"].size(-1)
        return [named["k_cache"].size(1) * pages] * count
    new = padding = [0] * count
    if named["k_new"] is not None:
        new = _lengths(named["k_new"], named["cu_seqlens_new"], None)
    if named["leftpad"] is not None:
        padding = _values(named["leftpad"])
    parts = zip(_values(named["cache_seqlens"]), new, padding, strict=True)
    return [max(used + added - unused, 0) for used, added, unused in parts]


def has_data(tensor: Tensor | None) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_meta


def _values(tensor: Any) -> list[int]:
    values: list[int] = tensor.tolist()
    return values

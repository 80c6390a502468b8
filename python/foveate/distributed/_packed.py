"""Attention on the parts of a packed batch that `balance` has spread, and its two ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._call import _options
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate._torch import _costs, _schema
from foveate.distributed import _groups, _layout, _ops, _schedule
from foveate.distributed._layout import Layout
from foveate.distributed._links import Links
from foveate.distributed._passes import Passes

_TAIL = _schema.Tail(("sinks", "layout"))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    check: bool = True,
) -> Tensor:
    """Attention of this rank's queries to the keys of their documents, wherever those are held.

    Options that aren't listed here are those of `ring_attention`.

    Args:
        q: (tokens, heads, dim): what `shard` gives for this rank with the layout.
        k: (tokens, kv_heads, dim), likewise.
        v: Like `k`, but its last dimension may differ.
        layout: From `balance`. It holds the documents, causality, the window and the group.

    Returns:
        This rank's part of the output.
    """
    _layout.require_layout(layout)
    inputs = _groups.autocast({"q": q, "k": k, "v": v})
    compiling = torch.compiler.is_compiling()
    if check and not compiling:
        with _groups.agreeing(layout.group) as call:
            call |= {"function": "attention", "layout": layout, "scale": scale, "softcap": softcap}
            call |= _groups.as_parts(inputs, 0, len(layout.positions)) | {"sinks": sinks}
    q, k, v = _groups.wide_tensors(inputs)
    options = _options.make_options(
        scale, layout.window, None, layout.causal, deterministic, softcap
    )
    tail = _TAIL.flatten(_ops.operands_for(q, k, sinks) | {"layout": layout._tensor}, options)
    name = layout.group.group_name
    out: Tensor = forward_op(q, k, v, name, check and compiling, *tail)[0]
    return out


def _passes(
    inputs: Sequence[Tensor], name: str, check: bool, operands: Operands, options: Options
) -> Passes:
    group, table = _groups.named(name), tuple(operands.pop("layout").tolist())
    band = _layout.band_of(options.causal, (options.window_left, options.window_right))
    schedule = _schedule.schedule_for(table, band, group.size(), group.rank())
    named = dict(zip("qkv", inputs, strict=True))
    if check:
        with _groups.agreeing(group) as call:
            call |= {"layout": _layout.fingerprint(table), **operands, **options._asdict()}
            call |= _groups.as_parts(named, 0, schedule.rows)
    for label, tensor in named.items():
        if tensor.dim() != 3 or len(tensor) != schedule.rows:
            raise ValueError(
                f"{label} has shape {tuple(tensor.shape)}; expected (tokens, heads, dim) with the "
                f"{schedule.rows} tokens that the layout gives this rank"
            )
    if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("a CUDA graph can't capture attention with a layout")
    return Passes(schedule, Links(group, inputs[0].device), inputs, operands, options)


def _count_pairs(arguments: dict[str, Any]) -> int:
    """Where the layout has no data, the batch counts as one document."""
    group = _groups.named(arguments["group"])
    if not _costs.has_data(arguments["layout"]):
        pairs: int = arguments["q"].size(0) ** 2 * group.size()
        return pairs
    shares = _schedule.shares_in(arguments["layout"].tolist(), group.size())
    return sum(piece.size * (piece.end - piece.first) for piece in shares[group.rank()])


forward_op, backward_op = _ops.register("_packed", _TAIL, _passes, _count_pairs)

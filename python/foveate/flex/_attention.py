"""PyTorch's `flex_attention`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveate._call import _eager, _operands, _options
from foveate.flex import _block_masks, _recording, _routing
from foveate.flex._passes import Graph
from foveate.flex._record import Record

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_NO_GRAPH = Graph("", [], [], [], [], (1, 1))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    splits: int | None = None,
) -> Any:
    """Stands in for `torch.nn.attention.flex_attention.flex_attention`, without `torch.compile`.

    Args:
        query: (batch, heads, len_q, dim).
        key: (batch or 1, kv_heads, len_k, dim).
        value: (batch or 1, kv_heads, len_k, dim_v).
        score_mod: Takes (score, b, h, q_idx, kv_idx), and gives the new score. Tensors that it
            reads get gradients.
        block_mask: PyTorch's class. Its `mask_mod` applies in its partial blocks, and blocks that
            it doesn't list are hidden.
        scale: Multiplies the dot products. The default is dim ** -0.5.
        enable_gqa: Lets `kv_heads` be any divisor of `heads`.
        return_lse: Also return each row's log-sum-exp.
        kernel_options: Ignored.
        return_aux: PyTorch's `AuxRequest`.
        dropout: The share of the weights to drop.
        deterministic: Makes the gradients repeat bit for bit, those of captured tensors too.
        splits: The parts into which forward cuts the keys. The default is automatic.

    Returns:
        (batch, heads, len_q, dim_v), with its axes in the same order in memory as the query's; and
        the LSE or an `AuxOutput`, if asked for.
    """
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; expected at most one")
    if return_aux is not None and not hasattr(return_aux, "max_scores"):
        raise TypeError(f"return_aux is {return_aux!r}; expected an AuxRequest")
    inputs = _checked(query, key, value, enable_gqa)
    options = _options.make_options(scale, None, None, False, deterministic, None, dropout, splits)
    graph = graph_of(inputs[0], inputs[1], score_mod, block_mask)
    # Dynamo can't resume past a replaced tuple, as it must if a function breaks its graph.
    if return_aux is not None and return_aux.max_scores:
        options = _options.changed(options, max_scores=True)
    want_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse, max_scores = _routing.attend(inputs, graph, options, want_lse)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if want_lse else None, max_scores)


def graph_of(
    query: Tensor, key: Tensor, score_mod: Callable[..., Any] | None, block_mask: "BlockMask | None"
) -> Graph:
    if score_mod is None and block_mask is None:
        return _NO_GRAPH
    record = Record(query.device)
    if score_mod is not None:
        _recording.record_score(record, score_mod, query if query.requires_grad else key)
    lists, block_size = _NO_GRAPH.lists, _NO_GRAPH.block_size
    if block_mask is not None:
        lists = _block_masks.lists_of(block_mask, query.shape[2], key.shape[2])
        block_size = _block_masks.block_size_of(block_mask.BLOCK_SIZE)
        _recording.record_mask(record, block_mask.mask_mod)
    without_scores = query.numel() == 0 or key.numel() == 0
    return _recording.finished(record, without_scores, lists, block_size)


def _checked(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        is_tensor = isinstance(tensor, Tensor)
        if is_tensor and (tensor.is_nested or tensor.ndim != 4):
            shape = "is nested" if tensor.is_nested else f"has shape {tuple(tensor.shape)}"
            raise ValueError(f"{name} {shape}; expected (batch, heads, length, dim)")
        if not is_tensor or tensor.layout != torch.strided:
            _operands.require_tensors({name: tensor})
    batch, heads, _, dim = query.shape
    if dim == 0:
        raise ValueError(f"query has shape {tuple(query.shape)}; expected a dim of at least 1")
    if not enable_gqa and heads != key.shape[1]:
        raise ValueError(
            f"query has {heads} heads and key has {key.size(1)}; expected as many, or "
            "enable_gqa=True"
        )
    if torch._C._is_any_autocast_enabled():
        query, key, value = (_eager.autocast(x) for x in (query, key, value))
    if batch != 1 and key.size(0) == value.size(0) == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    return query, key, value

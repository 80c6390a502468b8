"""A model's indexer without its (len_q, heads, len_k) scores.

The model's own code still makes the queries, keys and weights, which vary with the family and the
release. It is stopped where it would multiply them, and `top_keys` takes over.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate._sparse import top_keys
from foveate.transformers._patterns import Pattern


class _Stop(Exception):
    pass


class _Operands(TorchFunctionMode):
    """Follows `weights @ relu(q @ k)`, on scores without columns. A scale changes no ranking."""

    def __init__(self, q_shape: Sequence[int]) -> None:
        super().__init__()
        self._q_shape, self._rectified = tuple(q_shape), False
        self.found: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.matmul and not self.found and args[0].shape == self._q_shape:
            self.found = [args[0], args[1].permute(0, 3, 1, 2)]
            return args[0][..., :0]
        if func is torch.nn.functional.relu and self.found:
            self._rectified = True
        if func is torch.matmul and self._rectified and args[1].size(-1) == 0:
            self.found.append(args[0].squeeze(-2))
            raise _Stop
        return func(*args, **kwargs or {})


def select(
    indexer: Any, run: Callable[[], Any], hidden_states: Tensor, pattern: Pattern, compacted: bool
) -> Tensor:
    """Returns (batch, len_q, keep): slots of the row that are neither padding nor in the future.

    Args:
        run: Calls the indexer's own `forward`.
        compacted: Whether that leaves the padding out of its keys.
    """
    operands = _Operands((*hidden_states.shape[:2], indexer.n_heads, indexer.head_dim))
    with contextlib.suppress(_Stop), operands:
        run()
    if len(operands.found) != 3:
        raise NotImplementedError(
            f"{type(indexer).__name__} doesn't score keys as Foveate knows it to; "
            "leave out use_sparse_attention, or install a tested release of transformers"
        )
    q, k, weights = operands.found
    q, k = q.to(hidden_states.dtype), k.to(hidden_states.dtype)  # The model only widened them.
    keep = min(indexer.index_topk, k.size(1))
    filled = None if pattern.lengths is None else pattern.lengths.to(q.device)
    if pattern.real is None:
        lists: Tensor = top_keys(q, k, weights, keep, seqlens_k=filled)
        return lists[:, :, 0]

    real = pattern.real.to(q.device)
    slots = torch.arange(-q.size(1), 0, device=q.device).expand(q.size(0), -1)
    real_queries = real.gather(1, slots + (real.size(1) if filled is None else filled[:, None]))
    # With their padding moved to the end, the last query is again the last key.
    of_q, of_k = ((~x).argsort(dim=1, stable=True) for x in (real_queries, real))
    ranks = top_keys(
        *(_rows(q, of_q), k if compacted else _rows(k, of_k), _rows(weights, of_q), keep),
        seqlens_q=real_queries.sum(1, dtype=torch.int32),
        seqlens_k=real.sum(1, dtype=torch.int32),
    )[:, :, 0]
    slots_and_none = torch.nn.functional.pad(of_k.int(), (0, 1), value=-1)
    return _rows(_rows(slots_and_none, ranks), of_q.argsort(dim=1))


def _rows(tensor: Tensor, order: Tensor) -> Tensor:
    """tensor[b, order[b]] for each b of the batch."""
    batch = torch.arange(order.size(0), device=order.device)
    return tensor[batch.view(-1, *(1,) * (order.dim() - 1)), order]

"""The back ends' calls of Foveate.

vLLM captures them in CUDA graphs, and replays those after it has refilled the offsets, lengths and
page table in place. So nothing here reads a tensor's values, or relies on `longest_query`, and a
step's schedules are made by its layers, inside the graph.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs

import foveate
from foveate._step_schedules import StepSchedules

# Latent attention's may come as their latent and their rotary columns.
Queries = Tensor | tuple[Tensor, Tensor]


class Cache(NamedTuple):
    """Keys and values are (pages, page_size, kv_heads, dim). Only FP8 ones have scales."""

    keys: Tensor
    values: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Requests(NamedTuple):
    """A step's requests, whose new tokens are already in the cache and count in `lengths`."""

    offsets: Tensor
    lengths: Tensor
    page_table: Tensor
    longest_query: int
    causal: bool
    schedules: StepSchedules | None = None


@dataclass
class Attention:
    """One layer's attention. Rows of `q` after the last offset are padding, and give 0."""

    scale: float
    window: int | None = None  # how many keys a causal query sees, its own included
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None

    def __post_init__(self) -> None:
        self.batch_invariant: bool = envs.VLLM_BATCH_INVARIANT

    def over_cache(
        self, q: Queries, cache: Cache, requests: Requests, out: Tensor | None = None, **more: Any
    ) -> Any:
        """`more` are options of `foveate.attention_with_cache`."""
        first, last = _parts_of(q)
        arguments = first, cache.keys, cache.values, requests.lengths
        options = dict(
            k_scale=cache.k_scale,
            v_scale=cache.v_scale,
            page_table=requests.page_table,
            cu_seqlens_q=requests.offsets,
            max_seqlen_q=requests.longest_query,
            out=out,
            q_rope=last,
            **self._options(requests.causal),
            **more,
        )
        if requests.schedules is not None:
            options["schedule"] = requests.schedules.of_layer(id(self), arguments, options)
        return foveate.attention_with_cache(*arguments, **options)

    def over_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        offsets_q: Tensor,
        offsets_k: Tensor,
        *,
        causal: bool,
        return_lse: bool = False,
        out: Tensor | None = None,
    ) -> Any:
        return foveate.attention(
            q,
            k,
            v,
            cu_seqlens_q=offsets_q,
            cu_seqlens_k=offsets_k,
            return_lse=return_lse,
            out=out,
            **self._options(causal),
        )

    def warm_up_over_cache(self, q: Queries, cache: Cache, causal: bool, **more: Any) -> None:
        """Loads the kernels for tensors of any size that are like these, of one token and page."""
        offsets = torch.arange(2, dtype=torch.int32, device=cache.keys.device)
        requests = Requests(offsets, offsets[1:], offsets.new_zeros(1, 1), 1, causal)
        foveate.warm_up(self.over_cache, q, cache, requests, **more)

    def warm_up_over_tokens(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> None:
        """Likewise."""
        offsets = torch.arange(2, dtype=torch.int32, device=q.device)
        foveate.warm_up(self.over_tokens, q, k, v, offsets, offsets, causal=causal)

    def _options(self, causal: bool) -> dict[str, Any]:
        window = None
        if self.window is not None:
            window = (self.window - 1, 0 if causal else self.window - 1)
        return {
            "causal": causal,
            "scale": self.scale,
            "window": window,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "batch_invariant": self.batch_invariant,
        }


def _parts_of(q: Queries) -> tuple[Tensor, Tensor | None]:
    if isinstance(q, Tensor):
        return q, None
    return q[0], q[1] if q[1].size(-1) > 0 else None

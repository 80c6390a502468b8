"""One forward pass of continuous batching: its requests, and where transformers caches their keys.

This is the only file that knows how each release lays out its paged cache.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from foveate._step_schedules import StepSchedules

Pair = tuple[Tensor, Tensor]


@dataclasses.dataclass
class Store:
    """A layer's part of the cache. Layers of one `group` use the same slots of their parts."""

    group: int
    window: int | None  # A request's slots are then a ring of this size.
    new_mark: int  # stands for a new token among the slots that a ring reads
    slots: Pair  # keys and values, each (slots, kv_heads, dim)
    pages: Callable[[], Pair]  # the same, as (pages, page_size, kv_heads, dim)
    gather: Callable[[Tensor, Tensor], Pair]  # stores new tokens, and copies out all that are read


@dataclasses.dataclass
class Update:
    """A layer's call of the cache's `update`, which some releases make before attention."""

    layer: int
    held: Pair | None  # the new keys and values, unless the cache took them and gave back all


class Step:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.cache: Any = arguments["cache"]
        self.offsets_q: Tensor = arguments["cu_seq_lens_q"]
        self.longest_q: int = arguments.get("max_length_q") or arguments["max_seqlen_q"]
        self.reads: list[Tensor] = arguments["read_index"]  # by group; empty if nothing is cached
        self.writes: list[Tensor] = arguments["write_index"]
        self.block_table: Tensor | None = arguments["block_table"]  # instead of those two
        self._offsets_k: Tensor | dict[str, Tensor] = arguments["cu_seq_lens_k"]
        self.update: Update | None = None
        self.written: set[int] = set()  # layers
        self.tables: dict[int, dict[str, Tensor]] = {}  # what a group's first layer worked out
        self.schedules = StepSchedules()

    def offsets_k(self, window: int | None) -> Tensor:
        if isinstance(self._offsets_k, Tensor):
            return self._offsets_k
        return self._offsets_k["full_attention" if window is None else "sliding_attention"]

    def store_of(self, layer: int) -> Store:
        if hasattr(self.cache, "layer_to_allocator"):
            return self._in_allocator(layer)
        return self._in_group(layer)

    def holds_latents(self, layer: int) -> bool:
        """The layer expands those to keys and values itself, so it needs a copy of them all."""
        return bool(self.cache.layer_to_allocator[layer].rows_per_token == 1)

    def _in_allocator(self, layer: int) -> Store:
        """As in transformers 5.27."""
        allocator = self.cache.layer_to_allocator[layer]
        group = allocator.index
        keys, values = allocator._kv_token_views[layer]  # Both run to the end of one tensor.
        return Store(
            group,
            getattr(allocator, "sliding_window", None),
            allocator.sentinel_index,
            (keys[: values.size(0)], values),
            lambda: allocator.get_cache_for_block_table(layer),
            lambda k, v: allocator.update(k, v, layer, self.reads[group], self.writes[group]),
        )

    def _in_group(self, layer: int) -> Store:
        """As in transformers 5.17."""
        cache = self.cache
        group, place = cache.layer_index_to_group_indices[layer]
        keys, values = cache.key_cache[place], cache.value_cache[place]
        paged = (-1, cache.block_size)

        def gather(k: Tensor, v: Tensor) -> Pair:
            new = (x.transpose(0, 1)[None] for x in (k, v))
            everything: Pair = cache.update(*new, layer, self.reads, self.writes)
            return everything

        return Store(
            group,
            getattr(cache.group_cache_managers[group], "sliding_window", None),
            cache.sentinel_index,
            (keys, values),
            lambda: (keys.unflatten(0, paged), values.unflatten(0, paged)),
            gather,
        )


def step_of(arguments: Mapping[str, Any]) -> Step | None:
    """None for any other call of a model."""
    return Step(arguments) if isinstance(arguments.get("cache"), PagedAttentionCache) else None

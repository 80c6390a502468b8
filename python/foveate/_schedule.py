"""One schedule for all the layers of a step."""

from typing import Any

from torch import Tensor

from foveate._attention import attention_with_cache
from foveate._call._schedule import Request, Schedule


def schedule(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | int,
    *,
    schedule: Schedule | None = None,
    **options: Any,
) -> Schedule:
    """Divides the work of an `attention_with_cache` call, once for every layer like this one.

    It takes that function's arguments, and reads only the lengths, offsets and page table. It
    writes nothing to the caches or `out`. On a GPU it only queues work, which a CUDA graph can
    capture.

    The calls that take the result may differ in their data and strides, the number of pages,
    `scale`, the value of `softcap`, `sinks`, the FP8 scales, `out` and `return_lse`. But all or
    none must have aligned caches, values inside the keys, or a paged cache's scale for each
    sequence. Any other difference in shapes or options is a ValueError. Once the lengths or pages
    change, it must be filled again: a sequence that it no longer fits may give NaN, but never a
    wrong number.

    Args:
        schedule: One to fill again and return. Its memory stays where it is, as a CUDA graph
            needs. It has room for any number of tokens, in as many sequences as it first had.
    """
    request: Any = Request(schedule)
    filled: Schedule = attention_with_cache(
        q, k_cache, v_cache, cache_seqlens, schedule=request, **options
    )
    return filled

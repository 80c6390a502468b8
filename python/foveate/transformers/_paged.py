"""A layer's attention in a step of continuous batching. Nothing here waits for the device."""

from typing import Any

import torch
from torch import Tensor

from foveate._attention import attention, attention_with_cache
from foveate.transformers._keywords import Keywords
from foveate.transformers._steps import Pair, Step, Store


# A compiler would copy the whole cache, as the layers' parts are overlapping views of one tensor.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    step: Step,
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    keywords: Keywords,
) -> Tensor:
    """Takes (1, heads, tokens, dim), and returns (1, tokens, heads, dim)."""
    _refuse_unserved(step, module, inputs, mask, keywords)
    q, k, v = (x[0].transpose(0, 1) for x in inputs)
    options = {name: keywords.options[name] for name in ("scale", "softcap", "sinks")}
    # A config's `layer_types`, which lay out the cache, may call a layer with a window full.
    if keywords.window is not None and keywords.window[0] >= 0:
        options["window"] = (keywords.window[0], 0)
    layer = module.layer_idx if step.update is None else step.update.layer
    if layer in step.written:
        _refuse(module, f"attends twice with the cache of layer {layer}")
    step.written.add(layer)
    if step.update is not None and step.update.held is None:
        return _attend_to_copy(step, q, k, v, step.offsets_k(None), options)[None]

    store = step.store_of(layer)
    _check_fit(module, store, k, v)
    if store.window is not None:
        ring = (store.window - 1, 0)
        options["window"] = min(ring, options.get("window", ring))
    if step.block_table is not None:
        return _attend_by_pages(step, store, q, k, v, options)[None]
    nothing_cached = step.reads[store.group].numel() == 0
    # In a ring, a request's later tokens overwrite keys that its earlier ones see.
    if nothing_cached or (store.window is not None and step.longest_q > 1):
        k, v = store.gather(k, v)
        return _attend_to_copy(step, q, k, v, step.offsets_k(store.window), options)[None]
    return _attend_by_slots(step, store, q, k, v, options)[None]


def _attend_to_copy(
    step: Step, q: Tensor, k: Tensor, v: Tensor, offsets_k: Tensor, options: dict[str, Any]
) -> Tensor:
    out: Tensor = attention(
        q, k, v, causal=True, cu_seqlens_q=step.offsets_q, cu_seqlens_k=offsets_k, **options
    )
    return out


def _attend_by_pages(
    step: Step, store: Store, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor:
    """Each request has one token. A row that pads the batch gets a length of -1, and is skipped."""
    assert step.block_table is not None
    if store.group not in step.tables:
        step.tables[store.group] = {
            "cache_seqlens": step.offsets_k(None).diff() - 1,
            "page_table": step.block_table[store.group],
        }
    options = options | step.tables[store.group] | {"k": k[:, None], "v": v[:, None]}
    return _attend_in_place(step, store, q[:, None], store.pages(), options)[:, 0]


def _attend_by_slots(
    step: Step, store: Store, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor:
    for cache, new in zip(store.slots, (k, v), strict=True):
        cache.index_copy_(0, step.writes[store.group], new)
    if store.group not in step.tables:
        step.tables[store.group] = _slot_table(step, store)
    options = options | step.tables[store.group]
    keys, values = (x[:, None] for x in store.slots)
    if step.longest_q == 1 and q.size(0) == step.offsets_q.numel() - 1:
        q = q[:, None]  # The decoding kernels take a dense batch.
    else:
        options |= {"cu_seqlens_q": step.offsets_q, "max_seqlen_q": step.longest_q}
    return _attend_in_place(step, store, q, (keys, values), options).flatten(0, -3)


def _attend_in_place(
    step: Step, store: Store, q: Tensor, caches: Pair, options: dict[str, Any]
) -> Tensor:
    arguments = (q, *caches, options.pop("cache_seqlens"))
    layer = len(step.written)  # No layer comes twice.
    schedule = step.schedules.of_layer(layer, arguments, options, store.group)
    out: Tensor = attention_with_cache(*arguments, **options, schedule=schedule)
    return out


def _slot_table(step: Step, store: Store) -> dict[str, Tensor]:
    """transformers lists the slots of all requests, end to end.

    That is one row of a table with pages of one slot. All requests share the row, and each treats
    the part before its own as left padding.
    """
    slots, offsets = step.reads[store.group], step.offsets_k(store.window)
    if store.window is not None:
        slots = slots.masked_scatter(slots == store.new_mark, step.writes[store.group])
    return {
        "page_table": slots.int()[None],
        "cache_rows": torch.zeros_like(offsets[1:]),
        "leftpad": offsets[:-1],
        "cache_seqlens": offsets[1:],
    }


def _refuse_unserved(
    step: Step,
    module: torch.nn.Module,
    inputs: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    keywords: Keywords,
) -> None:
    held = None if step.update is None else step.update.held
    if mask is not None or keywords.bias is not None:
        cause = "has a mask or a bias of its own"
    elif keywords.lists is not None:
        cause = "has a list of keys for each query"
    elif keywords.marks.offsets_q is None:  # Its model may have dropped the positions too.
        cause = "isn't given the batch's arguments"
    elif not getattr(module, "is_causal", True):
        cause = "isn't causal"
    elif keywords.query_sinks is not None:
        cause = "has a sink for each query"
    elif keywords.weights:
        cause = "is asked for its attention weights"
    elif keywords.options["dropout"]:
        cause = "is training, with dropout"
    elif held is not None and (held[0] is not inputs[1] or held[1] is not inputs[2]):
        cause = "changes its keys or values after it has cached them"
    else:
        return
    _refuse(module, cause)


def _refuse(module: torch.nn.Module, cause: str) -> None:
    raise NotImplementedError(
        f"{type(module).__name__} {cause}, which Foveate doesn't serve in continuous batching; "
        "use generate()"
    )


def _check_fit(module: torch.nn.Module, store: Store, k: Tensor, v: Tensor) -> None:
    given, room = ([tuple(x.shape[1:]) for x in pair] for pair in ((k, v), store.slots))
    if given != room:
        raise NotImplementedError(
            f"{type(module).__name__}'s keys and values have (heads, dim) of {given}, but this "
            f"release of transformers made its paged cache for {room}; use generate()"
        )

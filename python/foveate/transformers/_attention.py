"""The attention hook: translates a model's call to `foveate.attention`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from foveate._attention import attention
from foveate._dynamic_mask import dynamic_mask_attention
from foveate.transformers import (
    _blocks,
    _calls,
    _layers,
    _lists,
    _paged,
    _patterns,
    _sparse_layers,
    _sparse_lists,
)
from foveate.transformers._documents import Documents, Marks
from foveate.transformers._keywords import Keywords, read_keywords
from foveate.transformers._masks import LazyMask
from foveate.transformers._patterns import Pattern


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (batch, heads, length, dim). Returns (batch, length, heads, dim), and any weights."""
    _layers.note_served(type(module))
    lists = _lists.read_lists(module, query, kwargs)
    keywords = read_keywords(module, dropout, scaling, kwargs, lists)
    if _sparse_layers.is_linear(module):
        return _sparse_layers.attend(module, query, key, keywords), None
    step = _calls.current_step()
    if step is not None:
        return _paged.attend(step, module, (query, key, value), attention_mask, keywords), None
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if "key_scores_pattern" in kwargs:
        assert attention_mask is not None
        pattern = kwargs["key_scores_pattern"]
        return _attend_by_scores(module, (q, k, v), attention_mask, pattern, keywords), None

    bias, marks = keywords.bias, keywords.marks
    weights = keywords.weights
    if isinstance(attention_mask, LazyMask):
        weights = weights or attention_mask.pattern.weights
    pattern = _pattern_of(module, attention_mask, q, k, keywords)
    if pattern is None:
        assert attention_mask is not None
        mask = _fitted(attention_mask, k.size(1))
        k, v = (_first_keys(x, mask.size(-1)) for x in (k, v))
        pattern = Pattern(ruled=False, positions_read=True)
        if mask.is_floating_point():
            bias = mask if bias is None else bias + mask
        else:
            pattern.mask = mask.bool()
    elif attention_mask is None and pattern.causal and pattern.fresh and marks.offsets_q is None:
        # As in SDPA, the queries are then the first keys, and a static cache has the rest.
        k, v = (_first_keys(x, q.size(1)) for x in (k, v))
        bias = None if bias is None else bias[..., : k.size(1)]

    options: dict[str, Any] = keywords.options | {"return_lse": keywords.query_sinks is not None}
    packable = not weights and bias is None and lists is None
    # Without a mask, the offsets are FlashAttention's arguments, and keys may have their own.
    as_given = attention_mask is None and marks.offsets_q is not None
    if as_given and packable:
        assert marks.offsets_q is not None and marks.offsets_k is not None
        of_q, of_k = (Documents(x.int()) for x in (marks.offsets_q, marks.offsets_k))
        results = _attend_packed((q, k, v), of_q, of_k, options | pattern.rules())
        return _finished(results, keywords.query_sinks, False)

    documents = _documents_of(pattern, marks, q, k)
    if documents is not None and pattern.ruled and packable:
        k, v = k[:, : q.size(1)], v[:, : q.size(1)]
        results = _attend_packed((q, k, v), documents, documents, options | pattern.rules())
        return _finished(results, keywords.query_sinks, False)

    if pattern.blocks is not None and pattern.build is not None:
        served = packable and documents is None and options["sinks"] is None
        if served and pattern.blocks.kv_indices.device == q.device:
            inputs = (q, pattern.without_padding(k), pattern.without_padding(v))
            results = _blocks.attend(inputs, pattern.blocks, options)
            return _finished(results, keywords.query_sinks, False)
        if pattern.mask is None:
            pattern.mask = pattern.build()

    if lists is not None and documents is None and not weights:
        results = _sparse_lists.attend((q, k, v), lists, pattern, bias, options)
        if results is not None:
            return _finished(results, keywords.query_sinks, False)
    if documents is not None:  # Weights, biases, lists and masks go by position in the row.
        same = documents.mask(q.size(0), q.size(1), pattern.chunk).to(q.device)
        same = torch.nn.functional.pad(same, (0, k.size(1) - q.size(1)))
        mask = same if pattern.mask is None else same & pattern.mask.to(q.device)
        pattern = dataclasses.replace(pattern, mask=mask, chunk=None)
    options |= pattern.arguments(q.device) | {"bias": None if bias is None else _as_bias(bias, q)}
    if lists is not None:
        options["mask"] = _lists.narrow_mask(options.get("mask"), lists, q, k)
    k, v = pattern.without_padding(k), pattern.without_padding(v)
    results = attention(q, k, v, **options, return_weights=weights)
    return _finished(results, keywords.query_sinks, weights)


def _attend_packed(
    inputs: tuple[Tensor, Tensor, Tensor], of_q: Documents, of_k: Documents, options: dict[str, Any]
) -> Any:
    """Takes and returns what `attention` does for a dense batch."""
    q, k, v = inputs
    starts_q, starts_k = of_q.offsets.to(q.device), of_k.offsets.to(q.device)
    packed = of_q.pack(q), of_k.pack(k), of_k.pack(v)
    results = attention(*packed, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, **options)
    batch, length = q.shape[:2]
    if not options["return_lse"]:
        return of_q.unpack(results, batch, length)
    out, lse = results
    return of_q.unpack(out, batch, length), of_q.unpack(lse.T, batch, length).mT


def _finished(results: Any, sinks: Tensor | None, weights: bool) -> tuple[Tensor, Tensor | None]:
    """Gives each query's sink its share of the row, which the LSE determines."""
    if sinks is None:
        return results if weights else (results, None)
    out, lse = results[:2]
    # A row without keys is 0 already, and its LSE of -inf mustn't meet a sink of -inf.
    kept = torch.sigmoid(lse.masked_fill(lse.isneginf(), 0)[..., None] - sinks.float())
    out = (out * kept.transpose(1, 2)).to(out.dtype).contiguous()
    return out, (results[2] * kept).to(out.dtype) if weights else None


def _attend_by_scores(
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    scores: Tensor,
    pattern: Pattern,
    keywords: Keywords,
) -> Tensor:
    """Doge's linear path. `scores` is (batch, heads, 1, len_k), with each KV head's repeated."""
    q, k, v = inputs
    if keywords.options["dropout"] or pattern.window or pattern.chunk:
        raise NotImplementedError(
            "Doge's linear path takes no attention_dropout or sliding_window; "
            "leave out use_dynamic_mask_attention"
        )
    scores = scores[:, :: q.size(2) // k.size(2), 0]
    options = {"keep": module.keep_window_size, "scale": keywords.options["scale"]}
    options["causal"] = pattern.causal
    documents = _documents_of(pattern, keywords.marks, q, k)
    if documents is None:
        arguments = pattern.arguments(q.device)
        options["seqlens_k"] = arguments.get("seqlens_k")
        options["key_mask"] = arguments["mask"][:, 0, 0] if "mask" in arguments else None
        k, v = pattern.without_padding(k), pattern.without_padding(v)
        out: Tensor = dynamic_mask_attention(q, k, v, scores, **options)
        return out
    batch, length = q.shape[:2]
    q, k, v, scores = (documents.pack(x[:, :length]) for x in (q, k, v, scores.mT))
    options["cu_seqlens_q"] = options["cu_seqlens_k"] = documents.offsets.to(q.device)
    return documents.unpack(dynamic_mask_attention(q, k, v, scores.T, **options), batch, length)


def _pattern_of(
    layer: torch.nn.Module, mask: Tensor | None, q: Tensor, k: Tensor, keywords: Keywords
) -> Pattern | None:
    """None if the mask's values must be read."""
    if mask is None and keywords.lists is not None:
        if keywords.lists.counts is None:
            raise NotImplementedError(
                f"{type(layer).__name__} gives a list of keys but no mask, so Foveate can't tell "
                'where its padding is; select "foveate" by attn_implementation or '
                "set_attn_implementation, in one of transformers' own models"
            )
        return _patterns.pattern_of_counts(keywords.lists.counts.to(q.device), k.size(1))
    if mask is None:
        if keywords.marks.offsets_q is not None:  # These are FlashAttention's arguments.
            return Pattern(keywords.causal, keywords.window, positions_read=True)
        # SDPA reads the causal flag alone, and eager attention neither.
        causal = keywords.causal and not _layers.lacks_sdpa(type(layer))
        # Position ids reach cross-attention too, where they say nothing of the keys.
        return Pattern(causal, positions_read=not causal)
    if not isinstance(mask, LazyMask) or not mask.is_unbuilt_for(layer):
        return None
    batch, _, len_q, len_k = mask.shape
    fits = (batch, len_q, len_k) == (*q.shape[:2], k.size(1))
    return mask.pattern if fits or mask.pattern.hides_nothing() else None


def _documents_of(pattern: Pattern, marks: Marks, q: Tensor, k: Tensor) -> Documents | None:
    """The mask's; or the layer's own, where the mask was made outside a model's call."""
    if pattern.documents is not None:
        return pattern.documents
    if pattern.positions_read:
        marks = Marks(None, marks.offsets_q, marks.offsets_k)
    batch, len_q = q.shape[:2]
    if not pattern.can_divide(marks, batch, len_q, k.size(1)):
        if marks.offsets_q is not None and marks.offsets_q.numel() > batch + 1:
            raise NotImplementedError(
                f"cu_seq_lens_q marks several documents in a row, but its {len_q} queries have "
                f"{k.size(1)} keys and a mask; expected self-attention, with nothing cached"
            )
        return None
    documents = pattern.find_documents(marks, batch, len_q, q.device)
    if marks.offsets_q is None and not is_tracing(q):
        # It waited for the GPU, so later layers don't.
        pattern.documents, pattern.positions_read = documents, True
    return documents


def _fitted(mask: Tensor, len_k: int) -> Tensor:
    if mask.dim() == 2:  # It could be padding as well as (len_q, len_k).
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected (batch, heads, len_q, len_k)"
        )
    mask = mask.whole() if isinstance(mask, LazyMask) else mask
    return mask[..., :len_k] if mask.size(-1) > len_k else mask


def _first_keys(keys: Tensor, count: int) -> Tensor:
    """A static cache may be longer than the mask. A count of 1 broadcasts."""
    return keys[:, :count] if 1 < count < keys.size(1) else keys


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    if bias.dtype == torch.float32 or (bias.dtype == q.dtype and not _autocasts(q)):
        return bias
    return bias.float().masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)


def _autocasts(q: Tensor) -> bool:
    device = q.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != q.dtype

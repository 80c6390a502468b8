"""The attention hook: translates a model's call to `foveate.attention`."""

from typing import Any

import torch
from torch import Tensor

from foveate import _options
from foveate._attention import attention
from foveate._dynamic_mask import dynamic_mask_attention
from foveate.transformers._masks import LazyMask
from foveate.transformers._patterns import Pattern

# Sparse selections, which their models leave out of the mask for any hook but eager and SDPA.
_UNSUPPORTED = ("indices", "block_indices")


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
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            _options.unsupported(f"{type(module).__name__}'s {name}")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if "key_scores_pattern" in kwargs:
        assert attention_mask is not None
        return _attend_by_scores(module, (q, k, v), attention_mask, dropout, scaling, kwargs), None
    want_weights = bool(kwargs.get("output_attentions"))
    bias = kwargs.get("position_bias")

    pattern = _pattern_of(module, attention_mask, q, k, kwargs)
    offsets = {} if pattern is None else _packed_offsets(pattern, q, kwargs)
    if pattern is None:
        assert attention_mask is not None
        mask = _fitted(attention_mask, k.size(1))
        k, v = (_first_keys(x, mask) for x in (k, v))
        if mask.is_floating_point():
            bias = mask if bias is None else bias + mask
        pattern = Pattern(mask=None if mask.is_floating_point() else mask.bool())
    options: dict[str, Any] = pattern.arguments(module.training, q.device) | {
        "scale": scaling,
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
        "bias": None if bias is None else _as_bias(bias, q),
        "dropout": dropout,
        "deterministic": bool(kwargs.get("deterministic")),
    }

    if offsets and (want_weights or bias is not None):  # Both are indexed by position in the row.
        options["mask"] = _same_sequence(offsets, q, k)
    elif offsets:
        options.update(offsets)
        out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
        return out.unflatten(0, q.shape[:2]), None
    results = attention(q, k, v, **options, return_weights=want_weights)
    return results if want_weights else (results, None)


def _attend_by_scores(
    module: Any,
    inputs: tuple[Tensor, Tensor, Tensor],
    scores: Tensor,
    dropout: float,
    scaling: float | None,
    kwargs: dict[str, Any],
) -> Tensor:
    """Doge's linear path. `scores` is (batch, heads, 1, len_k), with each KV head's repeated."""
    q, k, v = inputs
    pattern = kwargs["key_scores_pattern"]
    if dropout or pattern.window or pattern.chunk:
        raise NotImplementedError(
            "Doge's linear path takes no attention_dropout or sliding_window; "
            "leave out use_dynamic_mask_attention"
        )
    scores = scores[:, :: q.size(2) // k.size(2), 0]
    options = pattern.arguments(module.training, q.device)
    del options["window"], options["chunk"]
    if "mask" in options:
        options["key_mask"] = options.pop("mask")[:, 0, 0]
    options |= {"keep": module.keep_window_size, "scale": scaling}
    offsets = _packed_offsets(pattern, q, kwargs)
    if offsets:
        q, k, v = (x.flatten(0, 1) for x in inputs)
        scores = scores.transpose(0, 1).flatten(1)
    out: Tensor = dynamic_mask_attention(q, k, v, scores, **options | offsets)
    return out.unflatten(0, inputs[0].shape[:2]) if offsets else out


def _pattern_of(
    module: torch.nn.Module, mask: Tensor | None, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> Pattern | None:
    """None if the mask's values must be read."""
    if mask is None:
        causal = kwargs.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        size = kwargs.get("sliding_window")
        return Pattern(bool(causal), None if size is None else (size - 1, size - 1))
    if not isinstance(mask, LazyMask) or mask.built is not None:
        return None
    batch, _, len_q, len_k = mask.shape
    return mask.pattern if (batch, len_q, len_k) == (*q.shape[:2], k.size(1)) else None


def _packed_offsets(pattern: Pattern, q: Tensor, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The `cu_seqlens_*` of a packed batch. As with FlashAttention, padding takes precedence."""
    offsets = [kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")]
    if any(x is None for x in offsets) or pattern.mask is not None or pattern.filled is not None:
        pattern.read_positions(kwargs.get("position_ids"), (q.size(0), q.size(1)))
        offsets = [pattern.offsets, pattern.offsets]
    return {
        f"cu_seqlens_{side}": x.to(q.device, torch.int32)
        for side, x in zip("qk", offsets, strict=True)
        if x is not None
    }


def _fitted(mask: Tensor, len_k: int) -> Tensor:
    if mask.dim() == 2:  # It could be padding as well as (len_q, len_k).
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; expected (batch, heads, len_q, len_k)"
        )
    mask = mask.whole() if isinstance(mask, LazyMask) else mask
    return mask[..., :len_k] if mask.size(-1) > len_k else mask


def _first_keys(keys: Tensor, mask: Tensor) -> Tensor:
    """A static cache may be longer than the mask."""
    return keys[:, : mask.size(-1)] if 1 < mask.size(-1) < keys.size(1) else keys


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    if bias.dtype == torch.float32 or (bias.dtype == q.dtype and not _autocasts(q)):
        return bias
    return bias.float().masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)


def _autocasts(q: Tensor) -> bool:
    device = q.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != q.dtype


def _same_sequence(offsets: dict[str, Tensor], q: Tensor, k: Tensor) -> Tensor:
    def sequences(x: Tensor, starts: Tensor) -> Tensor:
        tokens = torch.arange(x.size(0) * x.size(1), dtype=torch.int32, device=x.device)
        return torch.searchsorted(starts, tokens, right=True).view(x.size(0), 1, x.size(1))

    of_q, of_k = sequences(q, offsets["cu_seqlens_q"]), sequences(k, offsets["cu_seqlens_k"])
    return of_q[..., None] == of_k[..., None, :]

"""The attention layers of DeepSeek-V3.2's family, in linear memory.

A layer's own `forward` still runs. Within it the latents aren't expanded, the indexer builds no
scores, and no mask is made of its choice. The attention hook then comes to `attend`, which folds
the expansion into the queries and the output.
"""

import contextvars
import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate._sparse import sparse_attention
from foveate.transformers import _calls, _classes, _patterns, _sparse_indexer
from foveate.transformers._keywords import Keywords
from foveate.transformers._masks import LazyMask
from foveate.transformers._patterns import Pattern

# Each family's folder in transformers, and how the names of its two classes start.
FAMILIES = {
    "axk2": "AXK2",
    "deepseek_v32": "DeepseekV32",
    "dots3_note": "Dots3NoteText",
    "glm_moe_dsa": "GlmMoeDsa",
    "hy_v4": "HYV4",
    "hy_v4_vl": "HYV4VL",
    "mistral_large4": "MistralLarge4Text",
}
_MODULES = {
    f"{start}{kind}": f"transformers.models.{folder}.modeling_{folder}"
    for folder, start in FAMILIES.items()
    for kind in ("Attention", "Indexer")
}
_PREFIX = "Linear"


class _Running(NamedTuple):
    pattern: Pattern
    counted: bool  # The layer has a running count of tokens for a mask, as in 5.27.


_running: contextvars.ContextVar[_Running | None] = contextvars.ContextVar("running", default=None)


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, _Attention)


def convert(model: torch.nn.Module) -> list[Any]:
    """Changes the classes of the layers that attend by lists, and returns those layers."""
    layers: list[Any] = [
        x
        for x in model.modules()
        if is_linear(x) or (_is_known(x) and hasattr(x, "expand_kv") and _attends_by_lists(x))
    ]
    modules = [x for layer in layers for x in (layer, layer.indexer) if _is_known(x)]
    classes = {x: _linear_class(type(x).__name__) for x in modules}
    _classes.change_classes(classes, "use_sparse_attention")
    return layers


def attend(layer: Any, query: Tensor, latents: Tensor, keywords: Keywords) -> Tensor:
    """Takes and returns what the attention hook does, but with unexpanded keys."""
    if keywords.options["dropout"] or keywords.weights:
        raise _refusal(layer, "attention_dropout or output_attentions")
    assert keywords.lists is not None
    rank, plain = layer.kv_lora_rank, layer.qk_nope_head_dim
    matrix, bias = _matrix_and_bias(layer.kv_b_proj, rank, query)
    expansion = matrix.unflatten(0, (query.size(1), -1))
    folded = torch.einsum("bhqn,hnr->bqhr", query[..., :plain], expansion[:, :plain])
    q = torch.cat((folded, query[..., plain:].transpose(1, 2).to(folded.dtype)), -1)
    indices = keywords.lists.entries.transpose(1, 2).to(q.device)
    options = {x: keywords.options[x] for x in ("scale", "softcap", "deterministic")}
    sinks = keywords.options["sinks"]
    options |= {"sinks": sinks if bias is None else None, "return_lse": True}
    sums, lse = sparse_attention(q, latents.transpose(1, 2), rank, indices, **options)
    out = torch.einsum("bqhr,hvr->bqhv", sums, expansion[:, plain:])
    if bias is None:
        return out

    # The keys' bias moves all of a row's scores alike, so only a sink notices it.
    bias, blind = bias.unflatten(0, (query.size(1), -1)), lse.isneginf()
    share = ~blind
    if sinks is not None:
        shift = (query[..., :plain].float() * bias[:, None, :plain]).sum(-1) * options["scale"]
        share = share * torch.sigmoid(lse.masked_fill(blind, 0) + shift - sinks[:, None])
    shared: Tensor = (out + bias[:, plain:]) * share.mT[..., None]
    return shared.to(out.dtype)


class _Attention(torch.nn.Module):
    config: Any

    # Dynamo can't follow the indexer's interception.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        running = None
        if self.config._attn_implementation == _calls.NAME:
            running = _read_mask(self, attention_mask)
            if not running.counted:  # The layer only slices it, for its indexer.
                attention_mask = hidden_states.new_empty(*attention_mask.shape[:3], 0)
        token = _running.set(running)
        try:
            return super().forward(
                hidden_states, position_embeddings, attention_mask, *args, **kwargs
            )
        finally:
            _running.reset(token)

    def expand_kv(self, latents: Tensor, rotary: Tensor) -> Any:
        """Some releases cache the results, and a cache needs a value."""
        if _running.get() is None:
            return super().expand_kv(latents, rotary)  # type: ignore[misc]
        return torch.cat((latents, rotary.to(latents.dtype)), -1), latents[..., :1]


class _Indexer(torch.nn.Module):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(super().forward, hidden_states, *args, **kwargs)
        running = _running.get()
        return (
            run() if running is None else _sparse_indexer.select(self, run, hidden_states, *running)
        )


def _is_known(module: object) -> bool:
    return _MODULES.get(type(module).__name__) == type(module).__module__


def _attends_by_lists(layer: Any) -> bool:
    """One without an indexer takes an earlier layer's lists, or has a window."""
    return layer.indexer is not None or getattr(layer, "skip_topk", False)


@functools.cache
def _linear_class(name: str) -> type:
    module = importlib.import_module(_MODULES[name])
    if name.endswith("Attention") and hasattr(module, "build_attention_mask_from_topk"):
        _spare_masks(module)
    first = _Attention if name.endswith("Attention") else _Indexer
    return type(_PREFIX + name, (first, getattr(module, name)), {"__module__": __name__})


def __getattr__(name: str) -> type:
    """Lets pickle find the classes."""
    if name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MODULES:
        return _linear_class(name.removeprefix(_PREFIX))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _spare_masks(module: Any) -> None:
    original = module.build_attention_mask_from_topk

    @functools.wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        spared = not torch.compiler.is_compiling() and _running.get() is not None
        return None if spared else original(*args, **kwargs)

    module.build_attention_mask_from_topk = build


def _read_mask(layer: torch.nn.Module, mask: Any) -> _Running:
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        plain = pattern.ruled and pattern.causal and not (pattern.window or pattern.chunk)
        if pattern.weights:
            raise _refusal(layer, "attention_dropout or output_attentions")
        if plain and mask.built is None and pattern.documents is None:
            return _Running(pattern, False)
    elif isinstance(mask, Tensor) and mask.dim() == 2:
        return _Running(_patterns.pattern_of_counts(mask, mask.size(1) - 1), True)
    raise _refusal(layer, "mask but a causal one with padding")


def _refusal(layer: torch.nn.Module, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(layer).__name__} takes no {what}; leave out use_sparse_attention"
    )


def _matrix_and_bias(projection: Any, columns: int, like: Tensor) -> tuple[Tensor, Tensor | None]:
    """An adapter, a quantised layer or a hooked one shows them only by running."""
    hooked = (
        projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection)
    )
    if (
        type(projection) is torch.nn.Linear
        and not hooked
        and type(projection.weight) is torch.nn.Parameter
        and projection.weight.device == like.device
    ):
        return projection.weight, projection.bias
    rows = projection(torch.eye(columns + 1, columns, dtype=like.dtype, device=like.device))
    return (rows[:-1] - rows[-1]).T, rows[-1]

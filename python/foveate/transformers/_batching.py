"""Admits Foveate to continuous batching, where transformers knows implementations by their names.

Every wrapper here passes other implementations straight through.
"""

import copy
import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers.generation import continuous_batching

from foveate.transformers import _calls, _layers
from foveate.transformers._steps import Pair, Update

TESTED = ("5.17.0", "5.27.1")
_SWITCH = "switch_to_cb_friendly_attn"
_TABLE_CHECKS = ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available")


@functools.cache
def install() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    settings = _module("initialization")
    checks = [name for name in _TABLE_CHECKS if hasattr(settings, name)]
    known = bool(checks) and hasattr(manager, _SWITCH)
    _wrap(manager, "__init__", functools.partial(_start, known))
    if not known:
        return
    _wrap(manager, _SWITCH, _keep_implementation)
    _wrap(settings, checks[0], _allow_block_table)
    for module in (settings, _module("cache")):
        if hasattr(module, "is_flash_attention_requested"):
            _wrap(module, "is_flash_attention_requested", _needs_no_mask)
    _wrap(continuous_batching.PagedAttentionCache, "update", _hold_back)


def _module(name: str) -> Any:
    path = f"{continuous_batching.__name__}.{name}"
    return importlib.import_module(path) if importlib.util.find_spec(path) else None


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original first, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _selected(config: Any) -> bool:
    return config is not None and config._attn_implementation == _calls.NAME


def _start(known: bool, original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Refuses here what it can: transformers only logs the errors of its generating thread."""
    if _selected(model.config):
        _check_release(known)
        _check_model(model)
        settings = copy.copy(kwargs.get("continuous_batching_config"))
        if settings is not None and settings.use_cuda_graph is None and model.device.type == "cpu":
            settings.use_cuda_graph = False  # transformers asks only whether the machine has a GPU.
            kwargs["continuous_batching_config"] = settings
    original(self, model, *args, **kwargs)


def _check_release(known: bool) -> None:
    version = transformers.__version__
    if version in TESTED:
        return
    message = (
        f"transformers is version {version}; Foveate's continuous batching is tested with "
        + " and ".join(TESTED)
    )
    if not known or Version(version) < Version(TESTED[0]):
        raise NotImplementedError(f"{message}: pip install transformers=={TESTED[-1]}")
    warnings.warn(message, stacklevel=1)


def _check_model(model: Any) -> None:
    layers = [type(x) for x in model.modules() if not isinstance(x, transformers.PreTrainedModel)]
    if model.config.is_encoder_decoder:
        cause = "has cross-attention"
    elif getattr(model.config.get_text_config(), "is_causal", True) is False:
        cause = "has is_causal=False in its config"
    elif not _layers.any_dispatches(tuple(set(layers))):
        cause = "has no layer that calls transformers' attention interface"
    elif mixer := _layers.mixer_among(_layers.own_classes(model.get_decoder()), False):
        cause = f"mixes tokens outside attention, in {mixer}"
    else:
        return
    raise NotImplementedError(
        f"{type(model).__name__} {cause}, so Foveate can't batch it continuously; use generate()"
    )


def _keep_implementation(original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers would refuse the name, or replace it with FlashAttention's."""
    if not _selected(model.config):
        original(self, model, *args, **kwargs)


def _allow_block_table(original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """The original turns the table off, as it must for the rings of sliding windows."""
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        has_rings = getattr(config, "sliding_window", None) is not None
    else:
        has_rings = "sliding_attention" in kinds
    if has_rings or not _selected(config):
        original(config, *args, **kwargs)


def _needs_no_mask(original: Any, config: Any = None, **kwargs: Any) -> bool:
    """Without a `version`, this decides the room left for masks, and whether graphs are on."""
    return (_selected(config) and not kwargs) or bool(original(config, **kwargs))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hold_back(
    original: Any,
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Pair:
    """Where layers update the cache themselves, leaves that to attention, which copies nothing."""
    step = _calls.current_step()
    if step is not None and hasattr(cache, "layer_to_allocator"):
        held = None if step.holds_latents(layer_idx) else (key_states, value_states)
        step.update = Update(layer_idx, held)
        if held is not None:
            return held
    everything: Pair = original(cache, key_states, value_states, layer_idx, *args, **kwargs)
    return everything

"""Foveate as an attention implementation of Hugging Face transformers.

Importing this module doesn't import transformers.
"""

import torch

__all__ = ["register", "use_dynamic_mask_attention", "use_sparse_attention"]

_FLOOR = "5.4"


def register() -> None:
    """Lets models take `attn_implementation="foveate"`. Calling it again changes nothing."""
    import transformers
    from packaging.version import Version  # transformers depends on it.

    if Version(transformers.__version__).release < Version(_FLOOR).release:
        raise ImportError(
            f"transformers is version {transformers.__version__}; Foveate needs {_FLOOR} or later: "
            f"pip install 'transformers>={_FLOOR}'"
        )
    from foveate.transformers import _attention, _batching, _calls, _masks

    transformers.AttentionInterface.register(_calls.NAME, _attention.attend)
    transformers.AttentionMaskInterface.register(_calls.NAME, _masks.make_mask)
    _calls.watch_models()
    _batching.install()


def use_dynamic_mask_attention(model: torch.nn.Module) -> None:
    """Switches a Doge model, in place, to `foveate.dynamic_mask_attention`, which is linear.

    Its parameters and checkpoints stay as they are.

    Args:
        model: Any module that holds Doge's attention layers.
    """
    register()
    from transformers.models.doge.modeling_doge import DogeAttention

    from foveate.transformers import _calls, _classes
    from foveate.transformers._doge import LinearDogeAttention

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    layers = [x for x in modules if type(x) in (DogeAttention, LinearDogeAttention)]
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__} without a DogeAttention layer; "
            "expected one of transformers' own Doge models"
        )
    classes = dict.fromkeys(layers, LinearDogeAttention)
    _classes.change_classes(classes, "use_dynamic_mask_attention")
    for layer in layers:
        assert isinstance(layer, LinearDogeAttention)
        layer.config._attn_implementation = _calls.NAME


def use_sparse_attention(model: torch.nn.Module) -> None:
    """Switches a model of DeepSeek-V3.2's family, in place, to memory linear in the length.

    Its indexers then run on `foveate.top_keys`, and its attention reads the latents unexpanded. Its
    parameters and checkpoints stay as they are.

    Args:
        model: Any module that holds such attention layers.
    """
    register()
    from foveate.transformers import _calls, _sparse_layers

    layers = _sparse_layers.convert(model) if isinstance(model, torch.nn.Module) else []
    if not layers:
        raise ValueError(
            f"model is a {type(model).__name__} without latent attention by an indexer; expected "
            f"one of transformers' own models of these types: {', '.join(_sparse_layers.FAMILIES)}"
        )
    for layer in layers:
        layer.config._attn_implementation = _calls.NAME

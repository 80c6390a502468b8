"""Exact attention for PyTorch, in memory linear in the sequence length."""

# PyTorch loads first, so that the library binds to its OpenMP runtime and shares its threads.
import torch as _pytorch  # noqa: F401

from foveate import _native, _nvidia_wheels, distributed, transformers
from foveate._attention import attention, attention_with_cache
from foveate._call._schedule import Schedule
from foveate._dynamic_cache import DynamicMaskCache
from foveate._dynamic_mask import dynamic_mask_attention
from foveate._key_scores import KeyScores
from foveate._masks import summarize_mask
from foveate._merge import merge
from foveate._schedule import schedule
from foveate._sdpa import scaled_dot_product_attention
from foveate._sparse import sparse_attention, top_keys
from foveate._warm_up import warm_up
from foveate.flash_attn import _provider
from foveate.flex import create_block_mask, flex_attention

__all__ = [
    "DynamicMaskCache",
    "KeyScores",
    "Schedule",
    "__version__",
    "attention",
    "attention_with_cache",
    "create_block_mask",
    "distributed",
    "dynamic_mask_attention",
    "flex_attention",
    "merge",
    "scaled_dot_product_attention",
    "schedule",
    "sparse_attention",
    "summarize_mask",
    "top_keys",
    "transformers",
    "warm_up",
]

__version__: str = _native.version()

_nvidia_wheels.register_library_folders()
_provider.register()

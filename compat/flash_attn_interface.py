"""Foveate's stand-in for FlashAttention-3. This is not FlashAttention."""

from foveate.flash_attn.v3 import *  # noqa: F403

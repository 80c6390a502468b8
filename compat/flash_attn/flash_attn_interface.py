"""Foveate's stand-in for `flash_attn.flash_attn_interface`."""

from foveate.flash_attn.flash_attn_interface import *  # noqa: F403

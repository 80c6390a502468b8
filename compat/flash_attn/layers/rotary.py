"""Foveate's stand-in for `flash_attn.layers.rotary`."""

from foveate.flash_attn.layers.rotary import *  # noqa: F403

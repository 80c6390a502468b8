"""Foveate's stand-in for `flash_attn.ops`, of which it has only `triton.rotary`."""

"""Foveate's stand-in for `flash_attn.ops.triton`, of which it has only `rotary`."""

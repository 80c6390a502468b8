"""Foveate's stand-in for `flash_attn.ops.triton.rotary`. It is plain PyTorch, not Triton."""

from foveate.flash_attn.layers.rotary import apply_rotary

__all__ = ["apply_rotary"]

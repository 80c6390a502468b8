"""Foveate's stand-in for FlashAttention 2.8.3. This is not FlashAttention."""

from foveate.flash_attn import *  # noqa: F403
from foveate.flash_attn import __version__ as __version__

# As in FlashAttention, `import flash_attn` is enough to reach this module.
from . import flash_attn_interface as flash_attn_interface

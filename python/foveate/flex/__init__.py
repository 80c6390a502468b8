"""FlexAttention's API. docs/flex-attention.md describes it."""

from foveate.flex._attention import flex_attention
from foveate.flex._block_masks import create_block_mask
from foveate.flex._record import RecordingError

__all__ = ["RecordingError", "create_block_mask", "flex_attention"]

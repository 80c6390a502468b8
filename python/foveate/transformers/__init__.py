"""Foveate as an attention implementation of Hugging Face transformers.

Importing this module doesn't import transformers.
"""

__all__ = ["register"]

_NAME = "foveate"


def register() -> None:
    """Lets models take `attn_implementation="foveate"`. Calling it again changes nothing."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from foveate.transformers import _attention, _masks

    AttentionInterface.register(_NAME, _attention.attend)
    AttentionMaskInterface.register(_NAME, _masks.make_mask)

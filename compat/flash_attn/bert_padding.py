"""Foveate's stand-in for `flash_attn.bert_padding`."""

from foveate.flash_attn.bert_padding import *  # noqa: F403

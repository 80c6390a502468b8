"""Release 2.5.7's `bert_padding`, whose `unpad_input` has four results."""

from torch import Tensor

from foveate.flash_attn import bert_padding as _current
from foveate.flash_attn.bert_padding import *  # noqa: F403


def unpad_input(  # type: ignore[no-redef]
    hidden_states: Tensor, attention_mask: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Gives the marked tokens, their flat indices, `cu_seqlens` and the longest length."""
    return _current.unpad_input(hidden_states, attention_mask)[:4]

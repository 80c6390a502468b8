"""Release 2.5.7's `layers.rotary`, whose `RotaryEmbedding` takes `pos_idx_in_fp32`."""

import torch
from torch import Tensor

from foveate.flash_attn.layers import rotary as _current
from foveate.flash_attn.layers.rotary import *  # noqa: F403


class RotaryEmbedding(_current.RotaryEmbedding):  # type: ignore[no-redef]
    """Without `pos_idx_in_fp32`, the angles are computed in the module's own dtype."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(dim, base, interleaved, scale_base, device)
        self.pos_idx_in_fp32 = pos_idx_in_fp32

    def _angles(self, seqlen: int, device: torch.device | None) -> Tensor:
        if self.pos_idx_in_fp32:
            return super()._angles(seqlen, device)
        positions = torch.arange(seqlen, device=device, dtype=self.inv_freq.dtype)
        return torch.outer(positions, self.inv_freq.to(device))

"""The implementations that Foveate is measured against."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveate import flash_attn
from foveate._bench.results import OURS


def sdpa(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, backend: SDPBackend) -> Tensor:
    """One of PyTorch's attention kernels, on (batch, length, heads, dim) tensors."""
    grouped = q.size(2) != k.size(2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=grouped
        )
    return out.transpose(1, 2)


def packed_causal_fa2(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """PyTorch's FlashAttention-2 on a packed batch, which SDPA has no way to ask for."""
    dropout, causal, debug_mask = 0.0, True, False
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, longest, dropout, causal, debug_mask
    )[0]
    return out


@functools.cache
def flash_apis(device: torch.device) -> dict[str, ModuleType]:
    """The modules with FlashAttention's functions: FlashAttention-3 if installed, and Foveate."""
    if device.type != "cuda":
        return {OURS: flash_attn}
    try:
        # Only the real package has this extension; a stand-in may have the interface module.
        importlib.import_module("flash_attn_3._C")
        return {"fa3": importlib.import_module("flash_attn_interface"), OURS: flash_attn}
    except ImportError:
        return {OURS: flash_attn}

"""What the back ends answer to vLLM's capability checks. vLLM's defaults decline the rest."""

from typing import Any, ClassVar

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FP8_CACHES = ("fp8", "fp8_e4m3")
LARGEST_HEAD = 512
_PLAIN_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


def serves_gpu(capability: DeviceCapability) -> bool:
    if current_platform.is_rocm():
        return bool(capability.major == 9)  # CDNA
    return (capability.major, capability.minor) >= (7, 5)


class Capabilities(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = DTYPES
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_PLAIN_CACHES, *FP8_CACHES]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size is right, but for a hybrid model vLLM would then choose an odd one.
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return serves_gpu(capability)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        if use_mla and use_sparse and not cls.is_sparse():
            return "for a model with sparse latent attention, select FOVEATE_MLA_SPARSE"
        if use_mla and not use_sparse and (cls.is_sparse() or not cls.is_mla()):
            return "for a model with latent attention, select FOVEATE_MLA"
        if cls.is_mla() and not use_mla:
            return "for a model without latent attention, select FOVEATE"
        if _PLAIN_CACHES.get(kv_cache_dtype or "auto", dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that dtype, not {dtype}"
        if dtype == torch.bfloat16 and device_capability.major < 8:
            return "bfloat16 needs compute capability 8.0"
        return None

"""The back end FOVEATE, for decoders, encoders and cross-attention."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from foveate._step_schedules import StepSchedules
from foveate.vllm._calls import Attention, Cache, Requests
from foveate.vllm._capabilities import FP8_CACHES, LARGEST_HEAD, Capabilities

_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class FoveateMetadata(AttentionMetadata):
    """The fields have FlashAttention's names, by which other parts of vLLM read and set them.

    The tensors are vLLM's own buffers, never copies, as a CUDA graph keeps their addresses.
    """

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    schedules: StepSchedules | None = field(default_factory=StepSchedules)


class FoveateMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            if layer.head_size_v != layer.head_size:
                # No capability check asks, and vLLM's kernel that fills the cache has one size.
                raise NotImplementedError(
                    f"{name} has keys of size {layer.head_size} and values of size "
                    f"{layer.head_size_v}; FOVEATE needs them equal"
                )
            # vLLM makes its builders after the weights are loaded, and before any graph or request.
            with torch.no_grad():
                for causal in self._causalities(layer.attn_type):
                    layer.impl.warm_up(layer, kv_cache_spec.block_size, device, causal)

    def _causalities(self, attn_type: str) -> list[bool]:
        """The values of `causal` that a layer's steps may have. Each has kernels of its own."""
        if attn_type != AttentionType.DECODER:
            return [False]
        speculation = self.vllm_config.speculative_config
        if (
            getattr(self.kv_cache_spec, "non_causal", False)
            or self.vllm_config.attention_config.use_non_causal
            or (speculation is not None and speculation.parallel_drafting)
        ):
            return [True, False]
        return [True]

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FoveateMetadata:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError(
                "this model mixes causal and bidirectional requests in a step, which FOVEATE "
                "doesn't serve; select another attention back end"
            )
        return FoveateMetadata(
            num_actual_tokens=step.num_actual_tokens,
            max_query_len=step.max_query_len,
            query_start_loc=step.query_start_loc,
            max_seq_len=step.max_seq_len,
            seq_lens=step.seq_lens,
            block_table=step.block_table_tensor,
            slot_mapping=step.slot_mapping,
            causal=step.causal,
        )

    def update_draft_decode_metadata(self, metadata: FoveateMetadata) -> None:
        """A drafter advances the buffers between its layers, which then can't share a schedule."""
        metadata.schedules = None


class FoveateImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # The layer skips the write by itself.
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise NotImplementedError(
                f"this model's attention takes {', '.join(unknown)}, which FOVEATE doesn't serve; "
                "select another attention back end"
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.fp8_dtype = current_platform.fp8_dtype() if kv_cache_dtype in FP8_CACHES else None
        # vLLM builds a model with its device as the default.
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        # The sinks stay the model's own parameter, whose values are loaded later.
        self.attention = Attention(self.scale, sliding_window, logits_soft_cap, slopes, sinks)

    def warm_up(self, layer: Any, page_size: int, device: torch.device, causal: bool) -> None:
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=layer.dtype, device=device)
        if self.attn_type in _WITHOUT_CACHE:
            k, v = q.new_zeros(2, 1, self.num_kv_heads, self.head_size)
            self.attention.warm_up_over_tokens(q, k, v, causal)
            return
        page = q.new_zeros(
            (1, self.num_kv_heads, page_size, 2 * self.head_size), dtype=layer.kv_cache_torch_dtype
        )
        self.attention.warm_up_over_cache(q, self._cache(layer, page), causal)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE:
            return
        # vLLM's kernel skips slots of -1, and the rows of padding after the last slot.
        _custom_ops.reshape_and_cache_flash(
            key,
            value,
            *self._keys_and_values(kv_cache),
            slot_mapping,
            self.kv_cache_dtype,
            layer._k_scale,
            layer._v_scale,
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FoveateMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("FOVEATE doesn't quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()

        # Rows of padding aren't cut off: slices cost host time, and padded sizes share plans.
        offsets = step.query_start_loc
        if self.attn_type in _WITHOUT_CACHE:
            self.attention.over_tokens(
                query, key, value, offsets, offsets, causal=False, out=output
            )
            return output
        requests = Requests(
            offsets,
            step.seq_lens,
            step.block_table,
            step.max_query_len,
            step.causal,
            step.schedules,
        )
        self.attention.over_cache(query, self._cache(layer, kv_cache), requests, output)
        return output

    def _cache(self, layer: Any, kv_cache: Tensor) -> Cache:
        if self.fp8_dtype is None:
            return Cache(*self._keys_and_values(kv_cache))
        # vLLM allocates FP8 as bytes.
        keys, values = self._keys_and_values(kv_cache.view(self.fp8_dtype))
        return Cache(keys, values, layer._k_scale, layer._v_scale)

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is (pages, kv_heads, page_size, 2 * dim), in any order in memory."""
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return keys, values


class FoveateBackend(Capabilities):
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return "FOVEATE"

    @staticmethod
    def get_impl_cls() -> type[FoveateImpl]:
        return FoveateImpl

    @staticmethod
    def get_builder_cls() -> type[FoveateMetadataBuilder]:
        return FoveateMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

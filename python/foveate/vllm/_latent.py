"""The back end FOVEATE_MLA, for multi-head latent attention.

vLLM divides a step in two. Short queries, which it calls decodes, take the key projection into
themselves and read the latent cache in place, here. For long ones vLLM expands the keys and values,
and calls `_latent_prefill`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec

from foveate._step_schedules import StepSchedules
from foveate.vllm._calls import Attention, Cache, Queries, Requests
from foveate.vllm._capabilities import FP8_CACHES, Capabilities

# At DeepSeek's sizes, a head takes 1088 multiplications for a query and a latent key, or 320 once
# 131072 have expanded the key. So expanding pays from 170 queries, and sooner with few keys.
_LONGEST_SHORT_QUERY = 128


def _ranks_take_single_keys(config: VllmConfig) -> bool:
    """In turn, under context parallelism. Otherwise only single queries count as short."""
    return bool(config.parallel_config.cp_kv_cache_interleave_size == 1)


@dataclass
class FoveateMLADecodeMetadata(mla.MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    schedules: StepSchedules | None = field(default_factory=StepSchedules)


class FoveateMLAMetadataBuilder(mla.MLACommonMetadataBuilder):
    # vLLM plans the expansion on the host, so only steps of short queries can be captured.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        self.reorder_batch_threshold = _LONGEST_SHORT_QUERY
        if envs.VLLM_BATCH_INVARIANT:
            # The two ways round differently, and the rest of a batch decides where a prompt is cut.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(
            kv_cache_spec,
            layer_names,
            vllm_config,
            device,
            supports_dcp_with_varlen=_ranks_take_single_keys(vllm_config),
        )

        # vLLM makes its builders after the weights are loaded, and before any graph or request.
        dtype = vllm_config.model_config.dtype
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            with torch.no_grad():
                for causal in (True, False) if self.non_causal_multi_token_decode else (True,):
                    layer.impl.warm_up(layer, kv_cache_spec.block_size, dtype, device, causal)

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec
    ) -> int:
        return int(max_decode_query_len(vllm_config))

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> FoveateMLADecodeMetadata:
        return FoveateMLADecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
        )

    def update_draft_decode_metadata(self, metadata: mla.MLACommonMetadata) -> None:
        """A drafter advances the buffers between its layers, which then can't share a schedule."""
        if metadata.decode is not None:
            metadata.decode.schedules = None


class FoveateMLAImpl(mla.MLACommonImpl):
    supports_pcp = False
    supports_dcp = True
    can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **latent_sizes: Any,
    ) -> None:
        # No capability check asks for these, and vLLM's expansion would ignore them.
        rules = {"ALiBi": alibi_slopes, "a window": sliding_window, "softcap": logits_soft_cap}
        if asked := [name for name, value in rules.items() if value]:
            raise NotImplementedError(
                f"this model's latent attention has {' and '.join(asked)}, which FOVEATE_MLA "
                "doesn't serve; select another attention back end"
            )
        super().__init__(
            num_heads,
            head_size,
            scale,
            num_kv_heads,
            alibi_slopes,
            sliding_window,
            kv_cache_dtype,
            logits_soft_cap,
            attn_type,
            kv_sharing_target_layer_name,
            **latent_sizes,
        )
        self.supports_quant_query_input = False
        self.attention = Attention(self.scale)
        self.single_keys = _ranks_take_single_keys(get_current_vllm_config())

        # The layer chooses its prefill back end next. Naming Foveate once selects it for both.
        settings = get_current_vllm_config().attention_config
        if settings.mla_prefill_backend is None:
            settings.mla_prefill_backend = MLAPrefillBackendEnum["FOVEATE"]

    def warm_up(
        self, layer: Any, page_size: int, dtype: torch.dtype, device: torch.device, causal: bool
    ) -> None:
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype, device=device)
        if self.kv_cache_dtype in FP8_CACHES:
            dtype = current_platform.fp8_dtype()
        page = q.new_zeros((1, page_size, self.head_size), dtype=dtype)
        totals = q.new_full((1,), self.dcp_world_size, dtype=torch.int32)
        options = {} if self.dcp_world_size == 1 else self._on_this_rank(totals)
        cache = self._cache(layer, page)
        self.attention.warm_up_over_cache(self._in_parts(q), cache, causal, **options)

    def forward_mqa(
        self,
        q: Queries,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: mla.MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor | None]:
        step = attn_metadata.decode
        requests = Requests(
            step.query_start_loc,
            step.seq_lens,
            step.block_table,
            step.max_query_len,
            attn_metadata.causal,
            step.schedules,
        )
        q, cache = self._in_parts(q), self._cache(layer, kv_c_and_k_pe_cache)
        if self.dcp_world_size == 1:
            return self.attention.over_cache(q, cache, requests), None
        options = self._on_this_rank(step.dcp_tot_seq_lens)
        out, lse = self.attention.over_cache(q, cache, requests, **options)
        return out, lse.T

    def _in_parts(self, q: Queries) -> Queries:
        """Some of vLLM's layers join them, and whole queries would take kernels of their own."""
        if isinstance(q, Tensor):
            return q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        return q

    def _on_this_rank(self, totals: Tensor) -> dict[str, Any]:
        """A single query sees all of a rank's keys, wherever they stand."""
        if not self.single_keys:
            return {"return_lse": True}
        shard = {"key_stride": self.dcp_world_size, "key_offset": self.dcp_rank}
        return {"return_lse": True, "total_seqlens": totals, **shard}

    def _cache(self, layer: Any, kv_cache: Tensor) -> Cache:
        """vLLM's is (pages, page_size, dim). The layer has already viewed bytes as FP8."""
        keys = kv_cache.unsqueeze(2)
        scale = layer._k_scale if self.kv_cache_dtype in FP8_CACHES else None
        return Cache(keys, keys[..., : self.kv_lora_rank], scale, scale)


class FoveateMLABackend(Capabilities, mla.MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "FOVEATE_MLA"

    @staticmethod
    def get_impl_cls() -> type[FoveateMLAImpl]:
        return FoveateMLAImpl

    @staticmethod
    def get_builder_cls() -> type[FoveateMLAMetadataBuilder]:
        return FoveateMLAMetadataBuilder

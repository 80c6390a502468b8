"""The back end FOVEATE_MLA_SPARSE, for latent attention over the keys that an indexer lists.

vLLM's own indexer fills a buffer with each token's list, in positions of its request. Prompts and
decoding steps alike then read the latent cache in place.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.platforms import current_platform
from vllm.v1.attention import backend as api
from vllm.v1.kv_cache_interface import AttentionSpec

from foveate.vllm._calls import Attention, Cache, Queries, Requests
from foveate.vllm._capabilities import FP8_CACHES, Capabilities

_SCALED_ROWS = "fp8_ds_mla"
_SCALED_ROW_BYTES = 656
_WIDEST_KEY = 576


@dataclass
class FoveateSparseMetadata(api.AttentionMetadata):
    """vLLM's layers read all but `requests`. They take every token for one that decodes."""

    requests: Requests
    num_actual_tokens: int
    num_decodes: int
    num_decode_tokens: int
    num_prefills: int = 0
    prefill: None = None


class FoveateSparseMetadataBuilder(api.AttentionMetadataBuilder):
    _cudagraph_support = api.AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # vLLM makes its builders after the weights are loaded, and before any graph or request.
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            with torch.no_grad():
                layer.impl.warm_up(
                    layer, kv_cache_spec.block_size, vllm_config.model_config.dtype, device
                )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: api.CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FoveateSparseMetadata:
        step = common_attn_metadata
        # The lists hold only what their tokens may see.
        requests = Requests(
            step.query_start_loc, step.seq_lens, step.block_table_tensor, step.max_query_len, False
        )
        return FoveateSparseMetadata(
            requests, step.num_actual_tokens, step.num_reqs, step.num_actual_tokens
        )

    def update_draft_decode_metadata(self, metadata: FoveateSparseMetadata) -> None:
        """It holds only the buffers that a drafter advances."""


class FoveateSparseImpl(api.MLAAttentionImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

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
        *,
        kv_lora_rank: int,
        indexer: object | None = None,
        topk_indices_buffer: Tensor | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        rules = {"ALiBi": alibi_slopes, "a window": sliding_window}
        if asked := [name for name, value in rules.items() if value]:
            raise NotImplementedError(
                f"this model's sparse attention has {' and '.join(asked)}, which "
                "FOVEATE_MLA_SPARSE doesn't serve; select another attention back end"
            )
        if get_current_vllm_config().attention_config.hisparse_config is not None:
            raise NotImplementedError(
                "HiSparse keeps the cache on the host, which FOVEATE_MLA_SPARSE doesn't serve; "
                "select another attention back end"
            )
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.attention = Attention(self.scale, softcap=logits_soft_cap or None, sinks=sinks)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The lists need no conversion, so nothing waits for them on another stream."""

    def warm_up(self, layer: Any, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
        q = torch.zeros(1, self.num_heads, self.head_size, dtype=dtype, device=device)
        if self.kv_cache_dtype == _SCALED_ROWS:
            page = q.new_zeros((1, page_size, _SCALED_ROW_BYTES), dtype=torch.uint8)
        else:
            stored = current_platform.fp8_dtype() if self.kv_cache_dtype in FP8_CACHES else dtype
            page = q.new_zeros((1, page_size, self.head_size), dtype=stored)
        parts = q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :]
        lists = torch.zeros_like(self._lists(1))
        self.attention.warm_up_over_cache(parts, self._cache(layer, page), False, indices=lists)

    def forward_mqa(
        self,
        q: Queries,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: FoveateSparseMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        lists = self._lists((q if isinstance(q, Tensor) else q[0]).size(0))
        cache = self._cache(layer, kv_c_and_k_pe_cache)
        return self.attention.over_cache(q, cache, attn_metadata.requests, indices=lists), None

    def _lists(self, tokens: int) -> Tensor:
        lists: Tensor = self.topk_indices_buffer[:tokens, None]
        return lists

    def _cache(self, layer: Any, kv_cache: Tensor) -> Cache:
        """vLLM's is (pages, page_size, dim or bytes). The layer has already viewed plain FP8."""
        keys = kv_cache.unsqueeze(2)
        scale = layer._k_scale if self.kv_cache_dtype in FP8_CACHES else None
        return Cache(keys, keys[..., : self.kv_lora_rank], scale, scale)


class FoveateSparseBackend(Capabilities):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *Capabilities.supported_kv_cache_dtypes,
        _SCALED_ROWS,
    ]

    @staticmethod
    def get_name() -> str:
        return "FOVEATE_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[FoveateSparseImpl]:
        return FoveateSparseImpl

    @staticmethod
    def get_builder_cls() -> type[FoveateSparseMetadataBuilder]:
        return FoveateSparseMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _WIDEST_KEY

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

"""Declines what the back end would compute wrongly: at start-up, or at a layer's first call."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM")
# An image's tokens see each other, which these models tell only to SGLang's own back ends.
_TWO_WAY_IMAGES = {
    "Gemma3ForConditionalGeneration",
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
}


def decline(what: str) -> NoReturn:
    raise NotImplementedError(
        f"Foveate's SGLang back end doesn't serve {what}; choose another --attention-backend"
    )


def _decline_any(cases: Mapping[str, object]) -> None:
    for what, found in cases.items():
        if found:
            decline(what)


def check_runner(runner: Any, trees: bool) -> None:
    config, pool = runner.model_config, runner.token_to_kv_pool
    execution, parallel = context.get_exec(), context.get_parallel()
    algorithm = runner.spec_algorithm.name
    _decline_any(
        {
            "cross-attention": config.is_encoder_decoder,
            "Gemma's images": (
                config.is_multimodal and _TWO_WAY_IMAGES & set(config.hf_config.architectures)
            ),
            "attention in local chunks": config.is_local_attention_model,
            "windows that keep the prompt": getattr(runner, "prefill_aware_swa", False),
            "--enable-unified-memory": runner.kv_index_translator.is_translating,
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "--dllm-algorithm": execution.dllm.dllm_algorithm,
            "--enable-mis": execution.features.enable_mis,
            "--enable-two-batch-overlap": execution.overlap.enable_two_batch_overlap,
            "--enable-pdmux": context.get_disagg().enable_pdmux,
            "--enable-hisparse": context.get_memory().enable_hisparse,
            f"--speculative-algorithm {algorithm}": algorithm not in _SPECULATION,
            "--enable-multi-layer-eagle": context.get_spec().enable_multi_layer_eagle,
            # It would freeze the page table's width, which is read on the host.
            "SGLANG_ENABLE_METADATA_GLUE_GRAPH": envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get(),
            # It prepares a step before the tree exists.
            "trees with SGLANG_ENABLE_OVERLAP_PLAN_STREAM": (
                trees and envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get()
            ),
        }
    )
    # Each subclass of these pools stores its keys in a way of its own.
    hybrid = type(pool) is SWAKVPool
    served = (MHATokenToKVPool,) if hybrid else (MHATokenToKVPool, MLATokenToKVPool)
    for part in (pool.full_kv_pool, pool.swa_kv_pool) if hybrid else (pool,):
        if type(part) not in served:
            decline(f"the cache of {type(part).__name__}")
        if part.dtype not in (config.dtype, *FP8) or getattr(part, "is_quantized_kv_cache", False):
            decline(f"--kv-cache-dtype {runner.kv_cache_dtype_str} with a model in {config.dtype}")


def check_layer(layer: Any, extras: Mapping[str, Any]) -> None:
    """`extras` are the arguments of the call that the back end doesn't read."""
    if layer.is_cross_attention:
        decline("cross-attention")
    if layer.xai_temperature_len > 0:
        decline("a temperature that follows the position")
    if layer.pos_encoding_mode != "NONE":
        decline(f"pos_encoding_mode {layer.pos_encoding_mode}")
    if layer.logit_cap and layer.logit_capping_method != "tanh":
        decline(f"logit_capping_method {layer.logit_capping_method}")
    for name, value in extras.items():
        if value is not None and value is not False:
            decline(f"a layer's argument {name}")

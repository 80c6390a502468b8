"""What vLLM's GPU runners ask of FOVEATE_MLA, and its CPU runner doesn't."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backends.mla.prefill import MLAPrefillBackendEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import foveate
from layers import (
    PAGE,
    PAGES,
    ROWS,
    TOKENS,
    Buffers,
    builder_of,
    check,
    packed,
    plain_attention,
    through_fp8,
)
from watching import watching

HEADS, RANK, ROTARY, SCALE = 4, 512, 64, 0.05
STEPS = ([(0, 1)], [(1, 20), (0, 2), (0, 17)], [(20, 24), (2, 6), (17, 18), (0, 3)], [(24, 25)])


def make(config, **options):
    config.attention_config.backend = AttentionBackendEnum["FOVEATE_MLA"]
    return MLAAttention(
        num_heads=HEADS,
        scale=SCALE,
        qk_nope_head_dim=128,
        qk_rope_head_dim=ROTARY,
        v_head_dim=128,
        q_lora_rank=None,
        kv_lora_rank=RANK,
        kv_b_proj=torch.nn.Linear(RANK, HEADS * 256),
        cache_config=config.cache_config,
        prefix="layers.0",
        **options,
    )


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_one_capture_serves_later_steps(config, cache_dtype):
    config.cache_config.cache_dtype = cache_dtype
    layer = make(config)
    q, k = torch.randn(ROWS, 32, HEADS, RANK + ROTARY), torch.randn(ROWS, 32, 1, RANK + ROTARY)
    read = written = torch.full((PAGES, PAGE, RANK + ROTARY), math.nan)
    stored = k
    if cache_dtype == "fp8":
        layer._k_scale.fill_(0.03)
        read = read.to(torch.float8_e4m3fn)
        written, stored = read.view(torch.uint8), through_fp8(k, layer._k_scale)

    buffers = Buffers()
    buffers.fill(STEPS[0])
    with watching() as seen:
        builder = builder_of(layer, config)
        metadata = builder.build_for_cudagraph_capture(buffers.common())
        for step in STEPS:
            buffers.fill(step)
            if step is STEPS[-1]:
                builder.update_draft_decode_metadata(metadata)
            latent, rotary = packed(k, step).split([RANK, ROTARY], -1)
            layer.impl.do_kv_cache_update(
                latent[:, 0], rotary, written, buffers.slots, cache_dtype, layer._k_scale
            )
            queries = packed(q, step)
            if step is not STEPS[1]:  # Kimi K3's layer passes them whole.
                queries = queries.split([RANK, ROTARY], -1)
            out, _ = layer.impl.forward_mqa(queries, read, metadata, layer)
            parts = [
                plain_attention(q[i, first:end], stored[i, :end], stored[i, :end, :, :RANK], SCALE)
                for i, (first, end) in enumerate(step)
            ]
            check(out, parts)
    *scheduled, drafted = seen.schedules
    assert len(set(scheduled)) == len(STEPS) - 1
    assert drafted is None


def test_a_drafters_block_sees_all_of_itself(config):
    layer = make(config, non_causal_multi_token_decode=True)
    cache = torch.randn(PAGES, PAGE, RANK + ROTARY)
    q, buffers, step = torch.randn(ROWS, 32, HEADS, RANK + ROTARY), Buffers(), [(20, 24), (3, 7)]
    buffers.fill(step)
    with watching():
        metadata = builder_of(layer, config).build(0, buffers.common(causal=False))
        halves = packed(q, step).split([RANK, ROTARY], -1)
        out, _ = layer.impl.forward_mqa(halves, cache, metadata, layer)
    k = cache[buffers.pages].view(ROWS, -1, 1, RANK + ROTARY)
    parts = [
        plain_attention(q[i, first:end], k[i, :end], k[i, :end, :, :RANK], SCALE, causal=False)
        for i, (first, end) in enumerate(step)
    ]
    check(out, parts)


@pytest.mark.parametrize(
    ("run", "step"), [(1, [(20, 24), (0, 2), (0, 1)]), (4, [(23, 24), (1, 2), (30, 31)])]
)
def test_ranks_that_take_runs_of_keys_in_turn(config, run, step):
    """One layer plays each rank, with the metadata that vLLM's builder would give it."""
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.cp_kv_cache_interleave_size = run
    layer, buffers, ranks, results = make(config), Buffers(), 3, []
    q, k = torch.randn(ROWS, 32, HEADS, RANK + ROTARY), torch.randn(ROWS, 32, 1, RANK + ROTARY)
    buffers.fill(step)
    for rank in range(ranks):
        layer.impl.dcp_world_size, layer.impl.dcp_rank = ranks, rank
        own = (torch.arange(32) // run % ranks == rank).nonzero()[:, 0]
        cache = torch.full((PAGES, PAGE, RANK + ROTARY), math.nan)
        cache[buffers.pages[:, 0], : len(own)] = k[:, own, 0]
        with watching():
            metadata = builder_of(layer, config).build(0, buffers.common())
            totals = metadata.decode.dcp_tot_seq_lens = metadata.decode.seq_lens
            metadata.decode.seq_lens = (own < totals[:, None]).sum(1, dtype=torch.int32)
            results.append(layer.impl.forward_mqa(packed(q, step), cache, metadata, layer))
    out, _ = foveate.merge([out for out, _ in results], [lse.T for _, lse in results])
    parts = [
        plain_attention(q[i, first:end], k[i, :end], k[i, :end, :, :RANK], SCALE)
        for i, (first, end) in enumerate(step)
    ]
    check(out, parts)


def test_a_step_of_short_queries_reads_no_value_on_the_host(config):
    layer, buffers = make(config), Buffers()
    buffers.fill(STEPS[2])
    metadata = builder_of(layer, config).build(0, buffers.common("meta"))
    q = tuple(torch.empty(TOKENS, HEADS, dim, device="meta") for dim in (RANK, ROTARY))
    cache = torch.empty(PAGES, PAGE, RANK + ROTARY, device="meta")
    assert layer.impl.forward_mqa(q, cache, metadata, layer)[0].shape == (TOKENS, HEADS, RANK)


def test_long_queries_write_the_output_that_they_are_given(config):
    prefill = make(config).prefill_backend
    q, k, v = (torch.randn(9, HEADS, dim) for dim in (192, 192, 128))
    offsets, out = torch.tensor([0, 9], dtype=torch.int32), torch.empty_like(v)
    prefill.prepare_metadata(SimpleNamespace(query_start_loc=offsets))
    assert prefill.run_prefill_new_tokens(q, k, v, False, out) is out
    check(out, [plain_attention(q, k, v, SCALE)])

    chunk = SimpleNamespace(query_start_loc=offsets, cu_seq_lens=offsets.clamp(max=5))
    assert prefill.run_prefill_context_chunk(chunk, q, k[:5], v[:5], out)[0] is out
    check(out, [plain_attention(q, k[:5], v[:5], SCALE, causal=False)])


def test_the_users_choice_for_long_queries_stays(config):
    config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CPU
    make(config, prefill_backend_cls=MLAPrefillBackendEnum.CPU.get_class())
    assert config.attention_config.mla_prefill_backend is MLAPrefillBackendEnum.CPU


def test_with_batch_invariance_every_query_counts_as_short(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    longest = config.scheduler_config.max_num_batched_tokens
    assert builder_of(make(config), config).reorder_batch_threshold == longest > 128


def test_a_window_is_refused(config):
    with pytest.raises(NotImplementedError, match="latent attention has a window"):
        make(config, sliding_window=8)

"""FOVEATE_MLA_SPARSE in vLLM's latent layer, with lists as vLLM's indexer leaves them."""

import math

import pytest
import torch
from vllm.config import HiSparseConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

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
    run,
    through_fp8,
)
from test_selection import reasons
from watching import watching

NAME = "FOVEATE_MLA_SPARSE"
HEADS, RANK, ROTARY, PLAIN, KEEP, SCALE = 4, 512, 64, 32, 6, 0.05
STEPS = ([(0, 1)], [(1, 20), (0, 2), (0, 17)], [(20, 24), (2, 6), (17, 18), (0, 3)])


def make(config, **options):
    config.attention_config.backend = AttentionBackendEnum[NAME]
    return MLAAttention(
        num_heads=HEADS,
        scale=SCALE,
        qk_nope_head_dim=PLAIN,
        qk_rope_head_dim=ROTARY,
        v_head_dim=PLAIN,
        q_lora_rank=None,
        kv_lora_rank=RANK,
        kv_b_proj=torch.nn.Linear(RANK, HEADS * 2 * PLAIN, bias=False),
        cache_config=config.cache_config,
        prefix="layers.0",
        use_sparse=True,
        topk_indices_buffer=torch.zeros(TOKENS + 3, KEEP, dtype=torch.int32),
        **options,
    )


def choose(layer, step):
    """Fills the layer's buffer. Returns the request, the position and the keys of each token."""
    tokens = [
        (request, position, torch.randperm(position + 1)[:KEEP])
        for request, span in enumerate(step)
        for position in range(*span)
    ]
    buffer = layer.impl.topk_indices_buffer.fill_(-1)
    for row, (_, _, keys) in zip(buffer, tokens, strict=False):
        row[: len(keys)] = keys
    return tokens


def expected(tokens, q, k, v, **rules):
    return [
        plain_attention(q[i, at : at + 1], k[i, keys], v[i, keys], SCALE, causal=False, **rules)
        for i, at, keys in tokens
    ]


def test_the_whole_layer_serves_prompts_and_steps_from_one_capture(config):
    sinks = torch.randn(HEADS)
    layer, buffers = make(config, sinks=sinks), Buffers()
    layer.kv_b_proj.quant_method = None
    layer.process_weights_after_loading(torch.float32)
    layer.kv_cache = torch.full((PAGES, PAGE, RANK + ROTARY), math.nan)
    q = torch.randn(ROWS, 32, HEADS, PLAIN + ROTARY)
    latent, rotary = torch.randn(ROWS, 32, RANK), torch.randn(ROWS, 32, 1, ROTARY)
    plain, v = layer.kv_b_proj(latent).unflatten(-1, (HEADS, -1)).chunk(2, -1)
    k = torch.cat((plain, rotary.expand(-1, -1, HEADS, -1)), -1)

    buffers.fill(STEPS[0])
    with watching():
        metadata = builder_of(layer, config).build_for_cudagraph_capture(buffers.common())
        for step in STEPS:
            buffers.fill(step)
            tokens = choose(layer, step)
            inputs = (packed(x, step) for x in (q, latent, rotary))
            out = run(layer, config, metadata, buffers.slots, *inputs, (TOKENS, HEADS * PLAIN))
            check(out, expected(tokens, q, k, v, sinks=sinks))


def scaled_rows(k):
    """As vLLM's kernel writes them, and what they stand for."""
    tiles = k[..., :RANK].unflatten(-1, (4, 128))
    factors = tiles.abs().amax(-1, keepdim=True) / 448
    codes, rotary = (tiles / factors).to(torch.float8_e4m3fn), k[..., RANK:].bfloat16()
    parts = (codes.flatten(-2), factors.flatten(-2), rotary)
    stored = torch.cat(((codes.float() * factors).flatten(-2), rotary.float()), -1)
    return torch.cat([x.view(torch.uint8) for x in parts], -1), stored


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_ds_mla"])
def test_fp8_caches(config, cache_dtype, monkeypatch):
    config.cache_config.cache_dtype = cache_dtype
    monkeypatch.setattr(config.model_config, "dtype", torch.float16)
    layer, buffers, step = make(config), Buffers(), STEPS[2]
    q = torch.randn(ROWS, 32, HEADS, RANK + ROTARY).half()
    k = torch.randn(ROWS, 64, 1, RANK + ROTARY)
    if cache_dtype == "fp8":
        layer._k_scale.fill_(0.03)
        rows, stored = (k / 0.03).to(torch.float8_e4m3fn), through_fp8(k, layer._k_scale)
    else:
        rows, stored = scaled_rows(k)
    cache = torch.zeros(PAGES, PAGE, rows.size(-1), dtype=rows.dtype)
    cache[buffers.pages] = rows.view(ROWS, -1, PAGE, rows.size(-1))

    buffers.fill(step)
    tokens = choose(layer, step)
    with watching():
        metadata = builder_of(layer, config).build(0, buffers.common())
        halves = packed(q, step).split([RANK, ROTARY], -1)
        out, _ = layer.impl.forward_mqa(halves, cache, metadata, layer)
    want = torch.cat(expected(tokens, q, stored, stored[..., :RANK]))
    torch.testing.assert_close(out[: len(want)].double(), want, rtol=2**-10, atol=2**-14)
    assert not out[len(want) :].any()


def test_a_step_reads_no_value_on_the_host(config):
    layer, buffers = make(config), Buffers()
    buffers.fill(STEPS[2])
    metadata = builder_of(layer, config).build(0, buffers.common("meta"))
    layer.impl.topk_indices_buffer = layer.impl.topk_indices_buffer.to("meta")
    q = tuple(torch.empty(TOKENS, HEADS, dim, device="meta") for dim in (RANK, ROTARY))
    cache = torch.empty(PAGES, PAGE, RANK + ROTARY, device="meta")
    assert layer.impl.forward_mqa(q, cache, metadata, layer)[0].shape == (TOKENS, HEADS, RANK)


def test_a_cache_on_the_host_is_refused(config):
    config.attention_config.hisparse_config = HiSparseConfig()
    with pytest.raises(NotImplementedError, match="HiSparse keeps the cache on the host"):
        make(config)


def test_each_kind_of_model_is_told_its_back_end():
    latent = {"use_mla": True, "head_size": 576}
    assert reasons(NAME, **latent, use_sparse=True, kv_cache_dtype="fp8_ds_mla") == ""
    assert reasons("FOVEATE_MLA", use_sparse=True).endswith(f"select {NAME}")
    assert reasons(NAME, **latent).endswith("select FOVEATE_MLA")
    assert reasons(NAME, **latent, use_sparse=True, use_dcp=True) != ""

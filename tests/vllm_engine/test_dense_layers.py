"""What vLLM's GPU runners ask of FOVEATE, and its CPU runner doesn't: padding, graphs, layouts."""

import math

import pytest
import torch
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.v1.kv_cache_interface import EncoderOnlyAttentionSpec, KVCacheLayout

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
from watching import watching

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 32, 0.3
SLOPES = [0.5, 0.25, 0.125, 0.0625]
# A decode, prompts, a mixed step with guessed tokens, and decodes of fewer requests.
STEPS = (
    [(0, 1)],
    [(1, 30), (0, 2), (0, 17)],
    [(30, 31), (2, 40), (17, 21), (0, 3)],
    [(31, 32), (40, 41)],
)


def make(config, kind=Attention, prefix="layers.0", **options):
    options |= {"num_kv_heads": KV_HEADS, "cache_config": config.cache_config, "prefix": prefix}
    return kind(HEADS, DIM, SCALE, **options)


def bind_cache(layer, layout=KVCacheLayout.LBNHC):
    """Gives the layer its view of a cache for three layers, full of NaN."""
    sizes, order = (3, PAGES, KV_HEADS, PAGE, 2 * DIM), layout.stride_order
    dtype = layer.kv_cache_torch_dtype
    nan = 0x7F if dtype == torch.uint8 else math.nan
    memory = torch.full([sizes[axis] for axis in order], nan, dtype=dtype)
    layer.kv_cache = memory.permute([order.index(axis) for axis in range(5)])[1]


def sequences():
    return [torch.randn(ROWS, 64, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def expected(q, k, v, step, **rules):
    return [
        plain_attention(q[row, first:end], k[row, :end], v[row, :end], SCALE, **rules)
        for row, (first, end) in enumerate(step)
    ]


def check_replays(config, layer, causal=True, **rules):
    """As under a CUDA graph, the first step's metadata serves all, and only the buffers change."""
    q, k, v = sequences()
    stored = k, v
    if layer.kv_cache.dtype == torch.uint8:
        stored = through_fp8(k, layer._k_scale), through_fp8(v, layer._v_scale)
    buffers = Buffers()
    buffers.fill(STEPS[0])
    with watching():
        builder = builder_of(layer, config)
        metadata = builder.build_for_cudagraph_capture(buffers.common(causal=causal))
        for step in STEPS:
            buffers.fill(step)
            if step is STEPS[-1]:
                builder.update_draft_decode_metadata(metadata)
            out = run(layer, config, metadata, buffers.slots, *(packed(x, step) for x in (q, k, v)))
            check(out, expected(q, *stored, step, causal=causal, **rules))


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda x: x.name)
def test_every_layout_of_the_cache(config, layout):
    layer = make(config)
    bind_cache(layer, layout)
    check_replays(config, layer)


@pytest.mark.parametrize("causal", [True, False])
def test_a_window_softcap_alibi_and_sinks(config, causal):
    config.attention_config.use_non_causal = not causal
    sinks = torch.nn.Parameter(torch.zeros(HEADS))
    layer = make(
        config, per_layer_sliding_window=7, logits_soft_cap=2.0, alibi_slopes=SLOPES, sinks=sinks
    )
    sinks.normal_()  # Weights are loaded after the layer is built.
    bind_cache(layer)
    check_replays(config, layer, causal, window=7, softcap=2.0, slopes=SLOPES, sinks=sinks)


@pytest.mark.parametrize("scales", [(0.02, 0.05), ([0.02, 0.3], [0.7, 0.05])], ids=["one", "heads"])
def test_an_fp8_cache(config, scales):
    config.cache_config.cache_dtype = "fp8"
    layer = make(config)
    layer._k_scale, layer._v_scale = map(torch.tensor, scales)
    bind_cache(layer)
    check_replays(config, layer)


def test_a_layer_that_shares_a_cache_only_reads_it(config):
    owner = make(config)
    sharer = make(config, prefix="layers.1", kv_sharing_target_layer_name="layers.0")
    bind_cache(owner)
    sharer.kv_cache = owner.kv_cache
    (q, k, v), buffers, step = sequences(), Buffers(), [(0, 20), (0, 9)]
    buffers.fill(step)
    metadata = builder_of(owner, config).build(0, buffers.common())
    queries, *new = (packed(x, step) for x in (q, k, v))
    run(owner, config, metadata, buffers.slots, queries, *new)
    for unused in ([x + 1 for x in new], [None, None]):
        check(
            run(sharer, config, metadata, buffers.slots, queries, *unused), expected(q, k, v, step)
        )


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_an_encoder(config, cache_dtype):
    config.cache_config.cache_dtype = cache_dtype
    layer = make(config, EncoderOnlyAttention, per_layer_sliding_window=7, alibi_slopes=SLOPES)
    spec = EncoderOnlyAttentionSpec(
        block_size=PAGE, num_kv_heads=KV_HEADS, head_size=DIM, dtype=torch.float32
    )
    (q, k, v), buffers, step = sequences(), Buffers(), [(0, 20), (0, 1), (0, 9)]
    buffers.fill(step)
    with watching():
        metadata = builder_of(layer, config, spec).build(0, buffers.common())
        out = run(layer, config, metadata, buffers.slots, *(packed(x, step) for x in (q, k, v)))
    check(out, expected(q, k, v, step, causal=False, window=7, slopes=SLOPES))


def test_cross_attention_keeps_the_encoders_keys(config):
    layer = make(config, CrossAttention)
    bind_cache(layer)
    (q, k, v), buffers, encoded = sequences(), Buffers(), [(0, 25), (0, 18)]
    lengths = torch.tensor([25, 18, 0, 0, 0], dtype=torch.int32)
    new = packed(k, encoded), packed(v, encoded)
    with watching():
        builder = builder_of(layer, config)
        for step in ([(0, 3), (0, 2)], [(3, 4), (2, 3)]):
            buffers.fill(step)
            buffers.table.copy_(buffers.pages)
            common = buffers.common(encoder_seq_lens=lengths, encoder_seq_lens_cpu=lengths.numpy())
            out = run(layer, config, builder.build(0, common), None, packed(q, step), *new)
            parts = [
                plain_attention(q[row, first:end], k[row, :n], v[row, :n], SCALE, causal=False)
                for row, ((first, end), (_, n)) in enumerate(zip(step, encoded, strict=True))
            ]
            check(out, parts)
            new = None, None


def test_chunked_local_attention(config):
    layer = make(config, ChunkedLocalAttention, attention_chunk_size=PAGE)
    bind_cache(layer)
    (q, k, v), buffers, step = sequences(), Buffers(), [(0, 20), (0, 9)]
    buffers.fill(step)
    # These layers are never captured, so their steps have no requests of padding.
    metadata = builder_of(layer, config).build(0, buffers.common().unpadded(29, len(step)))
    out = run(layer, config, metadata, buffers.slots, *(packed(x, step) for x in (q, k, v)))
    chunks = (0, slice(16)), (0, slice(16, 20)), (1, slice(9))
    check(out, [plain_attention(q[x], k[x], v[x], SCALE) for x in chunks])


def test_each_kind_of_layer_has_one_schedule_in_each_pass(config):
    """A runner passes over a step once more to capture it, and the graph must make its own."""
    windows = (None, 7, None, 7)
    layers = [
        make(config, prefix=f"layers.{index}", per_layer_sliding_window=window)
        for index, window in enumerate(windows)
    ]
    q, k, v = sequences()
    step, buffers = [(0, 30), (0, 1)], Buffers()
    buffers.fill(step)

    def schedules_of_a_pass():
        for layer, window in zip(layers, windows, strict=True):
            out = run(layer, config, metadata, buffers.slots, *(packed(x, step) for x in (q, k, v)))
            check(out, expected(q, k, v, step, window=window))
        return seen.schedules[-len(layers) :]

    with watching() as seen:
        for layer in layers:
            bind_cache(layer)
            builder = builder_of(layer, config)
        metadata = builder.build(0, buffers.common())
        first, second = schedules_of_a_pass(), schedules_of_a_pass()
        builder.update_draft_decode_metadata(metadata)
        assert schedules_of_a_pass() == [None] * len(layers)
    assert first[:2] == first[2:]
    assert second[:2] == second[2:]
    assert len({*first, *second}) == 4


def test_a_step_reads_no_value_on_the_host(config):
    """Tensors on the meta device have none to read."""
    config.cache_config.cache_dtype = "fp8"
    layer = make(config, per_layer_sliding_window=7)
    bind_cache(layer)
    builder, buffers = builder_of(layer, config), Buffers()
    buffers.fill(STEPS[2])
    layer.to("meta")
    q, out = torch.empty(2, TOKENS, HEADS, DIM, device="meta")
    metadata = builder.build(0, buffers.common("meta"))
    assert layer.impl.forward(layer, q, None, None, layer.kv_cache.to("meta"), metadata, out) is out


def test_the_run_that_measures_memory_gives_zeros(config):
    q, k, v = (x[0] for x in sequences())
    assert not run(make(config), config, None, None, q, k, v).any()


def test_a_token_keeps_its_bits_however_it_is_batched(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = make(config)
    assert layer.impl.attention.batch_invariant
    bind_cache(layer)
    tensors, buffers, builder = sequences(), Buffers(), builder_of(layer, config)

    def first_request(step):
        buffers.fill(step)
        metadata = builder.build(0, buffers.common())
        out = run(layer, config, metadata, buffers.slots, *(packed(x, step) for x in tensors))
        return out[: buffers.offsets[1]]

    whole = first_request([(0, 32)])
    assert torch.equal(torch.cat([first_request(step) for step in STEPS]), whole)

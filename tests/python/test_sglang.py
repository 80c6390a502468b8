"""SGLang's own layers, pools and plug-in loader drive the back end, on the CPU.

Importing SGLang patches transformers and moves PyTorch's caches, so this file runs on its own.
"""
# ruff: noqa: E402

import argparse
import contextlib
import importlib.metadata
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from optional_packages import require

sglang = require("sglang")

from sglang.srt import plugins
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import NoOpMHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.draft_utils import DraftBackendFactory

from foveate._call import _launch
from sglang_server import (
    DIM,
    HEADS,
    KV_HEADS,
    RANK,
    ROPE,
    Graph,
    Server,
    Token,
    make_runner,
)

WINDOW = 2  # less than the trees' depth
PARENTS = {1: [-1, 0, 0, 1, 3, 4], 2: [-1, 0, 1, 1, 0, 4], 3: [-1, 0, 0, 0, 2, 2]}  # by row
DRAFTS, STEPS = 6, 5
POOLS = [("dense", 1), ("dense", 4), ("hybrid", 1), ("hybrid", 4), ("latent", 1), ("latent", 4)]


@pytest.fixture(scope="module", autouse=True)
def plug_in():
    group = plugins.GENERAL_PLUGINS_GROUP
    entry = importlib.metadata.EntryPoint("foveate", "foveate.sglang:register", group)
    with mock.patch.object(plugins, "entry_points", lambda group: [entry]):
        plugins.load_plugins()


@pytest.fixture
def configure(monkeypatch):
    # A pool asks this one question of a package that imports the whole server.
    runners = SimpleNamespace(get_is_capture_mode=lambda: False)
    monkeypatch.setitem(sys.modules, "sglang.srt.model_executor.runner", runners)
    with contextlib.ExitStack() as stack:

        def install(**fields):
            fields |= {"attention_backend": "foveate"}
            stack.enter_context(get_context().override_server_args(**fields))

        install()
        yield install


def eagle(branches):
    sizes = {"speculative_num_steps": STEPS, "speculative_num_draft_tokens": DRAFTS}
    return {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": branches} | sizes


def make_server(kind, page_size, **options):
    """Three requests have been prefilled."""
    if kind == "latent":
        layers = [RadixAttention(HEADS, RANK + ROPE, 0.2, 1, 1, v_head_dim=RANK)]
    else:
        layers = [
            RadixAttention(HEADS, DIM, 0.3, KV_HEADS, 0, logit_cap=1.5),
            RadixAttention(HEADS, DIM, 0.3, KV_HEADS, 1, sliding_window_size=WINDOW),
        ]
    server = Server(layers, kind, page_size, **options)
    server.run(*server.extend(ForwardMode.EXTEND, {3: 9, 1: 1, 2: 14}))
    return server


def decode(server, rows):
    tokens = [server.append(row, 1)[0] for row in rows]
    lengths = [len(server.history[row]) for row in rows]
    return server.batch(ForwardMode.DECODE, rows, tokens, lengths), tokens


def verify(server, rows, trees):
    """The drafts take the slots after each request's tokens, and none is accepted."""
    tokens, masks = [], []
    for row in rows:
        history, drafts = server.history[row], []
        mask = torch.ones(DRAFTS, len(history) + DRAFTS, dtype=torch.bool)
        own = mask[:, len(history) :].copy_(torch.eye(DRAFTS))
        for index, parent in enumerate(PARENTS[row] if trees else range(-1, DRAFTS - 1)):
            before = history if parent < 0 else [*drafts[parent].before, drafts[parent]]
            drafts.append(Token(int(server.table[row, len(history) + index]), before))
            own[index] |= own[max(parent, 0)].clone()
        tokens += drafts
        masks.append(mask.flatten())
    info = SimpleNamespace(draft_token_num=DRAFTS, custom_mask=torch.cat(masks))
    lengths = [len(server.history[row]) for row in rows]
    return server.batch(ForwardMode.TARGET_VERIFY, rows, tokens, lengths, spec_info=info), tokens


def blank(server, mode, count, width, **fields):
    """What SGLang captures with."""
    return server.batch(mode, [0] * count, [Token(0, [])] * count * width, [1] * count, **fields)


def test_the_command_line_takes_the_name():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = parser.parse_args(["--model-path", "x", "--attention-backend", "foveate"])
    assert arguments.attention_backend == "foveate"


@pytest.mark.parametrize(("kind", "page_size"), POOLS)
def test_chunks_shared_prefixes_and_decoding(kind, page_size, configure):
    server = make_server(kind, page_size)
    server.sinks = torch.randn(HEADS)
    server.table[4, :8], server.history[4] = server.table[2, :8], server.history[2][:8]
    with _launch.forced() as plans:
        server.run(*server.extend(ForwardMode.MIXED, {2: 7, 4: 5, 5: 3, 1: 1}))
        server.run(*decode(server, [4, 1, 2]))
    assert len(plans) == 2 * len(server.layers)


@pytest.mark.parametrize(("kind", "page_size"), POOLS[1:-1])
def test_decoding_in_graphs(kind, page_size, configure):
    server = make_server(kind, page_size)
    server.backend.init_cuda_graph_state(4, 4)
    large, small = (
        Graph(server, server.backend, blank(server, ForwardMode.DECODE, x, 1), 1) for x in (4, 2)
    )
    large.check(*decode(server, [2, 3, 1]))
    small.check(*decode(server, [1]))
    server.run(*server.extend(ForwardMode.EXTEND, {4: 30, 1: 2}))
    large.check(*decode(server, [1, 2, 3, 4]))
    batch, tokens = decode(server, [4, 3])
    batch.seq_lens_cpu = None
    large.check(batch, tokens)


@pytest.mark.parametrize("trees", [False, True], ids=["chain", "tree"])
@pytest.mark.parametrize("kind", ["hybrid", "latent"])
def test_verifying_drafts(kind, trees, configure):
    configure(**eagle(2 if trees else 1))
    server = make_server(kind, 1 if trees else 4)
    server.run(*verify(server, [3, 1, 2], trees))
    server.backend.init_cuda_graph_state(4, 4 * DRAFTS)
    info = SimpleNamespace(draft_token_num=DRAFTS, custom_mask=None)
    captured = blank(server, ForwardMode.TARGET_VERIFY, 4, DRAFTS, spec_info=info)
    graph = Graph(server, server.backend, captured, DRAFTS)
    graph.check(*verify(server, [2, 3, 1], trees))
    graph.check(*verify(server, [1, 2], trees))


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize(("branches", "page_size"), [(1, 4), (3, 1)])
def test_a_draft_models_steps(branches, page_size, graphs, configure):
    configure(**eagle(branches))
    server, rows = make_server("hybrid", page_size), [3, 1]
    factory = DraftBackendFactory(server.runner, branches, STEPS)
    drafter = factory.create_decode_backend()
    assert len(drafter.attn_backends) == STEPS - 1

    paths = []
    for row in rows:
        history = server.history[row]
        for slots in server.table[row, len(history) :][: branches * STEPS].view(-1, STEPS).tolist():
            paths.append([])
            for slot in slots:
                paths[-1].append(Token(slot, history + paths[-1]))
    lengths, every = [len(server.history[x]) for x in rows], [x for path in paths for x in path]
    batch = server.batch(ForwardMode.DECODE, rows, every, lengths, spec_info=object())
    drafter.init_cuda_graph_state(3, 3 * branches)
    captured = blank(server, ForwardMode.DECODE, 3, branches * STEPS, spec_info=object())
    if not graphs:
        drafter.init_forward_metadata(batch)
    for step, backend in enumerate(drafter.attn_backends):
        tokens = [path[step] for path in paths]
        if graphs:
            Graph(server, backend, captured, branches, drafter).check(batch, tokens, True)
        else:
            batch.out_cache_loc = torch.tensor([x.slot for x in tokens])
            server.check(batch, tokens, backend)

    server.backend = factory.create_draft_extend_backend()
    server.run(*server.extend(ForwardMode.DRAFT_EXTEND_V2, {3: DRAFTS, 1: DRAFTS}))


def test_an_fp8_cache(configure):
    layer = RadixAttention(HEADS, DIM, 0.3, KV_HEADS, 0)
    layer.k_scale, layer.v_scale = torch.tensor(0.5), torch.tensor(2.0)
    server = Server([layer], dtype=torch.float8_e4m3fn)
    server.run(*server.extend(ForwardMode.EXTEND, {1: 5, 2: 3}))
    server.run(*decode(server, [2, 1]))


def test_an_encoder(configure):
    layer = RadixAttention(HEADS, DIM, 0.3, KV_HEADS, 0, attn_type=AttentionType.ENCODER_ONLY)
    server = Server([layer])
    server.run(*server.extend(ForwardMode.EXTEND, {1: 7}))


def test_the_other_calls_of_latent_models(configure):
    server = make_server("latent", 1)
    (absorbed,), backend = server.layers, server.backend
    batch, tokens = decode(server, [2, 3])
    backend.init_forward_metadata(batch)
    q, k, v = server.inputs(absorbed, 2)
    q_nope, q_rope = q.view(2, HEADS, -1).split((RANK, ROPE), -1)
    with forward_context(ForwardContext(attn_backend=backend)):
        got = absorbed(q_nope, v, v, batch, q_rope=q_rope, k_rope=k[..., RANK:])
        server.compare(absorbed, tokens, (q, k, v), got)

        expanded = RadixAttention(HEADS, DIM + ROPE, 0.2, HEADS, 0, v_head_dim=DIM)
        q, k, v = (torch.randn(8, HEADS, x) for x in (DIM + ROPE, DIM + ROPE, DIM))
        batch, tokens = server.extend(ForwardMode.EXTEND, {4: 5, 5: 3})
        backend.init_forward_metadata(batch)
        server.compare(expanded, tokens, (q, k, v), expanded(q, k, v, batch, save_kv_cache=False))
        batch, _ = server.extend(ForwardMode.EXTEND, {4: 8})
        backend.init_forward_metadata(batch)
        with pytest.raises(NotImplementedError, match="expanded latent attention over cached"):
            expanded(q, k, v, batch, save_kv_cache=False)


def test_rows_that_pad_a_step_get_zero(configure):
    server = make_server("dense", 1)
    batch, tokens = decode(server, [1, 2])
    server.backend.init_forward_metadata(batch)
    batch.out_cache_loc = torch.nn.functional.pad(batch.out_cache_loc, (0, 2))
    layer = server.layers[0]
    inputs = server.inputs(layer, 4)
    got = server.call(server.backend, layer, batch, *inputs)
    server.compare(layer, tokens, inputs, got)
    assert not got[2:].any()


def test_layers_of_a_kind_share_a_steps_schedule(configure):
    from foveate.sglang import _attention

    layers = [RadixAttention(HEADS, DIM, 0.3 + index, KV_HEADS, index) for index in range(2)]
    server = Server(layers, "dense", 4)
    with mock.patch.object(
        _attention, "attention_with_cache", wraps=_attention.attention_with_cache
    ) as spy:
        server.run(*server.extend(ForwardMode.EXTEND, {3: 9, 1: 1}))
        server.run(*decode(server, [3, 1]))
        server.run(*decode(server, [3, 1]))
    schedules = [x.kwargs["schedule"] for x in spy.call_args_list]
    assert schedules[::2] == schedules[1::2]
    assert len(set(schedules)) == 3


def test_deterministic_inference_asks_for_batch_invariance(configure):
    configure(enable_deterministic_inference=True)
    from foveate.sglang import _attention

    with mock.patch.object(
        _attention, "attention_with_cache", wraps=_attention.attention_with_cache
    ) as spy:
        make_server("dense", 1)
    assert [x.kwargs["batch_invariant"] for x in spy.call_args_list] == [True, True]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap"),
        ({"dllm_algorithm": "LowConfidence"}, "--dllm-algorithm"),
        ({"speculative_algorithm": "DFLASH"}, "--speculative-algorithm DFLASH"),
    ],
)
def test_unserved_options_are_declined(fields, cause, configure):
    configure(**fields)
    with pytest.raises(NotImplementedError, match=cause):
        ATTENTION_BACKENDS["foveate"](make_runner())


def test_unserved_caches_and_models_are_declined(configure):
    create = ATTENTION_BACKENDS["foveate"]
    with pytest.raises(NotImplementedError, match=r"--kv-cache-dtype .*e5m2"):
        create(make_runner(dtype=torch.float8_e5m2))
    with pytest.raises(NotImplementedError, match=r"bfloat16 with a model in torch\.float32"):
        create(make_runner(dtype=torch.bfloat16))
    runner = make_runner()
    runner.token_to_kv_pool.__class__ = NoOpMHATokenToKVPool
    with pytest.raises(NotImplementedError, match="the cache of NoOpMHATokenToKVPool"):
        create(runner)
    runner.model_config.is_multimodal = True
    runner.model_config.hf_config = SimpleNamespace(
        architectures=["Gemma3ForConditionalGeneration"]
    )
    with pytest.raises(NotImplementedError, match="Gemma's images"):
        create(runner)
    runner.model_config.is_encoder_decoder = True
    with pytest.raises(NotImplementedError, match="cross-attention"):
        create(runner)
    configure(**eagle(2))
    with pytest.raises(NotImplementedError, match="--page-size above 1"):
        DraftBackendFactory(make_runner(page_size=4), 2, STEPS).create_decode_backend()


def test_unserved_calls_are_declined(configure):
    server = make_server("dense", 1)
    layer, (batch, _) = server.layers[0], server.extend(ForwardMode.EXTEND, {1: 2})
    with pytest.raises(NotImplementedError, match="--cuda-graph-backend-prefill full"):
        server.backend.init_forward_metadata_out_graph(batch, in_capture=True)
    with pytest.raises(NotImplementedError, match="argument score_mod"):
        server.backend.forward(*server.inputs(layer, 2), layer, batch, score_mod=abs)
    layer.xai_temperature_len = 1024
    with pytest.raises(NotImplementedError, match="temperature"):
        server.backend.forward(*server.inputs(layer, 2), layer, batch)


def test_an_untested_release_is_named(configure, monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "0.9.0")
    ATTENTION_BACKENDS["foveate"](make_runner())
    assert "SGLang is version 0.9.0; Foveate is tested with 0.5.23" in caplog.text

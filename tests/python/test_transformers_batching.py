"""`generate_batch` gives each request what eager attention gives it alone."""

import collections
import gc
import re

import pytest
import torch
from transformers.generation import continuous_batching

from foveate._call import _launch
from foveate.transformers import _batching, _paged
from models import WINDOW, eager_twin, make_model, transformers

SERVED = transformers.__version__ in _batching.TESTED
served = pytest.mark.skipif(not SERVED, reason="test_an_old_release_is_refused covers this release")
RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
PAGE, STEP, NEW = 4, 16, 6  # tokens a page, tokens a step, and new tokens a request
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
LATENT |= {"v_head_dim": 24, "head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2}


def make_prompts():
    """Two are longer than a step and than the window. The last starts as the first does."""
    generator = torch.Generator().manual_seed(1)
    lengths = (21, 1, 5, 37, 3)
    prompts = [torch.randint(1, 99, (x,), generator=generator).tolist() for x in lengths]
    return [*prompts, prompts[0][:13] + prompts[2]]


@pytest.fixture(autouse=True)
def quick_managers(monkeypatch):
    # transformers needs psutil to measure a CPU's memory, and these caches have their sizes given.
    room = (torch.device("cpu"), 1 << 30, 0, 0)
    for module in (continuous_batching.cache, continuous_batching.continuous_api):
        monkeypatch.setattr(module, "get_device_and_memory_breakdown", lambda: room, raising=False)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # Each manager calls it, for a third of a second.


@pytest.fixture
def routes(monkeypatch):
    """Counts how layers reach their keys, and the kinds of step."""
    counts = collections.Counter()

    def counting(name, original):
        def run(step, *args):
            counts[name] += 1
            if step.offsets_q.is_cpu:  # A read would break a GPU's capture.
                queries = step.offsets_q.diff()
                counts["mixed"] += bool((queries == 1).any() and (queries > 1).any())
                counts["padded"] += bool((queries == 0).any())
                cached = step.block_table is None and step.reads[0].numel() > 0
                counts["cache copied"] += name == "to_copy" and cached
                counts["copied to decode"] += name == "to_copy" and cached and step.longest_q == 1
            return original(step, *args)

        return run

    for name in ("to_copy", "by_pages", "by_slots"):
        function = f"_attend_{name}"
        monkeypatch.setattr(_paged, function, counting(name, getattr(_paged, function)))
    return counts


def generate(model, **settings):
    sizes = {"page_size" if RELEASE > (5, 17) else "block_size": PAGE, "max_batch_tokens": STEP}
    sizes |= {"num_blocks": 96, "max_requests_per_batch": 4, "return_logprobs": True}
    results = model.generate_batch(
        make_prompts(),
        transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes | settings),
        progress_bar=False,
    )
    return list(results.values())


@torch.no_grad()
def scores_of(model, results):
    """The log probabilities at each new token, from one pass over each whole request."""
    rows = (torch.tensor([x.prompt_ids + x.generated_tokens[:-1]]) for x in results)
    logits = [model(x.to(model.device)).logits[0, -NEW:] for x in rows]
    return torch.stack(logits).float().log_softmax(-1).cpu()


def tokens_and_scores(results):
    assert [x.error for x in results] == [None] * len(make_prompts())
    tokens = torch.tensor([x.generated_tokens for x in results])
    return tokens[..., None], torch.tensor([x.logprobs for x in results])[..., None]


def assert_batches_like_eager(model, **settings):
    results = generate(model, **settings)
    tokens, scores = tokens_and_scores(results)
    want = scores_of(eager_twin(model), results)
    assert torch.equal(tokens, want.argmax(-1, keepdim=True))
    torch.testing.assert_close(scores, want.gather(-1, tokens), atol=2e-5, rtol=0)
    assert model.config._attn_implementation == "foveate"


@served
@pytest.mark.parametrize("table", [True, False], ids=["block table", "slots"])
def test_full_attention_reads_the_cache_in_place(table, routes, monkeypatch):
    hits = []
    cache = continuous_batching.PagedAttentionCache
    search = cache.search_prefix_match
    monkeypatch.setattr(
        cache, "search_prefix_match", lambda *x: hits.append(search(*x)) or hits[-1]
    )
    assert_batches_like_eager(make_model("llama"), max_blocks_per_request=None if table else 0)
    assert routes["mixed"] and routes["by_slots"] and not routes["cache copied"]
    assert bool(routes["by_pages"]) == table
    assert max(hits) == 13 // PAGE * PAGE


@served
def test_the_layers_share_each_steps_schedule(monkeypatch):
    uses, attend = collections.Counter(), _paged.attention_with_cache

    def counting(*arguments, schedule, **options):
        uses[schedule] += 1
        return attend(*arguments, schedule=schedule, **options)

    monkeypatch.setattr(_paged, "attention_with_cache", counting)
    model = make_model("llama")
    assert_batches_like_eager(model)
    assert set(uses.values()) == {model.config.num_hidden_layers} != {1}


@served
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_windows_softcap_and_sinks(family, routes):
    assert WINDOW < STEP  # so that a step's tokens go round the ring
    assert_batches_like_eager(make_model(family))
    assert routes["mixed"] and routes["by_slots"] and not routes["copied to decode"]


@served
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_steps_padded_as_for_graphs(family, routes):
    """transformers pads whatever it compiles, so this reaches on the CPU what graphs do."""
    compiled = transformers.CompileConfig(backend="eager", mode=None)
    compiled._compile_all_devices = True
    settings = {"varlen_compile_config": compiled, "q_padding_interval_size": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **_: function)
        assert_batches_like_eager(make_model(family), use_async_batching=False, **settings)
    assert routes["padded"]


@served
def test_a_window_over_a_cache_that_keeps_every_key(routes):
    layers = {"sliding_window": WINDOW, "layer_types": ["full_attention"] * 2}
    assert_batches_like_eager(make_model("starcoder2", **layers))
    assert routes["by_pages"] and routes["by_slots"] and routes["to_copy"]


@served
def test_latent_attention():
    model = make_model("deepseek_v3", **LATENT)
    if RELEASE > (5, 17):
        assert_batches_like_eager(model)
    else:
        assert all("made its paged cache for" in x.error for x in generate(model))


@served
@pytest.mark.timeout(180, method="thread")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_in_16_bits_with_the_devices_defaults(family, device, routes):
    """On a GPU those are CUDA graphs, and two batches in flight."""
    model = make_model(family).to(device, torch.bfloat16)
    results = generate(model)
    tokens, scores = tokens_and_scores(results)
    twin = eager_twin(model)
    plain = scores_of(twin, results).gather(-1, tokens)
    exact = scores_of(twin.float(), results).gather(-1, tokens)
    assert (scores - exact).norm() <= 2 * (plain - exact).norm()
    assert routes["by_slots"]


@served
@pytest.mark.parametrize(("place", "graphs"), [("cpu", False), ("meta", True)])
def test_graphs_are_the_default_unless_the_model_is_on_the_cpu(place, graphs, monkeypatch):
    model = make_model("llama").to(place)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    probe = "get_accelerator_graph_name"  # as later releases ask
    monkeypatch.setattr(continuous_batching.initialization, probe, lambda: "CUDAGraph", False)
    settings = model.init_continuous_batching().continuous_batching_config
    assert settings.cuda_graph_booleans == (graphs, graphs)
    assert settings.use_async_batching == graphs


@served
def test_a_model_serves_other_calls_beside_its_manager():
    model = make_model("llama")
    config = transformers.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=STEP)
    tokens = torch.tensor([[1, 2, 3]])
    manager = model.continuous_batching_context_manager(continuous_batching_config=config)
    with manager, _launch.forced() as plans:
        got = model(tokens).logits
    assert plans
    torch.testing.assert_close(got, eager_twin(model)(tokens).logits)


@served
@pytest.mark.parametrize(
    ("family", "cause"),
    [("doge", "has a mask or a bias of its own"), ("diffllama", "attends twice|changes its keys")],
)
def test_an_unserved_layer_fails_its_requests(family, cause):
    errors = [x.error for x in generate(make_model(family))]
    assert errors and all(re.search(cause, x) for x in errors)


@served
def test_a_list_of_keys_fails_its_requests():
    def add_list(_, args, kwargs):
        first_key = torch.zeros(*kwargs["hidden_states"].shape[:2], 1, dtype=torch.int32)
        return args, kwargs | {"indices": first_key}

    model = make_model("llama")
    model.model.layers[0].self_attn.register_forward_pre_hook(add_list, with_kwargs=True)
    errors = [x.error for x in generate(model)]
    assert errors and all("has a list of keys" in x for x in errors)


@served
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bloom", {}, "has no layer that calls"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "outside attention, in Conv1d"),
        ("llama", {"is_causal": False}, "has is_causal=False in its config"),
    ],
    ids=["bloom", "lfm2", "bidirectional"],
)
def test_unserved_models_are_refused(family, changes, cause):
    with pytest.raises(NotImplementedError, match=cause):
        generate(make_model(family, **changes))


def test_an_old_release_is_refused(monkeypatch):
    model = make_model("llama")
    if SERVED:
        monkeypatch.setattr(_batching.transformers, "__version__", "5.4.0")
    with pytest.raises(NotImplementedError, match=r"tested with 5\.17\.0 and 5\.27\.1"):
        model.generate_batch([[1, 2]], transformers.GenerationConfig(max_new_tokens=1))


@served
def test_a_newer_release_is_named(monkeypatch):
    model = make_model("llama")
    monkeypatch.setattr(_batching.transformers, "__version__", "5.99.0")
    with pytest.warns(UserWarning, match=r"5\.99\.0; .* tested with 5\.17\.0 and 5\.27\.1"):
        model.init_continuous_batching()

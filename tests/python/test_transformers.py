"""`attn_implementation="foveate"` gives what eager attention gives, in small random models."""

import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend

import models
from foveate import _launch
from foveate._bench import llama
from foveate.transformers import _attention
from models import (
    BATCHES,
    LENGTH,
    Squares,
    assert_like_eager,
    assert_near,
    eager_twin,
    make_batch,
    make_model,
    outcome,
    transformers,
)

RULED = ("llama", "mistral", "gemma2", "gpt_oss")


@pytest.mark.parametrize("family", models.FAMILIES)
def test_logits_and_gradients(family):
    model = make_model(family)
    twin = eager_twin(model)
    for kind in BATCHES:
        for training in (False, True):
            with _launch.forced() as plans:
                assert_like_eager(model.train(training), make_batch(kind), twin, use_cache=False)
            assert len(plans) == 4


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize(
    ("family", "kind"),
    [("mistral", "left"), ("gemma2", "right"), ("gpt_oss", "packed"), ("doge", "right")],
)
def test_in_16_bits(device, family, kind):
    model = make_model(family).to(device, torch.float16).train()
    models.assert_as_near_as_eager(model, eager_twin(model), make_batch(kind, device))


@pytest.mark.parametrize(
    ("family", "cache"),
    [*itertools.product(RULED, ("dynamic", "static")), ("llama4_text", "dynamic")],
)
def test_generation(family, cache):
    model = make_model(family)
    twin = eager_twin(model)
    for kind, length in (("left", LENGTH), ("right", 6), ("ones", 3)):
        batch = {name: x[:, :length] for name, x in make_batch(kind).items()}
        models.assert_generates_like_eager(model, batch, twin, cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks(cache):
    model = make_model("gemma2")
    twin = eager_twin(model)
    options = {"cache_implementation": cache, "prefill_chunk_size": 5}
    models.assert_generates_like_eager(model, make_batch("left"), twin, **options)


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_stay_apart_beside_a_cache(marks):
    model, batch = make_model("mistral"), make_batch("packed")
    want = outcome(eager_twin(model), batch, use_cache=False)
    options = {}
    if marks == "cu_seq_lens":
        offsets = torch.tensor([0, 24, 37, 48, 58, 68, 72])
        options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        options |= {"max_length_q": torch.tensor(24), "max_length_k": 24}
        batch = {"input_ids": batch["input_ids"]}  # Rotary embeddings see only distances.
    assert_near(outcome(model, batch, use_cache=True, **options), want)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_custom_mask(dtype):
    model, batch = make_model("mistral"), make_batch("full")
    kept = torch.rand(3, 1, LENGTH, LENGTH).lt(0.5) | torch.eye(LENGTH, dtype=torch.bool)
    values = torch.randn(kept.shape) if dtype == torch.float32 else torch.zeros(kept.shape)
    additive = values.masked_fill(~kept, torch.finfo(torch.float32).min)
    got = outcome(model, batch | {"attention_mask": kept if dtype == torch.bool else additive})
    assert_near(got, outcome(eager_twin(model), batch | {"attention_mask": additive}))


def test_a_static_cache_longer_than_a_custom_mask():
    model, batch = make_model("llama"), make_batch("full")
    cache = transformers.StaticCache(model.config, 2 * LENGTH)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
    with torch.no_grad():
        got = model(**batch, attention_mask=mask, past_key_values=cache)
        assert_near(got[:1], model(**batch)[:1])


@pytest.mark.parametrize("kind", ["left", "packed"])
def test_attention_weights(kind):
    model, batch = make_model("gemma2"), make_batch(kind)
    got, want = (
        torch.stack(x(**batch, use_cache=False, output_attentions=True).attentions).movedim(3, 2)
        for x in (model, eager_twin(model))
    )
    real = batch.get("attention_mask", batch["input_ids"]).bool()
    assert_near([got[:, real]], [want[:, real]])


@pytest.mark.parametrize(
    ("family", "changes"),
    [("bert", {}), ("modernbert", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2})],
)
def test_an_encoder_gives_even_its_padding_eager_s_results(family, changes):
    model = make_model(family, "AutoModel", head_dim=16, **changes)
    twin = eager_twin(model)
    for kind in ("full", "right", "left", "holes"):
        assert_like_eager(model, make_batch(kind), twin)
    if family == "bert":
        assert_near(*([x(**make_batch("right"))[0]] for x in (model, twin)))


def test_cross_attention_and_a_position_bias():
    sizes = {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    model = make_model("t5", "AutoModelForSeq2SeqLM", **sizes)
    batch = make_batch("right")
    assert_like_eager(model, batch, decoder_input_ids=batch["input_ids"][:, :9])
    models.assert_generates_like_eager(model, batch)


def test_a_model_with_attention_of_its_own_gets_eager_s_mask():
    model = make_model("bloom")
    assert_like_eager(model, make_batch("left"))


def make_mask(model, **options):
    embeddings = torch.zeros(2, LENGTH, 1)
    return transformers.masking_utils.create_causal_mask(
        model.config, embeddings, None, None, **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {"or_mask_function": lambda b, h, q, k: k < 5},
        {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0},
        {"block_sequence_ids": torch.arange(LENGTH).expand(2, -1) // 6 - 1},
        {},
    ],
    ids=["or", "and", "blocks", "edited"],
)
def test_masks_beyond_the_rules(options):
    model = make_model("llama")
    masks = [make_mask(x, **options) for x in (model, eager_twin(model))]
    if not options:
        for mask in masks:
            mask[..., :5] = 0
    q, k, v = torch.randn(3, 2, 4, LENGTH, 8)
    got, _ = _attention.attend(model, q, k, v, masks[0].to("cpu").detach())
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, masks[1])
    torch.testing.assert_close(got, want.transpose(1, 2))
    assert torch.equal(masks[0], masks[1])


def test_without_a_mask_the_keywords_rule():
    q, k, v = torch.randn(3, 2, 4, LENGTH, 8)
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    for causal in (False, True):
        got, _ = _attention.attend(
            torch.nn.Module(), q, k, v, None, is_causal=causal, sliding_window=3
        )
        kept = (distance.abs() < 3) & ((distance >= 0) | (not causal))
        want = torch.nn.functional.scaled_dot_product_attention(q, k, v, kept)
        torch.testing.assert_close(got, want.transpose(1, 2))
    with pytest.raises(NotImplementedError, match="Module's indices"):
        _attention.attend(torch.nn.Module(), q, k, v, None, indices=distance)


@pytest.mark.parametrize("kind", BATCHES)
def test_no_whole_mask_is_built(kind):
    model, batch = make_model("gemma2"), make_batch(kind)

    def squares(model):
        with Squares() as seen:
            model(**batch, use_cache=False)
            if kind != "packed":
                model.generate(**batch, max_new_tokens=2, cache_implementation="static")
        return seen.ops

    assert squares(eager_twin(model))
    assert not squares(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant):
    model, batch = make_model("llama", attention_dropout=0.3).train(), make_batch("right")
    outcomes = []
    for _ in range(2):
        torch.manual_seed(2)
        outcomes.append(outcome(model, batch))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(*outcomes)
    assert not torch.allclose(outcomes[0][0], outcome(model.eval(), batch)[0])


@pytest.mark.parametrize("kind", ["holes", "packed"])
def test_a_model_compiles_into_one_graph(kind):
    model, batch = make_model("mistral", num_hidden_layers=1).train(), make_batch(kind)
    want = outcome(model, batch, use_cache=False)
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True, dynamic=True)
    assert_near(outcome(model, batch, use_cache=False), want)


def test_a_model_exports():
    model = make_model("llama", num_hidden_layers=1)
    batch = make_batch("left") | {"use_cache": False}
    program = torch.export.export(model, (), batch)
    assert_near(program.module()(**batch)[:1], model(**batch)[:1])


def test_a_compiled_layer_refuses_packing_that_it_would_miss():
    model, batch = make_model("llama", num_hidden_layers=1), make_batch("packed")
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_like_eager(
        model, batch, eager_twin(make_model("llama", num_hidden_layers=1)), use_cache=False
    )
    with pytest.raises(RuntimeError, match="pass cu_seq_lens_q"):
        model(**batch, use_cache=True)


def test_a_decoding_step_compiles_once(monkeypatch):
    model = make_model("llama", num_hidden_layers=1)
    twin, graphs = eager_twin(model), []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    options = {"cache_implementation": "static", "max_new_tokens": 5}
    want = twin.generate(**make_batch("left"), **options)
    monkeypatch.setattr(transformers.masking_utils, "eager_mask", lambda *_, **__: 1 / 0)
    got = model.generate(**make_batch("left"), **options, compile_config=config)
    assert torch.equal(got, want)
    assert len(graphs) == 1


def test_the_benchmark_s_steps_agree():
    sizes = {name: models.SIZES[name] for name in llama._SIZES}
    peers, cpu = {"sdpa": SDPBackend.MATH}, torch.device("cpu")
    for case in llama.cases(sizes, 16, peers, cpu, lambda call: [1.0]):
        with _launch.forced() as plans:
            timings = case.measure()
        assert (timings.notes, [*timings.seconds]) == ({}, ["sdpa", "ours"])
        assert plans

"""examples/serve_gpt2.py writes what transformers writes, and turns bad input away."""

import importlib.util
import math
import sys
from pathlib import Path

import pytest
import torch

import foveate

SCRIPT = Path(__file__).parents[2] / "examples" / "serve_gpt2.py"
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("serve_gpt2", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, spec.name, module)  # where dataclasses look for it
        spec.loader.exec_module(module)
        yield module


@pytest.fixture(scope="module")
def pretrained(example):
    try:
        return example.load(MODEL, "cpu")
    except OSError as error:
        pytest.skip(f"cannot fetch {MODEL}: {error}")


@pytest.fixture
def untrained(example):
    """Its weights are large, so that each token depends on those before it."""
    sizes = {"vocab_size": 99, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 2}
    config = example.transformers.GPT2Config(
        **sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    return example.transformers.GPT2LMHeadModel(config).eval()


def serve(example, model, requests, **config):
    server = example.Server(model, example.Config(**config))
    server.cache.fill_(math.nan)
    steps = list(server.serve(requests))
    assert sorted(server.free_pages) == list(range(server.config.pages))
    return steps


def test_greedy_text_equals_that_of_transformers(example, pretrained, monkeypatch):
    model, tokenizer = pretrained
    requests = [
        example.Request(tokenizer.encode(prompt), limit=6 + 2 * number, arrival=2 * number)
        for number, prompt in enumerate(example.PROMPTS[:6])
    ]
    calls, attend = [], foveate.attention_with_cache
    monkeypatch.setattr(
        foveate, "attention_with_cache", lambda *a, **k: calls.append(None) or attend(*a, **k)
    )
    steps = serve(example, model, requests, pages=24, page_size=4, tokens=16)

    assert [r.output for r in requests] == [example.generate_alone(model, r) for r in requests]
    assert len(calls) == len(steps) * model.config.n_layer
    assert any(step.prefilled and step.decoded for step in steps)
    assert max(len(r.prompt) for r in requests) > 16 == max(s.prefilled + s.decoded for s in steps)
    assert sum(len(r.pages) for r in requests) > 24


def test_script_checks_its_own_text(example, pretrained, capsys, monkeypatch):
    arguments = [
        "One, two, three,",
        "--model",
        MODEL,
        "--device",
        "cpu",
        "--tokens",
        "2",
        "--check",
    ]
    assert example.main(arguments) == 0
    printed = capsys.readouterr().out
    assert "One, two, three,| four," in printed
    assert "1 of 1 texts equal" in printed

    monkeypatch.setattr(foveate, "attention_with_cache", lambda q, *_, **__: torch.zeros_like(q))
    assert example.main(arguments) == 1


@pytest.mark.timeout(120, method="thread")  # importing transformers can take much of the default
def test_each_token_is_the_likeliest_up_to_rounding(example, untrained, device):
    prompts = [torch.randint(1, 99, (length,)).tolist() for length in (40, 1, 9, 23, 5)]
    requests = [example.Request(p, 8, arrival=5 * index) for index, p in enumerate(prompts)]
    serve(example, untrained.to(device, torch.float16), requests, pages=4)
    reference = untrained.to("cpu", torch.float32)
    for request in requests:
        logits = reference(torch.tensor([request.prompt + request.output[:-1]])).logits[0]
        logits = logits[len(request.prompt) - 1 :]
        chosen = logits[range(len(logits)), request.output]
        assert (logits.amax(-1) - chosen).max() < 0.02


def test_a_request_ends_at_the_end_of_text(example, untrained):
    long, short = (example.Request([5, 6, 7], 10, arrival=100) for _ in range(2))
    untrained.config.eos_token_id = None
    serve(example, untrained, [long])
    untrained.config.eos_token_id = end = long.output[4]
    serve(example, untrained, [short])
    assert short.output == long.output[: long.output.index(end) + 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a", ""], "prompt 2 is empty"),
        (["a b", "--tokens", "1024"], "has 2 tokens, and 1024 more would pass the limit of 1025"),
        (["--tokens", "0"], "--tokens is 0"),
    ],
)
def test_bad_requests_are_named(example, pretrained, monkeypatch, capsys, options, message):
    monkeypatch.setattr(example, "load", lambda *_: pretrained)
    with pytest.raises(SystemExit, match="2"):
        example.main([*options, "--device", "cpu"])
    assert message in capsys.readouterr().err


def test_another_kind_of_model_is_named(example, tmp_path, capsys):
    example.transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        example.main(["--model", str(tmp_path), "--device", "cpu"])
    assert "it is a bert model; expected gpt2" in capsys.readouterr().err

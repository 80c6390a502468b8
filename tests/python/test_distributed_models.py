"""Models of transformers whose batches ranks share: four gloo ranks, and one in this process."""

import re
import runpy

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from foveate.distributed import parallelize
from models import eager_twin, make_model
from ranks import launch, one_rank

model_ranks = pytest.importorskip("model_ranks")

TOKENS = torch.arange(3, 15).view(2, 6)


@pytest.fixture
def group(device):
    with one_rank(device):
        yield


def shared(family="llama", **changes):
    model = make_model(family, **changes)
    parallelize(model, fsdp=False)
    return model


def losses_in(output):
    return [float(x) for x in re.findall(r"^step .* loss (\S+)$", output, re.MULTILINE)]


@pytest.mark.cpu_only
def test_groups_of_up_to_four_ranks_train_like_one_process(group, tmp_path, capsys, monkeypatch):
    output = launch(model_ranks.__file__, tmp_path)
    verdicts = dict(re.findall(r"^family (\S+): (.*)$", output, re.MULTILINE))
    assert sorted(verdicts) == sorted(model_ranks.chosen_families())
    assert {x: y for x, y in verdicts.items() if y.startswith("WRONG")} == {}
    assert [*verdicts.values()].count("not built") <= len(verdicts) / 4

    if not torch.cuda.is_available():  # The example would take the GPU, and a larger model.
        monkeypatch.setenv("LOCAL_RANK", "0")
        model_ranks.run_example()
        alone = losses_in(capsys.readouterr().out)
        assert losses_in(output) == pytest.approx(alone, abs=1e-3)
        assert alone[-1] < 0.8 * alone[0]


def test_one_rank_trains_in_bf16_from_a_batch_on_the_host(device, group):
    """Its loss and gradients are as near to fp32's as those of eager attention in bf16."""
    documents = model_ranks.documents_of((40, 7, 70))
    model = make_model("llama").train()
    exact, rounded = eager_twin(model).to(device), eager_twin(model).to(device)
    for parameter in rounded.parameters():  # Rotary frequencies stay in fp32, as under FSDP2.
        parameter.data = parameter.data.bfloat16()
    parallelize(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    loss = model(**model_ranks.packed(documents)).loss
    loss.backward()
    want, rough = (
        model_ranks.alone(x, [x.to(device) for x in documents])[1] for x in (exact, rounded)
    )
    (want + rough).backward()
    assert loss.item() == pytest.approx(want.item(), rel=2**-8)
    for ours, x, y in zip(*(x.parameters() for x in (model, exact, rounded)), strict=True):
        assert (ours.grad.full_tensor() - x.grad).norm() <= 2 * (y.grad - x.grad).norm()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "arguments",
    [
        {"labels": TOKENS},
        {"labels": TOKENS, "num_items_in_batch": torch.tensor(40)},
        {"labels": TOKENS, "shift_labels": TOKENS.flip(1)},
        {"labels": TOKENS.where(TOKENS < 13, -100), "attention_mask": (TOKENS < 13).long()},
        {"labels": TOKENS, "position_ids": torch.arange(0, 12, 2)[None]},
        {
            "labels": TOKENS,
            "input_ids": None,
            "inputs_embeds": torch.arange(768.0).view(2, 6, 64).sin(),
        },
        {"return_dict": False},
    ],
)
def test_a_call_means_what_it_does_in_one_process(group, arguments):
    arguments = {"input_ids": TOKENS} | arguments
    got, want = (x(**arguments) for x in (shared(), eager_twin(make_model("llama"))))
    assert isinstance(got, tuple) == isinstance(want, tuple)
    model_ranks.assert_close(got[0], want[0], "the first result")


@pytest.mark.cpu_only
def test_the_hidden_states_of_chosen_layers(group):
    models = shared(), eager_twin(make_model("llama"))
    got, want = (x(TOKENS, output_hidden_states=[1]).hidden_states for x in models)
    assert got[0] is want[0] is None
    model_ranks.assert_close(got[1], want[1], "the second layer's")


@pytest.mark.cpu_only
def test_the_whole_model_compiles(group):
    torch.compiler.reset()
    model, batch = shared(num_hidden_layers=1), model_ranks.packed(model_ranks.documents_of((5, 9)))
    assert torch.equal(torch.compile(model, backend="eager")(**batch).loss, model(**batch).loss)


def offsets(*values):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(values))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": None}, ValueError, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": TOKENS[0]}, ValueError, r"input_ids has shape \(6,\)"),
        ({"input_ids": TOKENS[:, :0]}, ValueError, "at least one token"),
        ({"input_ids": TOKENS.tolist()}, TypeError, "input_ids"),
        ({"labels": TOKENS[:1]}, ValueError, r"labels has shape \(1, 6\); expected \(2, 6\)"),
        ({"attention_mask": torch.ones(2, 1, 6, 6)}, ValueError, "attention_mask has shape"),
        ({"attention_mask": 0 * TOKENS}, ValueError, "hides every token"),
        (offsets(0, 4, 11), ValueError, "ends at 11; expected the batch's 12"),
        (offsets(0, 7, 4, 12), ValueError, "cu_seq_lens_q falls from 7 to 4"),
        ({"logits_to_keep": 1}, NotImplementedError, "logits_to_keep is given"),
        ({"output_attentions": True}, NotImplementedError, "output_attentions is given"),
    ],
)
def test_a_bad_call_is_named(group, arguments, error, message):
    with pytest.raises(error, match=message):
        shared()(**{"input_ids": TOKENS} | arguments)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"auto": "AutoModel"}, "is no causal language model"),
        ("llama", {"attention_dropout": 0.1}, "LlamaAttention has attention dropout"),
        ("llama", {"is_causal": False}, "a mask other than a causal one"),
        ("llama4_text", {}, "sets attn_temperature_tuning"),
        ("llama4_text", {"attn_temperature_tuning": False}, "a mask other than a causal one"),
        ("openai-gpt", {}, "doesn't leave all its attention"),
        ("doge", {}, "computes with its mask"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "mixes tokens outside attention"),
        ("gpt_oss", {"output_router_logits": True}, "sets output_router_logits"),
        ("roberta", {"is_decoder": True}, "counts positions"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(group, family, changes, message):
    with pytest.raises(NotImplementedError, match=message):
        shared(family, **changes).train()(TOKENS)


@pytest.mark.cpu_only
def test_absolute_positions_after_padding_must_be_given(group):
    with pytest.raises(ValueError, match="pass position_ids"):
        shared("opt", ffn_dim=64)(TOKENS, (TOKENS > 4).long())


@pytest.mark.cpu_only
def test_other_uses_of_the_model_are_refused(group):
    model = shared()
    model(TOKENS)
    with pytest.raises(RuntimeError, match="a part of a parallelized model"):
        model.model(TOKENS)
    with pytest.raises(NotImplementedError, match="a parallelized model takes only"):
        model.generate(TOKENS, max_new_tokens=1)
    with pytest.raises(ValueError, match="parallelized already"):
        parallelize(model)
    with pytest.raises(TypeError, match="model is a Linear"):
        parallelize(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="mp_policy is given, but fsdp is False"):
        parallelize(make_model("llama"), fsdp=False, mp_policy=MixedPrecisionPolicy())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "no document has a byte to predict"),
        (b"text", ["--tokens", "1"], "--tokens of at least 2"),
        (b"text", [], "started by torchrun"),
    ],
)
def test_the_example_names_bad_input(tmp_path, capsys, monkeypatch, content, options, message):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        runpy.run_path(str(model_ranks.EXAMPLE))["main"]([str(path), *options])
    assert message in capsys.readouterr().err

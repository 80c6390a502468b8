"""Doge on the linear path gives what its eager attention gives, where no scores tie."""

import pytest
import torch

import foveate
import models
from models import BATCHES, LENGTH, WINDOW, assert_like_eager, assert_near, make_batch, outcome


def linear_and_eager(**changes):
    model = models.make_model("doge", **changes)
    twin = models.eager_twin(model)
    model.set_attn_implementation("sdpa")
    foveate.transformers.use_dynamic_mask_attention(model)
    assert model.state_dict().keys() == twin.state_dict().keys()
    return model, twin


@pytest.mark.parametrize("kind", BATCHES)
def test_logits_and_gradients_without_a_whole_mask(kind):
    (model, twin), batch = linear_and_eager(), make_batch(kind)
    for training in (False, True):
        assert_like_eager(model.train(training), batch, twin)
    with models.Squares() as seen:
        model(**batch)
    assert not seen.ops


def test_a_model_with_a_device_map_becomes_linear_too():
    model = models.make_model("doge").apply(models.hook_as_accelerate_does)
    foveate.transformers.use_dynamic_mask_attention(model)
    with models.Squares() as seen:
        model(**make_batch("left"))
    assert not seen.ops


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(cache):
    model, twin = linear_and_eager()
    options = {"cache_implementation": cache, "no_repeat_ngram_size": 1}  # A repeat would tie.
    models.assert_generates_like_eager(model, make_batch("left"), twin, **options)


@pytest.mark.timeout(120, method="thread")
def test_the_linear_path_in_16_bits(device):
    model, twin = (
        x.to(device, torch.float16).train() for x in linear_and_eager(num_hidden_layers=1)
    )
    models.assert_as_near_as_eager(model, twin, make_batch("right", device))


def test_equal_scores_give_a_sliding_window():
    model, twin = linear_and_eager()
    for layer in (*model.model.layers, *twin.model.layers):
        torch.nn.init.zeros_(layer.self_attn.A)
    twin.config.sliding_window = WINDOW
    with torch.no_grad():
        assert_near(*(x(**make_batch("full"))[:1] for x in (model, twin)))


def test_a_whole_mask_or_the_weights_take_doge_s_own_path():
    (model, twin), batch = linear_and_eager(), make_batch("full")
    mask = torch.ones(3, 1, LENGTH, LENGTH, dtype=torch.bool).triu()
    assert_like_eager(model, batch | {"attention_mask": mask}, twin)
    assert_near(*(x(**batch, output_attentions=True).attentions[:1] for x in (model, twin)))
    model.set_attn_implementation("eager")
    assert_near(outcome(model, batch), outcome(twin, batch))


@pytest.mark.parametrize("changes", [{"attention_dropout": 0.1}, {"sliding_window": 9}])
def test_what_the_linear_path_lacks_is_named(changes):
    model, _ = linear_and_eager(**changes)
    with pytest.raises(NotImplementedError, match=next(iter(changes))):
        model.train()(**make_batch("full"))


def test_another_model_is_named():
    with pytest.raises(ValueError, match="Linear without a DogeAttention"):
        foveate.transformers.use_dynamic_mask_attention(torch.nn.Linear(1, 1))

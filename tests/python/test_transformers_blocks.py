"""transformers' masks that no rule expresses, served as block masks."""

import pytest
import torch

import models
from models import LENGTH, Squares, assert_like_eager, assert_near, make_batch, make_model

masking_utils = pytest.importorskip("transformers.masking_utils")
_blocks = pytest.importorskip("foveate.transformers._blocks")

# Tokens of one image see each other, and text is -1.
IMAGES = torch.tensor([-1, -1, *[0] * 6, -1, *[1] * 9, *[-1] * (LENGTH - 18)]).expand(3, -1)


@pytest.fixture(autouse=True)
def even_small_masks(monkeypatch):
    monkeypatch.setattr(_blocks, "FEWEST_SCORES", 0)


def with_overlay(family, monkeypatch, overlay):
    """A model whose masks also keep what `overlay` does, as those of vision models do."""
    model = make_model(family)
    module = pytest.importorskip(type(model).__module__)
    for name in ("create_causal_mask", "create_sliding_window_causal_mask"):
        if hasattr(module, name):
            create = getattr(masking_utils, name)
            monkeypatch.setattr(
                module, name, lambda create=create, **x: create(**x, or_mask_function=overlay)
            )
    return model


@pytest.mark.parametrize("kind", ["full", "left", "holes"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_image_blocks_equal_eager_without_a_whole_mask(family, kind, monkeypatch):
    model = with_overlay(family, monkeypatch, masking_utils.blockwise_overlay(IMAGES))
    batch = make_batch(kind)
    with Squares() as squares:
        model(**batch)
    assert not squares.ops
    assert_like_eager(model, batch)


def test_queries_after_a_cache_keep_their_places(monkeypatch):
    model = with_overlay("gemma2", monkeypatch, masking_utils.blockwise_overlay(IMAGES))
    tokens = make_batch("full")["input_ids"]

    @torch.no_grad()
    def second_part(model):
        cache = model(tokens[:, :9]).past_key_values
        return [model(tokens[:, 9:], past_key_values=cache).logits]

    assert_near(second_part(model), second_part(models.eager_twin(model)))


@pytest.mark.parametrize(
    ("family", "overlay", "options"),
    [
        ("llama", lambda b, h, i, j: torch.sin(i - j) > 0.5, {}),
        ("gpt_oss", masking_utils.blockwise_overlay(IMAGES), {}),
        ("llama", masking_utils.blockwise_overlay(IMAGES), {"output_attentions": True}),
    ],
    ids=["unrecordable", "sinks", "weights"],
)
def test_what_flex_cannot_serve_takes_the_whole_mask(family, overlay, options, monkeypatch):
    assert_like_eager(with_overlay(family, monkeypatch, overlay), make_batch("left"), **options)

"""Layers that give each query a list of keys attend to those keys, and to no others."""

import contextlib
import copy
import functools
import inspect
import types

import pytest
import torch

import architectures
import models
from foveate.transformers import _attention, _keywords, _layers, _masks, _sparse_lists
from models import LENGTH, make_batch, offsets_of, transformers
from tiny_configs import tiny_configs

COUNTED = hasattr(transformers.masking_utils, "create_compression_mask")  # as in 5.27
MINIMAX = "minimax_m3_vl_text"
# With few heads, ReLU ties many scores at 0.
TOKENS = {"index_topk": 4, "index_n_heads": 16, "index_head_dim": 64}
POOLED = {"indexer_budget": 4, "indexer_compress_ratio": 2, "indexer_n_heads": 16}
BLOCKS = {"index_block_size": 5, "index_topk_blocks": 2, "num_attention_heads": 4}
BLOCKS["layer_types"] = ["indexed_attention" if COUNTED else "minimax_m3_sparse"] * 2
# What makes each one's selection drop most of a short row.
SELECTIONS = {
    "axk2": TOKENS,
    "deepseek_v32": TOKENS,
    "deepseek_v4": TOKENS | {"index_topk": 2},
    "dots3_note_text": TOKENS,
    "glm5_next": TOKENS | {"index_kpool": 2},
    "glm_moe_dsa": TOKENS,
    "hy_v4": TOKENS,
    "hy_v4_vl": TOKENS,
    "kolibri1_1": {"index_topk": 4, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    MINIMAX: BLOCKS,
    "mistral_large4": TOKENS,
    "qwen4_exp_text": POOLED,
    "qwen4_moe_text": POOLED,
    "qwen4_text": POOLED,
}
BUDGETS = ("index_topk", "indexer_budget", "index_topk_blocks")
# `tiny_configs` can't shrink this one, whose window layers have sizes of their own.
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"head_dim": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
DOTS = {**models.SIZES, **LATENT, **{f"swa_{x}": y for x, y in LATENT.items()}, "sliding_window": 7}
DOTS |= {"layer_types": ["indexed_attention", "sliding_attention"], "first_k_dense_replace": 2}

FAMILIES = [x for x in SELECTIONS if x in architectures.FAMILIES]
every_family = pytest.mark.parametrize("family", FAMILIES)
has_minimax = pytest.mark.skipif(MINIMAX not in FAMILIES, reason="this release has no MiniMax-M3")


@functools.cache
def eager_model(family, keeps_all=False):
    changes = SELECTIONS[family]
    if keeps_all:
        changes = changes | {x: 2 * LENGTH for x in BUDGETS if x in changes}
    fields = copy.deepcopy(DOTS) if "dots3" in family else tiny_configs(family)[0]().to_dict()
    fields.get("text_config", fields).update(changes)
    config = transformers.CONFIG_MAPPING[family](**fields)
    return architectures._instance(architectures._classes(family, config)[0], config)


@functools.cache
def pair(family):
    return architectures.twin(copy.deepcopy(eager_model(family)), "foveate"), eager_model(family)


def softmax_of_visible(scores, dim, dtype=None):
    seen = (scores > -1e30).any(dim, keepdim=True)
    return scores.where(seen, 0).softmax(dim, dtype=dtype) * seen


def mend_eager_attention(family, kind, monkeypatch):
    """Gives 0 to a query that sees no key, where the model's own gradients would be NaN."""
    if (family, kind) == ("qwen4_exp_text", "left") and not COUNTED:
        monkeypatch.setattr(torch.nn.functional, "softmax", softmax_of_visible)


def outcome(family, kind):
    """With this padding, these indexers choose keys that aren't tokens."""
    side = {"kolibri1_1": "left", MINIMAX: None if COUNTED else "right"}.get(family)
    if side is None or kind in ("full", "ones", side):
        return contextlib.nullcontext()
    return pytest.raises(NotImplementedError, match=f"Indexer .* pad only on the {side}")


@every_family
def test_the_selection_matters(family):
    """Otherwise the tests below would pass with the list ignored."""
    with torch.no_grad():
        some, every = (
            x(**make_batch("full"))[0] for x in (eager_model(family), eager_model(family, True))
        )
    assert (some - every).norm() > 1e-2 * every.norm()


@every_family
@pytest.mark.parametrize("kind", ["full", "left", "right"])
def test_logits_and_gradients(family, kind, monkeypatch):
    mend_eager_attention(family, kind, monkeypatch)
    model, eager = pair(family)
    with outcome(family, kind):
        models.assert_like_eager(model, make_batch(kind), eager)


@pytest.mark.parametrize("family", [x for x in FAMILIES if x == "deepseek_v4"])
def test_checkpointing_where_a_later_layer_builds_the_mask(family):
    model, eager = (copy.deepcopy(x).train() for x in pair(family))
    model.gradient_checkpointing_enable()
    models.assert_like_eager(model, make_batch("full"), eager, use_cache=False)


@pytest.mark.parametrize("family", [x for x in FAMILIES if x in ("kolibri1_1", MINIMAX)])
def test_gaps_are_right_or_refused(family):
    with outcome(family, "holes"):
        models.assert_like_eager(pair(family)[0], make_batch("holes"), pair(family)[1])


@pytest.mark.parametrize("family", [x for x in FAMILIES if x in ("kolibri1_1", MINIMAX)])
@pytest.mark.parametrize("kind", ["left", "holes"])
def test_padding_in_a_static_cache_is_right_or_refused(family, kind):
    model, eager = pair(family)
    options = {"cache_implementation": "static", "eos_token_id": None}
    with outcome(family, kind):
        models.assert_generates_like_eager(model, make_batch(kind), eager, **options)


@every_family
@pytest.mark.parametrize("kind", ["ones", "left"])
def test_generation(family, kind, monkeypatch):
    mend_eager_attention(family, kind, monkeypatch)
    model, eager = pair(family)
    with outcome(family, kind):
        models.assert_generates_like_eager(model, make_batch(kind), eager, eos_token_id=None)


@every_family
@pytest.mark.parametrize("marks", ["positions", "offsets", "offsets and seq_idx"])
def test_a_packed_batch_is_refused(family, marks, monkeypatch):
    batch = {name: x[1:2] for name, x in make_batch("packed").items()}
    if "offsets" in marks:
        batch |= offsets_of(batch)
    if "seq_idx" in marks:  # Kernels that restart a hybrid's scans don't restart its indexer.
        monkeypatch.setattr(_layers, "_follow_seq_idx", lambda _: True)
        batch["seq_idx"] = (batch["position_ids"] == 0).cumsum(1).int() - 1
    with pytest.raises(
        NotImplementedError, match=r"several documents.* in \w+(Indexer|Compressor)"
    ):
        pair(family)[0](**batch)


@has_minimax
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_blocks_after_cached_tokens(cache):
    model, eager = pair(MINIMAX)
    options = {"cache_implementation": cache, "prefill_chunk_size": 9, "eos_token_id": None}
    models.assert_generates_like_eager(
        model, make_batch("left" if COUNTED else "ones"), eager, **options
    )


@has_minimax
def test_checkpointed_layers_still_see_the_padding():
    model, eager = (copy.deepcopy(x).train() for x in pair(MINIMAX))
    model.gradient_checkpointing_enable()
    batch = make_batch("holes" if COUNTED else "right")
    models.assert_like_eager(model, batch, eager, use_cache=False)


@has_minimax
def test_a_layer_that_keeps_its_first_forward_still_sees_the_padding():
    """So it does in a model that got a `device_map`, and then "foveate"."""
    model, eager = copy.deepcopy(pair(MINIMAX)[0]), pair(MINIMAX)[1]
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.forward = types.MethodType(inspect.unwrap(type(attention).forward), attention)
    models.assert_like_eager(model, make_batch("right"), eager)


def attend(mask, block=None, **lists):
    """Returns the hook's result and its inputs: six heads, with two KV heads."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, LENGTH, 8) for heads in (6, 2, 2))
    layer = torch.nn.Module()
    layer.indexer = types.SimpleNamespace(block_size=block)
    return _attention.attend(layer, q, k, v, mask, **lists)[0], (q, k, v)


@pytest.fixture
def gathered(monkeypatch):
    """A list that gains the block size of each call of `sparse_attention` by the hook."""
    blocks, sparse_attention = [], _sparse_lists.sparse_attention

    def recording(*arguments, **options):
        blocks.append(options["block"])
        return sparse_attention(*arguments, **options)

    monkeypatch.setattr(_sparse_lists, "sparse_attention", recording)
    return blocks


@pytest.mark.parametrize("extra_reads", [0, 1000])
@pytest.mark.parametrize("form", ["rules", "bool", "additive"])
@pytest.mark.parametrize(("block", "groups"), [(1, 1), (5, 1), (5, 2), (5, 3), (5, 6)])
def test_a_list_joins_the_other_rules(block, groups, form, extra_reads, gathered, monkeypatch):
    """Entries repeat, and fall off both ends. The last block is short, and one list is empty."""
    monkeypatch.setattr(_sparse_lists, "_MOST_EXTRA_READS", extra_reads)
    torch.manual_seed(1)
    slots = torch.arange(LENGTH)
    entries = torch.randint(-3, LENGTH // block + 4, (2, groups, LENGTH, 6), dtype=torch.int32)
    entries[:, :, 9] = -1
    real = slots >= torch.tensor([[0], [3]])
    rules = (slots <= slots[:, None]) & real[:, None, None]
    mask = {
        "rules": _masks.make_mask(2, LENGTH, LENGTH, attention_mask=real),
        "bool": rules,
        "additive": torch.where(rules, 0, torch.finfo().min),
    }[form]
    lists = {"indices": entries[:, 0]} if block == 1 else {"block_indices": entries}
    got, (q, k, v) = attend(mask, block, **lists)
    listed = (entries[..., None] == slots // block).any(3).repeat_interleave(6 // groups, 1)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(got, sdpa(q, k, v, rules & listed, enable_gqa=True).transpose(1, 2))
    assert bool(gathered) == (extra_reads > 0 and groups != 3)  # Three lists straddle the KV heads.


@pytest.mark.parametrize("form", ["a bias", "a mask for each head"])
def test_a_list_joins_what_only_dense_attention_takes(form, gathered):
    torch.manual_seed(1)
    entries = torch.randint(LENGTH, (2, LENGTH, 3))
    listed = (entries[..., None] == torch.arange(LENGTH)).any(2)[:, None]
    if form == "a bias":
        mask = torch.randn(2, 1, LENGTH, LENGTH)
        both = mask.masked_fill(~listed, -torch.inf)
    else:
        mask = torch.rand(2, 6, LENGTH, LENGTH) < 0.8
        both = mask & listed
    got, (q, k, v) = attend(mask, indices=entries)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(got, sdpa(q, k, v, both, enable_gqa=True).transpose(1, 2))
    assert not gathered


@pytest.mark.parametrize("family", [x for x in FAMILIES if x in ("deepseek_v32", MINIMAX)])
def test_a_decoding_step_reads_only_the_listed_keys(family, gathered):
    pair(family)[0].generate(**make_batch("ones"), max_new_tokens=2, eos_token_id=None)
    assert len(gathered) >= 2


ENTRIES = torch.zeros(2, 2, LENGTH, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"indices": ENTRIES[0].float()}, TypeError, "indices are of type torch.float32"),
        ({"indices": [0]}, TypeError, "indices are of type list"),
        ({"indices": ENTRIES}, ValueError, r"indices have shape .*expected \(2, 24, any\)"),
        ({"indices": ENTRIES[0, :, 1:]}, ValueError, r"indices have shape \(2, 23, 3\)"),
        ({"block_indices": ENTRIES.repeat(1, 2, 1, 1)}, ValueError, "a divisor of 6 heads"),
        ({"block_indices": ENTRIES}, NotImplementedError, "without a positive indexer.block_size"),
        ({"block_indices": ENTRIES, "indices": ENTRIES[0]}, ValueError, "gives both"),
        ({"block_indices": ENTRIES, "block": 4}, NotImplementedError, "list of keys but no mask"),
    ],
)
def test_a_list_that_cannot_be_applied_is_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        attend(None, **arguments)


@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_a_hook_that_reads_no_lists_refuses_them(name):
    """As that of context parallelism does."""
    with pytest.raises(NotImplementedError, match=f"Module's {name} is not supported"):
        _keywords.read_keywords(torch.nn.Module(), 0.0, None, {name: ENTRIES})

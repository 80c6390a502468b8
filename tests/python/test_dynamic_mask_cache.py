"""The dynamic mask's cache agrees with one full call, and its scores with the paper's formula."""

import itertools
import math

import pytest
import torch

import foveate
from cases import dense
from harness import assert_same_bits, expect
from top_keys import PATTERNS, Selection

pytestmark = pytest.mark.sanitizer

CASE = dense(2, 60, 60, causal=True, dtype=torch.float16)
CHUNKS = (1, 1, 3, 20, *[1] * 12, 0, 17, *[1] * 6)


def new_cache(selection, device):
    case = selection.case
    sizes = (len(case.spans_q), case.kv_heads, case.dim)
    return foveate.DynamicMaskCache(
        *sizes, keep=selection.keep, dim_v=case.dim_v, dtype=case.dtype, device=device
    )


def tokens(inputs, first, end):
    """The arguments of `attend` for these positions."""
    rows = {name: getattr(inputs, name)[:, first:end] for name in "qkv"}
    return rows | {name: x[..., first:end] for name, x in inputs.indices.items()}


def decode(cache, inputs, **options):
    bounds = itertools.pairwise(itertools.accumulate(CHUNKS, initial=0))
    parts = [cache.attend(**tokens(inputs, *each), return_lse=True, **options) for each in bounds]
    outs, lses = zip(*parts, strict=True)
    return {"out": torch.cat(outs, 1), "lse": torch.cat(lses, -1)}


def assert_holds_the_last_row_s_keys(cache, inputs):
    kept = inputs.rules["mask"][:, :, -1] & (inputs.rules["bias"][:, :, 0] > -math.inf)
    for held, want in zip(cache.positions.flatten(0, 1), kept.flatten(0, 1), strict=True):
        assert sorted(held[held >= 0].tolist()) == want.nonzero().flatten().tolist()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_cached_steps_and_chunks_equal_one_call(device, pattern):
    selection = Selection(CASE, 7, pattern)
    cache, inputs = new_cache(selection, device), selection.inputs(device)
    expect(CASE, inputs).assert_met_by(decode(cache, inputs))
    assert_holds_the_last_row_s_keys(cache, inputs)


@pytest.mark.parametrize("keep", [1, 30, 100])
def test_padding_never_enters_the_cache(keep):
    case = CASE.but(dim_v=24, softcap=1.5, scale=0.3, dtype=torch.float32)
    selection = Selection(case, keep, "tied", masked=True)
    cache, inputs = new_cache(selection, "cpu"), selection.inputs("cpu")
    expected = expect(case, inputs)
    for tensor in (inputs.k, inputs.v, inputs.indices["key_scores"].mT):
        tensor[~inputs.indices["key_mask"]] = math.nan
    expected.assert_met_by(decode(cache, inputs, scale=case.scale, softcap=case.softcap))
    assert_holds_the_last_row_s_keys(cache, inputs)


@pytest.mark.parametrize("score", [math.nan, -math.nan])
@pytest.mark.parametrize("position", [1, 10], ids=["in-a-step", "in-a-chunk"])
def test_a_nan_score_stays_until_its_row_is_reset(score, position):
    selection = Selection(CASE, 3)
    cache, inputs = new_cache(selection, "cpu"), selection.inputs("cpu")
    want = decode(new_cache(selection, "cpu"), inputs)["out"]
    spoiled = selection.inputs("cpu")
    spoiled.indices["key_scores"][1, :, position] = score
    out = decode(cache, spoiled)["out"]
    assert out[1, position:].isnan().all()
    assert not out[1, :position].isnan().any()

    cache.reset(1)
    assert (cache.positions[0] >= 0).all()
    assert_same_bits({"out": decode(cache, inputs)["out"][1]}, {"out": want[1]}, "after a reset")


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q", lambda q: q[:, :, :3], ValueError, "q has 3 heads"),
        ("q", lambda q: q[0], ValueError, "q has shape"),
        ("q", lambda q: q.requires_grad_(), ValueError, "q requires a gradient"),
        ("k", lambda k: k[:1], ValueError, "k has shape"),
        ("v", lambda v: v.float(), TypeError, "v has dtype"),
        ("v", lambda v: v.to("meta"), ValueError, "v is on meta"),
        ("key_scores", lambda x: x[:, :1], ValueError, "key_scores has shape"),
        ("key_scores", lambda x: x.int(), TypeError, "key_scores has dtype"),
        ("softcap", lambda _: -1.0, ValueError, "softcap is -1"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(length, name, spoil, error, message):
    selection = Selection(CASE, 7, "rising")
    cache, inputs = new_cache(selection, "cpu"), selection.inputs("cpu")
    cache.attend(**tokens(inputs, 0, 20))
    arguments = tokens(inputs, 20, 20 + length)
    with pytest.raises(error, match=message):
        cache.attend(**arguments | {name: spoil(arguments.get(name))})
    cache.attend(**tokens(inputs, 20, 21))
    assert cache.positions.sort().values.flatten(0, 1).tolist() == [[*range(14, 21)]] * 4


def test_a_cache_needs_a_slot():
    with pytest.raises(ValueError, match="keep is 0; expected at least 1"):
        foveate.DynamicMaskCache(1, 1, 8, keep=0)


@pytest.mark.gpu
def test_a_captured_step_advances_the_cache(graph):
    selection = Selection(CASE, 7, "tied")
    cache, inputs = new_cache(selection, "cuda"), selection.inputs("cuda")
    static = {name: x.clone() for name, x in tokens(inputs, 0, 1).items()}
    outs = [cache.attend(**static)]  # compiles, which a capture can't
    with torch.cuda.graph(graph):
        out = cache.attend(**static)
    for position in range(1, CASE.spans_q[0]):
        for name, x in tokens(inputs, position, position + 1).items():
            static[name].copy_(x)
        graph.replay()
        outs.append(out.clone())
    expect(CASE, inputs).assert_met_by({"out": torch.cat(outs, 1)})


def test_key_scores_follow_the_formula():
    torch.manual_seed(0)
    module, v = foveate.KeyScores(3, 4, bias=True), torch.randn(2, 5, 3, 4)
    assert module(v).eq(1).all()
    torch.nn.init.normal_(module.A)
    weight = module.dt_proj.weight.view(3, 3, 4)
    steps = torch.einsum("ghd,blhd->bgl", weight, v) + module.dt_proj.bias[:, None]
    want = (1 + steps.exp()) ** module.A[:, None]
    torch.testing.assert_close(module(v), want)
    torch.testing.assert_close(module(v[1]), want[1])  # packed
    assert module.bfloat16()(v.bfloat16()).dtype == torch.float32
    with pytest.raises(ValueError, match=r"expected \(\.\.\., length, 3, 4\)"):
        module(v.mT)

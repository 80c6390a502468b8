"""`flex_attention` against a dense oracle, in both passes and on every back end."""

import dataclasses

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

import flex_variants as variants
from flex_graphs import RandomGraph
from flex_oracle import Case, check, inputs_of, run
from foveate import flex
from foveate._call import _launch
from harness import assert_same_bits, quick_if

CASES = [
    Case(variants.causal, len_q=300, len_k=330),
    Case(variants.dilated_window, dtype=torch.float16),
    Case(variants.prefix_and_documents, len_q=300, len_k=300, block_size=64),
    Case(variants.neighbourhood, block_size=(32, 16)),
    Case(variants.morton_tiles),
    Case(variants.image_spans),
    Case(variants.blind_rows),
    Case(variants.listed_blocks, len_q=300, len_k=330, block_size=64),
    Case(variants.lists_against_the_mask, len_k=400, block_size=(48, 24)),
    Case(variants.alibi),
    Case(variants.softcap),
    Case(variants.relative_table),
    Case(variants.log_buckets),
    Case(variants.decay, dim=128),
    Case(variants.graph_distances),
    Case(variants.pair_bias, len_k=150),
    Case(variants.temperature, dim=256, len_q=150, len_k=150),
    Case(variants.gated),
    Case(variants.singular_where_hidden),
    Case(variants.masks_by_score),
    Case(variants.positions_in_space),
]
QUICK = (variants.lists_against_the_mask, variants.decay)


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=quick_if(x.variant in QUICK), id=str(x)) for x in CASES]
)
def test_a_variant(case, device):
    check(case, device)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("len_q", [3, 70])
@pytest.mark.parametrize("variant", [variants.lists_against_the_mask, variants.gated])
def test_each_instruction_set(backend, variant, len_q, dtype):
    check(Case(variant, len_q=len_q, len_k=150, dim=32, dtype=dtype, block_size=(32, 16)), backend)


@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize("variant", [variants.log_buckets, variants.gated])
def test_float32_inputs(device, variant, dtype):
    check(Case(variant, len_q=100, len_k=100, dtype=dtype), device)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.cpu_only] * (x >= 4)) for x in range(60)]
)
def test_a_random_graph(device, seed):
    check(Case(RandomGraph(seed), 2, 2, 1, 70, 90, block_size=32), device)


@pytest.mark.parametrize("variant", [variants.prefix_and_documents, variants.alibi])
def test_rows_long_enough_for_a_fused_backward(device, variant):
    case = Case(variant, 1, 2, 2, 650, 650, dim=128)
    with _launch.forced(backend=_launch.BACKENDS[_launch._forced.backend]) as summaries:
        check(case, device)
    assert device == "cpu" or "fused" in summaries[-1]


@pytest.mark.parametrize(("len_q", "len_k"), [(1200, 9000), (9000, 150)])
def test_few_blocks_far_from_the_end_of_a_long_line(device, len_q, len_k):
    """Blocks are looked up 32 at a time. Full ones lie between two that are partial."""

    def variant(case, t):
        def mask(b, h, i, j):
            along = j if len_k > len_q else i
            return ((along >= 700) & (along < 1100)) | (along == 4200)

        return None, mask

    check(Case(variant, 1, 1, 1, len_q, len_k, dim=128), device)


@pytest.mark.parametrize(
    ("batch", "len_q", "len_k", "gradients"),
    [(2, 1030, 1100, True), (1, 1030, 4500, False), (1, 4200, 1030, True)],
)
def test_a_mask_that_heads_share(device, batch, len_q, len_k, gradients):
    """Its bits are found once. Past 4,096 columns, two partial blocks contend for a slot."""

    def variant(case, t):
        phase = t.integers(7, case.batch, case.len_k)

        def mask(b, h, i, j):
            near = (i % 4096 - j % 4096).abs() < 40
            return near & ((i + phase[b, j]) % 3 != 0)

        return None, flex.create_block_mask(mask, batch, None, case.len_q, len_k, t.device)

    check(Case(variant, batch, 4, 2, len_q, len_k, gradients=gradients), device)


def test_terms_by_query_by_key_and_by_distance(device):
    """A warp finds each once. The last term only looks like a distance."""

    def variant(case, t):
        names = ("by_query", "by_key", "by_distance", "by_sum")
        tables = [t.learned(name, t.normal(case.heads, 600)) for name in names]

        def score_mod(score, b, h, i, j):
            places = (i, j, i - j + 299, i + j)
            by_query, *others = (x[h, at] for x, at in zip(tables, places, strict=True))
            return score * by_query.sigmoid() + others[0].tanh() + others[1] + others[2]

        return score_mod, None

    check(Case(variant, 1, 2, 1, 170, 300), device)


SUMS = {
    "decay": lambda score, by_query, by_key: score + by_query - by_key,
    "reordered": lambda score, by_query, by_key: -by_key + (score - -by_query),
    "query_alone": lambda score, by_query, by_key: score - by_query,
    "score_taken": lambda score, by_query, by_key: by_query - by_key - score,
}


@pytest.mark.parametrize("name", SUMS)
def test_a_logit_that_adds_a_part_for_the_query_and_one_for_the_key(device, name):
    """Backward takes the first from the row's shift, unless that or the part itself is large."""

    def variant(case, t):
        steps = t.normal(case.batch, case.heads, case.len_q).abs() / 8
        steps[:, :, 400] = 700  # then the LSE of `query_alone` is large
        steps[:, :, 530] = 2000
        gates = t.fixed(-steps.cumsum(-1))

        def score_mod(score, b, h, i, j):
            return SUMS[name](score, gates[b, h, i], gates[b, h, j])

        return score_mod, variants.is_causal

    check(Case(variant, 2, 2, 1, 650, 650, dim=128 if name == "decay" else 64), device)


def test_huge_addends_that_cancel_round_alike_in_both_passes(device):
    """In fp32 they leave the scores only their whole numbers, and each row's weights sum to 1."""
    q, k, v = (x.requires_grad_() for x in inputs_of(Case(None, 1, 1, 1, 200, 200), device)[:3])
    gates = torch.full((200,), 1.25 * 2**23, device=device)
    out = flex.flex_attention(q, k, v, lambda score, b, h, i, j: score + gates[i] - gates[j])
    (dv,) = torch.autograd.grad(out.sum(), v)
    assert dv[..., 0].float().sum().item() == pytest.approx(200, rel=2e-3)


@pytest.mark.parametrize(("len_q", "splits"), [(1, None), (1, 5), (5, 3), (40, 2)])
def test_decoding_from_an_offset(device, len_q, splits):
    """A query group shares a tile, though each of its heads has its own window."""

    def variant(case, t):
        offset = t.fixed(torch.tensor(case.len_k - case.len_q))

        def mask(b, h, i, j):
            return (j <= i + offset) & (j > i + offset - 150 * (h + 1 + b))

        return lambda score, b, h, i, j: score + (j - i - offset) / 512, mask

    case = Case(variant, len_q=len_q, len_k=1300, gradients=False)
    check(case, device, splits=splits)


@pytest.mark.parametrize(("len_q", "splits"), [(200, None), (2, 3)])
def test_the_largest_scores_come_after_both_functions(device, len_q, splits):
    q = torch.zeros(1, 2, len_q, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    k = q.new_ones(1, 2, 700, 64)
    mask = flex.create_block_mask(lambda b, h, i, j: j < 3 * i, None, None, len_q, 700, device)
    _, (lse, largest) = flex.flex_attention(
        *(q, k, k, lambda score, b, h, i, j: score + j / 4 - h, mask),
        return_aux=AuxRequest(max_scores=True),
        splits=splits,
    )
    expected = (3 * torch.arange(len_q) - 1) / 4 - torch.arange(2)[:, None]
    expected[:, 0] = -torch.inf
    assert lse is None and not largest.requires_grad
    torch.testing.assert_close(largest[0].cpu(), expected)


@pytest.mark.parametrize("dim", [59, 64])
def test_rows_that_a_gpu_cannot_reach_in_place(device, dim):
    """The inputs start one element into wider rows. At an odd dim, the output needs a copy too."""

    def attend(*arguments, **options):
        moved = [torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in arguments[:3]]
        return flex.flex_attention(*moved, *arguments[3:], **options)

    check(Case(variants.decay, dim=dim), device, attend=attend)


def test_dropout(device):
    check(Case(variants.relative_table, dropout=0.25), device)


def test_deterministic_gradients_are_right_and_repeat(device):
    case = Case(variants.decay, dim=128)
    first = check(case, device, deterministic=True)
    assert_same_bits(run(case, device, deterministic=True), first, "a second run")


@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_reaches_a_tensors_gradient_where_it_is_read(device, deterministic):
    case = Case(variants.relative_table)
    table = torch.zeros(case.heads, 33, device=device, requires_grad=True)
    q = torch.ones(1, case.heads, case.len_q, case.dim, dtype=case.dtype, device=device)
    out = flex.flex_attention(
        *(q, q, q, lambda score, b, h, i, j: score + table[h, (j - i).clamp(-16, 16) + 16]),
        deterministic=deterministic,
    )
    seed = torch.ones_like(out)
    seed[0, 1, 0, 0] = torch.nan
    expected = torch.zeros_like(table, dtype=torch.bool)
    expected[1, 16:] = True
    assert torch.equal(torch.autograd.grad(out, table, seed)[0].isnan(), expected)


def test_an_index_past_either_end_means_the_last_element(device):
    def reaching(limited):
        def variant(case, t):
            table = t.learned("table", t.normal(case.heads, 33))

            def score_mod(score, b, h, i, j):
                far = (j - i) * 3
                inside = (far >= -33) & (far < 33)
                return score + table[h, torch.where(inside, far, -1) if limited else far]

            return score_mod, None

        return variant

    limited = Case(reaching(True))
    wild = run(dataclasses.replace(limited, variant=reaching(False)), device, deterministic=True)
    assert_same_bits(wild, check(limited, device, deterministic=True), "out of range")


@pytest.mark.parametrize(("batch", "len_q", "len_k"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_inputs(device, batch, len_q, len_k):
    gates = torch.ones(batch, 2, max(len_q, len_k), device=device, requires_grad=True)
    q, k = (
        torch.ones(batch, 2, n, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        for n in (len_q, len_k)
    )
    out, lse = flex.flex_attention(
        *(q, k, k, lambda score, b, h, i, j: score + gates[b, h, i] - gates[b, h, j]),
        flex.create_block_mask(variants.is_causal, batch, 2, len_q, len_k, device),
        return_lse=True,
    )
    assert out.shape == q.shape and not out.any() and lse.isneginf().all()
    gradients = torch.autograd.grad(out.sum(), (q, k, gates), materialize_grads=True)
    assert not any(x.any() for x in gradients)

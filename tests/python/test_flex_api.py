"""`flex_attention` and `create_block_mask` as stand-ins for PyTorch's."""

import dataclasses
import inspect
import runpy

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import flex_variants as variants
import foveate
from flex_oracle import Case, Tensors, inputs_of
from foveate import flex
from foveate._bench import flex as bench
from foveate._bench.results import OURS
from manual import ROOT

SMALL = Case(variants.causal, len_q=40, len_k=40, kv_heads=4, dim=16, dtype=torch.float32)


def qkv(case=SMALL):
    return inputs_of(case, "cpu")[:3]


def causal_mask(len_q=40, len_k=40, **options):
    return flex.create_block_mask(variants.is_causal, None, None, len_q, len_k, "cpu", **options)


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_pytorchs_parameters_come_first(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(x.name, x.kind, x.default) for x in listed]

    assert parameters(flex)[: len(parameters(pytorch))] == parameters(pytorch)


@pytest.mark.parametrize(
    ("variant", "block_size"),
    [
        (variants.causal, 128),
        (variants.prefix_and_documents, 64),
        (variants.neighbourhood, (7, 150)),
        (variants.blind_rows, (160, 10)),
    ],
)
def test_a_block_mask_equals_pytorchs(device, variant, block_size):
    case = Case(variant, len_q=320, len_k=300)
    mask_mod = variant(case, Tensors(device))[1]
    arguments = (mask_mod, case.batch, case.heads, case.len_q, case.len_k, device, block_size)
    ours, theirs = flex.create_block_mask(*arguments), pytorch.create_block_mask(*arguments)
    assert type(ours) is BlockMask
    for got, expected in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(got, expected, check_stride=True)
        else:
            assert got == expected


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_results_are_pytorchs():
    score_mod, _ = variants.softcap(SMALL, None)
    arguments = (*qkv(), score_mod, causal_mask(BLOCK_SIZE=16), 0.4)
    options = {
        "return_aux": AuxRequest(lse=True),
        "kernel_options": {"BLOCK_M": 32},
    }
    out, aux = flex.flex_attention(*arguments, **options)
    torch.testing.assert_close((out, aux), pytorch.flex_attention(*arguments, **options))
    assert type(aux) is pytorch.AuxOutput
    assert flex.flex_attention(*arguments, return_aux=AuxRequest())[1] == (None, None)


def test_without_functions_it_is_plain_attention():
    expected = foveate.scaled_dot_product_attention(*qkv())
    torch.testing.assert_close(flex.flex_attention(*qkv()), expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_output_has_the_querys_layout(order):
    q, k, v = qkv()
    q = torch.empty_permuted(q.shape, order).copy_(q)
    out = flex.flex_attention(q, k, v[..., :5], block_mask=causal_mask())
    assert out.permute(order).is_contiguous()
    expected = foveate.scaled_dot_product_attention(q, k, v[..., :5], is_causal=True)
    torch.testing.assert_close(out, expected)


def test_one_row_of_keys_serves_a_batch_as_pages(device):
    """Each sequence lists its own pages of the one row."""
    case = Case(variants.causal, len_q=16, len_k=128, kv_heads=4)
    q, k, v = inputs_of(case, device)[:3]
    k = k[:1].requires_grad_()
    pages = torch.tensor([[3, 1], [0, 2]], device=device)
    counts = torch.full((2, 1, 1), 2, device=device)
    mask = BlockMask.from_kv_blocks(
        counts, pages[:, None, None], BLOCK_SIZE=32, seq_lengths=(16, 128), compute_q_blocks=False
    )
    out = flex.flex_attention(q, k, v[:1], block_mask=mask)
    own = [x[0].unflatten(1, (4, 32))[:, pages].flatten(2, 3).transpose(0, 1) for x in (k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.float() for x in (q, *own)))
    gradients = [torch.autograd.grad(x.float().square().sum(), k)[0] for x in (out, expected)]
    for got, want in ((out, expected), gradients):
        assert (got - want).norm() < 2**-6 * want.norm()


def test_pytorchs_own_paging():
    q, k, v = qkv()
    paging = PagedAttention(n_pages=12, page_size=8, max_batch_size=2, device="cpu")
    for sequence, length in ((1, 16), (0, 40), (1, 40)):
        paging.reserve(torch.tensor([sequence]), torch.tensor([length]))
    caches = torch.zeros(2, 1, 4, 96, 16)
    paging.assign(torch.arange(2), torch.arange(40).expand(2, -1), k, v, *caches)
    score_mod, _ = variants.alibi(SMALL, None)
    mask = flex.create_block_mask(variants.is_causal, 2, None, 40, 40, "cpu", 8)
    paged = paging.get_score_mod(score_mod), paging.convert_logical_block_mask(mask)
    torch.testing.assert_close(
        flex.flex_attention(q, *caches, *paged), flex.flex_attention(q, k, v, score_mod, mask)
    )


def test_a_sliced_mask_takes_the_function_that_it_is_given():
    q, k, v = qkv()
    whole = causal_mask(BLOCK_SIZE=8)
    row = whole[:, :, 2]
    row.seq_lengths = (1, 40)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex.flex_attention(q[:, :, 19:20], k, v, block_mask=row)
    row.mask_mod = lambda b, h, i, j: i + 19 >= j
    torch.testing.assert_close(
        flex.flex_attention(q[:, :, 19:20], k, v, block_mask=row),
        flex.flex_attention(q, k, v, block_mask=whole)[:, :, 19:20],
    )


def test_lists_that_change_in_place_are_read_again():
    mask = causal_mask(BLOCK_SIZE=8)
    assert flex.flex_attention(*qkv(), block_mask=mask)[:, :, :8].all()
    mask.kv_num_blocks[..., 0] = 0
    assert not flex.flex_attention(*qkv(), block_mask=mask)[:, :, :8].any()


def test_entries_and_counts_outside_the_lists_name_nothing(device):
    case = Case(variants.causal, len_q=64, len_k=128, kv_heads=4)
    q, k, v = inputs_of(case, device)[:3]
    indices = torch.tensor([[[[-5, 1 << 30, 1], [4, -1, 1]]]], dtype=torch.int32, device=device)
    counts = torch.tensor([[[1 << 30, -3]]], dtype=torch.int32, device=device)
    options = {"BLOCK_SIZE": 32, "seq_lengths": (64, 128), "compute_q_blocks": False}
    valid = BlockMask.from_kv_blocks(counts.clamp(0, 1), indices[..., 2:], **options)
    out = flex.flex_attention(q, k, v, None, BlockMask.from_kv_blocks(counts, indices, **options))
    assert torch.equal(out, flex.flex_attention(q, k, v, None, valid))
    assert out[:, :, :32].any(-1).all() and not out[:, :, 32:].any()


def test_autocast_casts_all_three():
    with torch.autocast("cpu", torch.bfloat16):
        out = flex.flex_attention(*qkv(), block_mask=causal_mask())
    halves = [x.bfloat16() for x in qkv()]
    assert torch.equal(out, flex.flex_attention(*halves, block_mask=causal_mask()))


def test_a_masks_tensor_gets_no_gradient_and_a_second_derivative_is_refused():
    q, k, v = (x.requires_grad_() for x in qkv())
    limit = torch.tensor(20.0, requires_grad=True)
    mask = flex.create_block_mask(lambda b, h, i, j: j < limit, None, None, 40, 40, "cpu")
    loss = flex.flex_attention(q, k, v, block_mask=mask).sum()
    dq, dlimit = torch.autograd.grad(loss, (q, limit), allow_unused=True, create_graph=True)
    assert dlimit is None
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


def test_a_tensor_that_changes_before_backward_is_noticed():
    q, k, v = (x.requires_grad_() for x in qkv())
    slopes = torch.ones(4)
    out = flex.flex_attention(q, k, v, lambda s, b, h, i, j: s * slopes[h])
    slopes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def without_full_indices():
    mask = causal_mask()
    mask.full_kv_indices = None
    return mask


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"query": x[0]}, ValueError, r"query has shape \(4, 40, 16\)"),
        (lambda x: {"key": x[:, :2], "value": x[:, :2]}, ValueError, "enable_gqa=True"),
        (lambda x: {"key": x.half()}, TypeError, "k has dtype float16"),
        (lambda x: {"block_mask": causal_mask(40, 50)}, ValueError, "40 queries and 50 keys"),
        (lambda x: {"block_mask": x > 0}, TypeError, "expected a BlockMask"),
        (lambda x: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "at most one"),
        (lambda x: {"return_aux": True}, TypeError, "expected an AuxRequest"),
        (lambda x: {"query": x[..., :0]}, ValueError, "a dim of at least 1"),
        (lambda x: {"block_mask": without_full_indices()}, ValueError, "both or neither"),
        (
            lambda x: {
                "block_mask": flex.create_block_mask(variants.is_causal, 2, 3, 40, 40, "cpu")
            },
            ValueError,
            "a batch of 2 and 3 heads, but q has 2 and 4",
        ),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    q, k, v = qkv()
    with pytest.raises(error, match=message):
        flex.flex_attention(**{"query": q, "key": k, "value": v} | change(q))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, 8), "Q_LEN is -1"),
        ((8, 8, "cpu", 0), "BLOCK_SIZE is 0"),
        ((8, 8, "cpu", (1, 2, 3)), "one number or two"),
    ],
)
def test_a_wrong_size_of_a_mask_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        flex.create_block_mask(variants.is_causal, None, None, *arguments)


def test_the_manuals_pictures_are_of_its_functions(tmp_path):
    runpy.run_path(str(ROOT / "scripts/draw-masks"))["main"](tmp_path)
    drawn, kept = (
        {x.name: x.read_text() for x in y.iterdir()} for y in (tmp_path, ROOT / "docs/masks")
    )
    assert drawn == kept


@pytest.mark.parametrize("row", bench.ROWS, ids=str)
def test_a_benchmarks_row_runs(row, monkeypatch):
    """Against the plain formula, as PyTorch's own kernels would take minutes to compile."""

    def plain(q, k, v, score_mod, mask, **_):
        places = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.size(2))), indexing="ij")
        scores = q.float() @ k.float().mT * q.size(3) ** -0.5
        scores = score_mod(scores, *places) if score_mod else scores
        scores = scores.where(mask.mask_mod(*places), -torch.inf) if mask else scores
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: plain)
    small = dataclasses.replace(row, batch=1, length=300, heads=2)
    for case in bench.attention_cases(small, torch.device("cpu"), lambda call: [1.0]):
        timings = case.measure()
        assert not timings.notes and {"flex", OURS} <= timings.seconds.keys()


def test_memory_is_far_from_quadratic():
    length = 1 << 13
    q = torch.ones(1, 1, length, 16, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        mask = flex.create_block_mask(lambda b, h, i, j: i == j, None, None, length, length, "cpu")
        flex.flex_attention(q, q, q, block_mask=mask).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < length * length // 16

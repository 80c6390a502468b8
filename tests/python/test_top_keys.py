"""`top_keys` and the gradient of its scores against the oracle, on every back end."""

import dataclasses
import math

import pytest
import torch

import foveate
import sparse_oracle
from foveate._call import _launch, _sparse
from harness import assert_same_bits, quick_if
from sparse_cases import Lengths, on
from test_sparse_cache import paged

FP8 = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True)
class Indexer:
    lengths: Lengths = Lengths((40, 40), (150, 150))  # noqa: RUF009
    heads: int = 24
    kv_heads: int = 2
    dim: int = 32
    keep: int = 20
    weighted: bool = True
    dtype: torch.dtype = torch.float16
    causal: bool = True
    ratio: int = 1
    block: int = 1
    always: tuple[int, int] = (0, 0)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def inputs(self, whole=True):
        """With small whole numbers every score is exact, and many are equal."""
        generator = torch.Generator().manual_seed(0)

        def noise(side, *tail):
            x = self.lengths.fill(side, tail, lambda shape: torch.randn(shape, generator=generator))
            return x.round().clamp(-2, 2) if whole else x

        q, k = noise("q", self.heads, self.dim), noise("k", self.kv_heads, self.dim)
        inputs = {"q": q.to(self.dtype), "k": k.to(self.dtype)}
        return inputs | {"weights": noise("q", self.heads) if self.weighted else None}

    def rules(self):
        return {x: getattr(self, x) for x in ("causal", "ratio", "block")}

    def run(self, inputs, device, **options):
        options = self.lengths.arguments() | self.rules() | {"always": self.always} | options
        return foveate.top_keys(**on(device, inputs | options), keep=self.keep, return_scores=True)

    def each_score(self, inputs, tokens=None):
        for seq, (queries, keys) in enumerate(self.lengths.each()):
            weights = None if inputs["weights"] is None else inputs["weights"][queries]
            given = None if tokens is None else tokens[seq]
            q, k = inputs["q"][queries], inputs["k"][keys]
            yield queries, sparse_oracle.index_scores(q, k, weights, **self.rules(), tokens=given)

    def scores_at(self, inputs, indices, tokens=None):
        scores = torch.full(indices.shape, -math.inf, dtype=torch.float64)
        for queries, of_all in self.each_score(inputs, tokens):
            of_all = torch.nn.functional.pad(of_all, (1, 0), value=-math.inf)
            scores[queries] = of_all.gather(2, indices[queries].long() + 1).double()
        return scores

    def assert_exact(self, results, inputs, tokens=None):
        inputs = {name: x if x is None else x.double() for name, x in inputs.items()}
        lists = self.kv_heads if self.weighted else self.heads
        want = torch.full((*self.lengths.shape("q"), lists, self.keep), -1, dtype=torch.int32)
        for queries, scores in self.each_score(inputs, tokens):
            want[queries] = sparse_oracle.best_entries(scores, self.keep, self.always)
        assert torch.equal(results[0].cpu(), want)
        assert torch.equal(results[1].cpu().double(), self.scores_at(inputs, want, tokens))


USUAL = Indexer()
BY_HEAD = USUAL.but(weighted=False, heads=4)
PACKED = Lengths((11, 0, 4, 30), (40, 9, 0, 140), packed=True)
SELECTIONS = {
    "usual": USUAL,
    "not-causal": USUAL.but(causal=False),
    "more-queries-than-keys": USUAL.but(lengths=Lengths((30,), (25,))),
    "ragged": USUAL.but(lengths=dataclasses.replace(PACKED, packed=False)),
    "packed": USUAL.but(lengths=PACKED, always=(2, 3)),
    "all-forced": USUAL.but(always=(5, 15)),
    "compressed": USUAL.but(lengths=Lengths((103, 1), (25, 40)), ratio=4, keep=7),
    "blocks": USUAL.but(block=7, keep=6, always=(0, 1)),
    "one-entry": USUAL.but(keep=1),
    "more-than-the-keys": USUAL.but(keep=300),
    "many-queries": USUAL.but(lengths=Lengths((300,), (300,))),
    "long-rows": USUAL.but(lengths=Lengths((2,), (4500,)), keep=2100),
    "rows-past-the-shortlist": USUAL.but(lengths=Lengths((2,), (9001,)), keep=900, always=(3, 2)),
    "lists-past-the-shortlist": USUAL.but(lengths=Lengths((1,), (9001,)), keep=5000),
    "no-keys": USUAL.but(lengths=Lengths((3,), (0,))),
    "no-queries": USUAL.but(lengths=Lengths((0,), (5,))),
    "each-head-alone": BY_HEAD.but(lengths=Lengths((70,), (150,))),
    "each-head-by-blocks": BY_HEAD.but(lengths=PACKED, block=16, keep=3, always=(0, 1)),
    "deepseek": USUAL.but(heads=64, kv_heads=1, dim=128, dtype=torch.bfloat16, lengths=PACKED),
    "float32": USUAL.but(heads=70, kv_heads=1, dim=19, dtype=torch.float32, lengths=PACKED),
}


@pytest.mark.parametrize(
    "indexer",
    [pytest.param(x, id=name, marks=quick_if(name == "packed")) for name, x in SELECTIONS.items()],
)
def test_the_best_entries_are_listed(device, indexer):
    inputs = indexer.inputs()
    indexer.assert_exact(indexer.run(inputs, device), inputs)


@pytest.mark.parametrize("name", ["packed", "each-head-by-blocks"])
def test_the_portable_indexer(gpu, name):
    inputs = SELECTIONS[name].inputs()
    with _launch.forced("portable", poison=math.nan) as plans:
        SELECTIONS[name].assert_exact(SELECTIONS[name].run(inputs, gpu), inputs)
    assert "sm_90a" not in plans[0]


def test_scores_that_differ_in_their_last_bits(device):
    """The selection must settle every digit."""
    order = torch.randperm(700, generator=torch.Generator().manual_seed(0))
    q, k = torch.zeros(1, 1, 4, 32), torch.zeros(1, 700, 2, 32)
    q[..., :3] = torch.tensor([1024, 2.0**-3, 2.0**-8]) * torch.tensor([[1], [-1], [1], [-1]])
    k[0, :, :, 0] = 1
    k[0, :, :, 1], k[0, :, :, 2] = (order // 32 / 32)[:, None], (order % 32 / 32)[:, None]
    indexer = BY_HEAD.but(lengths=Lengths((1,), (700,)), keep=333)
    inputs = {"q": q.half(), "k": k.half(), "weights": None}
    indexer.assert_exact(indexer.run(inputs, device), inputs)


@pytest.mark.parametrize("distinct", [1, 3, 1000])
def test_a_long_row_of_close_scores(device, distinct):
    """So many share the cut's first digits that the selection takes longer to shortlist them."""
    steps = torch.randint(distinct, (13000,), generator=torch.Generator().manual_seed(0))
    q, k = torch.zeros(1, 1, 4, 32), torch.zeros(1, 13000, 2, 32)
    q[..., :2] = torch.tensor([1024, 2.0**-4])
    k[0, :, :, 0], k[0, :, :, 1] = 1, steps[:, None]
    indexer = BY_HEAD.but(lengths=Lengths((1,), (13000,)), keep=333)
    inputs = {"q": q.half(), "k": k.half(), "weights": None}
    indexer.assert_exact(indexer.run(inputs, device), inputs)


def test_a_nan_score_is_listed(device):
    inputs = USUAL.inputs()
    inputs["k"][0, 100, 0, 3] = math.nan
    indices, scores = USUAL.run(inputs, device)
    assert torch.equal(scores[0, :, 0].isnan(), indices[0, :, 0] == 100)
    assert (scores[0, :, 0].isnan().sum(-1) == 1).all()
    assert not scores[1].isnan().any()


def test_total_seqlens_place_the_queries_among_compressed_keys(device):
    indexer = USUAL.but(lengths=Lengths((9, 9), (12, 5)), ratio=4, keep=11)
    inputs, tokens = indexer.inputs(), [51, 21]
    results = indexer.run(inputs, device, total_seqlens=torch.tensor(tokens, dtype=torch.int32))
    indexer.assert_exact(results, inputs, tokens)


@pytest.mark.parametrize("score_bytes", [1, 9000])
def test_the_workspace_holds_a_slab_of_queries(gpu, monkeypatch, score_bytes):
    indexer = SELECTIONS["ragged"]
    inputs, sizes, allocate = indexer.inputs(), [], _launch._workspace
    monkeypatch.setattr(_sparse, "SCORE_BYTES", score_bytes)
    monkeypatch.setattr(_launch, "_workspace", lambda x, n: sizes.append(n) or allocate(x, n))
    indexer.assert_exact(indexer.run(inputs, gpu), inputs)
    one_query = 2 * 160 * 4
    assert sizes[0] <= max(score_bytes, one_query) + 512


@pytest.mark.parametrize("fp8", ["", "k", "qk"])
def test_an_indexer_over_pages(device, fp8):
    indexer = USUAL.but(lengths=Lengths((1, 0, 6), (150, 5, 30), packed=True))
    inputs, lengths = indexer.inputs(), indexer.lengths
    given = {name: x.to(FP8) if name in fp8 else x for name, x in inputs.items()}
    given["k"], table = paged(given["k"], lengths, 16)
    options = {"page_table": table, "cache_seqlens": torch.tensor(lengths.k, dtype=torch.int32)}
    if fp8:
        factors = 2.0 ** (torch.arange(inputs["k"][..., :1].numel()) % 3 - 1).view(-1, 2, 1)
        options["key_factors"] = paged(factors, lengths, 16)[0][..., 0]
        inputs["k"] = inputs["k"] * factors
    indexer.assert_exact(indexer.run(given, device, **options, cu_seqlens_k=None), inputs)


GRADIENTS = {
    "usual": USUAL.but(lengths=PACKED, keep=70),
    "blocks": SELECTIONS["blocks"],
    "each-head-by-blocks": SELECTIONS["each-head-by-blocks"],
    "deepseek": SELECTIONS["deepseek"],
    "float32": SELECTIONS["float32"],
}


def differentiated(find_scores, inputs, dscores):
    leaves = {name: x if x is None else x.detach().requires_grad_() for name, x in inputs.items()}
    scores = find_scores(leaves)
    learned = {name: x for name, x in leaves.items() if x is not None}
    gradients = torch.autograd.grad(scores, [*learned.values()], dscores.to(scores))
    return {"scores": scores.detach()} | {
        f"d{x}": dx for x, dx in zip(learned, gradients, strict=True)
    }


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradient_of_the_scores(device, name):
    indexer = GRADIENTS[name]
    inputs = indexer.inputs(whole=False)
    indices = indexer.run(inputs, device)[0].cpu()
    dscores = torch.randn(indices.shape, generator=torch.Generator().manual_seed(1))

    def by_oracle(dtype):
        wide = torch.promote_types(dtype, torch.float32)
        given = {
            name: x if x is None else x.nan_to_num().to(wide if name == "weights" else dtype)
            for name, x in inputs.items()
        }
        return differentiated(lambda x: indexer.scores_at(x, indices), given, dscores)

    poisoned = dscores.masked_fill(indices < 0, math.nan)
    results = differentiated(lambda x: indexer.run(x, device)[1], inputs, poisoned)
    sparse_oracle.assert_accurate(results, by_oracle(torch.float64), by_oracle(indexer.dtype))


def test_the_scores_deterministic_gradient_repeats(device):
    indexer = GRADIENTS["usual"]
    inputs = indexer.inputs(whole=False)
    dscores = torch.randn(*PACKED.shape("q"), 2, 70, generator=torch.Generator().manual_seed(1))
    usual, first, second = (
        differentiated(lambda x, d=d: indexer.run(x, device, deterministic=d)[1], inputs, dscores)
        for d in (False, True, True)
    )
    assert_same_bits(second, first, "a second run")
    torch.testing.assert_close(first, usual)


def test_an_indexers_bad_offsets_give_no_entries(gpu):
    indexer = SELECTIONS["packed"]
    offsets = PACKED.arguments()["cu_seqlens_k"].flip(0)
    indices, scores = indexer.run(indexer.inputs(), gpu, cu_seqlens_k=offsets)
    assert (indices == -1).all()
    assert scores.isnan().all()

"""`attention_with_cache(indices=)` against the oracle, on every back end."""

import dataclasses
import math

import pytest
import torch

import foveate
import sparse_oracle
from foveate._call import _launch
from harness import GPU_BACKEND, assert_all, assert_same_bits, quick_if
from sparse_cases import Case, Lengths, evaluate, on

FP8 = torch.float8_e4m3fn
STEP = Case(Lengths((2, 2, 2), (150, 37, 2)), keep=140, causal=True, sinks=True)
LATENT_STEP = Case(
    Lengths((1, 1, 1), (300, 37, 0)),
    heads=64,
    kv_heads=1,
    lists=1,
    dim=576,
    dim_v=512,
    keep=270,
    values="view",
    dtype=torch.bfloat16,
    causal=True,
)


def paged(tensor, lengths, page_size, leftpad=0):
    """Returns shuffled pages whose other slots have every bit set, and their table."""
    columns = -(-(max(lengths.k) + leftpad) // page_size)
    count = len(lengths.k) * columns
    table = torch.randperm(count, generator=torch.Generator().manual_seed(1)).view(-1, columns)
    raw = tensor.contiguous().view(torch.uint8)
    pages = torch.full((count, page_size, *raw.shape[-2:]), 255, dtype=torch.uint8)
    for row, place, length in zip(table, lengths.places("k"), lengths.k, strict=True):
        slots = torch.arange(length) + leftpad
        pages[row[slots // page_size], slots % page_size] = raw[place]
        row[-(-(length + leftpad) // page_size) :] = -1
    return pages.view(tensor.dtype), table.int()


@dataclasses.dataclass
class Call:
    case: Case
    inputs: dict  # as the oracle takes them
    arguments: dict

    def run(self, device, **changes):
        arguments = on(device, self.arguments | changes)
        if "v_cache" not in arguments:
            arguments["v_cache"] = arguments["k_cache"][..., : self.case.dim_v]
        out, lse = foveate.attention_with_cache(**arguments, return_lse=True)
        return {"out": out, "lse": lse}

    def assert_met_by(self, results):
        expected = (evaluate(self.case, self.inputs, x) for x in (torch.float64, self.case.dtype))
        sparse_oracle.assert_accurate(results, *({x: e[x] for x in results} for e in expected))

    def check(self, device, **changes):
        self.assert_met_by(self.run(device, **changes))


def call_of(case, page_size=16, leftpad=0, stored=None, inputs=None):
    """`stored` has the caches' contents, where those aren't the inputs themselves."""
    inputs, lengths = inputs or case.inputs(), case.lengths
    arguments = {x: inputs[x] for x in ("q", "indices", "sinks") if x in inputs} | case.rules()
    for name, tensor in (stored or {x: inputs[x] for x in "kv" if x in inputs}).items():
        arguments[f"{name}_cache"], arguments["page_table"] = paged(
            tensor, lengths, page_size, leftpad
        )
    arguments["cache_seqlens"] = torch.tensor(lengths.k, dtype=torch.int32) + leftpad
    if leftpad:
        arguments["leftpad"] = torch.full_like(arguments["cache_seqlens"], leftpad)
    if lengths.packed:
        arguments["cu_seqlens_q"] = lengths.arguments()["cu_seqlens_q"]
    return Call(case, inputs, arguments)


@pytest.mark.parametrize(
    ("case", "page_size", "leftpad", "splits"),
    [
        pytest.param(STEP, 16, 0, None, id="pages"),
        pytest.param(STEP, 1, 0, 1, id="pages-of-one"),
        pytest.param(STEP, 7, 5, 3, id="leftpad-and-splits"),
        pytest.param(STEP, 16, 0, 1000, id="more-splits-than-blocks"),
        pytest.param(STEP.but(block=12, keep=9, causal=False), 16, 0, 2, id="blocks"),
        pytest.param(STEP.but(lengths=Lengths((1, 0, 6), (99, 5, 6), True)), 16, 0, 2, id="packed"),
    ],
)
def test_lists_over_pages(device, case, page_size, leftpad, splits):
    call_of(case, page_size, leftpad).check(device, splits=splits)


@pytest.mark.parametrize("splits", [1, pytest.param(3, marks=quick_if(True)), None])
@pytest.mark.parametrize("heads", [64, 128])
def test_lists_over_a_latent_cache(device, heads, splits):
    call = call_of(LATENT_STEP.but(heads=heads, sinks=True), 64)
    with _launch.forced(poison=math.nan) as plans:
        call.check(device, splits=splits)
    if device != "cpu" and GPU_BACKEND == "hopper":
        assert "foveate_sparse_latent" in plans[0]


def test_lists_with_q_rope_and_out(device):
    call = call_of(LATENT_STEP)
    want = call.run(device)
    q, q_rope = call.arguments["q"].split((512, 64), -1)
    out = torch.empty_like(want["out"])
    results = call.run(device, q=q, q_rope=q_rope, out=out)
    assert results["out"].data_ptr() == out.data_ptr()
    assert_same_bits(results, want, "a separate q_rope")


def test_lists_over_rows_of_a_cache_without_pages(device):
    call = call_of(STEP)
    rows = torch.tensor([2, 0, 1], dtype=torch.int32)
    caches = {f"{x}_cache": call.inputs[x][rows.argsort()] for x in "kv"}
    call.check(device, **caches, page_table=None, cache_rows=rows)


def test_lists_over_an_unaligned_cache(device):
    call = call_of(STEP)
    caches = {x: call.arguments[x].to(device).mT.contiguous().mT for x in ("k_cache", "v_cache")}
    call.check(device, **caches)


@pytest.mark.parametrize("form", [FP8, torch.float8_e4m3fnuz])
def test_lists_over_an_fp8_cache(device, form):
    inputs = STEP.inputs()
    scales = {
        "k": torch.tensor([[0.5, 2.0], [1.0, 0.25], [4.0, 1.0]]),
        "v": torch.tensor([0.5, 0.125]),
    }
    stored = {}
    for name, scale in scales.items():
        factors = scale.expand(3, 2)[:, None, :, None]
        stored[name] = (inputs[name] / factors).to(form)
        inputs[name] = (stored[name].float() * factors).to(STEP.dtype)
    call = call_of(STEP, stored=stored, inputs=inputs)
    call.check(device, k_scale=scales["k"], v_scale=scales["v"], splits=2)


def scaled_rows_of(keys):
    """Returns the 656 bytes of each key, and the keys that they stand for."""
    tiles = keys[..., :512].float().unflatten(-1, (4, 128)) * torch.tensor(
        [[1], [3], [0.3], [0.05]]
    )
    factors = tiles.abs().amax(-1, keepdim=True) / 448
    codes = (tiles / factors).to(FP8)
    parts = (codes.flatten(-2), factors.flatten(-2), keys[..., 512:].bfloat16())
    rows = torch.cat([x.contiguous().view(torch.uint8) for x in parts], -1)
    return rows, torch.cat(((codes.float() * factors).flatten(-2), parts[2].float()), -1)


@pytest.mark.parametrize(("heads", "form"), [(64, torch.uint8), (8, FP8)])
def test_lists_over_rows_of_656_bytes(device, heads, form):
    case = LATENT_STEP.but(heads=heads)
    inputs = case.inputs()
    rows, inputs["k"] = scaled_rows_of(inputs["k"])
    assert rows.size(-1) == 656
    call_of(case, 64, stored={"k": rows.view(form)}, inputs=inputs).check(device)


@pytest.mark.parametrize("lengths", [STEP.lengths, Lengths((1, 0, 6), (99, 5, 6), packed=True)])
def test_lists_may_name_the_keys_that_the_call_appends(device, lengths):
    case = STEP.but(lengths=lengths)
    inputs = case.inputs()
    call = call_of(case, inputs=inputs)
    earlier = {x: inputs[x].clone() for x in "kv"}
    new = {x: torch.zeros(*lengths.shape("q"), 2, 64, dtype=case.dtype) for x in "kv"}
    for (queries, keys), len_q, len_k in zip(lengths.each(), lengths.q, lengths.k, strict=True):
        for name in "kv":
            new[name][queries] = inputs[name][keys][len_k - len_q :]
            earlier[name][keys][len_k - len_q :] = math.nan
    caches = on(device, {f"{x}_cache": paged(earlier[x], lengths, 16)[0] for x in "kv"})
    before = call.arguments["cache_seqlens"] - torch.tensor(lengths.q, dtype=torch.int32)

    untouched = {name: x.clone() for name, x in caches.items()}
    with pytest.raises(ValueError, match="indices has shape"):
        call.run(device, **caches, **new, cache_seqlens=before, indices=inputs["indices"][1:])
    assert_same_bits(caches, untouched, "a refused call")

    call.check(device, **caches, **new, cache_seqlens=before)
    for name, cache in caches.items():
        assert torch.equal(cache.cpu().nan_to_num(), call.arguments[name].nan_to_num())


def test_a_skipped_sequence_reads_no_list(device):
    call = call_of(STEP)
    want = call.run(device)
    results = call.run(device, cache_seqlens=torch.tensor([150, -1, 2], dtype=torch.int32))
    assert not results["out"][1].any()
    assert results["lse"][1].isneginf().all()
    assert torch.equal(results["out"][::2], want["out"][::2])


def test_batch_invariant_lists_have_the_bits_of_a_sequence_alone(device):
    call = call_of(LATENT_STEP)
    together = call.run(device, batch_invariant=True)
    first = {x: call.arguments[x][:1] for x in ("q", "indices", "page_table", "cache_seqlens")}
    alone = call.run(device, batch_invariant=True, **first)
    assert_same_bits(alone, {name: x[:1] for name, x in together.items()}, "a sequence alone")


def without_a_page(call):
    table = call.arguments["page_table"].clone()
    table[0, 1] = 10**6
    call.arguments["indices"][0, :, :, 0] = 20
    return table


def test_a_listed_page_that_does_not_exist_is_named(checking):
    call = call_of(STEP)
    with pytest.raises(ValueError, match=r"page_table\[0, 1\] is 1000000.* pages of k_cache"):
        call.run(checking, page_table=without_a_page(call))


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("case", [STEP, LATENT_STEP], ids=["plain", "latent"])
def test_a_listed_page_that_does_not_exist_gives_nan(gpu, case, splits):
    call = call_of(case)
    want = call.run(gpu, splits=splits)
    for name, result in call.run(gpu, page_table=without_a_page(call), splits=splits).items():
        assert_all(result[0].isnan(), f"NaN in {name}")
        assert torch.equal(result[1:], want[name][1:])

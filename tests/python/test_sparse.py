"""Both passes of `sparse_attention` against the oracle, on every back end."""

import math

import pytest
import torch

import foveate
import sparse_cases
from foveate._call import _launch
from harness import GPU_BACKEND, assert_all, assert_same_bits, quick_if
from sparse_cases import Case, Lengths, check, evaluate, on, run

EVEN = Lengths((9, 9), (150, 150))
RAGGED = Lengths((11, 0, 4, 6), (40, 9, 0, 131))
PACKED = Lengths((11, 0, 4, 6), (40, 9, 0, 131), packed=True)
PLAIN = Case(EVEN)
LATENT = Case(
    Lengths((5, 2), (260, 90)),
    heads=64,
    kv_heads=1,
    lists=1,
    dim=576,
    dim_v=512,
    keep=210,
    values="count",
    dtype=torch.bfloat16,
)

# These share their kernels.
LISTS = {
    "tokens": PLAIN,
    "causal": PLAIN.but(causal=True, lengths=Lengths((12,), (9,))),
    "blocks": PLAIN.but(block=7, keep=23, causal=True),
    "long-blocks": PLAIN.but(block=100, keep=3),
    "a-block-past-the-keys": PLAIN.but(block=2**40, keep=2),
    "int64": PLAIN.but(index_dtype=torch.int64),
    "one-list": PLAIN.but(lists=1),
    "a-list-a-head": PLAIN.but(lists=4),
    "one-entry": PLAIN.but(keep=1, sinks=True),
    "ragged": PLAIN.but(lengths=RAGGED, causal=True),
    "packed": PLAIN.but(lengths=PACKED, causal=True, block=2, sinks=True),
    "negative-scale": PLAIN.but(scale=-0.3),
    "zero-scale": PLAIN.but(scale=0.0),
    "values-with-a-mean": PLAIN.but(mean=8.0),
    "no-entries": PLAIN.but(keep=0, sinks=True),
    "no-keys": PLAIN.but(lengths=Lengths((3,), (0,))),
    "no-queries": PLAIN.but(lengths=Lengths((0,), (5,))),
    "no-sequences": PLAIN.but(lengths=Lengths((), ())),
    "no-packed-sequences": PLAIN.but(lengths=Lengths((), (), packed=True)),
}
SHAPES = {
    "float32": PLAIN.but(dtype=torch.float32, heads=40, dim=24, dim_v=40, sinks=True),
    "softcap-and-odd-dims": PLAIN.but(softcap=2.0, heads=48, dim=59, dim_v=35, lengths=PACKED),
    "two-tiles-of-heads": PLAIN.but(
        heads=70, kv_heads=1, lists=1, dim=128, dim_v=128, dtype=torch.bfloat16, causal=True
    ),
    "latent": LATENT.but(causal=True, sinks=True),
    "latent-view": LATENT.but(heads=8, values="view"),
}


def named(cases, quick=()):
    return [pytest.param(x, id=name, marks=quick_if(name in quick)) for name, x in cases.items()]


@pytest.mark.parametrize("case", named(LISTS, quick=("packed",)))
def test_sparse_lists(device, case):
    check(case.but(mass=True), device)


@pytest.mark.parametrize("case", named(SHAPES, quick=("latent",)))
def test_sparse_shapes(backend, case):
    check(case, backend)


def test_the_mass_of_many_heads_with_a_softcap(device):
    check(SHAPES["softcap-and-odd-dims"].but(mass=True, heads=80, lists=1, block=3), device)


@pytest.mark.parametrize(
    "case",
    named(
        {
            "packed": LATENT.but(lengths=PACKED, block=3, keep=50, heads=72),
            "two-kv-heads": LATENT.but(heads=80, kv_heads=2, keep=64),
            "many-tiles": LATENT.but(lengths=Lengths((150,), (70,)), heads=33, keep=9, causal=True),
        }
    ),
)
def test_latent_lists(device, case):
    with _launch.forced(poison=math.nan) as plans:
        check(case, device)
    if device != "cpu" and GPU_BACKEND == "hopper":
        assert "foveate_sparse_latent" in plans[0]


def test_many_heads_reach_their_keys_a_slab_of_queries_at_a_time(device):
    """The lists are long, so that a slab has room for few, but only their first entries count."""
    case = LATENT.but(
        lengths=Lengths((170,), (150,)), heads=100, dim=128, dim_v=64, keep=64, block=64
    )
    inputs = case.but(keep=2).inputs()
    inputs["indices"] = torch.nn.functional.pad(inputs["indices"], (0, 62), value=-1)
    with _launch.forced(poison=math.nan) as plans:
        check(case, device, inputs)
    if device != "cpu" and GPU_BACKEND == "hopper":
        assert "foveate_sparse_key_gradient" in plans[1]


@pytest.mark.parametrize("name", ["latent", "latent-view"])
def test_latent_lists_on_the_portable_kernels(gpu, name):
    with _launch.forced("portable", poison=math.nan) as plans:
        check(SHAPES[name], gpu)
    assert "foveate_sparse_forward" in plans[0]


@pytest.mark.parametrize("case", named({"plain": PLAIN.but(lengths=PACKED), "latent": LATENT}))
def test_deterministic_gradients_are_right_and_repeat(device, case):
    inputs = case.inputs()
    first = check(case, device, inputs, deterministic=True)
    assert_same_bits(run(case, inputs, device, deterministic=True), first, "a second run")


def test_deterministic_gradients_keep_small_keys_beside_large_ones(device):
    """Each key's sum has a unit of its own."""
    case = PLAIN.but(
        lengths=Lengths((6, 6), (20, 20)), dtype=torch.float32, heads=40, dim=24, dim_v=40
    )
    inputs = case.inputs()
    scaled = inputs | {x: inputs[x].clone() for x in ("dout", "dlse")}
    for name in ("dout", "dlse"):
        scaled[name][0] *= 2.0**70
        scaled[name][1] *= 2.0**-70
    usual, results = (run(case, x, device, deterministic=True) for x in (inputs, scaled))
    for name in ("dk", "dv"):
        assert torch.equal(results[name][0], usual[name][0] * 2.0**70)
        torch.testing.assert_close(results[name][1] * 2.0**70, usual[name][1], rtol=1e-6, atol=1e-6)


def test_the_cpus_bits_do_not_depend_on_its_threads():
    case = PLAIN.but(lengths=Lengths((90,), (150,)), kv_heads=1, lists=1, sinks=True, mass=True)
    inputs, before = case.inputs(), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with _launch.forced(poison=math.nan) as plans:
                results.append(run(case, inputs, "cpu"))
            assert f"on {threads} threads" in plans[1]
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results, "three threads")


def test_a_list_of_every_key_is_dense_attention(device):
    q, k, v = torch.randn(3, 1, 20, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    indices = torch.arange(20).expand(1, 20, 1, 20)
    out = foveate.sparse_attention(*(x.to(device) for x in (q, k, v, indices)), causal=True)
    heads_first = (x.double().transpose(1, 2) for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    torch.testing.assert_close(out.cpu().double(), exact.transpose(1, 2), rtol=0, atol=2e-3)


def test_one_key_gives_its_value_and_no_gradient_to_the_scores(device):
    case = PLAIN.but(keep=1)
    inputs = case.inputs()
    results = run(case, inputs | {"dlse": torch.zeros_like(inputs["dlse"])}, device)
    assert torch.equal(results["out"].cpu(), evaluate(case, inputs, torch.float64)["out"].half())
    assert not results["dq"].any()
    assert not results["dk"].any()


@pytest.mark.parametrize("case", named({"plain": PLAIN, "latent": LATENT}))
def test_logits_of_1e5(device, case):
    """Whole numbers make every dot product exact, and plain PyTorch in fp32 a fair measure."""
    case = case.but(scale=1e5 / (4 * case.dim**0.5), mass=case is PLAIN)
    inputs = case.inputs()
    inputs |= {name: inputs[name].round() for name in ("q", "k")}
    inputs |= {name: inputs[name] / 64 for name in ("dout", "dlse")}  # or dq would overflow fp16
    results, exact = run(case, inputs, device), evaluate(case, inputs, torch.float64)
    for name, result in results.items():
        size = exact[name].abs().nan_to_num(posinf=0).max().item()
        share = 2 * torch.finfo(torch.float32 if name == "lse" else case.dtype).eps
        torch.testing.assert_close(result.cpu().double(), exact[name], rtol=0, atol=share * size)


@pytest.mark.parametrize("case", named({"plain": PLAIN, "latent": LATENT}))
def test_far_larger_logits_leave_weights_that_sum_to_one(device, case):
    case = case.but(scale=1e12, mass=True)
    inputs = case.inputs()
    inputs |= {"dout": torch.ones_like(inputs["dout"]), "dlse": torch.zeros_like(inputs["dlse"])}
    results = {name: x.cpu().float() for name, x in run(case, inputs, device).items()}
    assert all(x.isfinite().all() for name, x in results.items() if name != "lse")
    rows = results["lse"].isfinite()
    torch.testing.assert_close(
        results["mass"].sum(-1), rows.mT[..., :: case.heads // case.lists].float()
    )
    if "dv" in results:
        assert results["dv"][..., 0].sum().item() == pytest.approx(rows.sum().item(), rel=0.01)


def test_a_long_list_of_values_with_a_mean(device):
    case = PLAIN.but(lengths=Lengths((1,), (19000,)), keep=24, block=1000, mean=4.0, heads=2)
    check(case, device)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_that_is_read_shows_only_where_it_is(device, name, deterministic):
    inputs = PLAIN.inputs()
    inputs["indices"][0, 0, 0, 0] = 0
    inputs["k"][0, 0], inputs["v"][0, 0] = 1, 1
    inputs[name][0, 0, 0, 5] = math.nan
    results = run(PLAIN, inputs, device, deterministic=deterministic)
    assert results["out"][0, 0, 0, 5].isnan()
    assert results["dq"][0, 0, 0].isnan().any()
    assert results["dk"][0, 0, 0].isnan().any()
    for result in ("out", "dq", "dk", "dv"):
        assert_all(results[result][1].isfinite(), f"a finite {result} in the other sequence")
    assert_all(results["out"][0, :, 2:].isfinite(), "finite heads of the other KV head")


def test_sparse_inputs_may_have_any_strides(device):
    case = PLAIN.but(mass=True)
    inputs = case.inputs()
    want = run(case, inputs, device, deterministic=True)

    def scattered(x):
        wide = torch.zeros(*x.shape[::-1], 3, dtype=x.dtype, device=device)
        return wide[..., 1].permute(*reversed(range(x.dim()))).copy_(x)

    spread = {name: scattered(x) for name, x in inputs.items()}
    assert_same_bits(run(case, spread, device, deterministic=True), want, "other strides")


@pytest.mark.large
def test_keys_past_four_gigabytes(device):
    case = PLAIN.but(lengths=Lengths((4,), (40,)), keep=20)
    inputs = case.inputs()
    room = torch.empty(40, 2**26, dtype=case.dtype, device=device)
    k, v = (room[None, :, first : first + 128].unflatten(2, (2, 64)) for first in (0, 128))
    check_inputs = inputs | {"k": k.copy_(inputs["k"]), "v": v.copy_(inputs["v"])}
    results = run(case, check_inputs, device, deterministic=True)
    assert_same_bits(results, run(case, inputs, device, deterministic=True), "far keys")


BAD_INDEX_DATA = [
    pytest.param(PACKED, "cu_seqlens_q", 2, 1, "offsets must not fall", id="falling"),
    pytest.param(PACKED, "cu_seqlens_k", 4, 10**6, r"cu_seqlens_k\[4\] is 1000000", id="past"),
    pytest.param(RAGGED, "seqlens_k", 0, 132, r"seqlens_k\[0\] is 132", id="long"),
]


def spoiled(lengths, name, place, value):
    given = lengths.arguments()[name]
    given[place] = value
    return {name: given}


@pytest.mark.parametrize(("lengths", "name", "place", "value", "message"), BAD_INDEX_DATA)
def test_bad_sparse_index_data_is_named(checking, lengths, name, place, value, message):
    case = PLAIN.but(lengths=lengths)
    with pytest.raises(ValueError, match=message):
        run(case, case.inputs(), checking, **spoiled(lengths, name, place, value))


@pytest.mark.parametrize(("lengths", "name", "place", "value", "message"), BAD_INDEX_DATA)
def test_bad_sparse_index_data_gives_nan(gpu, lengths, name, place, value, message):
    case = PLAIN.but(lengths=lengths, mass=True)
    inputs = case.inputs()
    results = run(case, inputs, gpu, deterministic=True, **spoiled(lengths, name, place, value))
    faulty = slice(None) if lengths.packed else 0
    for result, tensor in results.items():
        assert_all(tensor[faulty].isnan(), f"NaN in {result}")
    if not lengths.packed:
        sound = run(case, inputs, gpu, deterministic=True)
        assert_same_bits(
            *({n: x[1:] for n, x in r.items()} for r in (results, sound)), "the others"
        )


@pytest.mark.gpu
def test_a_sparse_call_can_be_captured(graph):
    case = LATENT.but(lengths=PACKED)
    first, second = (on("cuda", case.inputs(seed)) for seed in (0, 1))
    offsets = on("cuda", PACKED.arguments())

    def attend(inputs):
        return foveate.sparse_attention(inputs["q"], inputs["k"], 512, inputs["indices"], **offsets)

    want = attend(second)
    with torch.cuda.graph(graph):
        out = attend(first)
    for name, tensor in first.items():
        tensor.copy_(second[name])
    graph.replay()
    assert torch.equal(out, want)


def test_the_cases_poison_what_is_unlisted():
    inputs = PLAIN.inputs()
    assert 0.3 < inputs["k"].isnan().float().mean() < 0.5
    ordered = (
        sparse_cases.random_lists((9, 2, 70), 150, torch.Generator().manual_seed(0)).sort().values
    )
    assert ((ordered.diff() == 0) & (ordered[..., 1:] >= 0) & (ordered[..., 1:] < 150)).any()

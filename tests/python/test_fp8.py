"""The forward pass on FP8 inputs."""

import math
import re

import pytest
import torch

import foveate
import oracle
from cases import dense, packed
from foveate._call import _launch, _layout
from foveate._call._options import make_options
from foveate._torch import _ops
from foveate.flash_attn import v3
from fp8_oracle import FNUZ, FP8, call_of, check
from harness import assert_same_bits

DIMS = (64, 128, 256)
SCALED = {"q": "bg", "k": "bg", "v": "bg"}
SMALL = dense(2, 70, 135)
RAGGED = dense(4, 140, 270, used_q=(140, 0, 65, 9), used_k=(129, 30, 270, 0))
PACKED = packed((131, 0, 9, 40), (70, 4, 150, 0), margins=(2, 3))


@pytest.mark.quick
@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", DIMS)
def test_each_fp8_kernel_briefly(device, dim):
    check(call_of(PACKED.but(dim=dim, causal=True), **SCALED), device)


def test_fnuz_inputs(device):
    """Hopper's own kernels don't take AMD's form, so the planner chooses."""
    call = call_of(PACKED.but(causal=True), FNUZ, **SCALED)
    with _launch.forced(poison=math.nan):
        check(call, device)


def test_every_fnuz_value_is_read_exactly(device):
    v = torch.arange(256, dtype=torch.uint8).view(FNUZ).view(4, 1, 1, 64).to(device)
    zeros = torch.zeros_like(v)
    with _launch.forced(poison=math.nan):
        out = foveate.attention(zeros, zeros, v)
    torch.testing.assert_close(out.cpu().float(), v.cpu().float(), rtol=0, atol=0, equal_nan=True)


def test_fp8_in_tall_tiles(device):
    case = dense(1, 400, 450, heads=2, dim=128, causal=True)
    check(call_of(case, **SCALED), device, batch_invariant=True)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize(
    "case",
    [
        dense(1, 270, 530, heads=2),
        dense(1, 400, 400, heads=2, causal=True),
        dense(2, 200, 70, heads=5, kv_heads=1, causal=True),
        dense(3, 1, 700, heads=8, causal=True),
        dense(1, 300, 330, heads=2, window=(70, 9)),
        dense(1, 300, 330, heads=2, chunk=100, causal=True),
        RAGGED,
        PACKED.but(used_q=(100, 0, 9, 3), used_k=(70, 1, 129, 0), window=(40, 0)),
    ],
    ids=["full", "causal", "few-keys", "one-query", "window", "chunk", "ragged", "packed"],
)
def test_fp8_shapes_and_bands(device, case, dim):
    check(call_of(case.but(dim=dim), **SCALED), device)


@pytest.mark.parametrize(
    "axes",
    [{}, {"q": "bg"}, {"k": "bg"}, {"v": "bg"}, {"q": "g", "k": "b1", "v": ""}],
    ids=["none", "q", "k", "v", "broadcast"],
)
def test_fp8_scales(device, axes):
    check(call_of(dense(3, 70, 135), **axes), device)


@pytest.mark.parametrize("factor", [0, -1])
def test_fp8_scales_may_be_zero_or_negative(device, factor):
    call = call_of(SMALL.but(causal=True), **SCALED)
    call.scales["q_scale"][0, 0] *= factor
    call.scales["k_scale"][0, 1] *= factor
    call.scales["v_scale"][1, 0] *= factor
    check(call, device)


@pytest.mark.parametrize(
    "case",
    [
        SMALL.but(scale=0.3),
        SMALL.but(scale=-0.1, causal=True),
        SMALL.but(softcap=2.0, causal=True),
        SMALL.but(alibi="bh"),
        RAGGED.but(sinks=True, causal=True),
        PACKED.but(dim=128, softcap=2.0, alibi="h", sinks=True, window=(90, 20)),
    ],
    ids=["scale", "negative-scale", "softcap", "alibi", "sinks", "all"],
)
def test_fp8_score_rules(device, case):
    check(call_of(case, **SCALED), device)


@pytest.mark.quick
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("spread", [3, 5, 10, 20])
def test_fp8_widely_spread_scores(device, spread, dim):
    """A row's largest score often comes late, and far above those before it."""
    check(call_of(dense(1, 130, 900, heads=2, dim=dim, scale=spread * dim**-0.5)), device)


@pytest.mark.parametrize("dim", DIMS)
def test_fp8_equal_weights_count_each_key_once(device, dim):
    """Nothing is rounded before the output, so one key too many or too few shows."""
    call = call_of(RAGGED.but(dim=dim, window=(200, 3)))
    call.inputs.q = (call.inputs.q.float() * 0).to(FP8)
    call.inputs.v = call.inputs.v.float().round().to(FP8)
    exact = oracle.evaluate(call.case, call.values(), torch.float64)
    results = {name: x.double() for name, x in call.run(device).items()}
    torch.testing.assert_close(results["lse"], exact["lse"], rtol=0, atol=1e-4)
    torch.testing.assert_close(results["out"], exact["out"], rtol=2**-7, atol=1e-9)


@pytest.mark.parametrize("dim", DIMS)
def test_fp8_query_that_matches_one_key_gets_its_value(device, dim):
    generator = torch.Generator().manual_seed(0)
    k = torch.randint(2, (1, 300, 2, dim), generator=generator) * 2.0 - 1
    codes = torch.randint(256, k.shape, generator=generator, dtype=torch.uint8)
    v = codes.view(FP8).float().nan_to_num()  # every finite value
    order = torch.randperm(300, generator=generator)
    out = foveate.attention(*(x.to(FP8).to(device) for x in (k[:, order], k, v)), scale=2)
    torch.testing.assert_close(out.cpu().float(), v[:, order], rtol=0, atol=1e-9)


def test_fp8_neighbours_never_show(device):
    call = call_of(packed((70, 9, 131), (60, 135, 20)), **SCALED)
    clean = call.run(device)
    for name, own in (("q", slice(70, 79)), ("k", slice(60, 195)), ("v", slice(60, 195))):
        codes = getattr(call.inputs, name).view(torch.uint8)
        codes[: own.start] = codes[own.stop :] = 0x7F
    for scale in call.scales.values():
        scale[::2] = math.nan

    def middle(results):
        return {"out": results["out"][70:79], "lse": results["lse"][:, 70:79]}

    assert_same_bits(middle(call.run(device)), middle(clean), "among NaN")


@pytest.mark.parametrize(("batch", "len_q", "len_k"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_fp8_empty_problems(device, batch, len_q, len_k):
    q = torch.ones(batch, len_q, 4, 64).to(FP8).to(device)
    k = torch.ones(batch, len_k, 2, 64).to(FP8).to(device)
    out, lse = foveate.attention(q, k, k, return_lse=True)
    assert torch.equal(out.cpu(), torch.zeros(q.shape, dtype=torch.bfloat16))
    assert torch.equal(lse.cpu(), torch.full((batch, 4, len_q), -math.inf))


def with_pitch(x, pitch, start=0):
    wide = x.new_empty(*x.shape[:-1], pitch)
    wide.view(torch.uint8).fill_(0x7F)
    return wide[..., start : start + x.size(-1)].copy_(x)


LAYOUTS = {
    "heads-first": (lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), True),
    "pitch-80": (lambda x: with_pitch(x, 80), True),
    "pitch-72": (lambda x: with_pitch(x, 72), False),
    "start-8": (lambda x: with_pitch(x, 80, start=8), False),
    "keys-last": (lambda x: x.transpose(1, 3).contiguous().transpose(1, 3), False),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp8_layouts(device, layout):
    call = call_of(SMALL, **SCALED)
    relaid, aligned = LAYOUTS[layout]
    inputs = {name: relaid(call.arguments(device)[name]) for name in "qkv"}
    assert _layout._is_aligned(inputs["v"]) == aligned
    assert_same_bits(call.run(device, **inputs), call.run(device), layout)


def test_fp8_in_release_3(device):
    def same(results, call):
        got = dict(zip(("out", "lse"), (x.cpu() for x in results), strict=True))
        assert_same_bits(got, call.run(device, splits=1, batch_invariant=True), "release 3")

    def parts(call):
        given = call.arguments(device)
        options = {f"{name}_descale": given[f"{name}_scale"] for name in "qkv"}
        return [given[name] for name in "qkv"], options | {"return_attn_probs": True}

    call = call_of(dense(2, 70, 70, causal=True), **SCALED)
    inputs, options = parts(call)
    same(v3.flash_attn_func(*inputs, causal=True, **options), call)
    qkv = torch.cat(inputs, dim=2)
    same(v3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4, **options), call)
    with pytest.raises(NotImplementedError, match="qv is not supported with FP8"):
        v3.flash_attn_func(*inputs, qv=inputs[0], **options)

    call = call_of(PACKED, **SCALED)
    inputs, options = parts(call)
    offsets = (call.arguments(device)[f"cu_seqlens_{side}"] for side in "qk")
    same(v3.flash_attn_varlen_func(*inputs, *offsets, 131, 150, **options), call)


@pytest.mark.cpu_only
@pytest.mark.parametrize("len_q", [1, 70])
def test_fp8_on_each_instruction_set_and_at_any_dims(backend, len_q):
    check(call_of(dense(2, len_q, 135, dim=59, dim_v=40), **SCALED), backend)


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (TypeError, {"q": lambda x: x.bfloat16()}, "k has dtype float8_e4m3, but it must be bfl"),
        (TypeError, {"k": lambda x: x.bfloat16()}, "must be float8_e4m3 to match q"),
        (TypeError, {"v": lambda x: x.half()}, "must be float8_e4m3 to match k"),
        (TypeError, {"q": lambda x: x.to(torch.float8_e5m2)}, "q has dtype torch.float8_e5m2"),
        (TypeError, {"q_scale": "0.5"}, "q_scale has type str"),
        (ValueError, {"q_scale": torch.ones(2, 4)}, "q_scale has shape (2, 4)"),
        (ValueError, {"v": lambda x: x.requires_grad_()}, "v requires a gradient, but FP8"),
        (ValueError, {"k_scale": torch.ones(2, requires_grad=True)}, "k_scale requires a gradient"),
        (ValueError, {"sinks": torch.ones(4, requires_grad=True)}, "sinks requires a gradient"),
        (NotImplementedError, {"mask": torch.ones(7, dtype=torch.bool)}, "used with mask"),
        (NotImplementedError, {"bias": torch.ones(7)}, "used with bias"),
        (NotImplementedError, {"dropout": 0.1}, "used with dropout"),
        (NotImplementedError, {"return_weights": True}, "used with weights"),
        (NotImplementedError, {"splits": 2}, "used with splits"),
    ],
)
def test_fp8_refusals(error, changes, message):
    given = call_of(dense(2, 5, 7)).arguments("cpu")
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=re.escape(message)):
        foveate.attention(**given)


def test_a_dynamic_mask_takes_no_fp8():
    x = torch.ones(2, 5, 2, 64).to(FP8)
    with pytest.raises(NotImplementedError, match="FP8 inputs can't be used with key_scores"):
        foveate.dynamic_mask_attention(x, x, x, torch.ones(2, 2, 5), keep=3)


def test_fp8_under_pytorch_s_tools():
    call = call_of(packed((5, 9), (7, 3), causal=True, sinks=True), **SCALED)
    given, want = call.arguments("cpu"), call.run("cpu")
    with torch.autocast("cpu", torch.float16):
        assert_same_bits(call.run("cpu"), want, "autocast")

    compiled = torch.compile(foveate.attention, backend="aot_eager", fullgraph=True)
    assert_same_bits({"out": compiled(**given)}, want, "compiled")

    operands = call.inputs.indices | call.inputs.rules | call.scales
    tail = _ops.TAIL.flatten(operands, make_options(**call.case.rules(), deterministic=False))
    # The check of the schema compares inputs with allclose, which PyTorch lacks for FP8.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    arguments = (*(given[name] for name in "qkv"), None, None, *tail)
    torch.library.opcheck(_ops.forward_op, arguments, test_utils=checks)

"""`scaled_dot_product_attention` and the flash attention provider, against PyTorch's own maths."""

import inspect
import math
import re

import pytest
import torch
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.varlen import varlen_attn

import foveate
from cases import dense, packed
from foveate import _launch
from harness import ERROR_FACTORS, expect, unit_of_rounding

SDPA = torch.nn.functional.scaled_dot_product_attention
FLASH = torch.ops.aten._scaled_dot_product_flash_attention
PLAIN = ((2, 4, 9), (2, 4, 12), (2, 4, 12))
# The shapes of the query, key and value without their dim; the mask's shape and kind; options.
CALLS = {
    "plain": (PLAIN, None, {"scale": 0.3}),
    "causal-more-keys": (PLAIN, None, {"is_causal": True}),
    "causal-more-queries": (((2, 4, 12), (2, 4, 5), (2, 4, 5)), None, {"is_causal": True}),
    "grouped": (((2, 6, 9), (2, 2, 9), (2, 2, 9)), None, {"is_causal": True, "enable_gqa": True}),
    "unequal-groups": (((2, 6, 9), (2, 2, 7), (2, 3, 7)), None, {"enable_gqa": True}),
    "one-key-head": (((2, 4, 9), (1, 1, 7), (2, 1, 7)), None, {}),
    "one-query-head": (((2, 1, 9), (2, 4, 7), (2, 4, 7)), None, {}),
    "rank-2": (((9,), (7,), (7,)), ((9, 7), "mask"), {}),
    "rank-3": (((3, 9), (3, 7), (3, 7)), ((3, 1, 7), "bias"), {}),
    "rank-5": (((2, 3, 2, 9), (1, 3, 2, 7), (2, 7)), ((2, 1, 1, 9, 7), "bias"), {}),
    "mask": (PLAIN, ((2, 1, 9, 12), "mask"), {}),
    "bias": (PLAIN, ((4, 9, 12), "bias"), {}),
    "no-keys": (((2, 4, 9), (2, 4, 0), (2, 4, 0)), None, {}),
}
ON_GPU = ("causal-more-keys", "causal-more-queries", "bias")


def make_inputs(shapes, plane=None, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(*shape, 64, generator=generator).to(device, dtype) for shape in shapes]
    if plane is not None:
        values = torch.randn(plane[0], generator=generator).to(device, dtype)
        tensors.append(values > -0.8 if plane[1] == "mask" else values)
    return tensors


def both_passes(function, tensors, dtype=None, **options):
    tensors = [
        x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x
        for x in tensors
    ]
    out = function(*tensors, **options)
    dout = torch.arange(out.numel()).remainder(7).sub(3).view(out.shape).to(out)
    return [out, *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], dout)]


def assert_like_pytorch(function, tensors, **options):
    got = both_passes(function, tensors, **options)
    with sdpa_kernel(SDPBackend.MATH):
        exact = both_passes(SDPA, tensors, torch.float64, **options)
        plain = both_passes(SDPA, tensors, **options)
    for ours, want, theirs in zip(got, exact, plain, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if want.numel() > 0:
            unit = unit_of_rounding(want.abs().max().item(), ours.dtype)
            tolerance = ERROR_FACTORS["dq"] * (theirs - want).abs().max() + unit
            assert (ours - want).abs().max() <= tolerance


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ON_GPU else pytest.mark.cpu_only) for x in CALLS]
)
def test_results_are_pytorch_s(device, name):
    shapes, plane, options = CALLS[name]
    tensors = make_inputs(shapes, plane, torch.bfloat16, device)
    assert_like_pytorch(foveate.scaled_dot_product_attention, tensors, **options)


def test_the_signature_is_pytorch_s():
    stated = re.search(r"scaled_dot_product_attention\((.*?)\) ->", SDPA.__doc__, re.DOTALL)[1]
    parameters = inspect.signature(foveate.scaled_dot_product_attention).parameters.values()
    ours = [p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters]
    assert ours == stated.replace(",", " ").split()


@pytest.mark.parametrize("rule", [causal_upper_left, causal_lower_right])
def test_pytorch_s_causal_rules(rule):
    tensors = make_inputs(PLAIN)
    got = foveate.scaled_dot_product_attention(*tensors, rule(9, 12))
    torch.testing.assert_close(got, SDPA(*tensors, rule(9, 12)._materialize()))


def test_a_mask_and_causality_both_apply():
    *tensors, mask = make_inputs(PLAIN, ((9, 12), "mask"))
    got = foveate.scaled_dot_product_attention(*tensors, mask, is_causal=True)
    torch.testing.assert_close(got, SDPA(*tensors, mask.tril()))


def test_dropout_is_attention_s():
    tensors = make_inputs(PLAIN)
    torch.manual_seed(3)
    got = foveate.scaled_dot_product_attention(*tensors, None, 0.5)
    torch.manual_seed(3)
    want = foveate.attention(*(x.transpose(1, 2) for x in tensors), dropout=0.5)
    assert torch.equal(got, want.transpose(1, 2))


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        (((2, 4, 9), (2, 2, 9), (2, 2, 9)), {}, ValueError, "2 heads; .* enable_gqa=True"),
        (((2, 4, 9), (3, 4, 9), (3, 4, 9)), {}, ValueError, "batch axes that broadcast"),
        (((), (), ()), {}, ValueError, r"query has shape \(64,\)"),
        (PLAIN, {"attn_mask": torch.ones(2, 9, 12)}, ValueError, r"attn_mask has shape \(2, 9"),
        (PLAIN, {"attn_mask": [True]}, TypeError, "attn_mask has type list"),
        (PLAIN, {"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        (PLAIN, {"attn_mask": causal_upper_left(9, 12), "is_causal": True}, ValueError, "already"),
    ],
)
def test_bad_arguments_are_named(shapes, options, error, message):
    with pytest.raises(error, match=message):
        foveate.scaled_dot_product_attention(*make_inputs(shapes), **options)


@pytest.fixture
def provided(device):
    """Activates the provider, and gives the summaries of the plans that then run."""
    assert registry.current_flash_attention_impl() is None
    registry.activate_flash_attention_impl("foveate")
    with _launch.forced(poison=math.nan) as summaries:
        yield summaries
    registry.restore_flash_attention_impl()


def test_pytorch_s_flash_kernel_becomes_foveate(device, provided):
    def flash(*tensors, **options):
        if device == "cpu":  # where SDPA has other ops
            return FLASH(*tensors, is_causal=True)[0]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return SDPA(*tensors, **options)

    shapes, _, options = CALLS["grouped"]
    assert_like_pytorch(flash, make_inputs(shapes, None, torch.bfloat16, device), **options)
    assert len(provided) == 2


def test_varlen_attn_becomes_foveate(device, provided):
    case = packed((40, 3, 70), (40, 9, 75), kv_heads=4, window=(20, 0))
    inputs = case.inputs(device)
    leaves = [x.requires_grad_() for x in (inputs.q.clone(), inputs.k.clone(), inputs.v.clone())]
    out = varlen_attn(*leaves, *inputs.indices.values(), 70, 75, window_size=case.window)
    gradients = torch.autograd.grad(out, leaves, inputs.dout)
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True))
    expect(case, inputs).assert_met_by(results)
    assert len(provided) == 2


@pytest.mark.cpu_only
def test_the_provider_keeps_dropout_s_state_and_pytorch_s_strides(provided):
    case = dense(2, 9, 12, causal=True, dropout=0.25)
    inputs = case.inputs()
    leaves = [
        x.transpose(1, 2).contiguous().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)
    ]
    out, lse, *_, state, _, _ = FLASH(*leaves, 0.25, True)
    results = (out, *torch.autograd.grad(out, leaves, inputs.dout.transpose(1, 2)))
    assert all(x.is_contiguous() for x in results)
    inputs.dropout_state = state.view(torch.int64)
    named = zip(("out", "dq", "dk", "dv"), results, strict=True)
    expect(case, inputs).assert_met_by({"lse": lse} | {x: y.transpose(1, 2) for x, y in named})


@pytest.mark.cpu_only
def test_the_provider_refuses_what_its_backward_pass_would_miss(provided):
    q = torch.randn(1, 4, 2, 8, requires_grad=True)
    arguments = (q, q, q, None, None, 4, 4, 0.0, False)
    with pytest.raises(ValueError, match="takes no seqused_k or alibi_slopes"):
        torch.ops.aten._flash_attention_forward(*arguments, False, alibi_slopes=torch.ones(2))
    with pytest.raises(NotImplementedError, match="return_debug_mask"):
        torch.ops.aten._flash_attention_forward(*arguments, True)


def test_restoring_removes_the_provider():
    registry.activate_flash_attention_impl("foveate")
    registry.restore_flash_attention_impl()
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        FLASH(*make_inputs(PLAIN))

"""Flash Dynamic Mask Attention's functions, against the oracle."""

import inspect
import math

import pytest
import torch

from cases import dense
from foveate import flash_dma
from harness import expect
from top_keys import Selection

CASE = dense(2, 20, 15, causal=True, dim=16, scale=0.3, softcap=2.0, weights=True)


@pytest.fixture
def inputs():
    """Their first five queries see no key."""
    inputs = Selection(CASE, 4).inputs("cpu")
    inputs.rules["bias"] = inputs.rules["bias"].to(CASE.dtype)
    return inputs


def fwd(inputs, **options):
    mask = inputs.rules["mask"]
    planes = (inputs.rules["bias"].expand(mask.shape), mask.to(CASE.dtype))
    options = {"softmax_scale": CASE.scale, "is_causal": True, "softcap": CASE.softcap} | options
    return flash_dma.fwd(inputs.q, inputs.k, inputs.v, *planes, **options)


def as_ours(out, lse, weights):
    assert lse[..., :5].eq(math.inf).all()
    return {"out": out, "lse": lse.masked_fill(lse == math.inf, -math.inf), "weights": weights}


def test_signatures():
    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)

    assert signature(flash_dma.fwd) == (
        "q, k, v, zoh, active_mask, out=None, p_dropout=0.0, softmax_scale=None, is_causal=False, "
        "keep_window_size=2048, softcap=0.0, return_softmax=False, gen=None"
    )
    assert signature(flash_dma.flash_dmattn_func) == (
        "query, key, value, attn_mask=None, attn_bias=None, softmax_scale=None, is_causal=None, "
        "softcap=None, deterministic=None, return_attn_probs=None"
    )


@pytest.mark.parametrize("window", [14, 15])
def test_fwd_masks_only_past_the_window(inputs, window):
    given = torch.empty_like(inputs.q)
    out, lse, weights, _ = fwd(inputs, out=given, keep_window_size=window, return_softmax=True)
    assert out is given
    if window == 15:
        del inputs.rules["mask"]
    expect(CASE, inputs).assert_met_by(as_ours(out, lse, weights))


def test_fwd_gives_no_weights_unless_asked(inputs):
    assert fwd(inputs)[2].numel() == 0


def test_fwd_drops_by_the_state_that_it_returns(inputs):
    options = {"keep_window_size": 4, "p_dropout": 0.3, "return_softmax": True}
    *results, state = fwd(inputs, **options, gen=torch.Generator().manual_seed(1))
    assert torch.equal(state, fwd(inputs, **options, gen=torch.Generator().manual_seed(1))[3])
    inputs.dropout_state = state
    expect(CASE.but(dropout=0.3), inputs).assert_met_by(as_ours(*results))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"out": torch.empty(2, 20, 4, 16)}, TypeError, "out has dtype"),
        ({"out": torch.empty(2, 2, 20, 4, 16).bfloat16()}, ValueError, "out has shape"),
        ({"p_dropout": 1.0}, ValueError, "p_dropout is 1"),
        ({"keep_window_size": None}, TypeError, "keep_window_size"),
    ],
)
def test_fwd_refuses_bad_arguments(inputs, options, error, message):
    with pytest.raises(error, match=message):
        fwd(inputs, **options)


def test_flash_dmattn_func_in_both_passes(inputs):
    leaves = [x.requires_grad_() for x in (inputs.q, inputs.k, inputs.v, inputs.rules["bias"])]
    arguments = (*leaves[:3], inputs.rules["mask"], leaves[3], CASE.scale, True, CASE.softcap)
    results = flash_dma.flash_dmattn_func(*arguments, return_attn_probs=True)
    out = flash_dma.flash_dmattn_func(*arguments)
    assert torch.equal(out, results[0])
    gradients = torch.autograd.grad(out, leaves, inputs.dout)
    named = dict(zip(("dq", "dk", "dv", "dbias"), gradients, strict=True))
    expect(CASE, inputs).assert_met_by(as_ours(*results) | named)

"""Many sequences that each fit one tile, as in windows and frames, have kernels of their own."""

import math

import pytest
import torch

import foveate
from cases import dense
from foveate._call import _launch
from harness import assert_all, assert_same_bits, check, expect, multiprocessors_of, quick_if, run
from planes import Plane

CASES = {
    "windows": (49, 49, {"dim": 32, "bias": Plane("1hqk")}),
    "frames": (24, 24, {"causal": True, "dtype": torch.float16}),
    "whole tiles": (64, 64, {"dim": 128, "sinks": True, "lse_gradient": True}),
    "one key": (32, 1, {"dim": 72, "dim_v": 40}),
    "blind queries": (60, 17, {"causal": True, "alibi": "bh", "softcap": 2.0}),
    "more keys": (5, 33, {"window": (9, 3), "dropout": 0.3}),
    "masked": (40, 40, {"mask": Plane("b1qk", "documents"), "bias": Plane("bhqk", fp32=True)}),
    "a bias by key": (20, 30, {"bias": Plane("111k"), "weights": True, "max_scores": True}),
    "a bias by query": (37, 50, {"bias": Plane("1hq1"), "mask": Plane("bhqk")}),
}


def many(device, len_q, len_k, **fields):
    return dense(2 * multiprocessors_of(device) + 5, len_q, len_k, heads=2, kv_heads=2, **fields)


def run_as_short(case, inputs, **options):
    with _launch.forced(poison=math.nan) as plans:
        results = run(case, inputs, **options)
    if "gfx" in plans[-1]:
        pytest.skip("AMD's chips take their usual kernels")
    assert "short" in plans[-1]
    return results


@pytest.mark.parametrize("name", [pytest.param(x, marks=quick_if(x == "windows")) for x in CASES])
def test_short_sequences_are_right_and_repeat(gpu, name):
    len_q, len_k, fields = CASES[name]
    case = many(gpu, len_q, len_k, **fields)
    inputs = case.inputs(gpu)
    results = run_as_short(case, inputs)
    expect(case, inputs).assert_met_by(results)
    assert_same_bits(run_as_short(case, inputs, deterministic=True), results, "in a second run")


def test_nan_stays_in_its_own_short_sequence(gpu):
    case = many(gpu, 20, 20)
    inputs = case.inputs(gpu)
    clean = run_as_short(case, inputs)
    for tensor in (inputs.q, inputs.k, inputs.v, inputs.dout):
        tensor[::2] = math.nan
    results = run_as_short(case, inputs)
    assert all(x[::2].isnan().all() for x in results.values())
    others, expected = ({name: x[1::2] for name, x in y.items()} for y in (results, clean))
    assert_same_bits(others, expected, "beside NaN")


@pytest.mark.parametrize("size", [1e3, 1e9])
@pytest.mark.parametrize("options", [{}, {"splits": 2}, {"return_weights": True}], ids=str)
def test_a_short_backward_pass_suits_any_forward_at_huge_scores(gpu, options, size):
    """The options send forward to other kernels. With a dO of 1, dV counts the rows."""
    inputs = many(gpu, 40, 50, dtype=torch.bfloat16).inputs(gpu)
    v = torch.zeros_like(inputs.v, requires_grad=True)
    with _launch.forced():
        q, k = inputs.q * size, inputs.k * size
        foveate.attention(q, k, v, return_lse=True, **options)[0].sum().backward()
    assert_all((v.grad.double().sum(1) / 40 - 1).abs() <= 2**-7, "weights that sum to 1")


def test_a_short_forward_pass_suits_the_usual_backward(gpu):
    """With softcap, a bias's gradient isn't that of the scores, and needs a kernel of its own."""
    case = many(gpu, 30, 30, softcap=3.0, bias=Plane("1hqk"))
    with _launch.forced(poison=math.nan):
        check(case, gpu)

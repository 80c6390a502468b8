"""The gradient of a small bias that many sequences share, which a GPU sums in parts."""

import math

import pytest
import torch

from cases import dense, packed
from foveate._call import _launch
from harness import GPU_BACKEND, assert_same_bits, expect, quick_if, run
from planes import Plane

# One tile of the bias, so that even the emulator's three multiprocessors would idle.
WINDOWS = dense(23, 40, 40, heads=2, kv_heads=1, dim=32, bias=Plane("11qk"))
SPANS = (30, 0, 7, 40, 12, 33, 1, 40) * 3
CASES = {
    "windows": WINDOWS,
    "by key": WINDOWS.but(bias=Plane("111k"), causal=True),
    "packed": packed(SPANS, SPANS, heads=2, kv_heads=2, dim=32, bias=Plane("11qk")),
}


def run_in_parts(case, inputs):
    with _launch.forced(backend=GPU_BACKEND, poison=math.nan) as plans:
        results = run(case, inputs)
    assert "dbias in" in plans[-1]
    return results


@pytest.mark.parametrize(
    "case", [pytest.param(x, id=name, marks=quick_if(x is WINDOWS)) for name, x in CASES.items()]
)
def test_a_shared_bias_s_gradient_is_right_and_repeats(gpu, case):
    inputs = case.inputs(gpu)
    results = run_in_parts(case, inputs)
    expect(case, inputs).assert_met_by(results)
    assert_same_bits({"dbias": run_in_parts(case, inputs)["dbias"]}, results, "in a second run")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_bias_for_each_kv_head_in_either_dtype(gpu, dtype):
    """On the emulator its two tiles make parts too."""
    case = dense(47, 24, 24, heads=4, kv_heads=2, dim=32, dtype=torch.float16, bias=Plane("1gqk"))
    inputs = case.inputs(gpu)
    inputs.rules["bias"] = inputs.rules["bias"].to(dtype)
    expect(case, inputs).assert_met_by(run_in_parts(case, inputs))

"""Hopper's backward above dim 256, where two CTAs share out the columns."""

import math

import pytest
import torch

import flex_oracle
import flex_variants
from cases import EVERYTHING, dense, packed
from foveate._call import _launch
from harness import GPU_BACKEND, assert_same_bits, check, run
from planes import Plane

WIDE = {"heads": 2, "kv_heads": 1, "dim": 512}


@pytest.mark.quick
@pytest.mark.sanitizer
def test_a_wide_backward_pass_is_right_and_repeats(gpu):
    case = dense(1, 150, 170, causal=True, lse_gradient=True, **WIDE)
    inputs = case.inputs(gpu)
    assert_same_bits(check(case, gpu, inputs), run(case, inputs), "a second run")


@pytest.mark.parametrize(
    "case",
    [
        dense(2, 300, 260, window=(70, 10), used_q=(300, 0), used_k=(201, 260), **WIDE),
        dense(1, 200, 1, **WIDE),
        packed((130, 0, 70), (90, 5, 200), used_k=(71, 5, 200), margins=(1, 2), **WIDE),
    ],
    ids=["padded", "one-key", "packed"],
)
def test_wide_batches(gpu, case):
    check(case, gpu)


# The second CTA has a part of its panels, a part of a panel, or nothing.
@pytest.mark.parametrize(("dim", "dim_v"), [(320, 320), (259, 387), (512, 64), (24, 384)])
def test_uneven_halves(gpu, dim, dim_v):
    case = dense(1, 140, 110, causal=True, dtype=torch.float16, **WIDE)
    check(case.but(dim=dim, dim_v=dim_v), gpu)


@pytest.mark.parametrize(
    "rules",
    [{"softcap": 3.0}, {"mask": Plane("b1qk"), "causal": True}, EVERYTHING],
    ids=["softcap", "mask", "everything"],
)
def test_wide_rules(gpu, rules):
    check(dense(2, 140, 150, **WIDE).but(**rules), gpu)


@pytest.mark.parametrize(
    ("variant", "family"),
    [(flex_variants.neighbourhood, GPU_BACKEND), (flex_variants.relative_table, "portable")],
    ids=["mask", "learned"],
)
def test_wide_functions(gpu, variant, family):
    with _launch.forced(poison=math.nan) as plans:
        flex_oracle.check(flex_oracle.Case(variant, len_q=150, len_k=150, dim=512), gpu)
    assert plans[-1].startswith(f"{family} backward")

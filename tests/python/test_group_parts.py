"""Hopper's backward with few tiles of keys, where several items share a KV head's query group."""

import math

import pytest
import torch

from cases import EVERYTHING, dense, packed
from foveate._call import _launch
from harness import assert_all, assert_same_bits, expect, multiprocessors_of, run

# These are split on the emulator's three multiprocessors too.
GROUP = {"heads": 7, "kv_heads": 1}
FEW_KEYS = dense(1, 600, 100, **GROUP)
# Enough keys to fuse make four tiles, which is just over a wave of three.
FUSED = dense(1, 500, 400, heads=6, kv_heads=1)
PACKED = packed((700, 90), (90, 30), used_k=(71, 30), margins=(1, 2), **GROUP)


def run_split(case, inputs, schedule="auto", poison=math.nan, fused=False, **options):
    with _launch.forced(backend="hopper", schedule=schedule, poison=poison) as plans:
        results = run(case, inputs, **options)
    assert "groups in" in plans[-1]
    assert ("fused" in plans[-1]) == fused
    return results


def check_split(case, device, **options):
    inputs = case.inputs(device)
    results = run_split(case, inputs, **options)
    expect(case, inputs).assert_met_by(results)
    return results


@pytest.mark.quick
@pytest.mark.sanitizer
@pytest.mark.parametrize("case", [FEW_KEYS, PACKED, FUSED], ids=["dense", "packed", "fused"])
def test_group_parts_briefly(gpu, case):
    check_split(case, gpu, fused=case is FUSED)


@pytest.mark.parametrize(
    "case",
    [
        FEW_KEYS.but(dim=128, dtype=torch.float16),
        FEW_KEYS.but(dim=59, dim_v=24),
        dense(1, 400, 50, dim=256, **GROUP),
        FEW_KEYS.but(**EVERYTHING),
        dense(2, 600, 100, heads=12, kv_heads=1, used_q=(600, 0), used_k=(77, 100)),
    ],
    ids=["dim-128", "odd-dims", "paired", "every-rule", "padded"],
)
def test_group_parts_with_sums_of_their_own(gpu, case):
    check_split(case, gpu)


@pytest.mark.parametrize(
    "case",
    [
        dense(1, 400, 890, dim=128, heads=12, kv_heads=1),
        dense(1, 300, 512, dim=88, dropout=0.2, heads=6, kv_heads=1),
    ],
    ids=["dim-128", "dropout"],
)
def test_group_parts_that_share_their_sums(gpu, case):
    check_split(case, gpu, fused=True)


@pytest.mark.parametrize(
    "case",
    [
        dense(1, 900, 900, causal=True, lse_gradient=True, **GROUP),
        dense(2, 250, 900, dim=128, causal=True, heads=12, kv_heads=2, used_k=(900, 333)),
        packed((450, 150), (380, 20), used_k=(371, 20), margins=(1, 2), **GROUP),
    ],
    ids=["causal", "padded", "packed"],
)
def test_group_parts_of_uneven_tiles_that_share_their_sums(gpu, case):
    if multiprocessors_of(gpu) < 64:
        pytest.skip("enough keys to fuse keep so few multiprocessors busy without a split")
    check_split(case, gpu, fused=True)


@pytest.mark.parametrize(("dim", "dim_v"), [(512, 512), (259, 40)])
def test_group_parts_of_halved_columns(gpu, dim, dim_v):
    if multiprocessors_of(gpu) < 64:
        pytest.skip("one cluster keeps so few multiprocessors busy without a split")
    check_split(dense(1, 900, 70, dim=dim, dim_v=dim_v, **GROUP), gpu)


def test_group_parts_give_the_same_bits_in_any_order(gpu):
    case = dense(1, 900, 60, heads=12, kv_heads=2)
    want = check_split(case, gpu, deterministic=True)
    for schedule in ("single_tile", "static_persistent", "dynamic_persistent"):
        got = run_split(case, case.inputs(gpu), schedule, deterministic=True)
        assert_same_bits(got, want, schedule)


def test_group_parts_of_a_faulty_sequence_are_nan(gpu):
    inputs = PACKED.inputs(gpu)
    inputs.indices["seqlens_k"][0] = 91
    results = run_split(PACKED, inputs, poison=7.0)
    for name in ("dk", "dv"):
        assert_all(results[name][1:91].isnan(), f"NaN in the sequence's {name}")
        assert_all(results[name][91:].isfinite(), f"no NaN in the rest of {name}")

"""Hopper's forward kernel with three groups, which small problems get only by `batch_invariant`."""

import math

import pytest
import torch

from cases import dense, packed
from foveate import _launch
from harness import expect, run

RAGGED = packed((400, 0, 70, 193), (450, 5, 33, 193), used_q=(385, 0, 70, 193), margins=(2, 3))


def check_tall(case, device):
    inputs = case.inputs("cpu")
    with _launch.forced(backend="hopper", poison=math.nan) as plans:
        results = run(case, inputs.to(device), batch_invariant=True)
    assert "192x" in plans[0]
    expect(case, inputs).assert_met_by(results)


@pytest.mark.sanitizer
def test_tall_tiles_briefly(gpu):
    check_tall(RAGGED.but(dim=128, causal=True, heads=2, kv_heads=1), gpu)


@pytest.mark.parametrize(
    "changes",
    [
        {"window": (70, 3), "sinks": True},
        {"dim": 75, "chunk": 100},
        {"dim_v": 64, "dtype": torch.float16},
        {"causal": True, "scale": -0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("case", [dense(2, 450, 300), RAGGED], ids=["dense", "packed"])
def test_tall_tiles_with_other_dims_and_bands(gpu, case, changes):
    check_tall(case.but(dim=128).but(**changes), gpu)

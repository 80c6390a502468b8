"""The tiles that Hopper's forward kernel takes only for some lengths: tall ones and small ones."""

import math

import pytest
import torch

from cases import dense, packed
from foveate import _launch
from harness import expect, run

RAGGED = packed((400, 0, 70, 193), (450, 5, 33, 193), used_q=(385, 0, 70, 193), margins=(2, 3))
BANDS = [
    {"window": (70, 3), "sinks": True},
    {"chunk": 100},
    {"causal": True, "scale": -0.1, "dtype": torch.float16},
]


def check_tiles(case, device, tiles):
    inputs = case.inputs("cpu")
    with _launch.forced(backend="hopper", poison=math.nan) as plans:
        results = run(case, inputs.to(device))
    assert f"({tiles}," in plans[0]
    expect(case, inputs).assert_met_by(results)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dim", "kv_heads", "tiles"), [(64, 1, "192x128"), (128, 1, "64x64"), (128, 2, "128x64")]
)
def test_each_tile_briefly(gpu, dim, kv_heads, tiles):
    check_tiles(RAGGED.but(dim=dim, causal=True, heads=2, kv_heads=kv_heads), gpu, tiles)


@pytest.mark.parametrize("changes", BANDS, ids=str)
@pytest.mark.parametrize("case", [dense(2, 530, 700), RAGGED], ids=["dense", "packed"])
def test_tall_tiles_with_each_band(gpu, case, changes):
    check_tiles(case.but(dim=59, **changes), gpu, "192x128")


@pytest.mark.parametrize("changes", [*BANDS, {"alibi": "bh", "softcap": 2.0}], ids=str)
def test_small_tiles_take_two_heads_of_a_group(gpu, changes):
    check_tiles(RAGGED.but(dim=75, dim_v=128, heads=8, kv_heads=2, **changes), gpu, "64x64")

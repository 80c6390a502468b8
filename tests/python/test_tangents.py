"""The tangent pass, which is attention's derivative in forward mode."""

import pytest
import torch

from cases import EVERYTHING, dense, packed
from harness import check, expect, quick_if, run
from planes import Plane

PLAIN = dense(2, 150, 300, tangents=True)
CASES = {
    "plain": PLAIN,
    "rows without keys": dense(1, 200, 130, dim=128, causal=True, tangents=True),
    "sinks": packed((70, 0, 90), (300, 5, 0), margins=(1, 2), sinks=True, tangents=True),
    "padded": PLAIN.but(used_q=(150, 31), used_k=(0, 211), window=(40, 9)),
    "odd dims": PLAIN.but(dim=59, dim_v=24, dtype=torch.float16, scale=-0.2),
    "one query": dense(2, 1, 1500, tangents=True),
    "every rule": dense(2, 70, 130, tangents=True, **EVERYTHING | {"weights": False}),
    "bias by key": PLAIN.but(bias=Plane("b11k"), causal=True),
    "float32": dense(1, 70, 90, dtype=torch.float32, softcap=2.0, tangents=True),
    "wide": dense(1, 40, 90, dim=256, heads=2, kv_heads=1, tangents=True),
}
BRIEF = ("plain", "every rule")


@pytest.mark.parametrize(
    "case", [pytest.param(x, id=name, marks=quick_if(name in BRIEF)) for name, x in CASES.items()]
)
def test_the_tangents_are_right(planned, case):
    check(case, planned)


@pytest.mark.parametrize("kind", ["mean", "dominant key", "common move", "huge scores"])
def test_tangents_whose_terms_nearly_cancel(backend, kind):
    case = PLAIN.but(dtype=torch.bfloat16) if kind == "huge scores" else PLAIN  # too large for fp16
    inputs = case.inputs(backend)
    if kind in ("mean", "common move"):
        inputs.v += 30
    if kind == "common move":  # which changes every score of a row alike, and so no weight
        inputs.tangents["k"] += 2
    if kind == "dominant key":
        inputs.q[..., 0], inputs.k[:, 77, :, 0] = 8, 10
    if kind == "huge scores":
        inputs.q[..., 0], inputs.k[..., 0] = 512, 1024
    check(case, backend, inputs)


@pytest.mark.parametrize("sinks", [False, pytest.param(True, marks=pytest.mark.quick)])
def test_a_common_move_in_float32(planned, sinks):
    case = dense(1, 40, 2500, heads=1, kv_heads=1, dtype=torch.float32, sinks=sinks, tangents=True)
    inputs = case.inputs(planned)
    inputs.v += 10
    inputs.tangents["k"] += 8
    inputs.tangents.pop("sinks", None)
    results = run(case, inputs)
    expect(case, inputs).assert_met_by({name: results[name] for name in ("tout", "tlse")})


def test_the_error_of_a_long_row_is_that_of_a_shorter_one(backend):
    """Tensor cores truncate as they add, and here the sums that cancel are large."""

    def error(keys):
        case = dense(1, 8, keys, heads=1, kv_heads=1, dtype=torch.float16, tangents=True)
        inputs = case.inputs(backend)
        inputs.v += 30
        inputs.tangents["k"] += 2
        return (run(case, inputs)["tout"] - expect(case, inputs).exact["tout"]).abs().max()

    assert error(1 << 15) < 2 * error(1 << 12) + 1e-3

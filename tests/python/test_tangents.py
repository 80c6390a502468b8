"""The tangent pass, which is attention's derivative in forward mode."""

import pytest
import torch

from cases import EVERYTHING, dense, packed
from harness import check, quick_if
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
    inputs = PLAIN.inputs(backend)
    if kind in ("mean", "common move"):
        inputs.v += 30
    if kind == "common move":  # which changes every score of a row alike, and so no weight
        inputs.tangents["k"] += 2
    if kind == "dominant key":
        inputs.q[..., 0], inputs.k[:, 77, :, 0] = 8, 10
    if kind == "huge scores":
        inputs.q[..., 0], inputs.k[..., 0] = 512, 1024
    check(PLAIN, backend, inputs)

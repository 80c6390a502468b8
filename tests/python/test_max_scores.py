"""`return_max_scores`: each row's largest logit."""

import math

import pytest
import torch

import foveate
import oracle
from cases import EVERYTHING, dense, packed
from harness import check, quick_if

PLAIN = dense(2, 150, 700, max_scores=True)
CASES = {
    "plain": PLAIN,
    "rows without keys": dense(1, 200, 130, dim=128, causal=True, sinks=True, max_scores=True),
    "packed": packed((70, 0, 90), (300, 5, 0), margins=(1, 2), softcap=3.0, max_scores=True),
    "negative scale": PLAIN.but(scale=-0.2, window=(40, 9), used_q=(150, 31)),
    "decoding": dense(2, 1, 3000, max_scores=True),
    "split": PLAIN.but(splits=3),
    "every rule": dense(2, 70, 90, max_scores=True, **EVERYTHING),
    "float32": dense(1, 70, 90, dtype=torch.float32, max_scores=True),
}


@pytest.mark.parametrize(
    "case", [pytest.param(x, id=name, marks=quick_if(x is PLAIN)) for name, x in CASES.items()]
)
def test_the_largest_scores_have_the_precision_of_fp32(planned, case):
    inputs = case.inputs(planned)
    got = check(case, planned, inputs)["max_scores"]
    exact = oracle.evaluate(case, inputs, torch.float64)["max_scores"]
    # A GPU's tanh is approximate.
    most = 2e-3 * case.softcap if case.softcap else 2e-5
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=most)


@pytest.mark.parametrize("spread", [0.01, 30.0, 3e4])
@pytest.mark.parametrize("peak", [0, 333, 699])
def test_a_peak_is_found_in_any_block_and_at_any_size(backend, peak, spread):
    inputs = PLAIN.inputs(backend)
    inputs.q[..., 0], inputs.k[..., 0] = 4, 0
    inputs.k[:, peak, :, 0] = 7  # too little to move a lazy top, unless the scale is large
    case = PLAIN.but(scale=spread / 8)
    _, got = foveate.attention(
        inputs.q, inputs.k, inputs.v, scale=case.scale, return_max_scores=True
    )
    exact = oracle.evaluate(case, inputs, torch.float64)["max_scores"]
    torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=1e-6)


def test_a_nan_shows_in_the_rows_that_see_it(backend):
    inputs = PLAIN.inputs(backend)
    inputs.k[1, 600, 0] = math.nan
    _, got = foveate.attention(inputs.q, inputs.k, inputs.v, causal=True, return_max_scores=True)
    assert got[1, :2, 50:].isnan().all()
    assert got[0].isfinite().all() and got[1, 2:].isfinite().all()


def test_the_largest_scores_of_fp8_inputs(backend):
    q, k = (x.to(torch.float8_e4m3fn) for x in (PLAIN.inputs(backend).q, PLAIN.inputs(backend).k))
    _, got = foveate.attention(q, k, k, q_scale=0.5, k_scale=3.0, return_max_scores=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double().repeat_interleave(2, 2))
    # Hopper's FP8 products keep about 13 bits.
    torch.testing.assert_close(got.double(), scores.amax(-1) * 1.5 / 8, rtol=2e-3, atol=0)

"""The sparse kernels as other chips run them, each in a process of its own."""

import pytest

from test_amd import run_on

PROGRAM = """
import emulator

import math
from foveate._call import _launch
import test_sparse as attention
import test_top_keys as indexer

with _launch.forced(poison=math.nan) as plans:
    attention.check(attention.LISTS["packed"].but(mass=True), "cpu:0")
    attention.check(attention.SHAPES["latent"].but(heads=20, keep=40), "cpu:0")
    indexer.test_the_best_entries_are_listed("cpu:0", indexer.SELECTIONS["packed"])
    indexer.test_the_gradient_of_the_scores("cpu:0", "usual")
assert all(plan.endswith("for {chip})") for plan in plans), plans
"""


@pytest.mark.parametrize("chip", [pytest.param("gfx90a", marks=pytest.mark.quick), "gfx942"])
def test_sparse_attention_on_an_amd_gpu(chip):
    run_on(chip, PROGRAM.format(chip=chip), FOVEATE_EMULATOR_SANITIZE="1")

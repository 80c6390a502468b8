"""A plan's blocks finish however few of them run at once, as on a green context's stream."""

import pytest

from cache_oracle import check_call
from caches import decode
from cases import dense
from harness import GPU_BACKEND, check
from test_latent_kernel import PAIRED, latent
from test_latent_kernel import check as check_latent
from test_relay import check_relayed

pytestmark = pytest.mark.quick


@pytest.fixture(params=["1", "2"])
def crowded(request, gpu, monkeypatch):
    monkeypatch.setenv("FOVEATE_EMULATOR_RESIDENT", request.param)
    return gpu


@pytest.mark.skipif(GPU_BACKEND != "hopper", reason="only Hopper's kernels relay")
def test_tiles_that_wait_for_others(crowded):
    check_relayed(dense(1, 75, 500, dim=64, heads=2, kv_heads=1, lse_gradient=True), crowded)


@pytest.mark.skipif(GPU_BACKEND != "hopper", reason="the latent kernel is Hopper's")
def test_latent_pairs(crowded):
    case = latent(decode((70, 9, 131), heads=128, page_size=64))
    check_latent(case, crowded, kernel=PAIRED, schedule="single_tile")


def test_both_passes_and_a_cache(crowded):
    check(dense(2, 300, 300, causal=True), crowded)
    check_call(decode((70, 900, 131), append=True, page_size=16), crowded)

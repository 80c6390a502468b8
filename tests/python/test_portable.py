"""The portable kernels: what only they serve, and other chips' code. See also `make test-portable`.

The oracle stays on the CPU.
"""

import math

import pytest
import torch

import fp8_oracle
from cache_oracle import check_call
from caches import decode, mixed
from cases import EVERYTHING, dense, packed
from foveate import _native
from foveate._call import _launch
from harness import expect, run
from planes import Plane
from top_keys import Selection

SMALL = {"heads": 2, "kv_heads": 1}
RAGGED = packed((131, 0, 9), (70, 4, 150), used_k=(70, 4, 97), margins=(2, 3), **SMALL)
# The target and shared memory of chips whose PTX any later one runs.
T4 = ("compute_75", 64 * 1024)
RTX_3090 = ("compute_86", 99 * 1024)


def meets_the_oracle(case, device):
    expect(case, case.inputs("cpu")).assert_met_by(run(case, case.inputs(device)))


@pytest.fixture
def portable(gpu, monkeypatch):
    """The plans' summaries, for the GPU's own chip. The `gpu` fixture gives the device."""
    for name in ("FOVEATE_TARGET", "FOVEATE_SHARED_LIMIT"):
        monkeypatch.delenv(name, raising=False)
    _native.clear_plans()
    with _launch.forced(backend="portable", poison=math.nan) as summaries:
        yield summaries
    _native.clear_plans()


@pytest.fixture
def pretend(monkeypatch):
    def to_be(target, shared_bytes):
        monkeypatch.setenv("FOVEATE_TARGET", target)
        monkeypatch.setenv("FOVEATE_SHARED_LIMIT", str(shared_bytes))
        _native.clear_plans()

    return to_be


@pytest.mark.quick
def test_what_hopper_lacks_goes_to_the_portable_kernels(gpu):
    case = dense(1, 140, 200, dim=59, causal=True, dtype=torch.float32, lse_gradient=True, **SMALL)
    with _launch.forced(poison=math.nan) as summaries:
        meets_the_oracle(case, gpu)
    assert summaries[-1].startswith("portable backward")


@pytest.mark.quick
def test_portable_kernels_with_every_rule(gpu, portable, pretend):
    pretend(*RTX_3090)
    meets_the_oracle(RAGGED.but(summarized=True, **EVERYTHING), gpu)
    assert all("compute_86" in summary for summary in portable)


@pytest.mark.quick
def test_portable_kernels_with_their_narrowest_blocks(gpu, portable, pretend):
    pretend(*RTX_3090)
    meets_the_oracle(dense(1, 40, 50, dim=256, **SMALL), gpu)
    assert "x16" in portable[-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_q_rope_where_no_tile_of_queries_fits_in_shared_memory(gpu, portable, pretend, dtype):
    pretend("compute_75", 16 * 576 * dtype.itemsize + 4096)
    latent = {"dim": 576, "dim_v": 512, "latent": True, "rope_dim": 64}
    check_call(decode((40,), len_q=2, dtype=dtype, **latent, **SMALL), gpu)


@pytest.mark.quick
def test_portable_kernels_without_asynchronous_copies(gpu, portable, pretend):
    pretend(*T4)
    meets_the_oracle(RAGGED.but(dim=128, causal=True, dtype=torch.float16), gpu)
    assert all("compute_75" in summary for summary in portable)


@pytest.mark.parametrize(
    "case",
    [
        decode((700, 13, 1), page_size=16, freed=True, window=(299, 0), append=True, fp8="bg"),
        pytest.param(
            mixed((140, 1, 0), (270, 131, 5), leftpad=(5, 0, 1), splits=2), marks=pytest.mark.quick
        ),
        pytest.param(
            decode((9000, 300, 2, 2000), len_q=2, page_size=48, append=True, dtype=torch.float32),
            marks=pytest.mark.quick,
        ),
    ],
    ids=["decode", "mixed", "long-float32"],
)
def test_portable_kernels_with_a_cache(gpu, portable, case):
    check_call(case, gpu)
    assert "packed heads" in portable[-1]
    assert ("stream-K" in portable[-1]) == (case.splits is None)


@pytest.mark.parametrize(
    ("chip", "changes"),
    [
        pytest.param(None, {"dim": 128}, marks=pytest.mark.quick),
        (RTX_3090, {"dim": 59, "softcap": 2.0, "mask": Plane("b1qk")}),
    ],
    ids=["own", "rules"],
)
def test_portable_kernels_fuse_when_queries_see_many_keys(gpu, portable, pretend, chip, changes):
    if chip:
        pretend(*chip)
    case = packed((131, 0, 75), (700, 300, 610), used_q=(131, 0, 70), margins=(3, 5), **SMALL)
    meets_the_oracle(case.but(causal=True, lse_gradient=True, **changes), gpu)
    assert "fused" in portable[-1]


def test_portable_kernels_with_fp8_inputs(gpu, portable):
    case = RAGGED.but(dim=80, causal=True, dtype=torch.bfloat16)
    fp8_oracle.check(fp8_oracle.call_of(case, q="bg", k="g", v="bg"), gpu)
    assert "portable forward" in portable[-1]


@pytest.mark.quick
def test_portable_kernels_with_a_dynamic_mask(gpu, portable):
    Selection(dense(1, 270, 300, causal=True, **SMALL), 70, "drifting").check(gpu)
    assert "portable backward" in portable[-1]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("chip", "changes", "error", "message"),
    [
        (
            T4,
            {"dtype": torch.bfloat16},
            NotImplementedError,
            "bfloat16, which compute_75 can't multiply",
        ),
        (T4, {"dim": 512, "dtype": torch.float32}, NotImplementedError, "fits in the 65536 bytes"),
        (("sm_86", 1024), {}, ValueError, "FOVEATE_TARGET is sm_86"),
        (("compute_70", 1024), {}, ValueError, "PTX from compute_75"),
        (("compute_86", "64k"), {}, ValueError, "FOVEATE_SHARED_LIMIT is 64k"),
        (("compute_86", 1 << 20), {}, ValueError, "FOVEATE_SHARED_LIMIT is 1048576"),
    ],
    ids=["bfloat16", "room", "machine-code", "too-old", "no-number", "too-much"],
)
@pytest.mark.usefixtures("portable")
def test_what_a_chip_lacks_is_named(gpu, pretend, chip, changes, error, message):
    pretend(*chip)
    case = dense(1, 20, 20).but(**changes)
    with pytest.raises(error, match=message):
        run(case, case.inputs(gpu))

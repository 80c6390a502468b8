"""Markers, and the fixtures that choose a back end.

Each fixture gives the device to put tensors on. While it is active, results and workspace are
poisoned before every run.

    backend   every back end, and each instruction set of the CPU's
    planned   the same, but a GPU's planner may choose any kernels
    device    the CPU and the GPU, for what doesn't depend on the instruction set
    gpu       the GPU alone
    checking  like `device`, but a GPU too raises on bad index data
"""

import contextlib
import json
import math
import os
import zlib

import pytest
import torch

from foveate import _native
from foveate._call import _launch
from harness import GPU_BACKEND, skipping_other_chips_tests

INSTRUCTION_SETS = ("generic", "avx2", "avx512", "avx512_bf16", "amx")
GPU = pytest.param(GPU_BACKEND, marks=pytest.mark.gpu)
GPU_TIMEOUT_SECONDS = 45
# As in 3/8: this process runs the third eighth of the tests.
SHARD, SHARDS = map(int, os.environ.get("FOVEATE_TEST_SHARD", "1/1").split("/"))


def pytest_configure(config):
    for marker in (
        "gpu: needs a Hopper GPU, or any with FOVEATE_PORTABLE=1; "
        "skips without one, or fails if FOVEATE_REQUIRE_GPU=1",
        "cpu_only: left out on a GPU, where it would compile kernels for little gain",
        "large: takes several GB of memory or address space",
        "quick: `make test` runs these on the emulator, where each pair of dims and dtype costs "
        "three compilations",
        "sanitizer: `make memcheck` runs these: the cache and split files, a few of each kernel",
    ):
        config.addinivalue_line("markers", marker)

    # Tests that compile kernels are neighbours, so handing them out in runs would idle workers.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) * SHARDS
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    return None


def pytest_collection_modifyitems(config, items):
    kept = []
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if any(parameters.get(name) == GPU_BACKEND for name in ("backend", "device", "gpu")):
            refused = GPU_BACKEND == "hopper" and parameters.get("dtype") is torch.float32
            if refused or item.get_closest_marker("cpu_only"):
                continue
            # A faulty kernel hangs inside the driver, where only a second thread can end the test.
            seconds = config.getoption("timeout") or GPU_TIMEOUT_SECONDS
            item.add_marker(pytest.mark.timeout(seconds, method="thread"))
        kept.append(item)
    items[:] = [x for x in kept if zlib.crc32(x.nodeid.encode()) % SHARDS == SHARD - 1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    if torch.cuda.is_available() and (
        GPU_BACKEND == "portable" or torch.cuda.get_device_capability() == (9, 0)
    ):
        return
    if os.environ.get("FOVEATE_REQUIRE_GPU") == "1":
        pytest.fail("FOVEATE_REQUIRE_GPU=1, but PyTorch sees no Hopper GPU", pytrace=False)
    pytest.skip("needs a Hopper GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_other_chips_tests():
        return (yield)


@contextlib.contextmanager
def _instruction_set(name):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FOVEATE_CPU_ISA", name)
            _native.clear_plans()
            if json.loads(_native.system_report())["cpu"]["instruction_set"] != name:
                pytest.skip(f"this CPU lacks {name}")
            yield
    finally:
        _native.clear_plans()


def _use_backend(request):
    name, _, instruction_set = request.param.partition("-")
    with contextlib.ExitStack() as stack:
        if instruction_set:
            stack.enter_context(_instruction_set(instruction_set))
        stack.enter_context(_launch.forced(backend=name, poison=math.nan))
        yield "cpu" if name == "cpu" else "cuda"
    if name != "cpu":
        torch.cuda.synchronize()  # so that a fault is charged to the test that caused it
        if torch.cuda.memory_reserved() > 2 << 30:
            torch.cuda.empty_cache()  # workers share the GPU


@pytest.fixture(params=[*(f"cpu-{name}" for name in INSTRUCTION_SETS), GPU])
def backend(request):
    yield from _use_backend(request)


@pytest.fixture(params=["cpu", GPU])
def device(request):
    yield from _use_backend(request)


@pytest.fixture(params=[GPU])
def gpu(request):
    yield from _use_backend(request)


@pytest.fixture
def planned(backend):
    """Like `backend`, but the planner chooses among a GPU's families of kernels."""
    with _launch.forced(poison=math.nan):
        yield backend


@pytest.fixture
def checking(device, monkeypatch):
    if device != "cpu":
        monkeypatch.setenv("FOVEATE_CHECK", "1")
    _native.clear_plans()
    yield device
    _native.clear_plans()


@pytest.fixture
def kernel_cache(tmp_path, monkeypatch):
    """An empty kernel cache's folder."""
    monkeypatch.setenv("FOVEATE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def graph():
    """An empty CUDA graph, for a test to capture."""
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:  # as under `make memcheck`
        pytest.skip("a capture needs PyTorch's allocator")
    return torch.cuda.CUDAGraph()

"""Gives the conformance suite's fixtures the emulated GPU, in a pytest process of its own."""

import importlib
import math
import os
import zlib
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent

TOO_SLOW = {
    "test_8k_tokens_on_sampled_rows",
    "test_few_or_tiny_tiles[1200-sequences]",
    "test_many_tiles_a_block",
    "test_runs_repeat",
}
BORROWED_MARKERS = ("cpu_only", "gpu", "large", "quick", "sanitizer")
NEED_CUDA_MEMORY = {"test_memory_beyond_the_results"}


def _runs_alone(config):
    paths = (config.invocation_params.dir / name.partition("::")[0] for name in config.args)
    return all(path.resolve().is_relative_to(HERE) for path in paths)


def pytest_ignore_collect(config):
    return None if _runs_alone(config) else True


def pytest_configure(config):
    if not _runs_alone(config):
        return
    importlib.import_module("emulator")
    importlib.import_module("torch").set_num_threads(1)
    for marker in BORROWED_MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if type(val).__name__ == "dtype" else None


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_borrowed(item):
    return item.path.is_relative_to(HERE) and item.function.__module__ != item.module.__name__


def _suits_the_emulator(item):
    from harness import GPU_BACKEND

    return (
        "backend" in item.fixturenames
        and not any(item.get_closest_marker(name) for name in ("cpu_only", "large"))
        and (TOO_SLOW | NEED_CUDA_MEMORY).isdisjoint((item.name, item.originalname))
        and (GPU_BACKEND == "portable" or str(_parameters(item).get("dtype")) != "torch.float32")
        and (GPU_BACKEND == "hopper" or item.function.__module__ != "test_built_kernels")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _is_borrowed(item) or _suits_the_emulator(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    from harness import skipping_other_chips_tests

    with skipping_other_chips_tests():
        return (yield)


@pytest.fixture
def backend(request, monkeypatch):
    from foveate._call import _launch
    from harness import GPU_BACKEND

    # Each test gets another order of warps, and the same one every time.
    if "FOVEATE_EMULATOR_SEED" not in os.environ:
        monkeypatch.setenv(
            "FOVEATE_EMULATOR_SEED", str(zlib.crc32(request.node.name.encode()) >> 1)
        )
    with _launch.forced(backend=GPU_BACKEND, poison=math.nan):
        yield "cpu:0"  # the CPU to PyTorch, but not to tests that compare it with "cpu"


@pytest.fixture
def device(backend):
    return backend


@pytest.fixture
def gpu(backend):
    return backend


@pytest.fixture
def planned(backend):
    from foveate._call import _launch

    with _launch.forced(poison=math.nan):
        yield backend


@pytest.fixture
def checking(backend, monkeypatch):
    from foveate import _native

    monkeypatch.setenv("FOVEATE_CHECK", "1")
    _native.clear_plans()
    yield backend
    _native.clear_plans()

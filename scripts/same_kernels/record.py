"""Runs problems on a stand-in GPU, and records what the library asks of it."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from same_kernels.api import Library, RefusalError
from same_kernels.builds import JOBS
from same_kernels.images import image_at
from same_kernels.problems import Problem

# A launch doesn't say how large its parameters are, so this much is kept and cut to size later.
KEPT_PARAMETER_BYTES = 4096
UNSUPPORTED = (4, 5)


@dataclass(frozen=True)
class Gpu:
    capability: int
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    amd_target: str = ""
    portable: bool = False


GPUS = {
    "sm_90a": Gpu(90, 132, 232448, 50 << 20),
    "sm_90": Gpu(90, 132, 232448, 50 << 20, portable=True),
    "sm_80": Gpu(80, 108, 166912, 40 << 20),
    "sm_75": Gpu(75, 40, 65536, 4 << 20),
    "gfx942": Gpu(0, 304, 65536, 4 << 20, amd_target="gfx942"),
}


@dataclass(frozen=True)
class Kernel:
    entry: str
    image: bytes


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    shape: dict[str, object]
    parameters: bytes


@dataclass
class Record:
    figures: dict[str, int] = field(default_factory=dict)
    words: str = ""  # the plan's summary, or why it was refused
    launches: list[Launch] = field(default_factory=list)


Records = dict[str, Record]  # by the problem's name


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int * 16))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_OnLoad = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_Launch), ctypes.c_void_p)


class _Host(ctypes.Structure):
    _fields_ = (
        ("amd_target", ctypes.c_char_p),
        ("figures", ctypes.c_int * 4),
        ("load", _OnLoad),
        ("launch", _OnLaunch),
    )


class _StandIn:
    def __init__(self, file: Path, gpu: Gpu) -> None:
        self.launches: list[Launch] = []
        self._kernels: dict[int, Kernel] = {}
        self._host = _Host(
            gpu.amd_target.encode(),
            (gpu.capability, gpu.multiprocessors, gpu.shared_bytes, gpu.l2_bytes),
            _OnLoad(self._load),
            _OnLaunch(self._launch),
        )
        # Its soname is the driver's, so the library's search for the driver ends here.
        ctypes.CDLL(str(file)).attach(ctypes.byref(self._host))

    def _load(self, image: int, entry: bytes) -> int:
        kernel = Kernel(entry.decode(), image_at(image))
        self._kernels[id(kernel)] = kernel
        return id(kernel)

    def _launch(self, kernel: int, pointer: "ctypes._Pointer[_Launch]", parameters: int) -> None:
        launch = pointer.contents
        attributes = launch.attributes[: launch.attribute_count]
        shape = {
            "grid": tuple(launch.grid),
            "block": tuple(launch.block),
            "shared bytes": launch.shared_bytes,
            "attributes": {each.id: tuple(each.value[:3]) for each in attributes},
        }
        kept = ctypes.string_at(parameters, KEPT_PARAMETER_BYTES)
        self.launches.append(Launch(self._kernels[kernel], shape, kept))


def record(build: Path, stand_in: Path, gpu: Gpu, problems: list[Problem]) -> Records:
    """Needs a process of its own, as the library picks its GPU and compiler once."""
    os.environ["FOVEATE_PORTABLE"] = str(int(gpu.portable))
    if gpu.amd_target:
        os.environ["FOVEATE_HIP"] = str(stand_in)
    driver = _StandIn(stand_in, gpu)
    library = Library(build)

    def compile_ahead(problem: Problem) -> None:
        with suppress(RefusalError):
            library.plan(problem)

    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(compile_ahead, problems))

    records = {}
    for problem in problems:
        records[problem.name] = found = Record({"status": 0})
        driver.launches = found.launches
        try:
            if plan := library.plan(problem):
                found.figures.update(workspace=plan.workspace, splits=plan.splits)
                found.words = plan.summary
            library.run(problem, plan)
        except RefusalError as refusal:
            found.figures["status"], found.words = refusal.args
            # Two trees that both fail to compile a kernel would otherwise pass for the same.
            if found.figures["status"] not in UNSUPPORTED:
                raise RuntimeError(f"{build}: {problem.name}: {found.words}") from None
    return records

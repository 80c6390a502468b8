"""Runs `foveate build`, and calls the libraries that it makes through their C API."""

import ctypes
import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch

from foveate import _native
from foveate._call import _launch
from foveate._cli import main

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
RELEASED = FIXTURES / "built-by-0.1.0"
UNSUPPORTED, UNAVAILABLE = 4, 6
DTYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3, torch.int32: 4}
# The dtype, head dim and causality of each forward variant of serving_bundle().
SERVED = (("bf16", 256, False), ("bf16", 256, True), ("fp16", 192, True))

needs_nvrtc = pytest.mark.skipif(
    "error" in json.loads(_native.system_report())["nvrtc"], reason="needs NVRTC"
)


def manifest(namespace="mine", architectures=("cpu",), modules=("forward",), **variants):
    top = {"namespace": namespace, "architectures": architectures, "modules": modules}
    top_lines, table_lines = (
        "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for table in (top, variants)
    )
    return f"{top_lines}\n[[variants]]\n{table_lines}" if variants else top_lines


def build(folder, text, *options):
    """Builds into folder/out, and returns the exit status."""
    (folder / "manifest.toml").write_text(text)
    return main(["build", str(folder / "manifest.toml"), f"--output-dir={folder}/out", *options])


def released_bundle(name, folder):
    """Puts a bundle and its record in the folder, as release 0.1.0 wrote them."""
    folder.mkdir(exist_ok=True)
    shutil.copy(RELEASED / f"{name}.bundle.json", folder)
    path = folder / f"{name}.bundle"
    path.write_bytes(lzma.decompress((RELEASED / f"{name}.bundle.xz").read_bytes()))
    return path


def serving_bundle(folder):
    """Puts there the bundle that release 0.3.1 built for SERVED, without its record."""
    path = folder / "serving.bundle"
    path.write_bytes(lzma.decompress((FIXTURES / "built-by-0.3.1/serving.bundle.xz").read_bytes()))
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


class Problem(ctypes.Structure):
    """The first fields of foveate_problem. The library gives the rest their defaults."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *((name, ctypes.c_int32) for name in ("direction", "device_type", "index", "threads")),
        ("tensors", ctypes.POINTER(Tensor) * 14),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_int64) for name in ("window_left", "window_right", "chunk")),
        *((name, ctypes.c_int32) for name in ("causal", "deterministic")),
    )


class SparseProblem(ctypes.Structure):
    """The first fields of either struct of sparse.h, and room for the rest."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *((name, ctypes.c_int32) for name in ("direction", "device_type", "index", "threads")),
        ("tensors", ctypes.POINTER(Tensor) * 6),
        ("rest", ctypes.c_char * 1024),
    )


def _described(x):
    fields = (x.data_ptr(), DTYPES[x.dtype], x.dim(), (*x.shape,), x.stride())
    return ctypes.pointer(Tensor(ctypes.sizeof(Tensor), *fields))


class StatusError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Library:
    def __init__(self, file, namespace):
        self.handle = ctypes.CDLL(str(file))
        self.namespace = namespace

    @classmethod
    def built_in(cls, folder, namespace="mine"):
        return cls(folder / "out" / "lib" / f"lib{namespace}.so", namespace)

    def call(self, name, *arguments, returns=ctypes.c_int32):
        function = self.handle[f"{self.namespace}_{name}"]
        function.restype = returns
        return function(*arguments)

    def check(self, name, *arguments):
        if status := self.call(name, *arguments):
            raise StatusError(status, self.call("last_error", returns=ctypes.c_char_p).decode())

    def attention(self, q, k, v, causal=True, claim_gpu=False):
        gpu, _, _ = _launch.place_of("q", q)
        out = torch.full_like(q, torch.nan)
        problem = Problem()
        self.check("problem_init", ctypes.byref(problem), ctypes.c_size_t(ctypes.sizeof(problem)))
        problem.device_type = gpu >= 0 or claim_gpu
        problem.causal = causal
        for i, x in enumerate((q, k, v, out)):
            problem.tensors[i] = _described(x)

        plan = ctypes.c_void_p()
        self.check("plan_create", ctypes.byref(problem), ctypes.byref(plan))
        size = self.call("plan_workspace_size", plan, returns=ctypes.c_size_t)
        self._run("plan_run", (plan, ctypes.byref(problem)), q, size)
        self.call("plan_destroy", plan, returns=None)
        return out

    def sparse_attention(self, q, k, v, indices, claim_gpu=False):
        out = torch.full_like(q, torch.nan)
        self._run_sparse("sparse", (q, k, v, indices, None, out), claim_gpu)
        return out

    def top_keys(self, q, k, weights, keep):
        indices = q.new_full((*q.shape[:2], k.size(2), keep), -2, dtype=torch.int32)
        self._run_sparse("top_keys", (q, k, weights, None, indices))
        return indices

    def _run_sparse(self, kind, tensors, claim_gpu=False):
        problem, plan = SparseProblem(), ctypes.c_void_p()
        size = ctypes.c_size_t(ctypes.sizeof(problem))
        self.check(f"{kind}_problem_init", ctypes.byref(problem), size)
        problem.device_type = _launch.place_of("q", tensors[0])[0] >= 0 or claim_gpu
        for i, x in enumerate(tensors):
            problem.tensors[i] = None if x is None else _described(x)
        self.check(f"{kind}_plan_create", ctypes.byref(problem), ctypes.byref(plan))
        size = self.call("sparse_plan_workspace_size", plan, returns=ctypes.c_size_t)
        self._run("sparse_plan_run", (plan,), tensors[0], size)
        self.call("sparse_plan_destroy", plan, returns=None)

    def _run(self, name, arguments, q, size):
        workspace = q.new_full((size + 256,), 0xFF, dtype=torch.uint8)
        start = workspace.data_ptr() + -workspace.data_ptr() % 256
        stream = ctypes.c_void_p(_launch.place_of("q", q)[1])
        self.check(name, *arguments, ctypes.c_void_p(start), ctypes.c_size_t(size), stream)


def inputs(dim, dtype=torch.float32, len_q=20, len_k=20, device="cpu"):
    generator = torch.Generator().manual_seed(dim)
    return [
        torch.randn(2, length, heads, dim, generator=generator).to(device, dtype)
        for length, heads in ((len_q, 4), (len_k, 2), (len_k, 2))
    ]

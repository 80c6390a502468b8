"""The emulator notices the faults that it claims to, in small kernels with and without each."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p

import pytest

import emulator

pytestmark = pytest.mark.quick
cuda = emulator.library

SOURCE = """
#include "kernels/ptx/pair.cuh"
#include "kernels/ptx/wgmma.cuh"
using namespace foveate;
using namespace ptx;

struct Params { bool faulty; };
struct Shared { alignas(1024) u32 tile[2048]; Barrier barrier; };

inline void expect(bool good) { if (!good) emulator::fault("a wrong value"); }

inline void multiply(Shared& shared, float* d) {
  const u64 tile = Descriptor(shared_address(shared.tile), 0).at(0);
  Wgmma<Element::kBFloat16, 16>::from_shared<0, 0>(d, tile, tile, 0);
  wgmma_commit();
}

extern "C" __global__ void CLUSTER kernel(const __grid_constant__ Params params) {
  Shared& shared = dynamic_shared<Shared>();
  const bool faulty = params.faulty;
  const u32 me = threadIdx.x;
  float d[8];
  if (me == 0) {
    shared.barrier.init(128);
    for (u32& word : shared.tile) word = pack<Element::kBFloat16>(1, 1);
  }
  __syncthreads();
  BODY
}
"""

# A kernel's body, and what the emulator says when `faulty` is set.
FAULTS = {
    "missing-arrival": (
        "if (!faulty || me != 70) shared.barrier.arrive(); shared.barrier.wait(0);",
        r"(?s)deadlock.*warp 3: mbarrier parity 0, at shared byte 8192",
    ),
    "missing-bytes": (
        "shared.barrier.arrive_expecting(faulty ? 16 : 0); shared.barrier.wait(0);",
        "deadlock",
    ),
    "missing-warp": (
        "if (!faulty || me >= 32) named_sync(3, 128);",
        r"(?s)warp 0: done.*warp 1: named barrier 3",
    ),
    "missing-lane": ("if (!faulty || lane() < 31) __syncwarp();", "the warp, at __syncwarp"),
    "missing-registers": (
        "if (me < 32) shrink_registers<240>(); else if (faulty) grow_registers<256>();",
        "free registers: 8",
    ),
    "not-uniform": ("uniform(faulty ? me : 1);", "disagree"),
    "past-shared-memory": ("reinterpret_cast<char*>(&shared + 1)[faulty - 1] = 0;", "illegal"),
    "unwritten-shared-memory": (
        "const float x = reinterpret_cast<float*>(&shared)[faulty ? 2100 : 0]; expect(x == x);",
        "a wrong value",
    ),
    "copy-read-early": (
        "copy_async<4>(shared_address(&shared.tile[me]), &params, 0);"
        "shared.barrier.arrive_after_copies();"
        "if (!faulty) shared.barrier.wait(0); expect(shared.tile[me] == 0);",
        "a wrong value",
    ),
    "no-fence": (
        "if (!faulty) wgmma_begin(); multiply(shared, d); wgmma_wait<0>();",
        "without a wgmma.fence",
    ),
    "sum-read-early": (
        "wgmma_begin(); multiply(shared, d);"
        "faulty ? wgmma_wait<1>() : wgmma_wait<0>(); expect(d[7] == 16);",
        "a wrong value",
    ),
    "sum-written-early": (
        "wgmma_begin(); multiply(shared, d); if (faulty) d[3] = 0; wgmma_wait<0>();",
        "an accumulator was written",
    ),
    "operand-written-early": (
        "wgmma_begin(); multiply(shared, d); if (faulty) shared.tile[0] = 0; wgmma_wait<0>();",
        "operand . changed",
    ),
    "no-wait": ("wgmma_begin(); multiply(shared, d); if (!faulty) wgmma_wait<0>();", "block ended"),
}

# The same in clusters of two.
PAIR_FAULTS = {
    "partner-not-started": (
        "if (!faulty) sync_pair();"
        "arrive_at_partner(shared.barrier); if (me >= 4) shared.barrier.arrive();"
        "shared.barrier.wait(0);",
        "may not have started",
    ),
    "partner-ended": (
        "sync_pair(); arrive_at_partner(shared.barrier); if (me >= 4) shared.barrier.arrive();"
        "if (!faulty) shared.barrier.wait(0);",
        "partner that has ended|its partner could still use",
    ),
    "partner-missing": (
        "if (!faulty || rank_in_pair() == 0) sync_pair();",
        r"(?s)deadlock.*the cluster's threads",
    ),
    "word-read-early": (
        "sync_pair(); if (me == 0) send_to_partner(shared.tile[0], blockIdx.x, shared.barrier);"
        "shared.barrier.arrive_expecting(me == 0 ? 4 : 0);"
        "if (!faulty) shared.barrier.wait(0); expect(shared.tile[0] == (blockIdx.x ^ 1));",
        "a wrong value",
    ),
}


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("unused", c_void_p * 3),
    )


def call(function, *arguments):
    if result := function(*arguments):
        text = c_char_p()
        cuda.cuGetErrorString(result, byref(text))
        raise RuntimeError(text.value.decode())


def compile_image(source):
    root = emulator.ROOT / "src"
    headers = [*root.glob("kernels/ptx/*"), *root.glob("base/*")]
    strings = c_char_p * len(headers)
    texts = strings(*(path.read_bytes() for path in headers))
    names = strings(*(bytes(path.relative_to(root)) for path in headers))
    program, size = c_void_p(), c_size_t()
    cuda.nvrtcCreateProgram(byref(program), source.encode(), b"", len(headers), texts, names)
    failed = cuda.nvrtcCompileProgram(program, 1, byref(c_char_p(b"--gpu-architecture=sm_90a")))
    product = "ProgramLog" if failed else "CUBIN"
    cuda[f"nvrtcGet{product}Size"](program, byref(size))
    result = ctypes.create_string_buffer(size.value)
    cuda[f"nvrtcGet{product}"](program, result)
    cuda.nvrtcDestroyProgram(byref(program))
    assert not failed, result.value.decode()
    return result


@pytest.fixture
def context():
    handle = c_void_p()
    call(cuda.cuDevicePrimaryCtxRetain, byref(handle), 0)
    call(cuda.cuCtxPushCurrent_v2, handle)
    yield
    call(cuda.cuCtxPopCurrent_v2, byref(handle))


@pytest.mark.parametrize("name", FAULTS | PAIR_FAULTS)
def test_a_fault_ends_the_launch(context, name):
    body, complaint = (FAULTS | PAIR_FAULTS)[name]
    cluster = "__cluster_dims__(2, 1, 1)" if name in PAIR_FAULTS else ""
    library, kernel = c_void_p(), c_void_p()
    image = compile_image(SOURCE.replace("BODY", body).replace("CLUSTER", cluster))
    call(cuda.cuLibraryLoadData, byref(library), image, None, None, 0, None, None, 0)
    call(cuda.cuLibraryGetKernel, byref(kernel), library, b"kernel")

    def launch(faulty):
        config = LaunchConfig((6, 1, 1), (128, 1, 1), 9 * 1024)
        params = ctypes.pointer(ctypes.c_bool(faulty))
        call(cuda.cuLaunchKernelEx, byref(config), kernel, byref(params), None)

    with pytest.raises(RuntimeError, match=complaint):
        launch(faulty=True)
    launch(faulty=False)

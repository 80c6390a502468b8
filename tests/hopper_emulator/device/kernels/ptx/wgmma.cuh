// The host's twin of src/kernels/ptx/wgmma.cuh.
#pragma once

#include "kernels/ptx/wgmma_shapes.cuh"

// Descriptors are plain C++, and worth testing, so the real header is read too: into a namespace
// of its own, and without its assembly.
#define ptx ptx::real
#define asm
#define volatile(...)
#include_next "kernels/ptx/wgmma.cuh"
#undef volatile
#undef asm
#undef ptx

namespace foveate::ptx {

using emulator::wgmma_commit;
using real::Descriptor;

inline void wgmma_begin() { emulator::wgmma_fence(); }

template <int kStillRunning>
void wgmma_wait() {
  emulator::wgmma_wait(kStillRunning);
}

}  // namespace foveate::ptx

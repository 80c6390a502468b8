// The host's twin of src/kernels/ptx/counts.cuh.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

inline void finish_writes() { emulator::wait_for_stores(0); }
inline void raise_count(u32* count) { ++*count; }
inline u32 read_count(const u32* count) { return *count; }

inline void await_count(const u32* count, u32 value) {
  emulator::wait_until(
      "a count in global memory",
      [](const void* subject, u64 wanted) { return *static_cast<const u32*>(subject) == wanted; },
      count, value);
}

}  // namespace foveate::ptx

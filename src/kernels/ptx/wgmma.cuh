// Ordering and operand descriptors for a warpgroup's asynchronous matrix products.
#pragma once

#include "kernels/ptx/wgmma_shapes.cuh"

namespace foveate::ptx {

FOVEATE_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FOVEATE_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
FOVEATE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// An operand in shared memory: panels of 128-byte rows, with the 128-byte swizzle.
class Descriptor {
 public:
  FOVEATE_DEVICE Descriptor(u32 address, u32 panel_bytes)
      : low_((address & 0x3ffffU) >> 4U | panel_bytes >> 4U << 16U) {}

  FOVEATE_DEVICE u64 at(u32 byte_offset) const {
    constexpr u64 kEightRowBytes = 1024;
    constexpr u64 kSwizzle128 = 1;
    return (low_ + (byte_offset >> 4U)) | kEightRowBytes >> 4U << 32U | kSwizzle128 << 62U;
  }

 private:
  u32 low_;
};

}  // namespace foveate::ptx

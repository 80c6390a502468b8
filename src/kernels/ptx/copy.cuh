// Asynchronous copies between global and shared memory.
#pragma once

#include "kernels/ptx/barrier.cuh"

namespace foveate::ptx {

// A box's corner in a five-axis tensor map, innermost axis first.
struct Corner {
  int at[5];
};

FOVEATE_DEVICE void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// With `once`, nobody will want the box again, and it is the first to leave L2.
FOVEATE_DEVICE void load_box(u32 to, const void* map, const Corner& c, Barrier& done, bool once) {
#define FOVEATE_LOAD_BOX(first, hint, policy)                                                     \
  asm volatile("{" first                                                                          \
               "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]" policy ";}" ::"r"(to),                   \
               "l"(map), "r"(done.address()), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]),           \
               "r"(c.at[3]), "r"(c.at[4])                                                         \
               : "memory")
  if (once) {
    FOVEATE_LOAD_BOX(".reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;",
                     ".L2::cache_hint", ", p");
  } else {
    FOVEATE_LOAD_BOX("", "", "");
  }
#undef FOVEATE_LOAD_BOX
}

// Brings a box as far as L2.
FOVEATE_DEVICE void prefetch_box(const void* map, const Corner& c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(map),
               "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
               : "memory");
}

FOVEATE_DEVICE void prefetch_line(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

FOVEATE_DEVICE void store_box(const void* map, const Corner& c, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(map),
      "r"(from), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
      : "memory");
}

// A store that adds to what is there, atomically.
FOVEATE_DEVICE void add_floats(float* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

FOVEATE_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores have read their shared memory.
FOVEATE_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Orders this thread's writes to shared memory before reads by TMA or wgmma.
FOVEATE_DEVICE void fence_async_reads() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Writes kBytes (4, 8 or 16): the first `read` of them from `from`, and zeros for the rest.
template <int kBytes>
FOVEATE_DEVICE void copy_async(u32 to, const void* from, int read) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(read)
                 : "memory");
  }
}

// Sixteen bytes that nobody will want again, and that are the first to leave L2. ptxas 13.0 makes
// an illegal instruction of this if it can take a uniform term out of `to`, so that must be a
// constant away from what an exchange between lanes gave.
FOVEATE_DEVICE void copy_async_once(u32 to, const void* from, int read) {
  asm volatile(
      "{.reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, p;}" ::"r"(to),
      "l"(from), "r"(read)
      : "memory");
}

}  // namespace foveate::ptx

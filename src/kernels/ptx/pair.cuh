// Clusters of two CTAs, which reach each other's shared memory. Whatever a CTA sends goes to the
// same address in its partner, which must have started and must not end before it has come.
#pragma once

#include "kernels/ptx/copy.cuh"

namespace foveate::ptx {

FOVEATE_DEVICE int rank_in_pair() { return static_cast<int>(blockIdx.x % 2); }

// For all the threads of both CTAs. It orders nothing but what publish_barriers() has published.
FOVEATE_DEVICE void sync_pair() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// As Barrier::arrive_as_warp. It can say that reads are done, but not that writes are.
FOVEATE_DEVICE void arrive_at_partner(Barrier& barrier, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %2, 0, p;"
      "@p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier.address()),
      "r"(rank_in_pair() ^ 1), "r"(static_cast<int>(wanted))
      : "memory");
}

// The partner's barrier counts the word's four bytes.
FOVEATE_DEVICE void send_to_partner(u32& place, u32 word, Barrier& done) {
  asm volatile(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 done, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [done];}" ::"r"(
          shared_address(&place)),
      "r"(done.address()), "r"(rank_in_pair() ^ 1), "r"(word)
      : "memory");
}

// The same for four floats.
FOVEATE_DEVICE void send_to_partner(Words& place, const float* four, Barrier& done) {
  asm volatile(
      "{.reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 done, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6},"
      " [done];}" ::"r"(shared_address(&place)),
      "r"(done.address()), "r"(rank_in_pair() ^ 1), "f"(four[0]), "f"(four[1]), "f"(four[2]),
      "f"(four[3])
      : "memory");
}

// As load_box, into both CTAs. Each one's barrier counts the box's bytes.
FOVEATE_DEVICE void load_box_for_pair(u32 to, const void* map, const Corner& c, Barrier& done,
                                      bool once) {
#define FOVEATE_LOAD_BOX(first, hint, policy)                                                  \
  asm volatile("{" first                                                                       \
               "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"   \
               ".multicast::cluster" hint " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8" policy \
               ";}" ::"r"(to),                                                                 \
               "l"(map), "r"(done.address()), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]),        \
               "r"(c.at[3]), "r"(c.at[4]), "h"(u16{0b11})                                      \
               : "memory")
  if (once) {
    FOVEATE_LOAD_BOX(".reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;",
                     ".L2::cache_hint", ", p");
  } else {
    FOVEATE_LOAD_BOX("", "", "");
  }
#undef FOVEATE_LOAD_BOX
}

}  // namespace foveate::ptx

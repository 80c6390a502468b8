// Above dim 256, a cluster of two CTAs takes each item, and each CTA has half the columns of every
// matrix. Its dot products are then partial, so the two add them up. The host defines
// FOVEATE_HALVED for such a kernel.
#pragma once

#include "kernels/hopper/pipeline.cuh"
#include "kernels/ptx/pair.cuh"
#include "schedule/scheduler.hpp"

#ifdef FOVEATE_HALVED
#define FOVEATE_CLUSTER __cluster_dims__(2, 1, 1)
#else
#define FOVEATE_CLUSTER
#endif

namespace foveate::hopper {

// A CTA's columns of a matrix that has kDim.
template <int kDim, bool kHalved>
struct OwnColumns {
  static constexpr int kWidth = tile_width(kDim, kHalved);

  FOVEATE_DEVICE static int first() { return kHalved ? ptx::rank_in_pair() * kWidth : 0; }

  // Calls visit<count>() with the number that exist, unless none does.
  template <class Visit>
  FOVEATE_DEVICE static void with_count(Visit visit) {
    if (!kHalved || kDim == 2 * kWidth || ptx::rank_in_pair() == 0) {
      visit.template operator()<lesser(kDim, kWidth)>();
    } else if constexpr (kDim > kWidth) {
      visit.template operator()<kDim - kWidth>();
    }
  }

  template <Element kElement>
  FOVEATE_DEVICE static void store(const Strided<u16>& tensor, const Both<Row>& rows,
                                   const Fragment<padded(kWidth)>& sums, float factor) {
    with_count([&]<int kCount>() {
      kernels::store_rows<kElement, kCount>(tensor, rows, sums, scaling(rows, factor), first());
    });
  }
};

// Both CTAs of a cluster take the same items, so they draw no tickets.
template <bool kHalved>
FOVEATE_DEVICE schedule::Turns turns_of_cta() {
  return {blockIdx.x / (kHalved ? 2 : 1), gridDim.x / (kHalved ? 2 : 1)};
}

// Where each of kWarps consumer warps swaps a block of kColumns with its twin in the other CTA. It
// is a member of the kernel's `Shared`, and its buffers follow `Previous`. With no warps, a CTA is
// alone and its sums are whole.
template <class Previous, int kWarps, int kColumns>
class PartialSums {
  using Inboxes = BuffersAfter<Previous, ptx::Words[Fragment<kColumns>::kSize / 4][32], kWarps>;

 public:
  static constexpr u32 kEnd = Inboxes::kEnd;

  // For all the threads of both CTAs, before any takes a role.
  FOVEATE_DEVICE void meet() {
    if constexpr (kWarps > 0) {
      if (threadIdx.x == 0) {
        for (auto& pipe : pipes_) pipe.init(1, 1);
        ptx::publish_barriers();
      }
      __syncthreads();
      ptx::sync_pair();
    }
  }

  // A warp's own end. It counts the swaps, which are the same for its twin.
  class Adder {
   public:
    FOVEATE_DEVICE Adder(PartialSums& shared, int warp) : shared_(shared), warp_(warp) {}

    // Addition commutes, so both CTAs get the same bits.
    template <int kWidth>
    FOVEATE_DEVICE void complete(Fragment<kWidth>& sums) {
      if constexpr (kWarps > 0) {
        constexpr int kFours = Fragment<kWidth>::kSize / 4;
        Pipeline<1>& pipe = shared_.pipes_[warp_];
        auto& inbox = Inboxes{}[warp_];
        ptx::Barrier& full = pipe.claim(swaps_);
        if (ptx::elect()) full.arrive_expecting(kFours * sizeof inbox[0]);
        FOVEATE_UNROLL
        for (int i = 0; i < kFours; ++i) {
          ptx::send_to_partner(inbox[i][ptx::lane()], &sums.value[4 * i], full);
        }
        pipe.await(swaps_);
        FOVEATE_UNROLL
        for (int i = 0; i < kFours; ++i) {
          float theirs[4];
          ptx::copy_floats(theirs, inbox[i][ptx::lane()]);
          FOVEATE_UNROLL
          for (int j = 0; j < 4; ++j) sums.value[4 * i + j] += theirs[j];
        }
        pin(sums);
        __syncwarp();
        ptx::arrive_at_partner(pipe.free(swaps_++));
      }
    }

    // A CTA must not end before its twin's last receipt has come.
    FOVEATE_DEVICE void leave() const {
      if constexpr (kWarps > 0) shared_.pipes_[warp_].claim(swaps_);
    }

   private:
    PartialSums& shared_;
    int warp_;
    u32 swaps_ = 0;
  };

 private:
  // Each says that this CTA's inbox is full, and that the other's is free.
  Pipeline<1> pipes_[greater(kWarps, 1)];
};

}  // namespace foveate::hopper

// A warp and a block as the teams that scheduling code runs on.
#pragma once

#include "kernels/ptx/thread.cuh"
#include "schedule/team.hpp"

namespace foveate::kernels {

struct WarpTeam {
  FOVEATE_DEVICE static int rank() { return ptx::lane(); }
  FOVEATE_DEVICE static int size() { return 32; }
  FOVEATE_DEVICE static void sync() { __syncwarp(); }

  template <class T>
  FOVEATE_DEVICE static schedule::Sums<T> sums(T value) {
    schedule::Sums<T> result{0, value};
    FOVEATE_UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const T other = ptx::exchange(result.total, step);
      if ((rank() & step) != 0) result.before += other;
      result.total += other;
    }
    return result;
  }
};

// Takes the start of the block's dynamic shared memory.
template <int kThreads>
struct BlockTeam {
  static constexpr int kWarps = kThreads / 32;

  FOVEATE_DEVICE static int rank() { return static_cast<int>(threadIdx.x); }
  FOVEATE_DEVICE static int size() { return kThreads; }
  FOVEATE_DEVICE static void sync() { __syncthreads(); }

  template <class T>
  FOVEATE_DEVICE static schedule::Sums<T> sums(T value) {
    auto& of_warp = ptx::dynamic_shared<T[kWarps]>();
    const schedule::Sums<T> in_warp = WarpTeam::sums(value);
    sync();
    if (ptx::lane() == 0) of_warp[rank() / 32] = in_warp.total;
    sync();
    schedule::Sums<T> result{in_warp.before, 0};
    FOVEATE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < rank() / 32) result.before += of_warp[warp];
      result.total += of_warp[warp];
    }
    return result;
  }
};

}  // namespace foveate::kernels

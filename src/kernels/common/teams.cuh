// A warp and a CTA as the teams that scheduling code runs on.
#pragma once

#include "kernels/ptx/thread.cuh"
#include "schedule/table.hpp"

namespace foveate::kernels {

struct WarpTeam {
  FOVEATE_DEVICE static int rank() { return ptx::lane(); }
  FOVEATE_DEVICE static int size() { return 32; }
  FOVEATE_DEVICE static void sync() { __syncwarp(); }

  FOVEATE_DEVICE static u32 either(u32 bits) { return ptx::union_of_lanes(bits); }
  FOVEATE_DEVICE static u32 ballot(bool condition) { return ptx::ballot(condition); }
  FOVEATE_DEVICE static int count_bits(u32 bits) { return ptx::count_bits(bits); }
  FOVEATE_DEVICE static int lowest_bit(u32 bits) { return ptx::lowest_bit(bits); }
  FOVEATE_DEVICE static int count(bool condition) { return count_bits(ballot(condition)); }

  template <class T>
  FOVEATE_DEVICE static schedule::Sums<T> sums(T value) {
    schedule::Sums<T> result{{}, value};
    FOVEATE_NO_UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const T other = exchange(result.total, step);
      if ((rank() & step) != 0) result.before = result.before + other;
      result.total = result.total + other;
    }
    return result;
  }

 private:
  template <class T>
  FOVEATE_DEVICE static T exchange(const T& x, int step) {
    const auto of_other = [step](auto number) { return ptx::exchange(number, step); };
    if constexpr (requires { x.mapped(of_other); }) {
      return x.mapped(of_other);
    } else {
      return of_other(x);
    }
  }
};

// Takes the start of the CTA's dynamic shared memory.
template <int kThreads>
struct CtaTeam {
  static constexpr int kWarps = kThreads / 32;

  FOVEATE_DEVICE static int rank() { return static_cast<int>(threadIdx.x); }
  FOVEATE_DEVICE static int size() { return kThreads; }
  FOVEATE_DEVICE static void sync() { __syncthreads(); }

  FOVEATE_DEVICE static u32 either(u32 bits) {
    u32 all = 0;
    for (const u32 each : of_each_warp(WarpTeam::either(bits))) all |= each;
    return all;
  }

  template <class T>
  FOVEATE_DEVICE static schedule::Sums<T> sums(T value) {
    const schedule::Sums<T> in_warp = WarpTeam::sums(value);
    return sums_of_warps(in_warp.total, in_warp.before);
  }

  // The same for a value that each warp has one of.
  template <class T>
  FOVEATE_DEVICE static schedule::Sums<T> sums_of_warps(T value, T before = {}) {
    const auto& totals = of_each_warp(value);
    schedule::Sums<T> result{before, {}};
    FOVEATE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == rank() / 32) result.before = result.before + result.total;
      result.total = result.total + totals[warp];
    }
    return result;
  }

 private:
  template <class T>
  FOVEATE_DEVICE static const auto& of_each_warp(T value) {
    auto& values = ptx::dynamic_shared<T[kWarps]>();
    sync();
    if (ptx::lane() == 0) values[rank() / 32] = value;
    sync();
    return values;
  }
};

}  // namespace foveate::kernels

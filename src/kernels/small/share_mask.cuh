// Fills a rules::SharedMask. A few CTAs take each line, and a share of its slots each. Expects
// `Generated`.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/fragment/graph_cells.cuh"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_share_mask(const __grid_constant__ WithGraph<ShareMaskParams> params) {
  constexpr int kSide = rules::SharedMask::kSide;
  constexpr int kCtas = ShareMaskParams::kCtasALine;
  static_assert(kSmallKernelThreads / 32 * 16 == kSide && rules::SharedMask::kWays == 32);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const rules::SharedMask& shared = params.shared_mask;
  const auto sequence = static_cast<int>(blockIdx.x / kCtas / params.lines);
  const int first = static_cast<int>(blockIdx.x / kCtas % params.lines) * kSide;
  const Range queries{first, lesser(first + kSide, params.len_q)};

  // A lane looks for its own slot's square.
  const bool own = ptx::lane() % kCtas == blockIdx.x % kCtas;
  int chosen = -1;
  FOVEATE_NO_UNROLL
  for (i64 key = ptx::lane() * kSide; own && key < params.len_k; key += 32 * kSide) {
    const Range keys{static_cast<int>(key),
                     static_cast<int>(lesser<i64>(key + kSide, params.len_k))};
    const u32 states = params.map.states(sequence, {0, 1}, queries, keys);
    if (rules::BlockMap::shows_some(states) && rules::BlockMap::hides_some(states))
      chosen = keys.begin;
  }
  if (own && threadIdx.x < 32)
    shared.first_keys[shared.slot(sequence, first, ptx::lane() * kSide)] = chosen;

  const Both<int> tokens = both([&](int half) {
    return lesser(first + static_cast<int>(threadIdx.x) / 32 * 16 + thread_row(half),
                  queries.end - 1);
  });
  FOVEATE_NO_UNROLL
  for (u32 left = ptx::ballot(chosen >= 0); left != 0; left &= left - 1) {
    const int key = ptx::from_lane(chosen, ptx::lowest_bit(left));
    const Both<u32> shown =
        GraphCells<Generated, Side::kQuery, kSide>{params, sequence, {}, tokens, key}.find_shown();
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shared.word(shared.slot(sequence, first, key), tokens[half], ptx::lane() % 4) = shown[half];
    }
  }
}

}  // namespace foveate::kernels

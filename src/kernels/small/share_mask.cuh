// Fills a rules::SharedMask. A few CTAs take each line, and a share of its slots each. Expects
// `Generated` and `constexpr Side kRowSide`.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/fragment/graph_cells.cuh"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_share_mask(const __grid_constant__ WithGraph<ShareMaskParams> params) {
  constexpr int kSide = rules::SharedMask::kSide;
  constexpr int kCtas = ShareMaskParams::kCtasALine;
  constexpr bool kByQuery = kRowSide == Side::kQuery;
  static_assert(kSmallKernelThreads / 32 * 16 == kSide && rules::SharedMask::kWays == 32);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const rules::SharedMask& shared = params.shared_mask;
  const auto sequence = static_cast<int>(blockIdx.x / kCtas / params.lines);
  const int first = static_cast<int>(blockIdx.x / kCtas % params.lines) * kSide;
  const Range rows{first, lesser(first + kSide, params.rows)};

  // A lane looks for its own slot's square.
  const bool own = ptx::lane() % kCtas == blockIdx.x % kCtas;
  int chosen = -1;
  FOVEATE_NO_UNROLL
  for (i64 column = ptx::lane() * kSide; own && column < params.columns; column += 32 * kSide) {
    const Range columns{static_cast<int>(column),
                        static_cast<int>(lesser<i64>(column + kSide, params.columns))};
    const u32 states =
        params.map.states(sequence, {0, 1}, kByQuery ? rows : columns, kByQuery ? columns : rows);
    if (rules::BlockMap::shows_some(states) && rules::BlockMap::hides_some(states))
      chosen = columns.begin;
  }
  if (own && threadIdx.x < 32)
    shared.first_columns[shared.slot(sequence, first, ptx::lane() * kSide)] = chosen;

  const Both<int> tokens = both([&](int half) {
    return lesser(first + static_cast<int>(threadIdx.x) / 32 * 16 + thread_row(half), rows.end - 1);
  });
  FOVEATE_NO_UNROLL
  for (u32 left = ptx::ballot(chosen >= 0); left != 0; left &= left - 1) {
    const int column = ptx::from_lane(chosen, ptx::lowest_bit(left));
    const Both<u32> shown =
        GraphCells<Generated, kRowSide, kSide>{params, sequence, {}, tokens, column}.find_shown();
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shared.word(shared.slot(sequence, first, column), tokens[half], ptx::lane() % 4) =
          shown[half];
    }
  }
}

}  // namespace foveate::kernels

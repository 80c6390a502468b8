// Gathers a target's kernels. Include it after the target's primitives and one product_*.hpp.
#pragma once

#include "cpu/instruction_sets.hpp"
#include "cpu/kernels/backward.hpp"
#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/forward.hpp"
#include "cpu/kernels/limits.hpp"
#include "cpu/kernels/tangent.hpp"
#include "cpu/kernels/weights.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

template <class Tile, class Task>
void run_tile(const Call& call, const Task& task, std::byte* memory) {
  [[maybe_unused]] const ProductScope scope;
  Scratch scratch(memory);
  Tile(scratch, call.tiling).run(call, task);
}

inline std::size_t forward_scratch(const Tiling& tiling) {
  std::size_t most =
      greater(scratch_bytes<ForwardTile>(tiling), scratch_bytes<WeightsTile>(tiling));
  for (int padded_rows = 2; padded_rows <= kDecodeRows; padded_rows *= 2) {
    most = greater(most, scratch_bytes<DecodeTile>(tiling, padded_rows));
  }
  return most;
}

// A constant, so that loading the library runs none of the target's instructions.
consteval Kernels table(const char* name) noexcept {
  return {
      .name = name,
      .panel = kPanel,
      .decode_rows = kDecodeRows,
      // Machines with 16 lanes have at least 1 MB of second-level cache for each core.
      .forward_rows = kLanes == 16 ? 512 : 256,
      .backward_rows = 128 * kPerWord,
      .backward_keys = kBackwardKeys,
      .forward_scratch = forward_scratch,
      .backward_scratch = scratch_bytes<BackwardTile>,
      .tangent_scratch = scratch_bytes<TangentTile>,
      .forward = run_tile<ForwardTile>,
      .decode = decode,
      .combine = combine,
      .weights = run_tile<WeightsTile>,
      .backward = run_tile<BackwardTile>,
      .tangent = run_tile<TangentTile>,
      .write_row = write_row,
      .run_arithmetic = run_arithmetic,
      .run_reads = run_reads,
  };
}

}  // namespace foveate::cpu::FOVEATE_TARGET

// Where a kernel's blocks come from.
#pragma once

#include "base/device.cuh"
#include "kernels/common/graph_params.hpp"
#include "schedule/blocks.hpp"

namespace foveate::kernels {

// For a tile of kRows of kSide that meets `members` query heads, from `first_head` on.
template <Variant kVariant, Side kSide, int kRows, class CommonParams>
FOVEATE_DEVICE auto block_source(const CommonParams& params, int first_head, int members) {
  if constexpr (kVariant.mask == Access::kStaged) {
    return schedule::MaskSource{params.mask_flags, first_head, members};
  } else if constexpr (kVariant.mask == Access::kListed) {
    const int pack = kSide == Side::kQuery ? params.schedule.tiling.pack : 1;
    return schedule::ListSource<kRows>{
        graph_of(params.scores).map, {first_head * pack, (first_head + members) * pack}, pack};
  } else if constexpr (kVariant.key_intervals != Access::kNone && kSide == Side::kQuery) {
    return schedule::KeyIntervalSource{params.scores.key_intervals};
  } else {
    return schedule::BandSource{};
  }
}

}  // namespace foveate::kernels

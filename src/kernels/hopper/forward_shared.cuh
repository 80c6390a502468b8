// The forward kernel's shared memory. Expects `constexpr ForwardConfig kConfig`.
#pragma once

#include "kernels/hopper/blocks.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;
constexpr bool kOwnValues = !kConfig.values_in_keys;

using KeyBlocks = Blocks<kVariant, Side::kQuery, kConfig.rows(), kKeys>;

// The buffers that blocks of K, or of V, pass through. FP8 blocks land in the narrow ones first.
template <int kDim, int kStages>
struct Stream {
  static constexpr int kNarrowStages = kStages > 0 ? kConfig.fp8_stages : 0;

  struct Tiles {
    [[no_unique_address]] Some<Tile<kKeys, kDim>, kStages> wide;
    [[no_unique_address]] Some<Tile<kKeys, ceil_div(kDim, 2)>, kNarrowStages> narrow;
  };

  Ring<greater(kStages, 1)> ring;
  Ring<greater(kNarrowStages, 1)> narrow_ring;

  FOVEATE_DEVICE void init() {
    if (kStages == 0) return;
    ring.init(kVariant.fp8 ? kGroupThreads : kConfig.gathered ? 32 : 1, kShape.consumer_warps());
    if (kVariant.fp8) narrow_ring.init(32, 4);
  }
};

struct Shared {
  using Keys = Stream<kConfig.k_tile_dim(), kShape.head_stages>;
  using Values = Stream<kConfig.v_tile_dim(), kShape.value_stages>;

  Some<Tile<kConfig.rows(), kVariant.head_dim>, kShape.tile_stages> q;
  Keys::Tiles k;
  [[no_unique_address]] Values::Tiles v;
  [[no_unique_address]] Some<Tile<kWarpRows, kConfig.out_dim()>,
                             kConfig.stage_output ? kShape.consumer_warps() : 0> staging;
  [[no_unique_address]] KeyBlocks::Buffers rules;
  Ring<kShape.tile_stages> q_ring;
  Keys keys;
  Values values;
  KeyBlocks blocks;
  WorkQueue work;
  [[no_unique_address]] Some<schedule::SmallTable, kConfig.gathered ? 1 : 0> table;

  FOVEATE_DEVICE void init() {
    q_ring.init(kConfig.gathered ? 32 : 1, kShape.consumer_warps());
    keys.init();
    values.init();
    blocks.init(kShape.consumer_warps());
    work.init(kShape.consumer_warps());
  }
};
static_assert(sizeof(Shared) <= kConfig.shared_bytes());

}  // namespace foveate::hopper

// Loads for the backward kernels that hold a tile of Q and dO and stream K and V past it.
#pragma once

#include "kernels/hopper/backward/halves.cuh"
#include "kernels/hopper/blocks.cuh"

namespace foveate::hopper {

// Without kGradient there is no dO and no V.
template <Variant kVariant, Shape kShape, bool kGradient, bool kHalved = false>
struct QueryHolder {
  static constexpr int kRows = kShape.warpgroups * kWarpgroupRows;
  static constexpr int kKeys = kShape.columns;
  using HeadColumns = OwnColumns<kVariant.head_dim, kHalved>;
  using ValueColumns = OwnColumns<kVariant.value_dim, kHalved>;

  BuffersAfter<Control, Tile<kRows, HeadColumns::kWidth>, kShape.tile_stages> q;
  BuffersAfter<decltype(q), Tile<kRows, ValueColumns::kWidth>, kGradient ? kShape.tile_stages : 0>
      dout;
  BuffersAfter<decltype(dout), Tile<kKeys, HeadColumns::kWidth>, kShape.head_stages> k;
  BuffersAfter<decltype(k), Tile<kKeys, ValueColumns::kWidth>, kShape.value_stages> v;
  using KeyBlocks = Blocks<decltype(v), kVariant, Side::kQuery, kRows, kKeys>;
  Pipeline<kShape.tile_stages> q_pipe;
  Pipeline<kShape.tile_stages> dout_pipe;
  Pipeline<kShape.head_stages> k_pipe;
  Pipeline<greater(kShape.value_stages, 1)> v_pipe;
  KeyBlocks blocks;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    q_pipe.init(1, kShape.consumer_warps());
    dout_pipe.init(1, kShape.consumer_warps());
    k_pipe.init(1, kShape.consumer_warps());
    v_pipe.init(1, kShape.consumer_warps());
    blocks.init(kShape.consumer_warps());
    work.init(kShape.consumer_warps());
  }

  // For the loader's warp. This is the `held`-th tile, and `step` counts blocks.
  FOVEATE_DEVICE void load(const WorkQueue::Cursor& cursor, u32 held, u32& step,
                           const CommonParams& params, const TmaInputs& inputs,
                           const TensorMap& dout_map) {
    const schedule::WorkItem& item = cursor.item();
    const int kv_head = item.head / params.group_size;
    typename KeyBlocks::Iterator iterator(item);
    FOVEATE_NO_UNROLL
    for (int left = cursor.blocks(); left > 0; --left, ++step) {
      work.report_blocks_left(left, cursor.blocks(), KeyBlocks::notice(item));
      const schedule::Block block = KeyBlocks::next(iterator, params, item);
      const Window keys = streamed_window(item, Side::kKey, kv_head, block.column);
      const bool first = left == cursor.blocks();
      load_next(k_pipe, k, step, inputs.k, keys, HeadColumns::first());
      if (first) {
        load_next(q_pipe, q, held, inputs.q, held_window(item, Side::kQuery), HeadColumns::first());
      }
      blocks.load(step, params, item, item.head, block);
      if constexpr (kGradient) {
        load_next(v_pipe, v, step, inputs.v, keys, ValueColumns::first());
        if (first) {
          load_next(dout_pipe, dout, held, dout_map, held_window(item, Side::kQuery),
                    ValueColumns::first());
        }
      }
    }
  }
};

}  // namespace foveate::hopper

// The forward kernel's producers when the copy engine loads whole tiles.
#pragma once

#include "kernels/hopper/forward_shared.cuh"

namespace foveate::hopper {

struct Producers {
  FOVEATE_DEVICE static void schedule(Shared& shared, const ForwardParams& params) {
    KeyBlocks::serve(shared.work, params.common);
  }

  template <class Memory>
  FOVEATE_DEVICE static void produce(Memory& shared, const ForwardParams& params, int warp) {
    if (warp == kLoaderWarp) {
      load(shared, params);
    } else if constexpr (kFp8Products) {
      transpose(shared.values, shared.work, warp % kTransposingWarps);
    }
  }

 private:
  template <class Values>
  FOVEATE_DEVICE static void transpose(Values& values, WorkQueue& queue, int warp) {
    u32 step = 0;
    for (auto work = queue.first(); work; work = work.next()) {
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        values.narrow_ring.await(step);
        ptx::Barrier& full = values.ring.claim(step);
        transpose_values<kTransposingWarps, kKeys, kVariant.value_dim>(
            values.narrow[values.narrow_ring.stage(step)], values.wide[values.ring.stage(step)],
            warp);
        ptx::fence_async_reads();
        __syncwarp();
        if (ptx::lane() == 0) full.arrive();
        values.narrow_ring.release(step);
      }
    }
  }

  FOVEATE_DEVICE static Window queries(const schedule::WorkItem& item, int part) {
    Window window = held_window(item, Side::kQuery);
    window.first.row += part * kGroupRows;
    window.rows -= part * kGroupRows;
    return window;
  }

  FOVEATE_DEVICE static void load(Shared& shared, const ForwardParams& params) {
    const BoxedInputs& inputs = params.boxed;
    ptx::prefetch_map(&inputs.q);
    ptx::prefetch_map(&inputs.k);
    ptx::prefetch_map(&inputs.v);
    u32 step = 0;
    for (auto work = shared.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      const int kv_head = item.head / params.common.group_size;
      // A single buffer comes free too late to hide a trip to memory.
      if (kShape.tile_stages == 1 && ptx::elect()) {
        FOVEATE_NO_UNROLL
        for (int part = 0; part < kQueryParts; ++part)
          shared.q[0].prefetch(inputs.q, queries(item, part));
      }
      KeyBlocks::Walk walk(item);
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        shared.work.report_blocks_left(left, work.blocks());
        const KeyBlocks::Header block = walk.next(params.common, item);
        const Window keys = streamed_window(item, Side::kKey, kv_head, block.column);
        load_next(shared.keys.ring, shared.keys.wide, step, inputs.k, keys);
        FOVEATE_NO_UNROLL
        for (int part = 0; left == work.blocks() && part < kQueryParts; ++part) {
          load_next(shared.q_ring, shared.q, work.count() * kQueryParts + part, inputs.q,
                    queries(item, part));
        }
        shared.blocks.load(step, params.common, item, item.head, block);
        if constexpr (kFp8Products) {
          load_next(shared.values.narrow_ring, shared.values.narrow, step, inputs.v, keys);
        } else {
          load_next(shared.values.ring, shared.values.wide, step, inputs.v, keys);
        }
      }
    }
  }
};

}  // namespace foveate::hopper

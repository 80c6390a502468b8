// Results shaped like the score matrix: the attention weights, or the bias's gradient summed over
// its broadcast axes. The sums stay in registers, so nothing is expanded and the bits repeat.
// Expects `constexpr ScoreOutputConfig kConfig`.
#pragma once

#include "kernels/hopper/backward/ds.cuh"
#include "kernels/hopper/backward/query_loader.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;
constexpr bool kWideResult = kConfig.gradient && kVariant.bias_fp32;

struct Shared : QueryHolder<kVariant, kShape, kConfig.gradient> {
  BuffersAfter<KeyBlocks, float[kKeys], kShape.consumer_warps()> column_sums;
};
static_assert(fits_in<Shared, decltype(Shared::column_sums)>(kConfig.shared_bytes()));

FOVEATE_DEVICE void load(Shared& shared, const ScoreOutputParams& params) {
  u32 held = 0;
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const bool closes = work.item().task == schedule::Task::kCloseTile;
    __syncwarp();  // once the next item is asked for, this one may be overwritten
    if (closes) {
      shared.work.report_blocks_left(1, 1);
    } else {
      shared.load(work, held++, step, params.common, params.inputs, params.dout);
    }
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const ScoreOutputParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    sums_.clear();
    for (auto work = shared_.work.first(); work; work = work.next()) {
      if (ptx::uniform(work.item().task == schedule::Task::kCloseTile ? 1 : 0) != 0) {
        store(work.item());
        sums_.clear();
      } else {
        add_item(work);
      }
      work.release();
    }
  }

 private:
  FOVEATE_DEVICE void add_item(const WorkQueue::Cursor& work) {
    const schedule::WorkItem& item = work.item();
    const Both<Row> mine = kernels::thread_rows(item, Side::kQuery, warp_ * kWarpRows);
    logits_.begin(item.visibility(params_.common.schedule.tiling.band), mine, item.columns);
    logits_.enter(item.sequence, {{item.head, item.head}});
    RowLseDelta lse_delta{};
    lse_delta.read<kConfig.gradient>(params_.normalizers, params_.delta, mine);
    const Both<bool> used{{mine[0].used, mine[1].used}};
    schedule::BandBlocks<kKeys> blocks{ptx::uniform(item.columns.begin), work.blocks()};
    FOVEATE_NO_UNROLL
    for (; blocks.left > 0; blocks.next(), ++step_) {
      add_block(blocks.upcoming(), lse_delta, used, blocks.left == 1);
    }
    ++held_;
  }

  // Loads bound this kernel, so each operand is released as early as it can be, and the two
  // products don't overlap.
  FOVEATE_DEVICE void add_block(int key, const RowLseDelta& lse_delta, Both<bool> used, bool last) {
    Fragment<kKeys> weights;
    multiply(weights, shared_.q_pipe, shared_.q, shared_.k_pipe, shared_.k, last);
    const auto block = shared_.blocks.await(step_, key, warp_ * kWarpRows);
    logits_.apply(weights, block);
    shared_.blocks.release(step_);
    kernels::recompute_weights(weights, logits_.units(), ptx::any_lane(lse_delta.large()),
                               lse_delta);
    const auto survivors = logits_.survivors<kKeys>(block.column);
    Fragment<kKeys> ds;
    if constexpr (kConfig.gradient) {
      multiply(ds, shared_.dout_pipe, shared_.dout, shared_.v_pipe, shared_.v, last);
    }
    sums_.each([&](float& sum, Cell cell) {
      const float weight = weights.value[cell.index];
      if (!used[cell.half()]) return;
      if constexpr (kConfig.gradient) {
        sum += weight * (survivors.keep(cell, ds.value[cell.index]) * logits_.survivor_scale() -
                         lse_delta.delta(cell));
      } else {
        sum += survivors.has(cell) ? weight : -weight;
      }
    });
  }

  template <class HeldPipe, class Held, class StreamedPipe, class Streamed>
  FOVEATE_DEVICE void multiply(Fragment<kKeys>& dots, HeldPipe& held_pipe, Held& held,
                               StreamedPipe& streamed_pipe, Streamed& streamed, bool last) const {
    held_pipe.await(held_);
    streamed_pipe.await(step_);
    start_dots<kElement>(dots, held[held_pipe.stage(held_)], warp_ / 4 * kWarpgroupRows,
                         streamed[streamed_pipe.stage(step_)]);
    wait_for_products<0>(dots);
    streamed_pipe.release(step_);
    if (last) held_pipe.release(held_);
  }

  FOVEATE_DEVICE void store(const schedule::WorkItem& tile) {
    const schedule::ResultShape& shape = params_.shape;
    if (tile.sequence.faulty != 0) sums_.each([](float& x, Cell) { x = ptx::not_a_number(); });
    if (shape.keys == 1) sum_across();
    if (shape.queries == 1) {
      store_column_sums(tile);
    } else if (!kWideResult && params_.wide_stores && tile.columns.begin + kKeys <= shape.keys) {
      store_whole_rows(tile);
    } else {
      const int query = tile.row + warp_ * kWarpRows;
      const int key = tile.columns.begin + kernels::thread_column();
      sums_.each([&](float& x, Cell cell) {
        store_one(tile, query + kernels::thread_row(cell.half()), key + cell.column(), x);
      });
    }
  }

  // Leaves each row's sum in its first column.
  FOVEATE_DEVICE void sum_across() {
    float total[2] = {};
    sums_.each([&](float& x, Cell cell) { total[cell.half()] += x; });
    sums_.value[0] = kernels::quad_sum(total[0]);
    sums_.value[2] = kernels::quad_sum(total[1]);
  }

  FOVEATE_DEVICE void store_column_sums(const schedule::WorkItem& tile) {
    constexpr int kThreads = kShape.warpgroups * kWarpgroupThreads;
    sums_.each([&](float& x, Cell cell) {
      if (cell.half() == 1) return;
      float sum = x + sums_.value[cell.index + 2];
      FOVEATE_UNROLL
      for (int step = 4; step < 32; step *= 2) sum += ptx::exchange(sum, step);
      if (ptx::lane() < 4)
        shared_.column_sums[warp_][kernels::thread_column() + cell.column()] = sum;
    });
    ptx::named_sync(1, kThreads);
    const int column = 32 * warp_ + ptx::lane();
    if (column < kKeys) {
      float sum = 0;
      for (int warp = 0; warp < kShape.consumer_warps(); ++warp)
        sum += shared_.column_sums[warp][column];
      store_one(tile, 0, tile.columns.begin + column, sum);
    }
    ptx::named_sync(1, kThreads);
  }

  FOVEATE_DEVICE void store_whole_rows(const schedule::WorkItem& tile) {
    const rules::BroadcastView& result = params_.result;
    const Strided<u16> matrix{result.at<u16>(tile.sequence.index, tile.head), 0, 0,
                              result.query_stride};
    Both<Row> mine = kernels::thread_rows(tile, Side::kQuery, warp_ * kWarpRows);
    for (Row& row : mine.of) row.used = row.owned = row.token < params_.shape.queries;
    kernels::store_rows<kElement, kKeys>(matrix, mine, sums_, scaling(mine, 1), tile.columns.begin);
  }

  FOVEATE_DEVICE void store_one(const schedule::WorkItem& tile, int query, int key, float x) const {
    if (query >= params_.shape.queries || key >= params_.shape.keys) return;
    if (kWideResult || (kConfig.gradient && params_.in_parts)) {
      *params_.result.at<float>(tile.sequence.index, tile.head, query, key) = x;
    } else {
      *params_.result.at<u16>(tile.sequence.index, tile.head, query, key) =
          static_cast<u16>(ptx::pack<kElement>(x, 0));
    }
  }

  Shared& shared_;
  const ScoreOutputParams& params_;
  int warp_;
  u32 held_ = 0;
  u32 step_ = 0;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  Fragment<kKeys> sums_;
};

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_score_output(const __grid_constant__ ScoreOutputParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  const auto schedule = [&] {
    shared.work.serve(
        schedule::ScoreTileScheduler(params.common.schedule, params.shape, blockIdx.x, gridDim.x),
        [&](schedule::WorkItem& item) {
          if (item.task != schedule::Task::kCloseTile)
            Shared::KeyBlocks::count(params.common, item);
        });
  };
  run_roles<kConfig.warps()>(
      shared, schedule,
      [&](int warp) {
        if (warp == kLoaderWarp) load(shared, params);
      },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

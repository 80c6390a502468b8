// The forward pass. A block holds a tile of queries and streams keys and values past it, last
// block first. Expects `constexpr ForwardConfig kConfig`.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;

struct Shared {
  Tile<kConfig.rows(), kVariant.head_dim> q[kShape.tile_stages];
  Tile<kKeys, kVariant.head_dim> k[kShape.head_stages];
  Tile<kKeys, kVariant.value_dim> v[kShape.value_stages];
  Ring<kShape.tile_stages> q_ring;
  Ring<kShape.head_stages> k_ring;
  Ring<kShape.value_stages> v_ring;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    q_ring.init(1, kShape.consumer_warps());
    k_ring.init(1, kShape.consumer_warps());
    v_ring.init(1, kShape.consumer_warps());
    work.init(kShape.consumer_warps());
  }

  // One a consumer warp, after this struct, if the configuration has room for them.
  FOVEATE_DEVICE Tile<kWarpRows, kVariant.value_dim>& staging(int warp) {
    return reinterpret_cast<Tile<kWarpRows, kVariant.value_dim>*>(this + 1)[warp];
  }
};

FOVEATE_DEVICE void load(Shared& shared, const ForwardParams& params) {
  ptx::prefetch_map(&params.q);
  ptx::prefetch_map(&params.k);
  ptx::prefetch_map(&params.v);
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const int kv_head = item.head / params.group_size;
    const Window queries = held_window(item, Side::kQuery);
    // A single buffer comes free too late to hide a trip to memory.
    if (kShape.tile_stages == 1 && ptx::elect()) shared.q[0].prefetch(params.q, queries);
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      shared.work.report_blocks_left(left, work.blocks());
      const int key = item.columns.begin + (left - 1) * kKeys;
      const Window keys = streamed_window(item, Side::kKey, kv_head, key);
      load_next(shared.k_ring, shared.k, step, params.k, keys);
      if (left == work.blocks()) load_next(shared.q_ring, shared.q, work.count(), params.q, queries);
      load_next(shared.v_ring, shared.v, step, params.v, keys);
    }
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const ForwardParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), turns_(warp / 4) {}

  FOVEATE_DEVICE void run() {
    WorkQueue::Cursor work = shared_.work.first();
    if (work) start_alone(work);
    while (work) {
      // Each block's softmax runs under the product of the block before it with its values.
      FOVEATE_NO_UNROLL
      while (blocks_left_ > 0) {
        overlap_scores_with_values(work);
        out_.each([&](float& x, Cell cell) { x *= softmax_.shrink(cell.half()); });
        started_ = true;
      }
      const WorkQueue::Cursor next = work.next();
      if (kConfig.chain && next) {
        const kernels::Finish finish = close_rows(work);
        begin(next);
        overlap_scores_with_values(next);
        store(work, finish);
      } else {
        start_values();
        const kernels::Finish finish = close_rows(work);
        finish_values();
        store(work, finish);
        if (!kConfig.chain && next) start_alone(next);
      }
      started_ = false;
      work = next;
    }
    if constexpr (kConfig.stage_output) ptx::wait_for_store_reads();
  }

 private:
  using Logits = kernels::Logits<kVariant.fold_scale>;

  FOVEATE_DEVICE void begin(const WorkQueue::Cursor& work) {
    const schedule::WorkItem& item = work.item();
    logits_.begin(item.visibility(params_.schedule.tiling.band), Side::kQuery,
                  item.row + warp_ * kWarpRows);
    softmax_.begin();
    blocks_left_ = work.blocks();
    first_key_ = ptx::uniform(item.columns.begin);
    shared_.q_ring.await(work.count());
  }

  FOVEATE_DEVICE void start_alone(const WorkQueue::Cursor& work) {
    begin(work);
    shared_.k_ring.await(step_);
    start_scores(work, step_);
    finish_scores<0>(work, step_);
    weights_.assign(scores_);
  }

  FOVEATE_DEVICE void overlap_scores_with_values(const WorkQueue::Cursor& work) {
    shared_.k_ring.await(step_ + 1);
    turns_.take();
    start_scores(work, step_ + 1);
    start_values();
    turns_.pass();
    finish_scores<1>(work, step_ + 1);
    if (EXP & 1) {
      pin(scores_);
      shared_.v_ring.await(step_);
    }
    finish_values();
    weights_.assign(scores_);
  }

  FOVEATE_DEVICE void start_scores(const WorkQueue::Cursor& work, u32 step) {
    start_dots<kElement>(scores_, shared_.q[shared_.q_ring.stage(work.count())],
                         warp_ / 4 * kGroupRows, shared_.k[shared_.k_ring.stage(step)]);
  }

  template <int kStillRunning>
  FOVEATE_DEVICE void finish_scores(const WorkQueue::Cursor& work, u32 step) {
    wait_for_products<kStillRunning>(scores_);
    shared_.k_ring.release(step);
    if (--blocks_left_ == 0) shared_.q_ring.release(work.count());
    logits_.apply(scores_, params_.scores, first_key_ + blocks_left_ * kKeys);
    softmax_.absorb(scores_, Logits::units(params_.scores));
  }

  FOVEATE_DEVICE void start_values() {
    shared_.v_ring.await(step_);
    start_weighted_sum(out_, weights_, shared_.v[shared_.v_ring.stage(step_)], started_);
  }

  FOVEATE_DEVICE void finish_values() {
    wait_for_products<0>(out_, weights_);
    shared_.v_ring.release(step_++);
  }

  // Writes the LSE, and says how to normalise the rows.
  FOVEATE_DEVICE kernels::Finish close_rows(const WorkQueue::Cursor& work) const {
    const kernels::WarpRows rows(work.item(), Side::kQuery, warp_ * kWarpRows);
    kernels::Finish finish{};
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [sum, lse] = softmax_.total(half, Logits::units(params_.scores));
      finish.set(rows, half, ptx::reciprocal(sum), sum != 0);
      if (params_.lse.data != nullptr && kernels::thread_column() == 0 && rows.owns(half)) {
        const float result = finish.blank[half] ? -ptx::infinity() : lse;
        *params_.lse.at(rows.position(half)) = rows.faulty ? ptx::not_a_number() : result;
      }
    }
    return finish;
  }

  FOVEATE_DEVICE void store(const WorkQueue::Cursor& work, const kernels::Finish& finish) {
    const kernels::WarpRows rows(work.item(), Side::kQuery, warp_ * kWarpRows);
    if constexpr (kConfig.stage_output) {
      store_rows_staged<kElement>(params_.out_map, shared_.staging(warp_), rows, out_, finish);
    } else {
      kernels::store_rows<kElement, kVariant.value_dim>(params_.out, rows, out_, finish);
    }
    work.release();
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warp_;
  Turns<kShape.groups> turns_;
  u32 step_ = 0;  // the block whose weights wait for their values
  int blocks_left_ = 0;
  int first_key_ = 0;
  bool started_ = false;  // whether out_ holds anything of this tile
  Logits logits_;
  kernels::Softmax softmax_;
  Fragment<kKeys> scores_;
  Packed<kElement, kKeys> weights_;
  Fragment<padded(kVariant.value_dim)> out_;
};

extern "C" __global__ void __launch_bounds__(kShape.threads(), 1)
    foveate_forward(const __grid_constant__ ForwardParams params) {
  static_assert(sizeof(Shared) + (kConfig.stage_output ? tile_bytes(kConfig.rows(), kVariant.value_dim) : 0) <=
                kConfig.shared_bytes());
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kShape.groups>(
      shared, params.schedule, [&] { load(shared, params); },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

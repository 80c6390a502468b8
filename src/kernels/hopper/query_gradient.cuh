// dQ, and the row statistics that the key gradients need. A block holds a tile of Q and dO and
// streams keys and values past it. Expects `constexpr QueryGradientConfig kConfig`.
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
  Tile<kConfig.rows(), kVariant.value_dim> dout[kShape.tile_stages];
  Tile<kKeys, kVariant.head_dim> k[kShape.head_stages];
  Tile<kKeys, kVariant.value_dim> v[kShape.value_stages];
  Ring<kShape.tile_stages> held_ring;
  Ring<kShape.head_stages> k_ring;
  Ring<kShape.value_stages> v_ring;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    held_ring.init(2, kShape.consumer_warps());
    k_ring.init(1, kShape.consumer_warps());
    v_ring.init(1, kShape.consumer_warps());
    work.init(kShape.consumer_warps());
  }
};
static_assert(sizeof(Shared) <= kConfig.shared_bytes());

FOVEATE_DEVICE void load(Shared& shared, const QueryGradientParams& params) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const int kv_head = item.head / params.group_size;
    const Window queries = held_window(item, Side::kQuery);
    if (ptx::elect()) {
      shared.dout[0].prefetch(params.out_map, queries);
      shared.dout[0].prefetch(params.dout_map, queries);
      shared.q[0].prefetch(params.q, queries);
    }
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      shared.work.report_blocks_left(left, work.blocks());
      const int key = item.columns.begin + (left - 1) * kKeys;
      const Window keys = streamed_window(item, Side::kKey, kv_head, key);
      load_next(shared.k_ring, shared.k, step, params.k, keys);
      load_next(shared.v_ring, shared.v, step, params.v, keys);
      if (left == work.blocks()) {
        load_next(shared.held_ring, shared.q, work.count(), params.q, queries);
        load_next(shared.held_ring, shared.dout, work.count(), params.dout_map, queries);
      }
    }
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const QueryGradientParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      find_row_statistics(kernels::WarpRows(item, Side::kQuery, warp_ * kWarpRows));
      const rules::Visibility visibility = item.visibility(params_.schedule.tiling.band);
      logits_.begin(visibility, Side::kQuery, item.row + warp_ * kWarpRows);
      const Range seen = group_reach(visibility, Side::kQuery, item.row + group_row());
      const int first_key = ptx::uniform(item.columns.begin);
      dq_.clear();

      shared_.held_ring.await(work.count());
      FOVEATE_NO_UNROLL
      for (int key = first_key + (work.blocks() - 1) * kKeys; key >= first_key; key -= kKeys) {
        if (seen.meet({key, key + kKeys}).empty()) {
          shared_.k_ring.skip(step_);
          shared_.v_ring.skip(step_);
        } else {
          add_block(shared_.held_ring.stage(work.count()), key);
        }
        ++step_;
      }
      shared_.held_ring.release(work.count());

      const kernels::WarpRows rows(item, Side::kQuery, warp_ * kWarpRows);
      kernels::store_rows<kElement, kVariant.head_dim>(
          params_.dq, rows, dq_, kernels::Finish::scaling(rows, params_.scores.scale));
      work.release();
    }
  }

 private:
  using Logits = kernels::Logits<kVariant.fold_scale>;
  using RowShare = kernels::RowShare<kVariant.value_dim>;

  FOVEATE_DEVICE int group_row() const { return warp_ / 4 * kGroupRows; }

  FOVEATE_DEVICE void find_row_statistics(const kernels::WarpRows& rows) {
    // All loads go out before the first use, so that they share one wait.
    const RowShare out[2] = {{params_.out.at(rows.position(0)), rows.uses(0)},
                             {params_.out.at(rows.position(1)), rows.uses(1)}};
    const RowShare dout[2] = {{params_.dout.at(rows.position(0)), rows.uses(0)},
                              {params_.dout.at(rows.position(1)), rows.uses(1)}};
    float lse[2] = {};
    float dlse[2] = {};
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!rows.uses(half)) continue;
      lse[half] = *params_.lse.at(rows.position(half));
      if (params_.dlse.data != nullptr) dlse[half] = *params_.dlse.at(rows.position(half));
    }
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shift_[half] = kernels::Shift::from_lse(lse[half]);
      // A row without keys has an infinite LSE, whose gradient may well be NaN.
      const bool has_keys = fabsf(lse[half]) != ptx::infinity();
      delta_[half] = out[half].dot<kElement>(dout[half]) - (has_keys ? dlse[half] : 0);
      if (rows.uses(half) && kernels::thread_column() == 0) {
        *params_.statistics.shift.at(rows.position(half)) = shift_[half].value;
        *params_.statistics.delta.at(rows.position(half)) = delta_[half];
      }
    }
  }

  FOVEATE_DEVICE void add_block(int held, int key) {
    const auto& k = shared_.k[shared_.k_ring.stage(step_)];
    const auto& v = shared_.v[shared_.v_ring.stage(step_)];
    Fragment<kKeys> weights;
    Fragment<kKeys> slopes;  // dP, then dS
    Packed<kElement, kKeys> packed_slopes;

    shared_.k_ring.await(step_);
    start_dots<kElement>(weights, shared_.q[held], group_row(), k);
    shared_.v_ring.await(step_);
    start_dots<kElement>(slopes, shared_.dout[held], group_row(), v);

    wait_for_products<1>(weights);
    logits_.apply(weights, params_.scores, key);
    kernels::recompute_weights(weights, Logits::units(params_.scores),
                               ptx::any_lane(shift_[0].large() || shift_[1].large()),
                               [&](Cell cell) { return shift_[cell.half()]; });

    wait_for_products<0>(slopes);
    shared_.v_ring.release(step_);
    slopes.each(
        [&](float& x, Cell cell) { x = weights.value[cell.index] * (x - delta_[cell.half()]); });
    packed_slopes.assign(slopes);

    start_weighted_sum(dq_, packed_slopes, k);
    wait_for_products<0>(dq_, packed_slopes);
    shared_.k_ring.release(step_);
  }

  Shared& shared_;
  const QueryGradientParams& params_;
  int warp_;
  u32 step_ = 0;
  Logits logits_;
  kernels::Shift shift_[2];
  float delta_[2];
  Fragment<padded(kVariant.head_dim)> dq_;
};

extern "C" __global__ void __launch_bounds__(kShape.threads(), 1)
    foveate_query_gradient(const __grid_constant__ QueryGradientParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kShape.groups>(
      shared, params.schedule, [&] { load(shared, params); },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

// dQ, and the row statistics that the other gradients need. A block holds a tile of Q and dO and
// streams keys and values past it. Expects `constexpr QueryGradientConfig kConfig`.
#pragma once

#include "kernels/hopper/query_loader.cuh"
#include "kernels/hopper/slopes.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;

using Shared = QueryHolder<kVariant, kShape, true>;
static_assert(fits_in<Shared, Shared::KeyBlocks>(kConfig.shared_bytes()));

FOVEATE_DEVICE void load(Shared& shared, const QueryGradientParams& params) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    // The consumers read O and dO themselves as soon as they start the tile.
    if (ptx::elect()) {
      const Window queries = held_window(work.item(), Side::kQuery);
      shared.dout[0].prefetch(params.out_map, queries);
      shared.dout[0].prefetch(params.dout_map, queries);
      shared.q[0].prefetch(params.inputs.q, queries);
    }
    shared.load(work, work.count(), step, params.common, params.inputs, params.dout_map);
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const QueryGradientParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      terms_ = find_row_terms<kElement, kVariant.value_dim>(params_.rows, rows(item));
      const rules::Visibility visibility = item.visibility(params_.common.schedule.tiling.band);
      logits_.begin(visibility, rows(item), item.columns);
      logits_.enter(item.sequence, {{item.head, item.head}});
      const Range seen = group_reach(visibility, Side::kQuery, item.row + group_row());
      const int first_key = ptx::uniform(item.columns.begin);
      dq_.clear();

      shared_.q_ring.await(work.count());
      shared_.dout_ring.await(work.count());
      FOVEATE_NO_UNROLL
      for (int key = first_key + (work.blocks() - 1) * kKeys; key >= first_key;
           key -= kKeys, ++step_) {
        const auto block = shared_.blocks.await(step_, key, warp_ * kWarpRows);
        if (seen.meet({block.column, block.column + kKeys}).empty()) {
          shared_.blocks.release(step_);
          shared_.k_ring.skip(step_);
          shared_.v_ring.skip(step_);
        } else {
          add_block(shared_.q_ring.stage(work.count()), block);
        }
      }
      shared_.q_ring.release(work.count());
      shared_.dout_ring.release(work.count());

      kernels::store_rows<kElement, kVariant.head_dim>(
          params_.dq, rows(item), dq_, scaling(rows(item), params_.common.scores.scores.scale));
      work.release();
    }
  }

 private:
  FOVEATE_DEVICE int group_row() const { return warp_ / 4 * kGroupRows; }
  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    return kernels::thread_rows(item, Side::kQuery, warp_ * kWarpRows);
  }

  FOVEATE_DEVICE void add_block(int held, const Shared::KeyBlocks::Block& block) {
    const auto& k = shared_.k[shared_.k_ring.stage(step_)];
    const auto& v = shared_.v[shared_.v_ring.stage(step_)];
    Fragment<kKeys> weights;
    Fragment<kKeys> slopes;
    Packed<kElement, kKeys> packed_slopes;

    shared_.k_ring.await(step_);
    start_dots<kElement>(weights, shared_.q[held], group_row(), k);
    shared_.v_ring.await(step_);
    start_dots<kElement>(slopes, shared_.dout[held], group_row(), v);
    finish_weights_and_slopes(weights, slopes, logits_, block, terms_,
                              logits_.survivors<kKeys>(block.column), [] {});
    shared_.v_ring.release(step_);
    shared_.blocks.release(step_);

    packed_slopes.assign(slopes);
    start_weighted_sum(dq_, packed_slopes, k);
    wait_for_products<0>(dq_, packed_slopes);
    shared_.k_ring.release(step_);
  }

  Shared& shared_;
  const QueryGradientParams& params_;
  int warp_;
  u32 step_ = 0;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  RowTerms terms_;
  Fragment<padded(kVariant.head_dim)> dq_;
};

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_query_gradient(const __grid_constant__ QueryGradientParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kConfig.warps()>(
      shared, [&] { Shared::KeyBlocks::serve(shared.work, params.common); },
      [&](int warp) {
        if (warp == kLoaderWarp) load(shared, params);
      },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

// dQ, and the row statistics that the other gradients need. A CTA holds a tile of Q and dO and
// streams keys and values past it. Expects `constexpr QueryGradientConfig kConfig`.
#pragma once

#include "kernels/fragment/row_dots.cuh"
#include "kernels/hopper/backward/ds.cuh"
#include "kernels/hopper/backward/query_loader.cuh"
#include "kernels/ptx/counts.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;

struct Shared : QueryHolder<kVariant, kShape, true, kConfig.halved> {
  PartialSums<KeyBlocks, kConfig.halved ? kShape.consumer_warps() : 0, kKeys> partial_sums;
};
static_assert(fits_in<Shared, decltype(Shared::partial_sums)>(kConfig.shared_bytes()));

using HeadColumns = Shared::HeadColumns;
using ValueColumns = Shared::ValueColumns;

FOVEATE_DEVICE void prefetch_residuals(const Strided<const char>& residuals,
                                       const Window& queries) {
  if (residuals.data == nullptr) return;
  FOVEATE_NO_UNROLL
  for (int row = ptx::lane(); row < lesser(queries.rows, kConfig.rows()); row += 32) {
    const char* first = residuals.at(queries.first) + row * residuals.row_stride;
    for (int byte = 0; byte < kVariant.value_dim; byte += 128) ptx::prefetch_line(first + byte);
  }
  __syncwarp();
}

FOVEATE_DEVICE void load(Shared& shared, const QueryGradientParams& params) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    // The consumers want these two as soon as they start the tile, and read O themselves.
    if (ptx::elect()) {
      const Window queries = held_window(work.item(), Side::kQuery);
      shared.dout[0].prefetch(params.out_map, queries, ValueColumns::first());
      shared.dout[0].prefetch(params.dout_map, queries, ValueColumns::first());
    }
    prefetch_residuals(params.rows.residuals, held_window(work.item(), Side::kQuery));
    shared.load(work, work.count(), step, params.common, params.inputs, params.dout_map);
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const QueryGradientParams& params, int warp)
      : shared_(shared),
        params_(params),
        warp_(warp),
        adder_(shared.partial_sums, warp),
        logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      lse_delta_ = find_lse_delta(params_.rows, rows(item), [&] { return row_dots(work); });
      const rules::Visibility visibility = item.visibility(params_.common.schedule.tiling.band);
      logits_.begin(visibility, rows(item), item.columns);
      if constexpr (kVariant.rules.learns) logits_.hide_unused(rows(item));
      logits_.enter(item.sequence, {{item.head, item.head}});
      const Range seen =
          uniform(warpgroup_reach(visibility, Side::kQuery, item.row + warpgroup_row()).any);
      const schedule::BandBlocks<kKeys> blocks{ptx::uniform(item.columns.begin), work.blocks()};
      dq_.clear();

      shared_.q_pipe.await(work.count());
      blocks.each([&](int key) {
        const auto block = shared_.blocks.await(step_, key, warp_ * kWarpRows);
        if (seen.meet({block.column, block.column + kKeys}).empty()) {
          shared_.blocks.release(step_);
          shared_.k_pipe.skip(step_);
          shared_.v_pipe.skip(step_);
          release_tile(work.count(), key == blocks.first);
        } else {
          add_block(work.count(), block, key == blocks.first);
        }
        ++step_;
      });

      HeadColumns::store<kElement>(params_.dq, rows(item), dq_, params_.common.scores.scale);
      work.release();
    }
    adder_.leave();
  }

 private:
  FOVEATE_DEVICE int warpgroup_row() const { return warp_ / 4 * kWarpgroupRows; }
  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    return kernels::thread_rows(item, Side::kQuery, warp_ * kWarpRows);
  }

  FOVEATE_DEVICE Both<float> row_dots(const WorkQueue::Cursor& work) {
    if constexpr (!kConfig.halved) return own_row_dots<ValueColumns::kWidth>(work);
    Fragment<8> dots{};
    shared_.dout_pipe.await(work.count());  // even if all its columns lie past the last
    ValueColumns::with_count([&]<int kCount>() {
      const Both<float> own = own_row_dots<kCount>(work);
      dots = {{own[0], own[1]}};
    });
    adder_.complete(dots);
    return {{dots.value[0], dots.value[1]}};
  }

  template <int kCount>
  FOVEATE_DEVICE Both<float> own_row_dots(const WorkQueue::Cursor& work) {
    const int first = ValueColumns::first();
    const auto out = shares_of<kCount>(params_.rows.out, rows(work.item()), first);
    const auto residuals = residuals_of<kCount>(params_.rows, rows(work.item()), first);
    shared_.dout_pipe.await(work.count());
    const auto& dout = shared_.dout[shared_.dout_pipe.stage(work.count())];
    kernels::RowDots<kElement> dots;
    ptx::Pair lost[2] = {};
    FOVEATE_UNROLL
    for (int i = 0; i < ceil_div(kCount, 32); ++i) {
      const auto operands = kernels::both([&](int step) {
        return ptx::load_matrices<false>(dout.operand_address(warp_ * kWarpRows, 2 * i + step));
      });
      dots.add(operands, {{out[0].part[i], out[1].part[i]}});
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 at =
            dout.offset(warp_ * kWarpRows + kernels::thread_row(half), 4 * i + ptx::lane() % 4);
        kernels::add_restored<kElement, true>(lost[half],
                                              *reinterpret_cast<const ptx::Words*>(dout.bytes + at),
                                              out[half].part[i], residuals[half].part[i]);
      }
    }
    const Both<float> rounded = dots.totals();
    return kernels::both([&](int half) {
      return rounded[half] + kernels::quad_sum(lost[half].low + lost[half].high);
    });
  }

  FOVEATE_DEVICE void release_tile(u32 tile, bool wanted) {
    shared_.q_pipe.release(tile, wanted);
    shared_.dout_pipe.release(tile, wanted);
  }

  FOVEATE_DEVICE void add_block(u32 tile, const Shared::KeyBlocks::Block& block, bool last) {
    const int held = shared_.q_pipe.stage(tile);
    const auto& k = shared_.k[shared_.k_pipe.stage(step_)];
    const auto& v = shared_.v[shared_.v_pipe.stage(step_)];
    Fragment<kKeys> weights;
    Fragment<kKeys> ds;
    Packed<kElement, kKeys> packed_ds;

    shared_.k_pipe.await(step_);
    start_dots<kElement>(weights, shared_.q[held], warpgroup_row(), k);
    shared_.v_pipe.await(step_);
    start_dots<kElement>(ds, shared_.dout[held], warpgroup_row(), v);
    finish_weights_and_ds(weights, ds, logits_, block, lse_delta_,
                          logits_.survivors<kKeys>(block.column), Ignore{},
                          [&](Fragment<kKeys>& product) { adder_.complete(product); });
    shared_.v_pipe.release(step_);
    release_tile(tile, last);
    shared_.blocks.release(step_);

    packed_ds.assign(ds);
    start_weighted_sum(dq_, packed_ds, k);
    wait_for_products<0>(dq_, packed_ds);
    shared_.k_pipe.release(step_);
  }

  Shared& shared_;
  const QueryGradientParams& params_;
  int warp_;
  decltype(Shared::partial_sums)::Adder adder_;
  u32 step_ = 0;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  RowLseDelta lse_delta_;
  Fragment<padded(HeadColumns::kWidth)> dq_;
};

extern "C" __global__ void FOVEATE_CLUSTER __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_query_gradient(const __grid_constant__ kernels::Launched<QueryGradientParams> params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  shared.partial_sums.meet();
  run_roles<kConfig.warps()>(
      shared,
      [&] {
        Shared::KeyBlocks::serve(shared.work, params.common, params.common.schedule.table, Ignore{},
                                 turns_of_cta<kConfig.halved>());
      },
      [&](int warp) {
        if (warp == kLoaderWarp) load(shared, params);
      },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

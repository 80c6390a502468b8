// Forward mode. A CTA holds a tile of Q and its tangent, and streams keys and values past it with
// theirs. Expects `constexpr TangentConfig kConfig`.
#pragma once

#include "kernels/fragment/tangent.cuh"
#include "kernels/hopper/blocks.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;

// A matrix and its tangent, which come and go together.
template <int kRows, int kDim>
struct Dual {
  Tile<kRows, kDim> value;
  Tile<kRows, kDim> tangent;

  // For a whole warp.
  FOVEATE_DEVICE void load(const TensorMap& values, const TensorMap& tangents, const Window& window,
                           ptx::Barrier& full) {
    load_tile(value, values, window, full);
    load_tile(tangent, tangents, window, full);
  }
};

struct Shared {
  BuffersAfter<Control, Dual<kConfig.rows(), kVariant.head_dim>, kShape.tile_stages> q;
  BuffersAfter<decltype(q), Dual<kKeys, kVariant.head_dim>, kShape.head_stages> k;
  BuffersAfter<decltype(k), Dual<kKeys, kVariant.value_dim>, kShape.value_stages> v;
  using KeyBlocks = Blocks<decltype(v), kVariant, Side::kQuery, kConfig.rows(), kKeys>;
  Pipeline<kShape.tile_stages> q_pipe;
  Pipeline<kShape.head_stages> k_pipe;
  Pipeline<kShape.value_stages> v_pipe;
  KeyBlocks blocks;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    q_pipe.init(2, kShape.consumer_warps());
    k_pipe.init(2, kShape.consumer_warps());
    v_pipe.init(2, kShape.consumer_warps());
    blocks.init(kShape.consumer_warps());
    work.init(kShape.consumer_warps());
  }
};
static_assert(fits_in<Shared, Shared::KeyBlocks>(kConfig.shared_bytes()));

FOVEATE_DEVICE void load(Shared& shared, const TangentParams& params) {
  const TmaInputs& inputs = params.inputs;
  const TmaInputs& tangents = params.tangents;
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const int kv_head = item.head / params.common.group_size;
    Shared::KeyBlocks::Iterator iterator(item);
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      shared.work.report_blocks_left(left, work.blocks());
      const schedule::Block block = Shared::KeyBlocks::next(iterator, params.common, item);
      const Window keys = streamed_window(item, Side::kKey, kv_head, block.column);
      shared.k[shared.k_pipe.stage(step)].load(inputs.k, tangents.k, keys,
                                               shared.k_pipe.claim(step));
      if (left == work.blocks()) {
        shared.q[shared.q_pipe.stage(work.count())].load(inputs.q, tangents.q,
                                                         held_window(item, Side::kQuery),
                                                         shared.q_pipe.claim(work.count()));
      }
      shared.blocks.load(step, params.common, item, item.head, block);
      shared.v[shared.v_pipe.stage(step)].load(inputs.v, tangents.v, keys,
                                               shared.v_pipe.claim(step));
    }
  }
}

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const TangentParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      const Both<Row> rows = kernels::thread_rows(item, Side::kQuery, warp_ * kWarpRows);
      kernels::Tangent<kVariant> tangent(params_.operands, item, rows);
      logits_.begin(item.visibility(params_.common.schedule.tiling.band), rows, item.columns);
      logits_.enter(item.sequence, {{item.head, item.head}});
      const schedule::BandBlocks<kKeys> blocks{ptx::uniform(item.columns.begin), work.blocks()};
      sums_.clear();
      kernels::TangentRuns<kElement, kKeys> runs;
      kernels::Carry<padded(kVariant.value_dim)> carry;

      shared_.q_pipe.await(work.count());
      blocks.each([&](int key) {
        add_block(tangent, work.count(), key, key == blocks.first);
        runs.end_block(sums_, carry);
        ++step_;
      });
      runs.join(sums_, carry);

      const Both<kernels::Finish> finish = tangent.finish(sums_, 0, logits_.survivor_scale());
      kernels::store_rows<kElement, kVariant.value_dim>(params_.operands.dout, rows, sums_, finish);
      work.release();
    }
  }

 private:
  FOVEATE_DEVICE void add_block(kernels::Tangent<kVariant>& tangent, u32 tile, int key, bool last) {
    const auto& q = shared_.q[shared_.q_pipe.stage(tile)];
    const auto& k = shared_.k[shared_.k_pipe.stage(step_)];
    const auto& v = shared_.v[shared_.v_pipe.stage(step_)];
    const int first_row = warp_ / 4 * kWarpgroupRows;
    const auto block = shared_.blocks.await(step_, key, warp_ * kWarpRows);
    Fragment<kKeys> weights;
    Fragment<kKeys> ds;

    shared_.k_pipe.await(step_);
    start_dots<kElement>(weights, q.value, first_row, k.value);
    start_dots<kElement>(ds, q.tangent, first_row, k.value);
    start_dots<kElement>(ds, q.value, first_row, k.tangent, true);
    wait_for_products<0>(weights, ds);
    shared_.k_pipe.release(step_);
    shared_.q_pipe.release(tile, last);
    tangent.weigh(weights, ds, logits_, block.column, params_.common.scores.scale,
                  [&](auto on_derivative) { logits_.apply(weights, block, on_derivative); });
    shared_.blocks.release(step_);

    Packed<kElement, kKeys> p;
    Packed<kElement, kKeys> r;
    p.assign(weights);
    r.assign(ds);
    pin(r);
    shared_.v_pipe.await(step_);
    start_weighted_sum(sums_, p, v.tangent);
    start_weighted_sum(sums_, r, v.value);
    wait_for_products<0>(sums_, p, r);
    shared_.v_pipe.release(step_);
  }

  Shared& shared_;
  const TangentParams& params_;
  int warp_;
  u32 step_ = 0;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  Fragment<padded(kVariant.value_dim)> sums_;
};

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_tangent(const __grid_constant__ TangentParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kConfig.warps()>(
      shared,
      [&] { Shared::KeyBlocks::serve(shared.work, params.common, params.common.schedule.table); },
      [&](int warp) {
        if (warp == kLoaderWarp) load(shared, params);
      },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

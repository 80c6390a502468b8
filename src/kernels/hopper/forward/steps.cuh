// The steps of a consumer warp in the forward pass, which its loop puts in order.
#pragma once

#include "kernels/fragment/carry.cuh"
#include "kernels/fragment/residual.cuh"
#include "kernels/fragment/row_end.cuh"
#include "kernels/hopper/forward/shared.cuh"

namespace foveate::hopper {

using Scores = Fragment<kKeys>;
using Weights = Packed<kWeight, kKeys>;
using Logits = kernels::Logits<kVariant, Side::kQuery>;
using Terms = Logits::Terms<kKeys, !kConfig.pack_gqa>;
using Carry = kernels::Carry<padded(kConfig.out_dim())>;

template <class Softmax>
class Steps {
 public:
  FOVEATE_DEVICE Steps(Shared& shared, const ForwardParams& params, int warp)
      : shared_(shared),
        params_(params),
        warp_(warp),
        ping_pong_(warp / 4),
        logits_(params.common.scores) {}

 protected:
  static constexpr int kOutDim = kConfig.out_dim();

  FOVEATE_DEVICE u32 q_use(const Work& work) const {
    return work.count() * kQueryParts + (kQueryParts > 1 ? warp_ / 4 : 0);
  }

  FOVEATE_DEVICE int warp_row() const {
    return (kConfig.halved || kConfig.siblings ? warp_ % 4 : warp_) * kWarpRows;
  }
  FOVEATE_DEVICE int first_out_column() const { return kConfig.halved ? warp_ / 4 * kOutDim : 0; }

  FOVEATE_DEVICE Row row(const schedule::WorkItem& item, int in_warp) const {
    Row found(item, Side::kQuery, warp_row() + in_warp, pack_of(params_));
    if constexpr (kConfig.siblings) found.position.head = item.head * kSiblings + warp_ / 4;
    return found;
  }

  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    return kernels::both([&](int half) { return row(item, kernels::thread_row(half)); });
  }

  FOVEATE_DEVICE kernels::Units units() const { return logits_.units(); }

  FOVEATE_DEVICE Terms terms(int column) const {
    return logits_.terms<kKeys, !kConfig.pack_gqa>(column);
  }

  FOVEATE_DEVICE static bool is_part(const schedule::WorkItem& item) {
    return kConfig.split_kv && ptx::uniform(item.is_part() ? 1 : 0) != 0;
  }

  FOVEATE_DEVICE void begin_blocks(const Work& work) {
    blocks_.left = work.blocks();
    blocks_.first = ptx::uniform(work.item().columns.begin);
    softmax_.begin();
    shared_.q_pipe.await(q_use(work));
  }

  // A long row's blocks go in runs, with a carry between them. This many are left after the run
  // that starts now. Blocks that depend on data are merely counted.
  FOVEATE_DEVICE int blocks_after_run() const {
    constexpr u32 kBlocks = kernels::keys_a_run(kElement) / kKeys;
    const u32 before = kVariant.skips() ? 0 : static_cast<u32>(blocks_.first) / kKeys;
    const int after = blocks_.left - 1 - static_cast<int>((before + blocks_.left - 1) % kBlocks);
    return kernels::has_runs(params_.common.schedule.tiling.band, kElement) ? greater(after, 0) : 0;
  }

  // After a run. One branch on this passes over all that only long rows need.
  FOVEATE_DEVICE bool is_done() const { return ((blocks_.left > 0) | carried_) == 0; }

  // Returns `goes_on`. If not, out_ has all of its sums again.
  FOVEATE_DEVICE bool carry_over(Carry& carry, bool goes_on) {
    if (carried_) carry.add_to(out_, softmax_, units());
    if (goes_on) carry.keep(out_, softmax_);
    carried_ = goes_on;
    return goes_on;
  }

  FOVEATE_DEVICE void begin_rules(const schedule::WorkItem& item) {
    const Both<Row> mine = rows(item);
    logits_.begin(item.visibility(params_.common.schedule.tiling.band), mine, item.columns);
    logits_.enter(item.sequence, {{mine[0].position.head, mine[1].position.head}});
  }

  // wgmma sees what cp.async has written only after a fence.
  FOVEATE_DEVICE static void see_copied_rows() {
    if constexpr (kConfig.kv == Load::kCpAsync) ptx::fence_async_reads();
  }

  FOVEATE_DEVICE void await_keys(u32 step) {
    shared_.keys.pipe.await(step);
    see_copied_rows();
  }

  FOVEATE_DEVICE auto& values() const {
    if constexpr (kOwnValues) {
      return shared_.values;
    } else {
      return shared_.keys;
    }
  }

  FOVEATE_DEVICE void await_values() { values().pipe.await(step_); }

  FOVEATE_DEVICE void start_scores(Scores& scores, const Work& work, u32 step) {
    const auto& k = shared_.keys.wide[shared_.keys.pipe.stage(step)];
    // The compiler can't tell that this is 0, and so doesn't fill registers with the descriptors of
    // a wide Q, which are otherwise the same for every block.
    const int zero = kVariant.head_dim > 128 ? (blocks_.first + blocks_.left) >> 31 : 0;
    start_dots<kConfig.fp8_products ? Element::kE4m3 : kElement>(
        scores, shared_.q[shared_.q_pipe.stage(q_use(work))],
        (kQueryParts > 1 ? 0 : warp_row() / kWarpgroupRows * kWarpgroupRows) + zero,
        k.columns_from<kConfig.q_tile_dim()>(0));
  }

  // Once the block's dot products are there.
  FOVEATE_DEVICE void release_keys(const Work& work, u32 step) {
    if constexpr (kOwnValues) shared_.keys.pipe.release(step);
    shared_.q_pipe.release(q_use(work), blocks_.left == 0);
  }

  FOVEATE_DEVICE void rescale() {
    out_.each([&](float& x, Cell cell) { x *= softmax_.shrink(cell.half()); });
  }

  FOVEATE_DEVICE void start_values(Weights& weights, bool add) {
    if constexpr (kOwnValues) see_copied_rows();
    const auto& block = values().wide[values().pipe.stage(step_)];
    // ptxas wants an instruction's registers to fit the count that the CTA starts with.
    start_weighted_sum<kConfig.warps().warpgroups() == 4 ? 128 : 256>(
        out_, weights, block.template columns_from<kOutDim>(first_out_column()), add);
  }

  FOVEATE_DEVICE void finish_values(Weights& weights) {
    wait_for_products<0>(out_, weights);
    values().pipe.release(step_++);
  }

  // Writes each row's LSE, or a part's softmax state, and says how to scale the row. A later run's
  // replace them.
  FOVEATE_DEVICE Both<kernels::Finish> end_rows(const schedule::WorkItem& item) const {
    const Both<Row> mine = rows(item);
    const bool writer = kernels::thread_column() == 0 && first_out_column() == 0;
    // Both rows' exchanges come before the first branch, so that they overlap.
    const auto totals =
        kernels::both([&](int half) { return softmax_.template total<kWeight>(half, units()); });
    const Both<rules::SoftmaxState> states{{totals[0].state, totals[1].state}};
    const Both<kernels::Finish> ends =
        is_part(item) ? end_part(item, states, writer)
                      : kernels::end_rows(params_.results, mine, states, units(), writer);
    return kernels::both([&](int half) {
      const Row& row = mine[half];
      if constexpr (kVariant.max_scores) {
        const rules::SoftmaxState exact{softmax_.peak(half, units()), states[half].sum};
        if (writer && !(kConfig.split_kv && item.is_part())) {
          kernels::write_max_score(params_.results, row, exact, units());
        }
      }
      kernels::Finish finish = ends[half];
      finish.factor *= totals[half].correction * logits_.survivor_scale();
      if (kVariant.fp8 && row.used && params_.value_scale.given()) {
        finish.factor *= *params_.value_scale.at<float>(item.sequence.index, row.position.head);
      }
      return finish;
    });
  }

  FOVEATE_DEVICE Both<kernels::Finish> end_part(const schedule::WorkItem& item,
                                                const Both<rules::SoftmaxState>& states,
                                                bool writer) const {
    return kernels::both([&](int half) {
      const Row mine = row(item, kernels::thread_row(half));
      if (writer && mine.owned) {
        params_.split_results.state(item.split_result, warp_row() + kernels::thread_row(half)) = {
            states[half].top * (kVariant.folds_late() ? units().natural : 1), states[half].sum};
      }
      return kernels::Finish(mine, 1, states[half].sum != 0);
    });
  }

  FOVEATE_DEVICE void store(const Work& work, const Both<kernels::Finish>& finish) {
    const schedule::WorkItem& item = work.item();
    if constexpr (kConfig.stage_output) {
      shared_.results.put(work.count(), warp_, out_, finish);
    } else if (is_part(item)) {
      store_part(item, finish);
    } else {
      with_own_columns([&]<int kDim>(int first) {
        kernels::store_rows<kElement, kDim>(params_.results.out, rows(item), out_, finish, first);
      });
    }
    if (kVariant.fp8 || is_part(item)) return;
    with_own_columns([&]<int kDim>(int first) {
      kernels::store_residuals<kElement, kDim>(params_.results.residuals, rows(item), out_, finish,
                                               first);
    });
  }

  template <class Store>
  FOVEATE_DEVICE void with_own_columns(Store store) const {
    if (first_out_column() == 0) {
      store.template operator()<kOutDim>(0);
    } else if constexpr (kConfig.halved) {
      store.template operator()<kVariant.value_dim - kOutDim>(kOutDim);
    }
  }

  FOVEATE_DEVICE void store_part(const schedule::WorkItem& item,
                                 const Both<kernels::Finish>& finish) {
    const Both<Row> mine = rows(item);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!mine[half].owned) continue;
      float* row =
          params_.split_results.row_of(item.split_result, warp_row() + kernels::thread_row(half)) +
          first_out_column() + kernels::thread_column();
      FOVEATE_UNROLL
      for (int octet = 0; octet < padded(kOutDim) / 8; ++octet) {
        const float* pair = &out_.value[4 * octet + 2 * half];
        *reinterpret_cast<ptx::Pair*>(row + 8 * octet) = {finish[half].scaled(pair[0]),
                                                          finish[half].scaled(pair[1])};
      }
    }
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warp_;
  // More warpgroups fall out of step by themselves, and a rule with a derivative is slow enough to
  // keep the tensor cores waiting anyway.
  PingPong<kShape.warpgroups != 2 || (kConfig.lazy && kVariant.rules.derivative) ? 1 : 2>
      ping_pong_;
  u32 step_ = 0;                          // the block whose weights wait for their values
  schedule::BandBlocks<kKeys> blocks_{};  // those whose scores are yet to come
  bool carried_ = false;                  // whether earlier runs' sums are in the Carry
  Logits logits_;
  Softmax softmax_;
  Weights weights_;
  // Left undefined, it would make NVRTC 12.8 and older serialise the products.
  Fragment<padded(kOutDim)> out_{};
};

}  // namespace foveate::hopper

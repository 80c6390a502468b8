// The forward pass. A block holds a tile of queries and streams keys and values past it. Expects
// `constexpr ForwardConfig kConfig`, and `Producers` from forward_boxed or forward_gathered.
#pragma once

#include "kernels/common/row_end.cuh"
#include "kernels/hopper/forward_shared.cuh"

namespace foveate::hopper {

class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const ForwardParams& params, int warp)
      : shared_(shared),
        params_(params),
        warp_(warp),
        turns_(warp / 4),
        logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      if constexpr (kConfig.serial) {
        attend_serially(work);
      } else {
        attend_overlapped(work);
      }
      work.release();
    }
    if constexpr (kConfig.stage_output) ptx::wait_for_store_reads();
  }

 private:
  using Scores = Fragment<kKeys>;
  struct KnownBlock : KeyBlocks::Block {
    bool cut;
  };

  // Each block's softmax runs under the product of the block before it with its values.
  FOVEATE_DEVICE void attend_overlapped(const WorkQueue::Cursor& work) {
    Scores scores;
    begin(work);
    await_keys(step_);
    start_scores(scores, work, step_);
    finish_scores<0>(scores, work, step_);
    weights_.assign(scores);

    bool started = false;  // whether out_ holds anything of this tile
    FOVEATE_NO_UNROLL
    for (; blocks_left_ > 0; started = true) {
      await_keys(step_ + 1);
      turns_.take();
      start_scores(scores, work, step_ + 1);
      await_values();
      start_values(started);
      turns_.pass();
      finish_scores<1>(scores, work, step_ + 1);
      finish_values();
      prepare_values(scores);
    }

    await_values();
    start_values(started);
    const Both<kernels::Finish> finish = end_rows(work.item());
    finish_values();
    store(work.item(), finish);
  }

  // For plain attention. A group passes over the blocks that its own rows don't see.
  FOVEATE_DEVICE void attend_serially(const WorkQueue::Cursor& work) {
    const schedule::WorkItem& item = work.item();
    begin(work);
    const Range seen = group_reach(item.visibility(params_.common.schedule.tiling.band),
                                   Side::kQuery, item.row + warp_ / 4 * kGroupRows);
    out_.clear();
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step_) {
      const int key = first_key_ + (left - 1) * kKeys;
      blocks_left_ = left;
      await_keys(step_);
      turns_.take();
      if (key >= seen.end || key + kKeys <= seen.begin) {
        turns_.pass();
        shared_.keys.ring.release(step_);
        if (left == 1) shared_.q_ring.release(q_use(work));
        await_values();
      } else {
        Scores scores;
        start_scores(scores, work, step_);
        turns_.pass();
        await_values();
        finish_scores<0>(scores, work, step_);
        prepare_values(scores);
        start_values(true);
        wait_for_products<0>(out_, weights_);
      }
      shared_.values.ring.release(step_);
    }
    store(item, end_rows(item));
  }

  FOVEATE_DEVICE void prepare_values(const Scores& scores) {
    weights_.assign(scores);
    out_.each([&](float& x, Cell cell) { x *= softmax_.shrink(cell.half()); });
  }

  FOVEATE_DEVICE u32 q_use(const WorkQueue::Cursor& work) const {
    return work.count() * kQueryParts + (kConfig.serial ? warp_ / 4 : 0);
  }

  static constexpr int kOutDim = kConfig.out_dim();

  FOVEATE_DEVICE int warp_row() const { return (kConfig.halved ? warp_ % 4 : warp_) * kWarpRows; }
  FOVEATE_DEVICE int first_out_column() const { return kConfig.halved ? warp_ / 4 * kOutDim : 0; }

  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    const int pack = kConfig.gathered ? params_.common.schedule.tiling.pack : 1;
    return kernels::thread_rows(item, Side::kQuery, warp_row(), pack);
  }

  // Weights of up to 256 use the range of e4m3.
  FOVEATE_DEVICE kernels::Units units() const {
    kernels::Units units = logits_.units();
    units.lift = kFp8Products ? 8 : 0;
    return units;
  }

  FOVEATE_DEVICE static bool is_part(const schedule::WorkItem& item) {
    return kConfig.gathered && item.splits > 1;
  }

  FOVEATE_DEVICE void begin(const WorkQueue::Cursor& work) {
    const schedule::WorkItem& item = work.item();
    const Both<Row> mine = rows(item);
    logits_.begin(item.visibility(params_.common.schedule.tiling.band), mine, item.columns);
    logits_.enter(item.sequence, {{mine[0].position.head, mine[1].position.head}});
    softmax_.begin();
    blocks_left_ = work.blocks();
    first_key_ = ptx::uniform(item.columns.begin);
    shared_.q_ring.await(q_use(work));
  }

  // Gathered rows arrive by ordinary copies, which wgmma sees only after a fence.
  FOVEATE_DEVICE static void see_gathered_rows() {
    if constexpr (kConfig.gathered) ptx::fence_async_reads();
  }

  // Also asks about the block now, while the group has time to spare.
  FOVEATE_DEVICE void await_keys(u32 step) {
    if constexpr (!kVariant.skips())
      cut_ = logits_.cuts<kKeys>(first_key_ + (blocks_left_ - 1) * kKeys);
    shared_.keys.ring.await(step);
    see_gathered_rows();
  }

  FOVEATE_DEVICE void await_values() {
    if constexpr (kOwnValues) {
      shared_.values.ring.await(step_);
    } else {
      shared_.keys.ring.await(step_);
    }
  }

  FOVEATE_DEVICE void start_scores(Scores& scores, const WorkQueue::Cursor& work, u32 step) {
    const auto& k = shared_.keys.wide[shared_.keys.ring.stage(step)];
    // The compiler can't tell that this is 0, and so doesn't fill registers with the descriptors of
    // a wide Q, which are otherwise the same for every block.
    const int zero = kVariant.head_dim > 256 ? (first_key_ + blocks_left_) >> 31 : 0;
    start_dots<kFp8Products ? Element::kE4m3 : kElement>(
        scores, shared_.q[shared_.q_ring.stage(q_use(work))],
        (kConfig.serial ? 0 : warp_row() / kGroupRows * kGroupRows) + zero,
        k.columns_from<kConfig.q_tile_dim()>(0));
  }

  template <int kStillRunning>
  FOVEATE_DEVICE void finish_scores(Scores& scores, const WorkQueue::Cursor& work, u32 step) {
    --blocks_left_;
    const auto block = shared_.blocks.await(step, first_key_ + blocks_left_ * kKeys, warp_row());
    const auto survivors = logits_.survivors<kKeys>(block.column);
    wait_for_products<kStillRunning>(scores);
    if constexpr (kOwnValues) shared_.keys.ring.release(step);
    if (blocks_left_ == 0) shared_.q_ring.release(q_use(work));
    logits_.apply(scores,
                  KnownBlock{block, kVariant.skips() ? logits_.cuts<kKeys>(block.column) : cut_});
    shared_.blocks.release(step);
    softmax_.absorb(scores, units(), [&] {
      // Within a basic block ptxas moves the wait for the running product ahead of all the work
      // that could run under it. This wait has been passed already, and only ends the block.
      // Wide values and a softcap are quicker without that.
      if constexpr (kStillRunning > 0 && kOutDim <= 128 && !kVariant.softcap) {
        pin(scores);
        await_values();
      }
    });
    scores.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
  }

  FOVEATE_DEVICE void start_values(bool add) {
    if constexpr (kOwnValues) {
      see_gathered_rows();
      start_sum(weights_, shared_.values.wide[shared_.values.ring.stage(step_)], add);
    } else {
      start_sum(weights_, shared_.keys.wide[shared_.keys.ring.stage(step_)], add);
    }
  }

  template <class Weights, class Values>
  FOVEATE_DEVICE void start_sum(Weights& weights, const Values& values, bool add) {
    if constexpr (kFp8Products) {
      start_narrow_sum(out_, weights, values, add);
    } else {
      // ptxas wants an instruction's registers to fit the count that the block starts with.
      start_weighted_sum<kConfig.warps().groups() == 4 ? 128 : 256>(
          out_, weights, values.template columns_from<kOutDim>(first_out_column()), add);
    }
  }

  FOVEATE_DEVICE void finish_values() {
    wait_for_products<0>(out_, weights_);
    if constexpr (kOwnValues) {
      shared_.values.ring.release(step_++);
    } else {
      shared_.keys.ring.release(step_++);
    }
  }

  // Writes each row's LSE, or a part's mass, and says how to scale the row.
  FOVEATE_DEVICE Both<kernels::Finish> end_rows(const schedule::WorkItem& item) const {
    const Both<Row> mine = rows(item);
    const bool writer = kernels::thread_column() == 0 && first_out_column() == 0;
    return kernels::both([&](int half) {
      const Row& row = mine[half];
      const auto [mass, correction] = softmax_.total<kElement>(half, units());
      kernels::Finish finish(row, 1, mass.sum != 0);
      if (!is_part(item)) {
        finish = kernels::end_row(params_.results, row, mass, writer);
      } else if (writer && row.owned) {
        params_.partials.mass(item.slot, warp_row() + kernels::thread_row(half)) = mass;
      }
      finish.factor *= correction * logits_.survivor_scale();
      if (kVariant.fp8 && row.used && params_.value_scale.given()) {
        finish.factor *= *params_.value_scale.at<float>(item.sequence.index, row.position.head);
      }
      return finish;
    });
  }

  FOVEATE_DEVICE void store(const schedule::WorkItem& item, const Both<kernels::Finish>& finish) {
    const Strided<u16>& out = params_.results.out;
    if constexpr (kConfig.stage_output) {
      const Window window{Row(item, Side::kQuery, warp_row(), 1).position,
                          item.sequence.q.span - item.row - warp_row()};
      store_rows_staged<kElement>(params_.out, shared_.staging[warp_], window, out_, finish);
    } else if (is_part(item)) {
      store_part(item, finish);
    } else if (first_out_column() == 0) {
      kernels::store_rows<kElement, kOutDim>(out, rows(item), out_, finish);
    } else {
      kernels::store_rows<kElement, kVariant.value_dim - kOutDim>(out, rows(item), out_, finish,
                                                                  kOutDim);
    }
  }

  FOVEATE_DEVICE void store_part(const schedule::WorkItem& item,
                                 const Both<kernels::Finish>& finish) {
    const Both<Row> mine = rows(item);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!mine[half].owned) continue;
      float* row = params_.partials.row_of(item.slot, warp_row() + kernels::thread_row(half)) +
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
  // FP8's products are too short to be worth waiting a turn for.
  Turns<kConfig.serial && kFp8Products ? 1 : kShape.groups> turns_;
  u32 step_ = 0;  // the block whose weights wait for their values
  int blocks_left_ = 0;
  int first_key_ = 0;
  bool cut_ = false;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  kernels::Softmax softmax_;
  Packed<kFp8Products ? Element::kE4m3 : kElement, kKeys> weights_;
  Fragment<padded(kOutDim)> out_;
};

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_forward(const __grid_constant__ ForwardParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kConfig.warps()>(
      shared, [&] { Producers::schedule(shared, params); },
      [&](int warp) { Producers::produce(shared, params, warp); },
      [&](int warp) { Consumer(shared, params, warp).run(); });
}

}  // namespace foveate::hopper

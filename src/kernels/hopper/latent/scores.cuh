// The warpgroup that turns each block of keys into weights, and sums the values' last panel.
#pragma once

#include "kernels/fragment/logits.cuh"
#include "kernels/fragment/row_end.cuh"
#include "kernels/hopper/latent/queries.cuh"
#include "kernels/hopper/latent/sums.cuh"

namespace foveate::hopper {

class ScoreWarp {
 public:
  FOVEATE_DEVICE ScoreWarp(Shared& shared, const ForwardParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), logits_(params.common.scores) {}

  FOVEATE_DEVICE void run(Carries& carries) {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      attend(work, carries);
      work.release();
    }
  }

 private:
  using Weights = Packed<kElement, kKeys>;

  struct Block {
    int column;
    bool cut;
    bool masked = false;
  };

  FOVEATE_DEVICE void attend(const Work& work, Carries& carries) {
    begin(work.item());
    const int first = ptx::uniform(work.item().columns.begin);
    // The block before has yet to meet its values. Had it done so at once, that would delay these
    // scores, and leave the tensor cores nothing to do under the softmax.
    bool put_off = false;
    const auto add_block = [&](int left, int before, bool last) {
      const int column = first + (left - 1) * kKeys;
      put_off ? weigh<true>(work, column, before > 1) : weigh<false>(work, column);
      put_off = !last;
      sync_score_warps();  // for the other warps' weights
      shared_.values_may_start.arrive_as_warp(!put_off);
      sums_.rescale(block_note());
      if (!put_off) {
        start_sums(step_, before > 0);
        end_sums(step_);
      }
      ++step_;
    };
    sums_.add_blocks(params_, work, softmax_, carries.of_scores, add_block);
    const EndNote note = end_rows(work.item());
    shared_.handover.post(step_ + work.count(), note);
    sums_.store(params_, work.item(), warp_, note);
  }

  FOVEATE_DEVICE void begin(const schedule::WorkItem& item) {
    queries_.load(shared_, params_, rows_of(params_, item, warp_), warp_);
    const Both<Row> rows = rows_of(params_, item, warp_);
    logits_.begin(item.visibility(params_.common.schedule.tiling.band), rows, item.columns);
    logits_.enter(item.sequence, {{rows[0].position.head, rows[1].position.head}});
    softmax_.begin();
    sums_.fragment.clear();  // or they would hold their registers while Q loads
    Queries::await();
  }

  // With kCatchUp, the block before meets its values meanwhile.
  template <bool kCatchUp>
  FOVEATE_DEVICE void weigh(const Work& work, int column, bool add = false) {
    const Block block{column, logits_.cuts<kKeys>(column)};
    Fragment<kKeys> scores;
    shared_.key_pipe.await(step_);
    queries_.start_dots(scores, shared_, shared_.block(step_));
    if constexpr (kCatchUp) {
      shared_.values_may_start.arrive_as_warp();
      start_sums(step_ - 1, add);
    }
    wait_for_products<kCatchUp ? 1 : 0>(scores);
    logits_.apply(scores, block);
    softmax_.absorb(scores, logits_.units());
    Weights weights;
    weights.assign(scores);
    post(work, weights);
    // Any earlier, and ptxas would move the wait ahead of the softmax.
    if constexpr (kCatchUp) end_sums(step_ - 1);
  }

  FOVEATE_DEVICE BlockNote block_note() const {
    return {{softmax_.shrink(0), softmax_.shrink(1)}, {softmax_.top(0), softmax_.top(1)}};
  }

  // The weights come from shared memory, as registers have no room for them beside the scores.
  FOVEATE_DEVICE void start_sums(u32 step, bool add) {
    KeyBlock& block = shared_.block(step);
    const ptx::Descriptor weights = block.weights().descriptor();
    const ptx::Descriptor values = sums_.values_of(block).descriptor();
    pin(sums_.fragment);
    ptx::wgmma_begin();
    FOVEATE_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      ptx::Wgmma<kElement, kScoreWarpColumns>::from_shared<0, 1>(
          sums_.fragment.value, weights.at(Panel::column_step(i)), values.at(KeyBlock::row_step(i)),
          add || i > 0);
    }
    ptx::wgmma_commit();
  }

  FOVEATE_DEVICE void end_sums(u32 step) {
    wait_for_products<0>(sums_.fragment);
    shared_.release_block(step);
  }

  FOVEATE_DEVICE void post(const Work& work, const Weights& weights) {
    sync_score_warps();  // each of them reads all of the panel that the weights overwrite
    store_packed(shared_.block(step_).weights(), warp_ * kWarpRows, weights);
    ptx::fence_async_reads();
    shared_.handover.post(step_ + work.count(), block_note());
  }

  // Writes each row's LSE, or a part's softmax state, and says how to scale the row.
  FOVEATE_DEVICE EndNote end_rows(const schedule::WorkItem& item) const {
    const Both<Row> rows = rows_of(params_, item, warp_);
    const bool writer = kernels::thread_column() == 0;
    const auto totals =
        kernels::both([&](int half) { return softmax_.total<kElement>(half, logits_.units()); });
    const Both<rules::SoftmaxState> states{{totals[0].state, totals[1].state}};
    const auto end_part = [&](int half) {
      if (writer && rows[half].owned) {
        params_.split_results.state(item.split_result,
                                    first_row() + warp_ * kWarpRows + kernels::thread_row(half)) =
            states[half];
      }
      return kernels::Finish(rows[half], 1, states[half].sum != 0);
    };
    const Both<kernels::Finish> ends =
        item.splits > 1 ? kernels::both(end_part)
                        : kernels::end_rows(params_.results, rows, states, logits_.units(), writer);
    return {{ends[0].factor * totals[0].correction, ends[1].factor * totals[1].correction},
            {ends[0].blank, ends[1].blank}};
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warp_;
  u32 step_ = 0;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  kernels::Softmax softmax_;
  Queries queries_;
  Sums<kValueWarpColumns, kScoreWarpColumns> sums_;
};

}  // namespace foveate::hopper

// The forward loop that keeps a row's maximum for as long as it serves. A run of ordinary blocks
// goes through a loop with nothing else in it, as each branch over rare code would cost it some 60
// cycles. Any other block leaves that loop, and is finished with care.
#pragma once

#include "kernels/fragment/lazy_softmax.cuh"
#include "kernels/hopper/forward/steps.cuh"

namespace foveate::hopper {

class Consumer : Steps<kernels::LazySoftmax<!kVariant.fp8, kVariant.max_scores>> {
 public:
  using Steps::Steps;

  FOVEATE_DEVICE void attend(const Work& work) {
    const schedule::WorkItem& item = work.item();
    const Range seen = uniform(reach(work).any);
    whole_ = uniform(reach(work).all);
    begin_blocks(work);
    FOVEATE_NO_UNROLL
    while (blocks_.left > 0 && blocks_.upcoming() >= seen.end) pass_over_block(work);
    Both<kernels::Finish> finish = scaling(rows(item), 0);
    if (plan_run(seen)) {
      Carry carry;
      FOVEATE_NO_UNROLL
      do {
        Scores scores;
        await_keys(step_);
        ping_pong_.take();
        start_scores(scores, work, step_);
        ping_pong_.pass();
        begin_rules(item);
        add_blocks(scores, work);
        await_values();
        start_values(weights_, started_);
        finish = end_rows(item);
        finish_values(weights_);
      } while (!is_done() && goes_on(carry, work));
    } else {
      begin_rules(item);
      finish = end_rows(item);
      pass_over_rest(work);
    }
    store(work, finish);
  }

 private:
  // With buffers to spare, a warpgroup waits for its next blocks while its products run.
  static constexpr bool kAwaitsEarly = kShape.warpgroups > 2;

  // Why the loop of ordinary blocks has stopped.
  enum class Stop : int { kEnd, kUnusual, kOutgrown };

  struct KnownBlock : KeyBlocks::Block {
    Both<u32> shown;
    Terms terms;
  };

  // Comes while the block's product runs. A listed block has nothing staged but its place.
  template <bool kFirst>
  FOVEATE_DEVICE KeyBlocks::Block take_block(u32 step) {
    const KeyBlocks::Block block = shared_.blocks.await(step, blocks_.upcoming(), 0);
    shared_.blocks.release(step);
    if constexpr (kFirst) next_terms_ = terms(block.column);
    terms_ = next_terms_;
    if constexpr (kVariant.skips()) {
      if (!kFirst && block.column != listed_.column - kKeys)
        logits_.move_terms(terms_, block.column);
      listed_ = {block, logits_.shown<kKeys>(block), {}};
    }
    return block;
  }

  // A graph's loads outlast a product. So they start a block early, for the keys just before.
  FOVEATE_DEVICE void look_past(const KeyBlocks::Block& block) {
    logits_.move_terms(next_terms_, block.column - kKeys);
  }

  FOVEATE_DEVICE KnownBlock last_block() const {
    if constexpr (kVariant.skips()) return {listed_, listed_.shown, terms_};
    return {{blocks_.upcoming() + kKeys, false, 0, 0}, {{~0U, ~0U}}, terms_};
  }

  FOVEATE_DEVICE const rules::Reach& reach(const Work& work) const {
    return shared_.reaches[WorkQueue::stage(work.count())][warp_ / 4];
  }

  // Returns whether the warpgroup sees any of the blocks that are left.
  FOVEATE_DEVICE bool plan_run(Range seen) {
    // Listed blocks may lie further on than their count says.
    const int unseen = kVariant.skips() ? 0 : greater(seen.begin - blocks_.first, 0) / kKeys;
    after_run_ = greater(blocks_after_run(), unseen);
    return blocks_.left > unseen;
  }

  FOVEATE_DEVICE bool goes_on(Carry& carry, const Work& work) {
    if (carry_over(carry, plan_run(uniform(reach(work).any)))) return true;
    pass_over_rest(work);
    return false;
  }

  FOVEATE_DEVICE void pass_over_rest(const Work& work) {
    FOVEATE_NO_UNROLL
    while (blocks_.left > 0) pass_over_block(work);
  }

  FOVEATE_DEVICE void pass_over_block(const Work& work) {
    ping_pong_.take();
    ping_pong_.pass();
    shared_.keys.pipe.skip(step_);
    shared_.blocks.skip(step_);
    blocks_.next();
    if (blocks_.left == 0) shared_.q_pipe.release(q_use(work));
    shared_.values.pipe.skip(step_++);
  }

  // From the running product of a run's first block to the weights of its last.
  FOVEATE_DEVICE void add_blocks(Scores& scores, const Work& work) {
    look_past(take_block<true>(step_));
    blocks_.next();
    wait_for_products<0>(scores);
    release_keys(work, step_);
    started_ = false;
    FOVEATE_NO_UNROLL
    for (Stop stop = Stop::kUnusual; stop != Stop::kEnd; stop = add_ordinary_blocks(scores, work)) {
      if (stop == Stop::kUnusual) logits_.apply(scores, last_block());
      softmax_.find_weights(scores, units(), stop == Stop::kOutgrown, weights_, [&] {
        if (started_) rescale();
      });
    }
  }

  // Warps leave this loop and come back on their own, yet a warpgroup's must all issue the same
  // products. So this is the only place where the next ones start.
  FOVEATE_DEVICE Stop add_ordinary_blocks(Scores& scores, const Work& work) {
    if (blocks_.left == after_run_) return Stop::kEnd;
    bool usual = !softmax_.blind() && logits_.suits_whole_blocks();
    bool fits = true;
    if constexpr (kAwaitsEarly) {
      await_values();
      await_keys(step_ + 1);
    }
    FOVEATE_NO_UNROLL
    do {
      if constexpr (!kAwaitsEarly) await_values();
      ping_pong_.take();
      start_values(weights_, started_);
      if constexpr (!kAwaitsEarly) await_keys(step_ + 1);
      start_scores(scores, work, step_ + 1);
      ping_pong_.pass();
      started_ = true;
      const KeyBlocks::Block block = take_block<false>(step_ + 1);
      const int key = block.column;
      usual &= !block.masked && whole_.covers({key, key + kKeys});
      blocks_.next();
      wait_for_products<1>(out_, weights_);
      shared_.values.pipe.release(step_++);
      if constexpr (kAwaitsEarly) {
        shared_.values.pipe.await(step_);
        await_keys(step_ + (blocks_.left == after_run_ ? 0 : 1));
      }
      look_past(block);
      wait_for_products<0>(scores);
      release_keys(work, step_);
      if (!usual) break;
      logits_.apply_to_whole(scores, key, terms_);
      fits = softmax_.try_weights(scores, weights_);
    } while (fits && blocks_.left != after_run_);
    return !usual ? Stop::kUnusual : fits ? Stop::kEnd : Stop::kOutgrown;
  }

  bool started_;       // whether out_ holds anything of this run
  Range whole_;        // the keys that all of the warpgroup's rows see
  int after_run_;      // the blocks that follow this run
  KnownBlock listed_;  // the last one taken
  Terms terms_;
  Terms next_terms_;
};

}  // namespace foveate::hopper

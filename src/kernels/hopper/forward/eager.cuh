// The forward loop that finds every block's maximum. It takes any rule.
#pragma once

#include "kernels/hopper/forward/steps.cuh"

namespace foveate::hopper {

class Consumer : Steps<kernels::Softmax> {
 public:
  using Steps::Steps;

  FOVEATE_DEVICE void attend(const Work& work) {
    begin_rules(work.item());
    begin_blocks(work);
    Carry carry;
    FOVEATE_NO_UNROLL
    while (true) {
      const bool started = add_run(work);
      await_values();
      start_values(weights_, started);
      const Both<kernels::Finish> finish = end_rows(work.item());
      finish_values(weights_);
      if (!is_done() && carry_over(carry, blocks_.left > 0)) continue;
      return store(work, finish);
    }
  }

 private:
  struct KnownBlock : KeyBlocks::Block {
    bool cut;
    Both<u32> shown;
    Terms terms;
  };

  // Up to its last block's weights. Each block's softmax runs under the product of the block before
  // it with its values. Returns whether out_ holds anything of the run.
  FOVEATE_DEVICE bool add_run(const Work& work) {
    Scores scores;
    await_block(step_);
    start_scores(scores, work, step_);
    const int after_run = blocks_after_run();
    finish_scores<0>(scores, work, step_);
    weights_.assign(scores);

    bool started = false;
    FOVEATE_NO_UNROLL
    for (; blocks_.left > after_run; started = true) {
      await_block(step_ + 1);
      ping_pong_.take();
      start_scores(scores, work, step_ + 1);
      await_values();
      start_values(weights_, started);
      ping_pong_.pass();
      finish_scores<1>(scores, work, step_ + 1);
      finish_values(weights_);
      weights_.assign(scores);
      rescale();
    }
    return started;
  }

  // Also asks about the block now, while the warpgroup has time to spare.
  FOVEATE_DEVICE void await_block(u32 step) {
    if constexpr (!kVariant.skips()) cut_ = logits_.cuts<kKeys>(blocks_.upcoming());
    await_keys(step);
  }

  template <int kStillRunning>
  FOVEATE_DEVICE void finish_scores(Scores& scores, const Work& work, u32 step) {
    const auto block = shared_.blocks.await(step, blocks_.upcoming(), warp_row());
    blocks_.next();
    const auto survivors = logits_.survivors<kKeys>(block.column);
    const Both<u32> shown = logits_.shown<kKeys>(block);
    const Terms found = terms(block.column);
    wait_for_products<kStillRunning>(scores);
    release_keys(work, step);
    logits_.apply(scores,
                  KnownBlock{block, kVariant.skips() ? logits_.cuts<kKeys>(block.column) : cut_,
                             shown, found});
    shared_.blocks.release(step);
    softmax_.absorb(scores, units(), [&] {
      // Within a basic block ptxas moves the wait for the running product ahead of all the work
      // that could run under it. This wait has been passed already, and only ends the block.
      // Wide values and rules with a derivative are quicker without that.
      if constexpr (kStillRunning > 0 && kOutDim <= 128 && !kVariant.rules.derivative) {
        pin(scores);
        await_values();
      }
    });
    scores.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
  }

  bool cut_ = false;
};

}  // namespace foveate::hopper

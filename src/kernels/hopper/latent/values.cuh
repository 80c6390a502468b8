// The warpgroup that sums the weighted values, but for their last panel.
#pragma once

#include "kernels/hopper/latent/sums.cuh"

namespace foveate::hopper {

class ValueWarp {
 public:
  FOVEATE_DEVICE ValueWarp(Shared& shared, const ForwardParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp) {}

  // While the first block is on its way, it rehearses the store. That fetches the code, which is
  // slow to come once the memory is busy.
  FOVEATE_DEVICE void run(Carries& carries) {
    bool rehearsal = ptx::unknown_zero() == 0;
    FOVEATE_NO_UNROLL
    for (auto work = shared_.work.first(); work; rehearsal = false) {
      const EndNote note = rehearsal ? EndNote{} : sum(work, carries);
      sums_.store(params_, work.item(), warp_, note, rehearsal);
      if (rehearsal) continue;
      work.release();
      work = work.next();
    }
  }

 private:
  FOVEATE_DEVICE EndNote sum(const Work& work, Carries& carries) {
    Tops tops;
    sums_.add_blocks(params_, work, tops, carries.of_values,
                     [&](int /*left*/, int before, bool /*last*/) {
                       const bool started = before > 0;
                       const auto note = shared_.handover.await<BlockNote>(note_count(work));
                       tops.assign(note);
                       if (ptx::any_lane(started && (note.shrink[0] != 1 || note.shrink[1] != 1))) {
                         sums_.rescale(note);
                       }
                       shared_.key_pipe.await(step_);
                       // Holding the note keeps this barrier from getting a whole phase ahead.
                       shared_.values_may_start.wait(step_ % 2);
                       shared_.handover.release(note_count(work));
                       start_sums(shared_.block(step_), started);
                       wait_for_products<0>(sums_.fragment);
                       shared_.release_block(step_++);
                     });
    const auto note = shared_.handover.await<EndNote>(note_count(work));
    shared_.handover.release(note_count(work));
    return note;
  }

  // As much of the softmax as a Carry asks about.
  class Tops : public kernels::Softmax {
   public:
    FOVEATE_DEVICE void assign(const BlockNote& note) {
      top_[0] = note.top[0];
      top_[1] = note.top[1];
    }
  };

  FOVEATE_DEVICE u32 note_count(const Work& work) const { return step_ + work.count(); }

  FOVEATE_DEVICE void start_sums(KeyBlock& block, bool add) {
    constexpr int kWidest = 256;  // of one instruction
    const ptx::Descriptor weights = block.weights().descriptor();
    const ptx::Descriptor values = block.descriptor();
    pin(sums_.fragment);
    ptx::wgmma_begin();
    FOVEATE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      const u64 a = weights.at(Panel::column_step(step));
      ptx::Wgmma<kElement, kWidest>::from_shared<0, 1>(
          sums_.fragment.value, a, values.at(KeyBlock::row_step(step)), add || step > 0);
      ptx::Wgmma<kElement, kValueWarpColumns - kWidest>::from_shared<0, 1>(
          sums_.fragment.value + kWidest / 2, a,
          values.at(KeyBlock::row_step(step) + KeyBlock::column_step(kWidest / 16)),
          add || step > 0);
    }
    ptx::wgmma_commit();
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warp_;
  u32 step_ = 0;
  Sums<0, kValueWarpColumns> sums_;
};

}  // namespace foveate::hopper

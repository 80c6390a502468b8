// A warp's weighted sums of some of the value columns, from an item's first block to its results.
#pragma once

#include "kernels/fragment/carry.cuh"
#include "kernels/hopper/latent/shared.cuh"

namespace foveate::hopper {

// In local memory. A thread has one role, and both together would outgrow the kilobyte of stack
// that the driver keeps ready for it.
union Carries {
  kernels::Carry<kValueWarpColumns> of_values;
  kernels::Carry<kScoreWarpColumns> of_scores;
};

template <int kFirstColumn, int kColumns>
class Sums {
 public:
  using Values = Tile<kKeys, kColumns>;

  FOVEATE_DEVICE static const Values& values_of(const KeyBlock& block) {
    return block.columns_from<kColumns>(kFirstColumn);
  }

  // Calls `add_block(left, before, last)` for each block, counting `left` down to 1. A long row's
  // blocks go in runs, with a carry between them, for which `softmax` gives the tops. The sums must
  // begin afresh if the run has no block `before` this one, and be complete after its `last`.
  template <class AddBlock>
  FOVEATE_DEVICE void add_blocks(const ForwardParams& params, const Work& work,
                                 const kernels::Softmax& softmax, kernels::Carry<kColumns>& carry,
                                 AddBlock add_block) {
    const kernels::Units units(params.common.scores.unit_of(kVariant));
    int left = work.blocks();
    FOVEATE_NO_UNROLL
    while (true) {
      const int before_run = left;
      const int after_run = blocks_after_run(params, work, left);
      FOVEATE_NO_UNROLL
      do {
        add_block(left, before_run - left, left - 1 == after_run);
      } while (--left > after_run);
      if (before_run < work.blocks()) carry.add_to(fragment, softmax, units);
      if (left == 0) return;
      carry.keep(fragment, softmax);
    }
  }

  FOVEATE_DEVICE void rescale(const BlockNote& note) {
    fragment.each([&](float& x, Cell cell) { x *= note.shrink[cell.half()]; });
  }

  // `warp` counts within its warpgroup. A rehearsal writes nothing.
  FOVEATE_DEVICE void store(const ForwardParams& params, const schedule::WorkItem& item, int warp,
                            const EndNote& note, bool rehearsal = false) {
    const bool is_part = ptx::uniform(item.splits) > 1;
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int in_tile = first_row() + warp * kWarpRows + kernels::thread_row(half);
      const Row row(item, Side::kQuery, in_tile, params.common.schedule.tiling.pack);
      if (!ptx::any_lane(row.owned)) continue;
      const kernels::Finish finish(row, note.factor[half], note.blank[half] == 0);
      const bool wanted = row.owned && !rehearsal;
      if (is_part) {
        store_part(params.split_results.row_of(item.split_result, in_tile), half, finish, wanted);
      } else {
        store_rounded(params.results.out.at(row.position), half, finish, wanted);
      }
    }
  }

  // Left undefined, it would make NVRTC 12.8 and older serialise the products.
  Fragment<kColumns> fragment{};

 private:
  // How many of an item's `left` blocks remain after the run that starts now.
  FOVEATE_DEVICE static int blocks_after_run(const ForwardParams& params, const Work& work,
                                             int left) {
    constexpr u32 kBlocks = kernels::keys_a_run(kElement) / kKeys;
    const u32 before = static_cast<u32>(ptx::uniform(work.item().columns.begin)) / kKeys;
    const int after = left - 1 - static_cast<int>((before + left - 1) % kBlocks);
    return kernels::has_runs(params.common.schedule.tiling.band, kElement) ? greater(after, 0) : 0;
  }

  // As store_rows, which would take registers for a whole row.
  FOVEATE_DEVICE void store_rounded(u16* row, int half, kernels::Finish finish, bool wanted) const {
    u16* mine = row + kFirstColumn + 4 * kernels::thread_column();
    ptx::pin(mine);
    FOVEATE_UNROLL
    for (int base = 0; base < kColumns; base += 32) {
      ptx::Words x;
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) x.word[i] = finish.word<kElement>(fragment, half, base / 8 + i);
      kernels::transpose_in_quad(x);
      if (wanted) ptx::store_global(mine + base, x);
    }
  }

  // In fp32. Of each 16 columns, even lanes store the first 8 and odd lanes the others, so that
  // stores are 16 bytes wide.
  FOVEATE_DEVICE void store_part(float* row, int half, kernels::Finish finish, bool wanted) const {
    const bool odd = ptx::lane() % 2 != 0;
    float* mine = row + kFirstColumn + kernels::thread_column() + (odd ? 6 : 0);
    ptx::pin(mine);
    FOVEATE_UNROLL
    for (int base = 0; base < kColumns; base += 16) {
      float four[4];
      FOVEATE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float low = finish.scaled(fragment.value[base / 2 + 2 * half + i]);
        const float high = finish.scaled(fragment.value[base / 2 + 4 + 2 * half + i]);
        const float got = ptx::exchange(odd ? low : high, 1);
        four[i] = odd ? got : low;
        four[2 + i] = odd ? high : got;
      }
      if (wanted) ptx::store_global(mine + base, ptx::words_of(four));
    }
  }
};

}  // namespace foveate::hopper

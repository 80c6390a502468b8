// How the loader posts each of an item's blocks to the consumers, with its part of the mask and the
// bias.
#pragma once

#include "kernels/common/block_source.cuh"
#include "kernels/fragment/logits.cuh"
#include "kernels/hopper/roles.cuh"
#include "kernels/hopper/staged_bias.cuh"
#include "kernels/hopper/staged_packed_keys.cuh"

namespace foveate::hopper {

// For tiles of kRows of kSide. It is a member of the kernel's `Shared`, and its buffers follow
// `Previous`.
template <class Previous, Variant kVariant, Side kSide, int kRows, int kColumns>
class Blocks {
  static constexpr bool kQueryRows = kSide == Side::kQuery;
  static constexpr bool kMask = kVariant.mask == Access::kStaged;
  static constexpr bool kBias = kVariant.bias == Access::kStaged;
  static constexpr bool kKeyIntervals = kVariant.key_intervals != Access::kNone;
  static constexpr bool kPackedKeys = kKeyIntervals && kQueryRows;  // as the columns
  static constexpr bool kSkips = kMask || kPackedKeys || kVariant.mask == Access::kListed;
  static constexpr bool kStaged = kSkips || kBias;
  static constexpr int kMaskWords = ceil_div(kColumns, 32);
  static_assert(!kMask || rules::MaskSummary::kRun % kColumns == 0);
  static_assert(!kKeyIntervals ||
                rules::PackedKeyBlock::kSize % (kPackedKeys ? kColumns : kRows) == 0);
  static constexpr schedule::TileShape kShape{kSide, kRows, kColumns};

 public:
  using Bias = StagedBias<kVariant, kSide, kRows, kColumns>;
  struct alignas(16) MaskBits {
    u32 row[kRows][kMaskWords];
  };

  using BiasBuffers = BuffersAfter<Previous, Bias, kBias ? kRuleStages : 0>;
  using MaskBuffers = BuffersAfter<BiasBuffers, MaskBits, kMask ? kRuleStages : 0>;
  using PackedKeyBuffers =
      BuffersAfter<MaskBuffers, StagedPackedKeys<kColumns>, kPackedKeys ? kRuleStages : 0>;
  static constexpr u32 kEnd = PackedKeyBuffers::kEnd;

  using Iterator = schedule::BlockIterator<kShape, kernels::WarpTeam>;

  FOVEATE_DEVICE void init(int reader_warps) {
    if constexpr (kStaged) pipe_.init(kSkips ? 1 + 32 : 1, reader_warps);
  }

  // For the scheduler's warp: leaves out of an item's count the blocks that the mask empties, and
  // spares the loader a second look at those before its first.
  FOVEATE_DEVICE static void count(const CommonParams& params, schedule::WorkItem& item) {
    if constexpr (kKeyIntervals) {
      kernels::narrow<kShape>(params.scores.key_intervals, item);
    }
    if constexpr (kSkips) {
      const schedule::LiveBlocks live = Iterator::count(item, source(params, item));
      __syncwarp();
      if (ptx::lane() == 0) {
        item.blocks = greater(live.count, 1);
        if constexpr (!kPackedKeys) item.columns.end = live.end;
        if (live.count == 0) item.columns = {0, 0};
      }
    }
  }

  // How many blocks ahead the loader must ask for the next item. A round of count() takes about as
  // long as a block's products, or half as long as a key tile's where it reads a graph's map.
  FOVEATE_DEVICE static int notice(const schedule::WorkItem& item) {
    if constexpr (!kSkips || kPackedKeys) return WorkQueue::kNotice;
    const int columns = item.sequence.extent(opposite(kSide)).length;
    constexpr int kRoundsABlock = kVariant.mask == Access::kListed && !kQueryRows ? 2 : 1;
    return WorkQueue::kNotice + greater(Iterator::rounds(columns) - 1, 0) / kRoundsABlock;
  }

  // `admit(item)` comes last before an item is posted.
  template <schedule::TileShape kTile = kShape, class Admit = Ignore>
  FOVEATE_DEVICE static void serve(WorkQueue& queue, const CommonParams& params,
                                   schedule::Table* table, Admit admit = {},
                                   schedule::Turns turns = {blockIdx.x, gridDim.x}) {
    queue.serve(schedule::Scheduler<kernels::WarpTeam, kTile>(params.schedule, table, turns, {}),
                [&](schedule::WorkItem& item) {
                  count(params, item);
                  admit(item);
                });
  }

  // For a loader's warp. An item that has nothing left gets one block, with nothing in it.
  FOVEATE_DEVICE static schedule::Block next(Iterator& blocks, const CommonParams& params,
                                             const schedule::WorkItem& item) {
    if (kSkips && item.columns.empty()) return {0, kPackedKeys ? 1 : 0};
    return blocks.next(item, source(params, item));
  }

  // For the loader's warp. `head` is the query head.
  FOVEATE_DEVICE void load(u32 step, const CommonParams& params, const schedule::WorkItem& item,
                           int head, schedule::Block header) {
    if constexpr (kStaged) {
      const int stage = pipe_.stage(step);
      ptx::Barrier& full = pipe_.claim(step);
      if (ptx::elect()) {
        headers_[stage] = header;
        full.arrive_expecting(kBias ? sizeof(Bias) : 0);
        if constexpr (kBias) BiasBuffers{}[stage].load(params, item, head, header.column, full);
      }
      if constexpr (kMask) {
        if (header.masked != 0) load_mask(MaskBuffers{}[stage], params, item, head, header.column);
      }
      if constexpr (kPackedKeys) {
        PackedKeyBuffers{}[stage].load(params.scores.key_intervals, item, header.column,
                                       header.masked != 0);
      }
      if constexpr (kSkips) full.arrive_after_copies();
    }
  }

  // A block as a consumer warp sees it.
  struct Block {
    int column;
    bool masked;
    int stage;
    int warp_row;

    FOVEATE_DEVICE const u32* mask_words(int half) const {
      return MaskBuffers{}[stage].row[warp_row + kernels::thread_row(half)];
    }

    FOVEATE_DEVICE const StagedPackedKeys<kColumns>& packed_keys() const {
      return PackedKeyBuffers{}[stage];
    }

    template <class Visit>
    FOVEATE_DEVICE void each_bias(Visit visit) const {
      BiasBuffers{}[stage].each(warp_row, visit);
    }
  };

  // For a consumer warp. `column` is where the block lies unless the mask skips some.
  FOVEATE_DEVICE Block await(u32 step, int column, int warp_row) {
    if constexpr (kStaged) pipe_.await(step);
    Block block{column, false, pipe_.stage(step), warp_row};
    if constexpr (kSkips) {
      block.column = ptx::uniform(headers_[block.stage].column);
      block.masked = ptx::uniform(headers_[block.stage].masked) != 0;
    }
    return block;
  }

  FOVEATE_DEVICE void release(u32 step) {
    if constexpr (kStaged) {
      __syncwarp();
      pipe_.release(step);
    }
  }

  FOVEATE_DEVICE void skip(u32 step) {
    if constexpr (kStaged) pipe_.skip(step);
  }

 private:
  // A key tile takes the same blocks for every head of its query group.
  FOVEATE_DEVICE static auto source(const CommonParams& params, const schedule::WorkItem& item) {
    const int members = kQueryRows ? 1 : params.group_size;
    return kernels::block_source<kVariant, kSide, kRows>(params, item.head * members, members);
  }

  FOVEATE_DEVICE static void load_mask(MaskBits& bits, const CommonParams& params,
                                       const schedule::WorkItem& item, int head, int column) {
    constexpr int kBytes = 4 * kMaskWords;
    constexpr int kRun = rules::MaskSummary::kRun;
    const rules::BroadcastView& words = params.mask_words;
    const int rows = item.sequence.extent(kSide).length - item.row;
    const u32* first =
        words.at<u32>(item.sequence.index, head, kQueryRows ? item.row : column / kRun,
                      kQueryRows ? column / kRun : item.row) +
        column % kRun / 32;
    const int row_words = static_cast<int>(words.stride(kSide));
    FOVEATE_UNROLL
    for (int base = 0; base < kRows; base += 32) {
      const int row = base + ptx::lane();
      ptx::copy_async<kBytes>(ptx::shared_address(bits.row[row]), first + row * row_words,
                              row < rows ? kBytes : 0);
    }
  }

  Pipeline<kRuleStages> pipe_;
  schedule::Block headers_[kRuleStages];
};

}  // namespace foveate::hopper

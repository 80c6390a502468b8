// How a work item's blocks of columns pass through shared memory.
#pragma once

#include "kernels/common/block_source.cuh"
#include "kernels/fragment/lse_delta.cuh"
#include "kernels/portable/tile.cuh"

namespace foveate::portable {

static_assert(kVariant.mask != Access::kStaged ||
              (kScoreColumns % 32 == 0 && !kConfig.packs_and_splits));

// A tile of keys meets the queries of each member of its query group in turn.
FOVEATE_DEVICE int members_of(const CommonParams& params) {
  return kSide == Side::kKey ? params.group_size : 1;
}

struct Block {
  int column = -1;  // negative: there is none
  int member = 0;
  bool masked = false;  // the mask hides part of it
  bool edge = true;     // the band or the length may hide part of it from the wave

  FOVEATE_DEVICE explicit operator bool() const { return column >= 0; }
  FOVEATE_DEVICE int query_head(const CommonParams& params, const WorkItem& item) const {
    return item.head * members_of(params) + member;
  }
};

// A block as Logits takes it for one stripe.
struct StripeBlock : Block {
  const CommonParams& params;
  const WorkItem& item;
  int stripe;

  FOVEATE_DEVICE const u32* mask_words(int half) const {
    constexpr int kRun = rules::MaskSummary::kRun;
    const int row = lesser(item.row + stripe_row(stripe) + kernels::thread_row(half),
                           item.sequence.extent(kSide).length - 1);
    const bool by_query = kSide == Side::kQuery;
    return params.mask_words.at<u32>(item.sequence.index, query_head(params, item),
                                     by_query ? row : column / kRun,
                                     by_query ? column / kRun : row) +
           column % kRun / 32;
  }

  struct PackedKeyColumns {
    const float* scores;
    const Range* intervals;
  };

  FOVEATE_DEVICE PackedKeyColumns packed_keys() const {
    const rules::PackedKeyBlock& block =
        params.scores.key_intervals.block(item.sequence, item.head / params.group_size, column);
    const int first = column % rules::PackedKeyBlock::kSize;
    return {block.scores + first, block.intervals + first};
  }
};

// Logits::apply. Where there is only a band, that has nothing to do inside it, and the rare block
// at its edge works the rows' ranges out afresh. They then take no registers in between.
template <class OnDerivative = Ignore>
FOVEATE_DEVICE void apply_rules(const Logits& logits, Scores& dots, const StripeBlock& block,
                                OnDerivative on_derivative = {}) {
  if constexpr (!kVariant.plain() || kVariant.fp8 || kVariant.folded != kernels::Folded::kScale) {
    logits.apply(dots, block, on_derivative);
  } else if (block.edge) {
    logits_for(block.params, block.item, block.stripe).apply(dots, block);
  }
}

// An item's blocks for each member in turn. Every warp has its own.
class MemberBlocks {
 public:
  FOVEATE_DEVICE MemberBlocks(const CommonParams& params, const WorkItem& item)
      : params_(params), item_(item), blocks_(item, 0) {}

  FOVEATE_DEVICE Block next() {
    FOVEATE_NO_UNROLL
    while (!blocks_.more(item_, source())) {
      if (kSide == Side::kQuery || member_ + 1 >= params_.group_size || item_.columns.empty())
        return {};
      ++member_;
      blocks_ = Iterator(item_, 0);
    }
    const schedule::Block block = blocks_.take(item_, source());
    return {block.column, member_, block.masked != 0};
  }

 private:
  using Iterator = schedule::BlockIterator<kTileShape, kernels::WarpTeam>;
  using Source =
      decltype(kernels::block_source<kVariant, kSide, kTileShape.rows>(CommonParams{}, 0, 1));

  FOVEATE_DEVICE Source source() const {
    return kernels::block_source<kVariant, kSide, kTileShape.rows>(
        params_, item_.head * members_of(params_) + member_, 1);
  }

  const CommonParams& params_;
  const WorkItem& item_;
  Iterator blocks_;
  int member_ = 0;
};

// One block's buffers.
struct Stage {
  static_assert(kConfig.first_stage() % kPanelBytes == 0 &&
                    kConfig.stage_bytes() % kPanelBytes == 0,
                "a Tile's swizzle takes the low bits of its start");

  u32 start;

  FOVEATE_DEVICE explicit Stage(int index)
      : start(kConfig.first_stage() + index * kConfig.stage_bytes()) {}

  FOVEATE_DEVICE Tile<kColumns, kVariant.head_dim> heads() const { return {start}; }
  FOVEATE_DEVICE Tile<kColumns, kVariant.value_dim> values() const {
    return {start + (kConfig.values_in_keys ? 0 : kConfig.head_block_bytes())};
  }
  // Of a ColumnLseDelta, when the columns are queries.
  FOVEATE_DEVICE u32 lse_delta() const {
    return start + kConfig.head_block_bytes() + kConfig.value_block_bytes();
  }
};

// Starts the copies of an item's blocks.
class Loader {
 public:
  FOVEATE_DEVICE Loader(const CommonParams& params, const WorkItem& item)
      : params_(params), item_(item), live_(item.columns) {
    const rules::Sequence& sequence = item.sequence;
    const int head = kSide == Side::kKey ? item.head * params.group_size
                                         : item.head * pack_of(params) / params.group_size;
    const int row = sequence.extent(opposite(kSide)).start + Sources<kColumns>::row(0);
    const kernels::Position first{kConfig.paged ? 0 : sequence.batch_of(opposite(kSide)), head,
                                  kConfig.paged ? 0 : row};
    heads_ = head_input().at(first) + copied_column() * step(params.key_step);
    values_ = kConfig.streams_values()
                  ? value_input().at(first) + copied_column() * step(params.value_step)
                  : nullptr;
    // Keys before the window may lie on pages that have been freed.
    if (kConfig.packs_and_splits) {
      live_ = live_.meet(rules::live_keys(sequence, params.schedule.tiling.band, 0));
    }
  }

  FOVEATE_DEVICE void load(const Block& block, const Stage& stage) {
    if (kConfig.paged && block.column != looked_up_) look_up(block.column);
    Sources<kColumns> heads;
    Sources<kColumns> values;
    FOVEATE_UNROLL
    for (int i = 0; i < heads.kCount; ++i) {
      const bool live = is_live(block.column + heads.row(i));
      const rules::CacheSlot& slot = slots_[i];
      // Unsigned factors, and a step from row to row, spare most of the 64-bit products.
      const auto source = [&](const char* first, const Input& input, i64 apart) {
        const bool missing = kConfig.paged && live && !params_.pages.exists(slot.entry);
        const i64 offset =
            kConfig.paged
                ? wide(slot.entry) * input.batch_stride + wide(slot.row) * input.row_stride
                : wide(block.member) * input.head_stride + wide(block.column) * input.row_stride;
        return Source{first + offset + (kConfig.paged ? 0 : i * (kRowStep * input.row_stride)),
                      live && !missing, missing, apart};
      };
      heads.of[i] = source(heads_, head_input(), params_.key_step);
      if (kConfig.streams_values())
        values.of[i] = source(values_, value_input(), params_.value_step);
    }
    stage.heads().fill<kVariant.fp8, kConfig.unaligned>(heads);
    if constexpr (kConfig.streams_values())
      stage.values().fill<kVariant.fp8, kConfig.unaligned>(values);
    if constexpr (kConfig.paged) look_up(block.column - kColumns);
  }

 private:
  FOVEATE_DEVICE static i64 step(i64 if_unaligned) {
    if (kConfig.unaligned) return if_unaligned;
    return kVariant.fp8 ? 1 : kElementBytes;
  }

  FOVEATE_DEVICE bool is_live(int column) const {
    return column < live_.end && (!kConfig.packs_and_splits || column >= live_.begin);
  }

  // The page table is read a block ahead, so that the copies needn't wait for it.
  FOVEATE_DEVICE void look_up(int first) {
    const rules::Sequence& sequence = item_.sequence;
    looked_up_ = first;
    FOVEATE_UNROLL
    for (int i = 0; i < Sources<kColumns>::kCount; ++i) {
      const int column = first + Sources<kColumns>::row(i);
      const rules::PagePlace place = params_.pages.place_of(sequence.k.start + column);
      const bool wanted = column >= live_.begin && column < live_.end;
      slots_[i] = {wanted ? params_.pages.page(sequence.kv_batch, place.column) : 0, place.row};
    }
  }

  FOVEATE_DEVICE static i64 wide(int index) { return static_cast<u32>(index); }

  FOVEATE_DEVICE const Input& head_input() const {
    return kSide == Side::kKey ? params_.q : params_.k;
  }
  FOVEATE_DEVICE const Input& value_input() const {
    return kSide == Side::kKey ? params_.dout : params_.v;
  }

  const CommonParams& params_;
  const WorkItem& item_;
  Range live_;
  const char* heads_;  // the thread's own part of the sequence's first block, or of page 0
  const char* values_;
  int looked_up_ = -1;
  rules::CacheSlot slots_[Sources<kColumns>::kCount]{};  // of that block; pages may not exist
};

// What the wave's rows see. A missing page must reach every row, and a fused kernel's warps
// work together, so neither passes over a block.
FOVEATE_DEVICE rules::Reach wave_reach(const CommonParams& params, const WorkItem& item) {
  constexpr int kWaveRows = wave::kWarps * kStripes * kStripeRows;
  const int first = item.row + stripe_row(0) / kWaveRows * kWaveRows;
  const Range tokens{first / pack_of(params), ceil_div(first + kWaveRows, pack_of(params))};
  const rules::Visibility visibility = item.visibility(params.schedule.tiling.band);
  const rules::Reach reach = visibility.reach(kSide, tokens);
  // dQ sums over the rows, so those past the length must be hidden too.
  if (kConfig.fused && tokens.end > visibility.len_k) return {{0, kMaxRows}, {0, 0}};
  return {kConfig.packs_and_splits || kConfig.fused ? Range{0, kMaxRows} : reach.any,
          reach.all.meet(item.columns)};
}

// Calls `use(block, stage)` for each block that the wave sees, while the next are on their way.
// `load_more(block, stage)` may add copies of its own. Those of a Held arrive with the first block.
template <class LoadMore, class Use>
FOVEATE_DEVICE void each_block(const CommonParams& params, const WorkItem& item, LoadMore load_more,
                               Use use) {
  constexpr int kLast = kShape.stages - 1;
  Loader loader(params, item);
  const rules::Reach reach = wave_reach(params, item);
  MemberBlocks blocks(params, item);
  Block ahead[kShape.stages];
  FOVEATE_NO_UNROLL
  for (int stage = 0;;) {
    if constexpr (kLast > 0) wave::wait_for_copies<greater(kLast - 1, 0)>();
    __syncthreads();
    ahead[kLast] = blocks.next();
    if (ahead[kLast]) {
      loader.load(ahead[kLast], Stage(stage));
      load_more(ahead[kLast], Stage(stage));
    }
    wave::commit_copies();
    if constexpr (kLast == 0) {
      wave::wait_for_copies<0>();
      __syncthreads();
    }
    stage = stage == kLast ? 0 : stage + 1;
    Block block = ahead[0];
    block.edge = !reach.all.covers({block.column, block.column + kColumns});
    if (block && block.column < reach.any.end && block.column + kColumns > reach.any.begin) {
      use(block, Stage(stage));
    }
    bool more = kLast == 0 && block;
    FOVEATE_UNROLL
    for (int i = 0; i < kLast; ++i) {
      ahead[i] = ahead[i + 1];
      more = more || ahead[i];
    }
    if (!more) break;
  }
  wave::wait_for_copies<0>();
}

template <class Use>
FOVEATE_DEVICE void each_block(const CommonParams& params, const WorkItem& item, Use use) {
  each_block(params, item, [](const Block&, const Stage&) {}, use);
}

}  // namespace foveate::portable

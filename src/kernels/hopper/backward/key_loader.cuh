// The key-gradient kernel's shared memory, and the warps that fill it. Expects
// `constexpr KeyGradientConfig kConfig`.
#pragma once

#include "kernels/hopper/backward/ds.cuh"
#include "kernels/hopper/backward/folded_shifts.cuh"
#include "kernels/hopper/backward/halves.cuh"
#include "kernels/hopper/backward/overlap.cuh"
#include "kernels/hopper/backward/query_sums.cuh"
#include "schedule/group_parts.hpp"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kQueries = kShape.columns;

using HeadColumns = OwnColumns<kVariant.head_dim, kConfig.halved>;
using ValueColumns = OwnColumns<kVariant.value_dim, kConfig.halved>;
static_assert(!kConfig.halved || kConfig.paired);

using Scores = Fragment<kQueries>;
using PackedScores = Packed<kElement, kQueries>;

// A graph's blocks have a GraphBlockHeader that travels with Q, in place of `Shared::blocks`.
constexpr bool kGraphBlocks = kernels::kHasGraph && !kConfig.paired;
constexpr bool kFolds = kGraphBlocks && kernels::kHasAddends<kernels::Generated>;

struct alignas(8) GraphBlockHeader {
  static constexpr int kMasked = 1;
  static constexpr int kFolded = 2;

  int column;
  int flags;
};

// Rules, a third warpgroup and a wide block each leave fewer registers for `lse` and `delta`. These
// are counts at which CUDA 13's ptxas doesn't spill. A rule's derivative meets `delta` sooner than
// EarlyLseDelta reads it.
FOVEATE_SHARED constexpr int early_count() {
  const kernels::RuleList& rules = kVariant.rules;
  if (kShape.warpgroups == 3) return 0;
  if (kGraphBlocks) return rules.derivative || rules.guarded || kVariant.dropout ? 0 : 4;
  if (!kVariant.plain()) return 0;
  return kQueries != 128 ? 16 : kConfig.split ? 12 : 8;
}
using LseDelta = EarlyLseDelta<kQueries, early_count()>;

using Survivors = kernels::Logits<kVariant, Side::kKey>::Survivors<kQueries>;

// A block of weights, times the rules' derivative, on its way from one warpgroup of a pair to the
// other, thread to thread.
struct Handover {
  ptx::Words words[PackedScores::kSize / 4][kWarpgroupThreads];
};

// In a pair, dO is done with half a step before Q, but Q is wanted half a step sooner. So each
// takes the buffer that the other has left.
constexpr bool kTrades = kConfig.paired && kShape.head_stages == 2 && kShape.value_stages == 2 &&
                         tile_bytes(1, HeadColumns::kWidth) == tile_bytes(1, ValueColumns::kWidth);

struct Shared {
  BuffersAfter<Control, Tile<kConfig.rows(), HeadColumns::kWidth>, kConfig.key_stages()> k;
  BuffersAfter<decltype(k), Tile<kConfig.rows(), ValueColumns::kWidth>, kShape.tile_stages> v;
  BuffersAfter<decltype(v), Tile<kQueries, HeadColumns::kWidth>, kShape.head_stages> q;
  BuffersAfter<decltype(q), Tile<kQueries, ValueColumns::kWidth>, kShape.value_stages> dout;
  DsPool<decltype(dout), kConfig> pool;
  Blocks<decltype(pool), kVariant, Side::kKey, kConfig.rows(), kQueries> blocks;
  BuffersAfter<decltype(blocks), Handover, kConfig.paired ? KeyGradientConfig::kHandoverStages : 0>
      handover;
  BuffersAfter<decltype(handover), Survivors[kWarpgroupThreads],
               kConfig.paired && kVariant.dropout ? KeyGradientConfig::kHandoverStages : 0>
      survivors;
  BuffersAfter<decltype(survivors), LseDelta::Stored, kTrades ? 4 : kShape.head_stages>
      lse_delta;  // travel with q
  Pipeline<kConfig.key_stages()> k_pipe;
  Pipeline<kShape.tile_stages> v_pipe;
  Pipeline<kShape.head_stages> q_pipe;
  Pipeline<kShape.value_stages> dout_pipe;
  Pipeline<KeyGradientConfig::kHandoverStages> handover_pipe;

  WorkQueue work;
  GraphBlockHeader headers[kGraphBlocks ? kShape.head_stages : 1];
  PartialSums<decltype(lse_delta), kConfig.halved ? kShape.consumer_warps() : 0, kQueries>
      partial_sums;

  FOVEATE_DEVICE static int q_buffer(u32 step) {
    return static_cast<int>(step % (kTrades ? 4 : kShape.head_stages));
  }
  FOVEATE_DEVICE auto& q_of(u32 step) { return q[q_buffer(step)]; }
  FOVEATE_DEVICE auto& lse_delta_of(u32 step) { return lse_delta[q_buffer(step)]; }
  // The buffers of dO follow those of Q.
  FOVEATE_DEVICE auto& dout_of(u32 step) {
    return dout[kTrades ? q_buffer(step + 2) - 2 : dout_pipe.stage(step)];
  }

  FOVEATE_DEVICE void init() {
    k_pipe.init(1, kShape.consumer_warps());
    v_pipe.init(1, kShape.consumer_warps());
    pool.init();
    // In a pair, the second warpgroup has the weights only once the first is done with Q.
    q_pipe.init(1 + 32, kConfig.paired ? 4 : kShape.consumer_warps());
    dout_pipe.init(1, kShape.consumer_warps());
    handover_pipe.init(kWarpgroupThreads, 4);
    blocks.init(kConfig.rows() / kWarpRows);
    work.init(kShape.consumer_warps());
  }
};
static_assert(fits_in<Shared, decltype(Shared::partial_sums)>(kConfig.shared_bytes()));

using QueryBlocks = decltype(Shared::blocks);

// A sequence's statistics start at any alignment, so the lanes copy them word by word.
FOVEATE_DEVICE void load_lse_delta(LseDelta::Stored& to, const RowStatistics& from,
                                   const Window& queries) {
  FOVEATE_UNROLL
  for (int base = 0; base < kQueries; base += 32) {
    const int i = base + ptx::lane();
    if (i >= kQueries) continue;
    const int read = i < queries.rows ? 4 : 0;
    const auto copy = [&](float* lse_delta, int which) {
      ptx::copy_async<4>(ptx::shared_address(lse_delta + LseDelta::Stored::place(i)),
                         from.delta.at(queries.first) + i + which * from.apart, read);
    };
    copy(to.deltas, 0);
    if (!kFolds) copy(to.shifts, 1);
    copy(to.pivots, 2);
  }
}

// `post()` writes whatever else travels with Q.
template <class Post>
FOVEATE_DEVICE void load_block(Shared& shared, const KeyGradientParams& params, u32 step,
                               const Window& queries, Post post) {
  ptx::Barrier& dout_full = shared.dout_pipe.claim(step);
  if constexpr (!kTrades) {
    load_tile(shared.dout_of(step), params.dout, queries, dout_full, ValueColumns::first());
    shared.q_pipe.claim(step);
  }
  post();
  ptx::Barrier& q_full = shared.q_pipe.full(step);
  load_tile(shared.q_of(step), params.inputs.q, queries, q_full, HeadColumns::first());
  load_lse_delta(shared.lse_delta_of(step), params.pre_post.rows.statistics, queries);
  q_full.arrive_after_copies();
  if constexpr (kTrades) {
    shared.q_pipe.claim(step);
    load_tile(shared.dout_of(step), params.dout, queries, dout_full, ValueColumns::first());
  }
}

template <class Rule>
FOVEATE_DEVICE void load_graph_block(Shared& shared, const KeyGradientParams& params, u32 step,
                                     const Window& queries, int sequence, schedule::Block block) {
  FoldedShifts<Rule, kQueries> shifts;
  if constexpr (kFolds) shifts.load(params, queries, sequence, block.column);
  load_block(shared, params, step, queries, [&] {
    GraphBlockHeader header{block.column, block.masked != 0 ? header.kMasked : 0};
    if (kFolds && shifts.store(shared.lse_delta_of(step))) header.flags |= header.kFolded;
    if (ptx::lane() == 0) shared.headers[Shared::q_buffer(step)] = header;
    __syncwarp();
  });
}

// Those of its query group that an item takes.
FOVEATE_DEVICE Range members_taken(const schedule::WorkItem& item, int members) {
  return kConfig.split ? schedule::members_of(item, members) : Range{0, members};
}

FOVEATE_DEVICE void load(Shared& shared, const KeyGradientParams& params) {
  const TmaInputs& inputs = params.inputs;
  const int members = params.common.group_size;
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const Range taken = members_taken(item, members);
    FOVEATE_NO_UNROLL
    for (int member = taken.begin; member < taken.end; ++member) {
      QueryBlocks::Iterator blocks(item);
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        if (member == taken.end - 1)
          shared.work.report_blocks_left(left, work.blocks(), QueryBlocks::notice(item));
        const schedule::Block block = QueryBlocks::next(blocks, params.common, item);
        const int head = item.head * members + member;
        const Window queries = streamed_window(item, Side::kQuery, head, block.column);
        const bool first = member == taken.begin && left == work.blocks();
        if constexpr (kConfig.fused)
          shared.pool.aim(step, params.pre_post, item, head, block.column, first);
        if constexpr (kGraphBlocks) {
          load_graph_block<kernels::Generated>(shared, params, step, queries, item.sequence.index,
                                               block);
        } else {
          shared.blocks.load(step, params.common, item, head, block);
          load_block(shared, params, step, queries, Ignore{});
        }
        if (first) {
          const Window keys = held_window(item, Side::kKey);
          load_next(shared.k_pipe, shared.k, work.count(), inputs.k, keys, HeadColumns::first());
          load_next(shared.v_pipe, shared.v, work.count(), inputs.v, keys, ValueColumns::first());
        }
      }
    }
  }
}

FOVEATE_DEVICE void serve(Shared& shared, const KeyGradientParams& params) {
  if constexpr (kConfig.split) {
    using Scheduler =
        schedule::Scheduler<kernels::WarpTeam,
                            schedule::TileShape{Side::kKey, kConfig.rows(), kQueries}>;
    const schedule::Schedule& tiles = params.common.schedule;
    shared.work.serve(
        schedule::GroupPartScheduler<Scheduler>{
            {tiles, tiles.table, turns_of_cta<kConfig.halved>(), {}}, params.split.parts},
        [&](schedule::WorkItem& item) { QueryBlocks::count(params.common, item); });
  } else {
    QueryBlocks::serve(
        shared.work, params.common, params.common.schedule.table,
        [&](schedule::WorkItem& item) {
          if constexpr (kConfig.fused) OverlappedPrePost<kConfig>(params, item).admit(item);
        },
        turns_of_cta<kConfig.halved>());
  }
}

}  // namespace foveate::hopper

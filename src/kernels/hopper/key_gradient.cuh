// dK and dV, and dQ too if fused. A block holds a tile of K and V, and streams Q and dO of every
// query head of the group past it, so the score matrix is transposed here. Expects
// `constexpr KeyGradientConfig kConfig`.
#pragma once

#include "kernels/hopper/query_sums.cuh"
#include "kernels/hopper/slopes.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kQueries = kShape.columns;

using Scores = Fragment<kQueries>;
using PackedScores = Packed<kElement, kQueries>;

// A block of weights on its way from one group of a pair to the other, thread to thread. Each is
// multiplied by the softcap's derivative, and has its sign bit set if dropout dropped it.
struct Handover {
  ptx::Words words[PackedScores::kSize / 4][kGroupThreads];
};

struct Shared {
  BuffersAfter<Control, Tile<kConfig.rows(), kVariant.head_dim>, kConfig.key_stages()> k;
  BuffersAfter<decltype(k), Tile<kConfig.rows(), kVariant.value_dim>, kShape.tile_stages> v;
  BuffersAfter<decltype(v), Tile<kQueries, kVariant.head_dim>, kShape.head_stages> q;
  BuffersAfter<decltype(q), Tile<kQueries, kVariant.value_dim>, kShape.value_stages> dout;
  SlopePool<decltype(dout), kConfig> pool;
  Blocks<decltype(pool), kVariant, Side::kKey, kConfig.rows(), kQueries> blocks;
  BuffersAfter<decltype(blocks), Handover, kConfig.paired ? KeyGradientConfig::kHandoverStages : 0>
      handover;
  BuffersAfter<decltype(handover), ColumnTerms<kQueries>, kShape.head_stages>
      terms;  // travel with q
  Ring<kConfig.key_stages()> k_ring;
  Ring<kShape.tile_stages> v_ring;
  Ring<kShape.head_stages> q_ring;
  Ring<kShape.value_stages> dout_ring;
  Ring<KeyGradientConfig::kHandoverStages> handover_ring;

  WorkQueue work;

  FOVEATE_DEVICE void init() {
    k_ring.init(1, kShape.consumer_warps());
    v_ring.init(1, kShape.consumer_warps());
    pool.init();
    q_ring.init(1 + 32, kShape.consumer_warps());
    dout_ring.init(1, kShape.consumer_warps());
    handover_ring.init(kGroupThreads, 4);
    blocks.init(kConfig.rows() / kWarpRows);
    work.init(kShape.consumer_warps());
  }
};
static_assert(fits_in<Shared, decltype(Shared::terms)>(kConfig.shared_bytes()));

using QueryBlocks = decltype(Shared::blocks);

// A sequence's statistics start at any alignment, so the lanes copy them word by word.
FOVEATE_DEVICE void load_terms(ColumnTerms<kQueries>& to, const RowStatistics& from,
                               const Window& queries) {
  FOVEATE_UNROLL
  for (int base = 0; base < kQueries; base += 32) {
    const int i = base + ptx::lane();
    if (i >= kQueries) continue;
    const int read = i < queries.rows ? 4 : 0;
    ptx::copy_async<4>(ptx::shared_address(&to.shifts[i]), from.shift.at(queries.first) + i, read);
    ptx::copy_async<4>(ptx::shared_address(&to.deltas[i]), from.delta.at(queries.first) + i, read);
  }
}

FOVEATE_DEVICE void load(Shared& shared, const KeyGradientParams& params) {
  const BoxedInputs& inputs = params.inputs;
  const int members = params.common.group_size;
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    if (kShape.tile_stages == 1 && ptx::elect()) {
      if (kConfig.key_stages() == 1) shared.k[0].prefetch(inputs.k, held_window(item, Side::kKey));
      shared.v[0].prefetch(inputs.v, held_window(item, Side::kKey));
    }
    FOVEATE_NO_UNROLL
    for (int member = 0; member < members; ++member) {
      QueryBlocks::Walk walk(item);
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        if (member == members - 1) shared.work.report_blocks_left(left, work.blocks());
        const QueryBlocks::Header block = walk.next(params.common, item);
        const int head = item.head * members + member;
        const Window queries = streamed_window(item, Side::kQuery, head, block.column);
        if constexpr (kConfig.fused)
          shared.pool.aim(step, params.query_sums, item, head, block.column);
        shared.blocks.load(step, params.common, item, head, block);
        load_next(shared.dout_ring, shared.dout, step, params.dout, queries);
        ptx::Barrier& full = load_next(shared.q_ring, shared.q, step, inputs.q, queries);
        load_terms(shared.terms[shared.q_ring.stage(step)], params.statistics, queries);
        full.arrive_after_copies();
        if (member == 0 && left == work.blocks()) {
          const Window keys = held_window(item, Side::kKey);
          load_next(shared.k_ring, shared.k, work.count(), inputs.k, keys);
          load_next(shared.v_ring, shared.v, work.count(), inputs.v, keys);
        }
      }
    }
  }
}

enum class Duty : int { kBoth, kValues, kKeys };

template <Duty kDuty>
class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const KeyGradientParams& params, int warp)
      : shared_(shared), params_(params), warp_(warp), logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    const int members = params_.common.group_size;
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      const rules::Visibility visibility = item.visibility(params_.common.schedule.tiling.band);
      logits_.begin(visibility, rows(item), item.columns);
      if constexpr (kConfig.fused) logits_.hide_unused(rows(item));
      const Range seen = group_reach(visibility, Side::kKey, item.row + group_row());
      const int first = ptx::uniform(item.columns.begin);
      held_ = work.count();
      dk_.clear();
      dv_.clear();

      shared_.k_ring.await(held_);
      shared_.v_ring.await(held_);
      FOVEATE_NO_UNROLL
      for (int member = 0; member < members; ++member) {
        const int head = item.head * members + member;
        logits_.enter(item.sequence, {{head, head}});
        FOVEATE_NO_UNROLL
        for (int query = first + (work.blocks() - 1) * kQueries; query >= first;
             query -= kQueries, ++step_) {
          add_block(query, seen);
        }
      }
      if constexpr (!kConfig.fused) shared_.k_ring.release(held_);
      shared_.v_ring.release(held_);
      store(rows(item));
      if constexpr (kDuty != Duty::kValues) logits_.store_scores(item.sequence, rows(item));
      work.release();
    }
    if constexpr (kConfig.fused) {
      add_only_to_queries(true);
    }
  }

 private:
  FOVEATE_DEVICE void add_block(int query, Range seen) {
    if constexpr (kDuty == Duty::kKeys) {
      add_to_keys();
    } else {
      const auto block = shared_.blocks.await(step_, query, warp_ * kWarpRows);
      if constexpr (kDuty == Duty::kValues) {
        add_to_values(block);
      } else if (seen.meet({block.column, block.column + kQueries}).empty()) {
        shared_.blocks.release(step_);
        shared_.q_ring.skip(step_);
        shared_.dout_ring.skip(step_);
        if constexpr (kConfig.fused) add_only_to_queries(false);
      } else {
        add_to_both(block);
      }
    }
  }

  FOVEATE_DEVICE void add_to_both(const QueryBlocks::Block& block) {
    // Waiting for the pool under dV's product is quicker, but a wide block would then spill.
    constexpr bool kWide = kQueries > 64;
    Scores weights;
    Scores slopes;
    PackedScores packed_weights;
    PackedScores packed_slopes;
    start_scores(weights);
    start_weight_slopes(slopes);
    const auto survivors = logits_.template survivors<kQueries>(block.column);
    finish_weights_and_slopes(weights, slopes, logits_, block, terms(), survivors, [&] {
      if constexpr (kConfig.fused && kWide) shared_.pool.await(step_);
    });
    shared_.blocks.release(step_);

    logits_.add_to_scores(slopes);
    weights.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
    packed_weights.assign(weights);
    packed_slopes.assign(slopes);
    pin(packed_slopes);
    start_weighted_sum(dv_, packed_weights, dout());
    Piece piece;
    if constexpr (kConfig.fused) {
      if constexpr (!kWide) shared_.pool.await(step_);
      shared_.pool.put(step_, warp_, packed_slopes);
      shared_.pool.start(piece, step_, warp_, pooled_keys());
    }
    start_weighted_sum(dk_, packed_slopes, q());
    wait_for_products<1>(dv_, packed_weights);
    shared_.dout_ring.release(step_);
    if constexpr (kConfig.fused) {
      pin(piece);
      finish_piece(piece, false);
    }
    wait_for_products<0>(dk_, packed_slopes);
    shared_.q_ring.release(step_);
  }

  // For a block that this group's keys don't see, and after the last block.
  FOVEATE_DEVICE void add_only_to_queries(bool last) {
    Piece piece;
    shared_.pool.await(step_);
    shared_.pool.start(piece, step_, warp_, pooled_keys());
    shared_.pool.put(step_, warp_, PackedScores{});
    wait_for_products<0>(piece);
    finish_piece(piece, last);
  }

  FOVEATE_DEVICE void finish_piece(const Piece& piece, bool last) {
    if (pooled_ != held_) shared_.k_ring.release(pooled_);
    pooled_ = held_;
    shared_.pool.finish(piece, step_, warp_, last);
  }

  FOVEATE_DEVICE void add_to_values(const QueryBlocks::Block& block) {
    Scores weights;
    Scores handed;
    PackedScores packed;
    start_scores(weights);
    const auto survivors = logits_.template survivors<kQueries>(block.column);
    const bool large = ptx::any_lane(terms().large());
    wait_for_products<0>(weights);
    logits_.apply(weights, block,
                  [&](Cell cell, float slope) { handed.value[cell.index] = slope; });
    kernels::recompute_weights(weights, logits_.units(), large,
                               [&](Cell cell) { return terms().shift(cell); });
    shared_.blocks.release(step_);
    __syncwarp();
    shared_.q_ring.release(step_);

    handed.each([&](float& x, Cell cell) {
      x = weights.value[cell.index] * (kVariant.softcap ? x : 1.0F);
      x = survivors.has(cell) ? x : -x;
    });
    packed.assign(handed);
    ptx::Barrier& handed_over = shared_.handover_ring.claim(step_);
    FOVEATE_UNROLL
    for (int i = 0; i < PackedScores::kSize; ++i) handover(i) = packed.value[i];
    handed_over.arrive();

    weights.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
    if constexpr (kVariant.softcap || kVariant.dropout) packed.assign(weights);
    shared_.dout_ring.await(step_);
    start_weighted_sum(dv_, packed, dout());
    wait_for_products<0>(dv_, packed);
    shared_.dout_ring.release(step_);
  }

  FOVEATE_DEVICE void add_to_keys() {
    Scores slopes;
    PackedScores packed;
    start_weight_slopes(slopes);
    shared_.q_ring.await(step_);
    wait_for_products<0>(slopes);
    shared_.dout_ring.release(step_);

    shared_.handover_ring.await(step_);
    slopes.each([&](float& x, Cell cell) {
      const ptx::Pair pair = ptx::unpack<kElement>(handover(cell.index / 2));
      const float weight = cell.index % 2 == 0 ? pair.low : pair.high;
      const float kept = kVariant.dropout && weight < 0 ? 0 : x * logits_.survivor_scale();
      x = fabsf(weight) * (kept - terms().delta(cell));
    });
    logits_.add_to_scores(slopes);
    packed.assign(slopes);

    start_weighted_sum(dk_, packed, q());
    shared_.handover_ring.release(step_);
    wait_for_products<0>(dk_, packed);
    shared_.q_ring.release(step_);
  }

  FOVEATE_DEVICE void start_scores(Scores& scores) {
    shared_.q_ring.await(step_);
    start_dots<kElement>(scores, shared_.k[shared_.k_ring.stage(held_)], group_row(), q());
  }

  FOVEATE_DEVICE void start_weight_slopes(Scores& slopes) {
    shared_.dout_ring.await(step_);
    start_dots<kElement>(slopes, shared_.v[shared_.v_ring.stage(held_)], group_row(), dout());
  }

  FOVEATE_DEVICE void store(const Both<Row>& mine) const {
    if constexpr (kDuty != Duty::kKeys) {
      kernels::store_rows<kElement, kVariant.value_dim>(params_.dv, mine, dv_,
                                                        scaling(mine, logits_.survivor_scale()));
    }
    if constexpr (kDuty != Duty::kValues) {
      kernels::store_rows<kElement, kVariant.head_dim>(
          params_.dk, mine, dk_, scaling(mine, params_.common.scores.scores.scale));
    }
  }

  FOVEATE_DEVICE u32& handover(int word) const {
    Handover& buffer = shared_.handover[shared_.handover_ring.stage(step_)];
    return buffer.words[word / 4][threadIdx.x % kGroupThreads].word[word % 4];
  }

  FOVEATE_DEVICE int group_row() const { return warp_ / 4 * kGroupRows; }
  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    return kernels::thread_rows(item, Side::kKey, warp_ * kWarpRows);
  }
  FOVEATE_DEVICE const auto& pooled_keys() const {
    return shared_.k[shared_.k_ring.stage(pooled_)];
  }
  FOVEATE_DEVICE const auto& q() const { return shared_.q[shared_.q_ring.stage(step_)]; }
  FOVEATE_DEVICE const auto& dout() const { return shared_.dout[shared_.dout_ring.stage(step_)]; }
  FOVEATE_DEVICE const auto& terms() const { return shared_.terms[shared_.q_ring.stage(step_)]; }

  Shared& shared_;
  const KeyGradientParams& params_;
  int warp_;  // among those with this duty
  u32 step_ = 0;
  u32 held_ = 0;    // counts tiles
  u32 pooled_ = 0;  // the tile whose block was pooled last
  kernels::Logits<kVariant, Side::kKey> logits_;
  Fragment<padded(kVariant.head_dim)> dk_;
  Fragment<padded(kVariant.value_dim)> dv_;
};

template <bool kPaired>
FOVEATE_DEVICE void consume(Shared& shared, const KeyGradientParams& params, int warp) {
  if constexpr (!kPaired) {
    Consumer<Duty::kBoth>(shared, params, warp).run();
  } else if (warp < 4) {
    Consumer<Duty::kValues>(shared, params, warp).run();
  } else {
    Consumer<Duty::kKeys>(shared, params, warp - 4).run();
  }
}

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_key_gradient(const __grid_constant__ KeyGradientParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kConfig.warps()>(
      shared, [&] { QueryBlocks::serve(shared.work, params.common); },
      [&](int warp) {
        if (warp == kLoaderWarp) {
          load(shared, params);
        } else if constexpr (kConfig.fused) {
          shared.pool.add_pieces(params.query_sums, warp % 2);
        }
      },
      [&](int warp) { consume<kConfig.paired>(shared, params, warp); });
}

}  // namespace foveate::hopper

// dK and dV, and dQ too if fused. A CTA holds a tile of K and V, and streams Q and dO of every head
// of the query group past it, or of a part of the group, so the score matrix is transposed here.
// Expects `constexpr KeyGradientConfig kConfig`.
#pragma once

#include "kernels/hopper/backward/graph_blocks.cuh"
#include "kernels/hopper/backward/key_sums.cuh"

namespace foveate::hopper {

enum class Duty : int { kBoth, kValues, kKeys };

template <Duty kDuty>
class Consumer {
 public:
  FOVEATE_DEVICE Consumer(Shared& shared, const KeyGradientParams& params, int warp)
      : shared_(shared),
        params_(params),
        warp_(warp),
        ping_pong_(kDuty == Duty::kKeys ? 1 : 0),
        adder_(shared.partial_sums, kDuty == Duty::kKeys ? 4 + warp : warp),
        logits_(params.common.scores) {}

  FOVEATE_DEVICE void run() {
    const int members = params_.common.group_size;
    for (auto work = shared_.work.first(); work; work = work.next(), ++held_) {
      const schedule::WorkItem& item = work.item();
      if constexpr (kConfig.fused && !kConfig.split)
        OverlappedPrePost<kConfig>(params_, item).run(item, warp_);
      const rules::Visibility visibility = item.visibility(params_.common.schedule.tiling.band);
      logits_.begin(visibility, rows(item), item.columns);
      if constexpr (kConfig.fused) logits_.hide_unused(rows(item));
      const Range seen =
          uniform(warpgroup_reach(visibility, Side::kKey, item.row + warpgroup_row()).any);
      const schedule::BandBlocks<kQueries> blocks{ptx::uniform(item.columns.begin), work.blocks()};
      dk_.clear();
      dv_.clear();

      shared_.k_pipe.await(held_);
      shared_.v_pipe.await(held_);
      const Range heads = uniform(heads_of(item, members));
      FOVEATE_NO_UNROLL
      for (int head = heads.begin; head < heads.end; ++head) {
        logits_.enter(item.sequence, {{head, head}});
        if constexpr (kGraphBlocks) {
          GraphBlocks<Logits> of_graph(params_.common, item, head, warp_, logits_);
          blocks.each_of_some([&](int) {
            shared_.q_pipe.await(step_);
            of_graph.begin(shared_.headers[Shared::q_buffer(step_)]);
            add_to_both([&] { return of_graph.finish(); });
            ++step_;
          });
        } else {
          blocks.each_of_some([&](int query) {
            add_block(query, seen);
            ++step_;
          });
        }
      }
      if constexpr (!kConfig.fused) shared_.k_pipe.release(held_);
      shared_.v_pipe.release(held_);
      if constexpr (kDuty != Duty::kBoth) finish_sum<0>();
      if constexpr (decltype(Shared::pool)::kCarriesResults) {
        stage_results(item);
      } else if constexpr (kConfig.split) {
        leave_part(item);
      } else {
        store(rows(item));
      }
      if constexpr (kDuty != Duty::kValues) logits_.store_scores(item.sequence, rows(item));
      work.release();
    }
    if constexpr (kConfig.fused) {
      add_only_to_queries(true);
    }
    adder_.leave();
  }

 private:
  using Logits = kernels::Logits<kVariant, Side::kKey>;

  FOVEATE_DEVICE static Range heads_of(const schedule::WorkItem& item, int members) {
    if constexpr (!kConfig.split) return {item.head * members, (item.head + 1) * members};
    const Range taken = members_taken(item, members);
    return {item.head * members + taken.begin, item.head * members + taken.end};
  }

  FOVEATE_DEVICE void add_block(int query, Range seen) {
    if constexpr (kDuty == Duty::kKeys) {
      add_to_keys();
    } else {
      const auto block = shared_.blocks.await(step_, query, warp_ * kWarpRows);
      if constexpr (kDuty == Duty::kValues) {
        add_to_values(block);
      } else if (seen.meet({block.column, block.column + kQueries}).empty()) {
        shared_.blocks.release(step_);
        shared_.q_pipe.skip(step_);
        shared_.dout_pipe.skip(step_);
        if constexpr (kConfig.fused) add_only_to_queries(false);
      } else {
        shared_.q_pipe.await(step_);
        add_to_both([&] { return block; });
      }
    }
  }

  // Q has arrived. `find_block()` comes once the first two products have started.
  template <class FindBlock>
  FOVEATE_DEVICE void add_to_both(FindBlock find_block) {
    // Waiting for the pool under dV's product is quicker, but a wide block would then spill.
    constexpr bool kWide = kQueries > 64;
    Scores weights;
    Scores ds;
    PackedScores packed_weights;
    PackedScores packed_ds;
    LseDelta early(lse_delta());
    early.read_shifts();
    start_scores(weights);
    start_dp(ds);
    const auto block = find_block();
    const auto survivors = logits_.template survivors<kQueries>(block.column);
    finish_weights_and_ds(weights, ds, logits_, block, early, survivors, [&] {
      if constexpr (kConfig.fused && kWide) shared_.pool.await(step_);
    });
    if constexpr (!kGraphBlocks) shared_.blocks.release(step_);

    logits_.add_to_scores(ds);
    weights.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
    packed_weights.assign(weights);
    packed_ds.assign(ds);
    pin(packed_ds);
    start_weighted_sum(dv_, packed_weights, dout());
    [[maybe_unused]] Piece piece;
    if constexpr (kConfig.fused) {
      if constexpr (!kWide) shared_.pool.await(step_);
      shared_.pool.put(step_, warp_, packed_ds);
      shared_.pool.start(piece, step_, warp_, pooled_keys());
    }
    start_weighted_sum(dk_, packed_ds, q());
    wait_for_products<1>(dv_, packed_weights);
    shared_.dout_pipe.release(step_);
    if constexpr (kConfig.fused) {
      pin(piece);
      finish_piece(piece, false);
    }
    wait_for_products<0>(dk_, packed_ds);
    shared_.q_pipe.release(step_);
  }

  // For a block that this warpgroup's keys don't see, and after the last block.
  FOVEATE_DEVICE void add_only_to_queries(bool last) {
    Piece piece;
    shared_.pool.await(step_);
    shared_.pool.start(piece, step_, warp_, pooled_keys());
    shared_.pool.put(step_, warp_, PackedScores{});
    wait_for_products<0>(piece);
    finish_piece(piece, last);
  }

  FOVEATE_DEVICE void finish_piece(const Piece& piece, bool last) {
    shared_.k_pipe.release(pooled_, pooled_ != held_);
    pooled_ = held_;
    shared_.pool.finish(piece, step_, held_, warp_, last);
  }

  FOVEATE_DEVICE void add_to_values(const QueryBlocks::Block& block) {
    Scores weights;
    Scores handed;
    PackedScores& packed = summed_;
    shared_.q_pipe.await(step_);
    LseDelta early(lse_delta());
    early.read_shifts();
    start_scores(weights);
    finish_sum();
    const auto survivors = logits_.template survivors<kQueries>(block.column);
    const bool large = ptx::any_lane(early.large());
    wait_for_products<0>(weights);
    adder_.complete(weights);
    logits_.apply(weights, block,
                  [&](Cell cell, float derivative) { handed.value[cell.index] = derivative; });
    kernels::recompute_weights(weights, logits_.units(), large, early);
    shared_.blocks.release(step_);

    handed.each([&](float& x, Cell cell) {
      x = weights.value[cell.index] * (kVariant.rules.derivative ? x : 1.0F);
    });
    packed.assign(handed);
    ptx::Barrier& handed_over = shared_.handover_pipe.claim(step_);
    FOVEATE_UNROLL
    for (int i = 0; i < PackedScores::kSize; ++i) handover(i) = packed.value[i];
    if constexpr (kVariant.dropout) handed_survivors() = survivors;
    handed_over.arrive();

    weights.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
    if constexpr (kVariant.rules.derivative || kVariant.dropout) packed.assign(weights);
    shared_.dout_pipe.await(step_);
    ping_pong_.take();
    start_weighted_sum(dv_, packed, dout());
    summing_ = true;
  }

  FOVEATE_DEVICE void add_to_keys() {
    Scores ds;
    PackedScores& packed = summed_;
    start_dp(ds);
    finish_sum();
    shared_.q_pipe.await(step_);
    LseDelta early(lse_delta());
    early.read_deltas();
    wait_for_products<0>(ds);
    shared_.dout_pipe.release(step_);
    adder_.complete(ds);

    shared_.handover_pipe.await(step_);
    const Survivors survivors = kVariant.dropout ? handed_survivors() : Survivors{};
    ds.each([&](float& x, Cell cell) {
      const ptx::Pair pair = ptx::unpack<kElement>(handover(cell.index / 2));
      const float weight = cell.index % 2 == 0 ? pair.low : pair.high;
      x = weight * (survivors.keep(cell, x * logits_.survivor_scale()) - early.delta(cell));
    });
    logits_.add_to_scores(ds);
    packed.assign(ds);

    ping_pong_.take();
    start_weighted_sum(dk_, packed, q());
    shared_.handover_pipe.release(step_);
    summing_ = true;
  }

  // A pair's warpgroups ping-pong: each starts a block's sum and the next block's dot products, so
  // that one's arithmetic runs under the other's products. This passes to the other, and ends that
  // sum.
  template <int kStillRunning = 1>
  FOVEATE_DEVICE void finish_sum() {
    if (summing_) ping_pong_.pass();
    if constexpr (kDuty == Duty::kValues) {
      wait_for_products<kStillRunning>(dv_, summed_);
      shared_.dout_pipe.release(step_ - 1, summing_);
    } else {
      wait_for_products<kStillRunning>(dk_, summed_);
      shared_.q_pipe.release(step_ - 1, summing_);
    }
    summing_ = false;
  }

  FOVEATE_DEVICE void start_scores(Scores& scores) {
    start_dots<kElement>(scores, shared_.k[shared_.k_pipe.stage(held_)], warpgroup_row(), q());
  }

  FOVEATE_DEVICE void start_dp(Scores& ds) {
    shared_.dout_pipe.await(step_);
    start_dots<kElement>(ds, shared_.v[shared_.v_pipe.stage(held_)], warpgroup_row(), dout());
  }

  FOVEATE_DEVICE void store(const Both<Row>& mine) const {
    if constexpr (kDuty != Duty::kKeys) {
      ValueColumns::store<kElement>(params_.dv, mine, dv_, logits_.survivor_scale());
    }
    if constexpr (kDuty != Duty::kValues) {
      HeadColumns::store<kElement>(params_.dk, mine, dk_, params_.common.scores.scale);
    }
  }

  // A fused kernel's sums are in no fixed order as it is, so its parts share one copy.
  FOVEATE_DEVICE void leave_part(const schedule::WorkItem& item) const {
    const Both<Row> mine = rows(item);
    const auto leave = [&](const auto& slab, const auto& part, [[maybe_unused]] int first_column) {
      if constexpr (kConfig.fused) {
        slab.add(part);
      } else {
        slab.write(part, item.split, first_column);
      }
    };
    if constexpr (kDuty != Duty::kKeys) {
      leave(KeySlab<kVariant.value_dim, kConfig.halved>(params_.split.dv, mine), dv_,
            ValueColumns::first());
    }
    if constexpr (kDuty != Duty::kValues) {
      leave(KeySlab<kVariant.head_dim, kConfig.halved>(params_.split.dk, mine), dk_,
            HeadColumns::first());
    }
  }

  FOVEATE_DEVICE void stage_results(const schedule::WorkItem& item) {
    Window window = held_window(item, Side::kKey);
    window.first.row += warpgroup_row();
    window.rows = item.sequence.k.span - item.row - warpgroup_row();
    shared_.pool.finish_tile(step_, held_, warp_, window, [&](auto& results) {
      const int row = warp_ % 4 * kWarpRows;
      store_finished<kElement>(results.dk, row, dk_,
                               scaling(rows(item), params_.common.scores.scale));
      store_finished<kElement>(results.dv, row, dv_, scaling(rows(item), logits_.survivor_scale()));
    });
  }

  FOVEATE_DEVICE u32& handover(int word) const {
    Handover& buffer = shared_.handover[shared_.handover_pipe.stage(step_)];
    return buffer.words[word / 4][threadIdx.x % kWarpgroupThreads].word[word % 4];
  }

  FOVEATE_DEVICE Survivors& handed_survivors() const {
    return shared_.survivors[shared_.handover_pipe.stage(step_)][threadIdx.x % kWarpgroupThreads];
  }

  FOVEATE_DEVICE int warpgroup_row() const { return warp_ / 4 * kWarpgroupRows; }
  FOVEATE_DEVICE Both<Row> rows(const schedule::WorkItem& item) const {
    return kernels::thread_rows(item, Side::kKey, warp_ * kWarpRows);
  }
  FOVEATE_DEVICE const auto& pooled_keys() const {
    return shared_.k[shared_.k_pipe.stage(pooled_)];
  }
  FOVEATE_DEVICE const auto& q() const { return shared_.q_of(step_); }
  FOVEATE_DEVICE const auto& dout() const { return shared_.dout_of(step_); }
  FOVEATE_DEVICE const auto& lse_delta() const { return shared_.lse_delta_of(step_); }

  Shared& shared_;
  const KeyGradientParams& params_;
  int warp_;  // among those with this duty
  PingPong<kDuty == Duty::kBoth ? 1 : 2> ping_pong_;
  decltype(Shared::partial_sums)::Adder adder_;
  u32 step_ = 0;
  u32 held_ = 0;          // counts tiles
  u32 pooled_ = 0;        // the tile whose block was pooled last
  bool summing_ = false;  // in a pair: the last block's sum, of summed_, may be running
  PackedScores summed_;
  Logits logits_;
  Fragment<padded(HeadColumns::kWidth)> dk_;
  Fragment<padded(ValueColumns::kWidth)> dv_;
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

extern "C" __global__ void FOVEATE_CLUSTER __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_key_gradient(const __grid_constant__ kernels::Launched<KeyGradientParams> params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  shared.partial_sums.meet();
  run_roles<kConfig.warps()>(
      shared, [&] { serve(shared, params); },
      [&](int warp) {
        if (warp == kLoaderWarp) {
          load(shared, params);
        } else if constexpr (kConfig.fused) {
          shared.pool.add_pieces(params, warp % 2);
        }
      },
      [&](int warp) { consume<kConfig.paired>(shared, params, warp); });
}

}  // namespace foveate::hopper

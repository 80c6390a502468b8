// dK and dV. A block holds a tile of K and V, and streams Q and dO of every query head of the group
// past it, so the score matrix is transposed here. Expects `constexpr KeyGradientConfig kConfig`.
#pragma once

#include "kernels/common/softmax.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kQueries = kShape.columns;

using Block = Fragment<kQueries>;
using PackedBlock = Packed<kElement, kQueries>;

struct alignas(16) BlockStatistics {
  float shift[kQueries];
  float delta[kQueries];
};

// A block of weights on its way from one group of a pair to the other, thread to thread.
struct Handover {
  ptx::Words words[kConfig.paired ? PackedBlock::kSize / 4 : 1][kConfig.paired ? kGroupThreads : 1];
};

struct Shared {
  Tile<kConfig.rows(), kVariant.head_dim> k[kShape.tile_stages];
  Tile<kConfig.rows(), kVariant.value_dim> v[kShape.tile_stages];
  Tile<kQueries, kVariant.head_dim> q[kShape.head_stages];
  Tile<kQueries, kVariant.value_dim> dout[kShape.value_stages];
  BlockStatistics statistics[kShape.head_stages];  // travel with q
  Handover handover[KeyGradientConfig::kHandoverStages];
  Ring<kShape.tile_stages> held_ring;
  Ring<kShape.head_stages> q_ring;
  Ring<kShape.value_stages> dout_ring;
  Ring<KeyGradientConfig::kHandoverStages> handover_ring;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    held_ring.init(2, kShape.consumer_warps());
    q_ring.init(1 + 32, kShape.consumer_warps());
    dout_ring.init(1, kShape.consumer_warps());
    handover_ring.init(kGroupThreads, 4);
    work.init(kShape.consumer_warps());
  }
};
static_assert(sizeof(Shared) <= kConfig.shared_bytes());

// A sequence's statistics start at any alignment, so the lanes copy them word by word.
FOVEATE_DEVICE void load_statistics(BlockStatistics& to, const RowStatistics& from,
                                    const Window& queries) {
  FOVEATE_UNROLL
  for (int base = 0; base < kQueries; base += 32) {
    const int i = base + ptx::lane();
    if (i >= kQueries) continue;
    const bool read = i < queries.rows;
    ptx::copy_word(&to.shift[i], read ? from.shift.at(queries.first) + i : from.shift.data, read);
    ptx::copy_word(&to.delta[i], read ? from.delta.at(queries.first) + i : from.delta.data, read);
  }
}

FOVEATE_DEVICE void load(Shared& shared, const KeyGradientParams& params) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    if (kShape.tile_stages == 1 && ptx::elect()) {
      shared.k[0].prefetch(params.k, held_window(item, Side::kKey));
      shared.v[0].prefetch(params.v, held_window(item, Side::kKey));
    }
    FOVEATE_NO_UNROLL
    for (int member = 0; member < params.group_size; ++member) {
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        if (member == params.group_size - 1) shared.work.report_blocks_left(left, work.blocks());
        const Window queries =
            streamed_window(item, Side::kQuery, item.head * params.group_size + member,
                            item.columns.begin + (left - 1) * kQueries);
        load_next(shared.dout_ring, shared.dout, step, params.dout, queries);
        ptx::Barrier& full = load_next(shared.q_ring, shared.q, step, params.q, queries);
        load_statistics(shared.statistics[shared.q_ring.stage(step)], params.statistics, queries);
        full.arrive_after_copies();
        if (member == 0 && left == work.blocks()) {
          const Window keys = held_window(item, Side::kKey);
          load_next(shared.held_ring, shared.k, work.count(), params.k, keys);
          load_next(shared.held_ring, shared.v, work.count(), params.v, keys);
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
      : shared_(shared), params_(params), warp_(warp) {}

  FOVEATE_DEVICE void run() {
    for (auto work = shared_.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      const rules::Visibility visibility = item.visibility(params_.schedule.tiling.band);
      logits_.begin(visibility, Side::kKey, item.row + warp_ * kWarpRows);
      const Range seen = group_reach(visibility, Side::kKey, item.row + group_row());
      const int first = ptx::uniform(item.columns.begin);
      held_ = shared_.held_ring.stage(work.count());
      dk_.clear();
      dv_.clear();

      shared_.held_ring.await(work.count());
      FOVEATE_NO_UNROLL
      for (int member = 0; member < params_.group_size; ++member) {
        FOVEATE_NO_UNROLL
        for (int query = first + (work.blocks() - 1) * kQueries; query >= first; query -= kQueries) {
          if constexpr (kDuty == Duty::kValues) {
            add_to_values(query);
          } else if constexpr (kDuty == Duty::kKeys) {
            add_to_keys();
          } else if (seen.meet({query, query + kQueries}).empty()) {
            shared_.q_ring.skip(step_);
            shared_.dout_ring.skip(step_);
          } else {
            add_to_both(query);
          }
          ++step_;
        }
      }
      shared_.held_ring.release(work.count());
      store(kernels::WarpRows(item, Side::kKey, warp_ * kWarpRows));
      work.release();
    }
  }

 private:
  using Logits = kernels::Logits<kVariant.fold_scale>;

  FOVEATE_DEVICE void add_to_both(int query) {
    Block weights;
    Block slopes;  // dP, then dS
    PackedBlock packed_weights;
    PackedBlock packed_slopes;
    start_scores(weights);
    start_weight_slopes(slopes);
    finish_weights<1>(weights, query);
    if (EXP & 4) {
      wait_for_products<0>(slopes);
      to_logit_slopes(slopes, [&](Cell cell) { return weights.value[cell.index]; });
      packed_weights.assign(weights);
      packed_slopes.assign(slopes);
      pin(packed_slopes);
      start_weighted_sum(dv_, packed_weights, dout());
    } else {
      packed_weights.assign(weights);
      start_weighted_sum(dv_, packed_weights, dout());
      wait_for_products<1>(slopes);
      to_logit_slopes(slopes, [&](Cell cell) { return weights.value[cell.index]; });
      packed_slopes.assign(slopes);
    }
    start_weighted_sum(dk_, packed_slopes, q());

    wait_for_products<1>(dv_, packed_weights);
    shared_.dout_ring.release(step_);
    wait_for_products<0>(dk_, packed_slopes);
    shared_.q_ring.release(step_);
  }

  FOVEATE_DEVICE void add_to_values(int query) {
    Block weights;
    PackedBlock packed;
    start_scores(weights);
    finish_weights<0>(weights, query);
    packed.assign(weights);
    __syncwarp();
    shared_.q_ring.release(step_);

    ptx::Barrier& handed_over = shared_.handover_ring.claim(step_);
    FOVEATE_UNROLL
    for (int i = 0; i < PackedBlock::kSize; ++i) handover(i) = packed.value[i];
    handed_over.arrive();

    shared_.dout_ring.await(step_);
    start_weighted_sum(dv_, packed, dout());
    wait_for_products<0>(dv_, packed);
    shared_.dout_ring.release(step_);
  }

  FOVEATE_DEVICE void add_to_keys() {
    Block slopes;
    PackedBlock packed;
    start_weight_slopes(slopes);
    shared_.q_ring.await(step_);
    wait_for_products<0>(slopes);
    shared_.dout_ring.release(step_);

    shared_.handover_ring.await(step_);
    to_logit_slopes(slopes, [&](Cell cell) {
      const ptx::Pair weights = ptx::unpack<kElement>(handover(cell.index / 2));
      return cell.index % 2 == 0 ? weights.low : weights.high;
    });
    packed.assign(slopes);

    start_weighted_sum(dk_, packed, q());
    shared_.handover_ring.release(step_);
    wait_for_products<0>(dk_, packed);
    shared_.q_ring.release(step_);
  }

  FOVEATE_DEVICE void start_scores(Block& scores) {
    shared_.q_ring.await(step_);
    start_dots<kElement>(scores, shared_.k[held_], group_row(), q());
  }

  FOVEATE_DEVICE void start_weight_slopes(Block& slopes) {
    shared_.dout_ring.await(step_);
    start_dots<kElement>(slopes, shared_.v[held_], group_row(), dout());
  }

  template <int kStillRunning>
  FOVEATE_DEVICE void finish_weights(Block& scores, int query) {
    const float* shifts = statistics().shift;
    bool large = false;
    FOVEATE_UNROLL
    for (int base = 0; base < kQueries; base += 32) {
      large |= kernels::Shift{shifts[lesser(base + ptx::lane(), kQueries - 1)]}.large();
    }
    wait_for_products<kStillRunning>(scores);
    logits_.apply(scores, params_.scores, query);
    kernels::recompute_weights(scores, Logits::units(params_.scores), ptx::any_lane(large),
                               [&](Cell cell) { return kernels::Shift{of_column(shifts, cell)}; });
  }

  template <class WeightOf>
  FOVEATE_DEVICE void to_logit_slopes(Block& slopes, WeightOf weight_of) const {
    const float* deltas = statistics().delta;
    slopes.each([&](float& x, Cell cell) { x = weight_of(cell) * (x - of_column(deltas, cell)); });
  }

  FOVEATE_DEVICE void store(const kernels::WarpRows& rows) const {
    if constexpr (kDuty != Duty::kKeys) {
      kernels::store_rows<kElement, kVariant.value_dim>(params_.dv, rows, dv_,
                                                        kernels::Finish::scaling(rows, 1));
    }
    if constexpr (kDuty != Duty::kValues) {
      kernels::store_rows<kElement, kVariant.head_dim>(
          params_.dk, rows, dk_, kernels::Finish::scaling(rows, params_.scores.scale));
    }
  }

  // Reads a thread's two neighbouring columns with one instruction.
  FOVEATE_DEVICE static float of_column(const float* values, Cell cell) {
    const ptx::Pair pair =
        reinterpret_cast<const ptx::Pair*>(values + kernels::thread_column())[cell.column() / 2];
    return cell.index % 2 == 0 ? pair.low : pair.high;
  }

  FOVEATE_DEVICE u32& handover(int word) const {
    Handover& buffer = shared_.handover[shared_.handover_ring.stage(step_)];
    return buffer.words[word / 4][threadIdx.x % kGroupThreads].word[word % 4];
  }

  FOVEATE_DEVICE int group_row() const { return warp_ / 4 * kGroupRows; }
  FOVEATE_DEVICE const auto& q() const { return shared_.q[shared_.q_ring.stage(step_)]; }
  FOVEATE_DEVICE const auto& dout() const { return shared_.dout[shared_.dout_ring.stage(step_)]; }
  FOVEATE_DEVICE const BlockStatistics& statistics() const {
    return shared_.statistics[shared_.q_ring.stage(step_)];
  }

  Shared& shared_;
  const KeyGradientParams& params_;
  int warp_;  // among those with this duty
  u32 step_ = 0;
  int held_ = 0;
  Logits logits_;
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

extern "C" __global__ void __launch_bounds__(kShape.threads(), 1)
    foveate_key_gradient(const __grid_constant__ KeyGradientParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kShape.groups>(
      shared, params.schedule, [&] { load(shared, params); },
      [&](int warp) { consume<kConfig.paired>(shared, params, warp); });
}

}  // namespace foveate::hopper

// Shares out forward: a task for each tile of query rows, and for each split of a short sequence's
// long keys.
#include <array>
#include <vector>

#include "cpu/pass.hpp"
#include "cpu/small_kernels.hpp"
#include "problem/description.hpp"

namespace foveate::cpu {
namespace {

constexpr int kMostSplitRows = 256;  // more rows than this fill the cores with tiles
constexpr int kLeastSplitKeys = 1024;
constexpr int kMostSplits = 64;
constexpr int kMostSplitResults = 2048;  // rows times splits, for each KV head

// Decode takes several KV heads together only if that lets it read longer runs of memory.
int decode_heads(const Problem& problem) {
  const bool adjacent = problem.layouts[Operand::kK].head == problem.head_dim &&
                        problem.layouts[Operand::kV].head == problem.value_dim;
  return adjacent ? problem.kv_heads : 1;
}

// How a sequence's keys are split. This decides the order of its sums, so it depends on nothing but
// the sequence's own rows and keys, and the count that is `forced`, if that isn't 0.
class Splits {
 public:
  Splits(i64 rows, Range keys, int forced)
      : keys_(keys), start_(keys.begin / kSplitUnit * kSplitUnit) {
    const int wanted = most(rows, keys.size(), forced);
    length_ = greater(round_up(ceil_div(keys.end - start_, wanted), kSplitUnit), kSplitUnit);
  }

  static int most(i64 rows, int keys, int forced) {
    if (rows > kMostSplitRows) return 1;
    return clamped(forced == 0 ? keys / kLeastSplitKeys : forced, 1,
                   lesser(kMostSplits, kMostSplitResults / static_cast<int>(rows)));
  }

  int count() const { return greater(ceil_div(keys_.end - start_, length_), 1); }
  Range at(int split) const {
    return keys_.meet({start_ + split * length_, start_ + (split + 1) * length_});
  }

 private:
  Range keys_;
  int start_;
  int length_;
};

// All query rows of some consecutive KV heads, whose split results lie split by split, then head by
// head.
struct SplitHeads {
  QueryRows rows;
  int kv_heads;
  int splits;
  float* split_results;

  i64 rows_in_split() const { return i64{kv_heads} * rows.count; }
};

// The split results that wait to be combined. Their room is fixed, so a large batch goes through it
// in waves. Every worker keeps its own, equal account.
class Wave {
 public:
  Wave(const Kernels& kernels, const Call& call, Worker& worker, float* room, i64 room_rows)
      : kernels_(kernels), call_(call), worker_(worker), room_(room), room_rows_(room_rows) {}

  // Gives the heads their room.
  const SplitHeads& admit(SplitHeads heads) {
    const i64 rows = heads.rows_in_split() * heads.splits;
    if (count_ == waiting_.size() || used_rows_ + rows > room_rows_) {
      combine();
      worker_.wait_for_all();
    }
    heads.split_results = room_ + used_rows_ * row_floats_;
    used_rows_ += rows;
    return waiting_[count_++] = heads;
  }

  float* split_results(const SplitHeads& heads, int split, i64 row) const {
    return heads.split_results + (split * heads.rows_in_split() + row) * row_floats_;
  }

  void combine() {
    if (count_ == 0) return;
    worker_.wait_for_all();
    for (std::size_t i = 0; i < count_; ++i) {
      const SplitHeads& heads = waiting_[i];
      worker_.share(heads.rows_in_split(), [&](i64 row) {
        const int kv_head = heads.rows.kv_head + static_cast<int>(row / heads.rows.count);
        kernels_.combine(call_, {{heads.rows.sequence, kv_head, row % heads.rows.count, 1},
                                 split_results(heads, 0, row),
                                 heads.splits,
                                 heads.rows_in_split() * row_floats_});
      });
    }
    count_ = 0;
    used_rows_ = 0;
  }

 private:
  const Kernels& kernels_;
  const Call& call_;
  Worker& worker_;
  float* room_;
  i64 room_rows_;
  i64 row_floats_ = split_result_floats(call_.out.width);
  i64 used_rows_ = 0;
  std::array<SplitHeads, 64> waiting_;
  std::size_t count_ = 0;
};

class Forward final : public Pass {
 public:
  Forward(const Problem& problem, const Kernels& kernels) : Pass(problem, kernels) {
    const i64 rows = i64{problem.rows_q} * problem.group_size();
    // The most splits that any sequence can have, and the fewest rows that it then has.
    const i64 fewest = problem.ragged() ? problem.group_size() : greater(rows, i64{1});
    splits_ = Splits::most(fewest, problem.rows_k, forced_splits());
    const int tasks_in_tile = Splits::most(greater(rows, i64{1}), problem.rows_k, forced_splits());
    choose_tiling({kernels.forward_rows, kernels.panel,
                   threads() == 1 ? 1 : ceil_div(4 * i64{threads()}, i64{tasks_in_tile})},
                  decode_heads(problem), kernels.forward_scratch);
    if (splits_ > 1) {
      const double needed = 1.0 * problem.sequences * problem.kv_heads *
                            static_cast<double>(lesser<i64>(rows * splits_, kMostSplitResults));
      room_rows_ =
          static_cast<i64>(lesser(needed, greater(1.0 * kMostSplitResults, 512.0 * threads())));
    }
    room_offset_ = reserve({room_rows_, split_result_floats(problem.value_dim), sizeof(float)});
    rotated_q_offset_ = reserve({static_cast<i64>(rotated_q_bytes(problem))});
    if (problem.has(Operand::kQRope)) {
      const Layout joined = joined_q_layout(problem);
      joined_q_offset_ = reserve({problem.batch_entries(), joined.batch, bytes_of(joined.dtype)});
    }
    if (has_own_state()) {
      state_offset_ =
          reserve({problem.batch_entries(), own_softmax_state(problem).batch, sizeof(float)});
    }
    claims_offset_ = reserve({claims_of(problem).buckets(), sizeof(int)});
  }

  int splits() const override { return splits_; }

  // Runs divide their work as they go, so there is nothing to write.
  void fill_step_schedule(const Buffers& buffers) const override {
    check_index_data(problem(), buffers);
    if (!problem().has(Operand::kKNew)) return;
    std::vector<int> claims(claims_of(problem()).buckets());
    check_claims(problem(), buffers, claims.data());
  }

  void run(const Buffers& buffers) const override {
    Call call = start(buffers);
    if (has_own_state()) {
      call.softmax_state =
          tensor_of(own_softmax_state(problem()), reserved(buffers, state_offset_), 2);
    }
    const rules::Batch batch = batch_of(problem(), buffers);
    if (problem().has(Operand::kKNew)) {
      check_claims(problem(), buffers, reserved<int>(buffers, claims_offset_));
      std::byte* rotated_q = reserved(buffers, rotated_q_offset_);
      append(problem(), buffers, rotated_q, threads());
      if (problem().rotary_dim != 0) {
        call.q = tensor_of(rotated_q_layout(problem()), rotated_q, problem().head_dim);
      }
    }
    if (problem().has(Operand::kQRope)) {
      std::byte* joined = reserved(buffers, joined_q_offset_);
      join_queries(problem(), buffers, joined, threads());
      call.q = tensor_of(joined_q_layout(problem()), joined, problem().head_dim);
    }
    auto* room = reserved<float>(buffers, room_offset_);
    run_team(threads(), [&](Worker& worker) {
      Wave wave(kernels(), call, worker, room, room_rows_);
      const Walk walk{call, worker, wave, scratch_of(buffers, worker)};
      for (int seq = 0; seq < batch.all_sequences(); ++seq) share_sequence(walk, batch.at(seq));
      wave.combine();
      if (call.weights.tensor.data == nullptr) return;
      clear_scores(worker, problem().layouts[Operand::kWeights], call.weights.tensor);
      for (int seq = 0; seq < batch.sequences; ++seq) share_weights(walk, batch.at(seq));
    });
  }

 private:
  struct Walk {
    const Call& call;
    Worker& worker;
    Wave& wave;
    std::byte* scratch;
  };

  int forced_splits() const { return greater(problem().splits, ignores_steps() ? 1 : 0); }

  bool has_own_state() const {
    return problem().has(Operand::kWeights) && !problem().has(Operand::kSoftmaxState);
  }

  void share_sequence(const Walk& walk, const Sequence& sequence) const {
    const Call& call = walk.call;
    share_padding(walk.worker, {call.out, call.out_residual},
                  {call.lse, call.softmax_state, call.max_scores}, sequence, problem().heads);
    const i64 rows = rows_of(sequence);
    if (rows == 0) return;
    if (rows <= kMostSplitRows) {
      const QueryRows all{sequence, 0, 0, static_cast<int>(rows)};
      const Splits splits(rows, keys_seen_by(all), forced_splits());
      if (splits.count() > 1) return share_splits(walk, all, splits);
    }
    share_tiles(walk, sequence);
  }

  // The last tiles come first: under a causal mask they are the longest.
  void share_tiles(const Walk& walk, const Sequence& sequence) const {
    const int together = heads_together(sequence, 1);
    const i64 blocks = ceil_div(problem().kv_heads, together);
    const i64 tiles = tiles_of(sequence);
    walk.worker.share(tiles * blocks, [&](i64 task) {
      const int kv_head = static_cast<int>(task % blocks) * together;
      const QueryRows rows = tile_of(sequence, kv_head, tiles - 1 - task / blocks);
      attend(walk,
             {rows, lesser(together, problem().kv_heads - kv_head), keys_seen_by(rows), nullptr});
    });
  }

  void share_splits(const Walk& walk, QueryRows all, const Splits& splits) const {
    const int fitting = static_cast<int>(room_rows_ / (i64{all.count} * splits.count()));
    const int together = lesser(heads_together(all.sequence, splits.count()), fitting);
    const int tiles = ceil_div(all.count, tiling().tile_rows);
    for (; all.kv_head < problem().kv_heads; all.kv_head += together) {
      const SplitHeads& heads = walk.wave.admit(
          {all, lesser(together, problem().kv_heads - all.kv_head), splits.count(), nullptr});
      walk.worker.share(i64{tiles} * splits.count(), [&](i64 task) {
        const int split = static_cast<int>(task / tiles);
        const QueryRows rows = tile_of(all.sequence, all.kv_head, task % tiles);
        attend(walk, {rows, heads.kv_heads, splits.at(split),
                      walk.wave.split_results(heads, split, rows.first)});
      });
    }
  }

  // Needs the softmax's state.
  void share_weights(const Walk& walk, const Sequence& sequence) const {
    const int kv_heads = problem().kv_heads;
    walk.worker.share(tiles_of(sequence) * kv_heads, [&](i64 task) {
      const QueryRows rows = tile_of(sequence, static_cast<int>(task % kv_heads), task / kv_heads);
      kernels().weights(walk.call, {rows, decodes(sequence), keys_seen_by(rows)}, walk.scratch);
    });
  }

  // As many as still leave every thread a few tasks.
  int heads_together(const Sequence& sequence, int splits) const {
    if (!decodes(sequence)) return 1;
    const i64 tasks = i64{problem().sequences} * problem().kv_heads * splits;
    const int most = tiling().decode_heads_with(static_cast<int>(rows_of(sequence)));
    return static_cast<int>(clamped<i64>(tasks / (2 * i64{threads()}), 1, most));
  }

  void attend(const Walk& walk, const ForwardTask& task) const {
    (decodes(task.rows.sequence) ? kernels().decode : kernels().forward)(walk.call, task,
                                                                         walk.scratch);
  }

  int splits_ = 1;
  i64 room_rows_ = 0;
  std::size_t room_offset_ = 0;
  std::size_t claims_offset_ = 0;
  std::size_t rotated_q_offset_ = 0;
  std::size_t joined_q_offset_ = 0;
  std::size_t state_offset_ = 0;
};

}  // namespace

std::unique_ptr<Plan> plan_forward(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<Forward>(problem, kernels);
}

}  // namespace foveate::cpu

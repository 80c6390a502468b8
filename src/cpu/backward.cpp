// Shares out backward: a task for each tile of query rows.
#include <algorithm>
#include <cstring>

#include "cpu/graph_tiles.hpp"
#include "cpu/pass.hpp"

namespace foveate::cpu {
namespace {

// The fp32 numbers in which dbias is summed. 0 if it can be summed where it lies.
i64 bias_sum_floats(const Problem& problem) {
  const Layout& layout = problem.layouts[Operand::kDbias];
  if (layout.dtype == FOVEATE_FLOAT32) return 0;
  const auto [batch, queries, heads, keys] = layout.sizes;
  const bool shared =
      batch < problem.sequences || heads < problem.heads || (queries == 1 && problem.rows_q > 1);
  return shared ? i64{batch} * heads * queries * keys + kWidestLine : 0;
}

class Backward final : public Pass {
 public:
  Backward(const Problem& problem, const Kernels& kernels) : Pass(problem, kernels) {
    // The tiles decide the order of the sums, so their size ignores the thread count.
    choose_tiling({kernels.backward_rows, 64, 64}, 0, kernels.backward_scratch);
    // Each sequence has its own key tiles, of which the last may be short.
    turns_in_head_ =
        i64{problem.batch_entries()} * (problem.rows_k / kernels.backward_keys) + problem.sequences;
    turns_offset_ = reserve({turns_in_head_, problem.kv_heads, sizeof(int)});
    const bool several_tiles = i64{problem.rows_q} * problem.group_size() > tiling().tile_rows;
    own_sums_ = several_tiles && problem.dtype != FOVEATE_FLOAT32;
    if (own_sums_) {
      sums_offset_ = reserve({problem.batch_entries(), problem.kv_heads, problem.rows_k,
                              i64{problem.head_dim} + problem.value_dim, sizeof(float)});
    }
    if (problem.has(Operand::kDbias)) reserve_for_bias();
    if (problem.has(Operand::kDsinks)) {
      sink_terms_offset_ =
          reserve({problem.batch_entries(), problem.heads, problem.rows_q, sizeof(float)});
    }
  }

  void run(const Buffers& buffers) const override {
    Call call = start(buffers);
    const rules::Batch batch = batch_of(problem(), buffers);
    place_sums(call, reserved(buffers, sums_offset_));
    call.dbias_sums = bias_sums(buffers);
    call.sink_terms = sink_terms(buffers);
    const Order first = reset_order(buffers);

    run_team(threads(), [&](Worker& worker) {
      clear_scores(worker, problem().layouts[Operand::kDbias], call.dbias_sums.tensor);
      Order order = first;
      for (int seq = 0; seq < batch.all_sequences(); ++seq) {
        const Sequence sequence = batch.at(seq);
        share_tiles(call, worker, scratch_of(buffers, worker), sequence, order);
        share_zeros(call, worker, sequence);
        order.turns += ceil_div(sequence.k.length, kernels().backward_keys);
        if (bias_chains_ != 0) order.bias_progress += tiles_of(sequence) * problem().kv_heads;
      }
      if (!problem().has(Operand::kDbias) && !problem().has(Operand::kDsinks)) return;
      worker.wait_for_all();
      if (bias_sum_floats_ != 0) share_bias_rounding(worker, buffers, call.dbias_sums.tensor);
      if (problem().has(Operand::kDsinks)) share_sink_sums(worker, buffers, call.sink_terms);
    });
    if (call.learns) round_exact_sums(*call.flex);
  }

 private:
  // The words that fix the order of a sequence's sums.
  struct Order {
    int* turns;
    int* bias_progress;  // one for each task
  };

  // KV heads that have their own parts of dbias never wait for each other.
  void reserve_for_bias() {
    const Problem& given = problem();
    bias_chains_ = given.layouts[Operand::kDbias].sizes[2] == 1 ? 1 : given.kv_heads;
    const i64 whole_tiles = i64{given.rows_q} * given.group_size() / tiling().tile_rows;
    most_tiles_ = given.batch_entries() * whole_tiles + given.sequences;
    bias_progress_offset_ = reserve({most_tiles_ + 1, given.kv_heads, sizeof(int)});
    bias_sum_floats_ = bias_sum_floats(given);
    bias_sums_offset_ = reserve({bias_sum_floats_, sizeof(float)});
  }

  // Each chain starts with a task that is already done.
  Order reset_order(const Buffers& buffers) const {
    int* turns = reserved<int>(buffers, turns_offset_);
    std::fill_n(turns, turns_in_head_ * problem().kv_heads, 0);
    int* progress =
        std::fill_n(reserved<int>(buffers, bias_progress_offset_), bias_chains_, kPastEveryKey);
    std::fill_n(progress, most_tiles_ * problem().kv_heads, 0);
    return {turns, progress};
  }

  // fp32 gradients are their own sums, and a single tile needs none.
  void place_sums(Call& call, std::byte* sums) const {
    call.dk_sums = call.dk;
    call.dv_sums = call.dv;
    if (!own_sums_) return;
    constexpr i64 kBytes = sizeof(float);
    const i64 row = (i64{call.dk.width} + call.dv.width) * kBytes;
    const i64 head = row * problem().rows_k;
    call.dk_sums = {sums, FOVEATE_FLOAT32, call.dk.width, head * problem().kv_heads, row,
                    head, kBytes};
    call.dv_sums = call.dk_sums;
    call.dv_sums.data += call.dk.width * kBytes;
    call.dv_sums.width = call.dv.width;
  }

  // Where tiles add to dbias: in the workspace, or in dbias itself.
  ScoreTensor bias_sums(const Buffers& buffers) const {
    Layout layout = problem().layouts[Operand::kDbias];
    if (bias_sum_floats_ == 0) {
      return score_tensor_of(problem(), layout, buffers.data[Operand::kDbias]);
    }
    const auto [batch, queries, heads, keys] = layout.sizes;
    layout.dtype = FOVEATE_FLOAT32;
    layout.dim = 1;
    layout.row = queries == 1 ? 0 : keys;
    layout.head = heads == 1 ? 0 : i64{queries} * keys;
    layout.batch = batch == 1 ? 0 : i64{heads} * queries * keys;
    return score_tensor_of(problem(), layout, reserved(buffers, bias_sums_offset_));
  }

  // Where tiles leave each row's term of dsinks.
  Tensor sink_terms(const Buffers& buffers) const {
    const Layout layout{.present = problem().has(Operand::kDsinks),
                        .dtype = FOVEATE_FLOAT32,
                        .batch = i64{problem().heads} * problem().rows_q,
                        .row = 1,
                        .head = problem().rows_q};
    return tensor_of(layout, reserved(buffers, sink_terms_offset_), 1);
  }

  // The key tiles that a query tile adds to; none if there is no such tile.
  Range key_tiles(const Sequence& sequence, i64 tile) const {
    if (tile < 0 || tile >= tiles_of(sequence)) return {0, 0};
    const Range keys = keys_seen_by(tile_of(sequence, 0, tile));
    const int unit = kernels().backward_keys;
    return {keys.begin / unit * unit, lesser(round_up(keys.end, unit), sequence.k.length)};
  }

  // Heads vary fastest, so threads seldom wait for a turn unless heads are few. The last tiles come
  // first: under a causal mask they are the longest.
  void share_tiles(const Call& call, Worker& worker, std::byte* scratch, const Sequence& sequence,
                   Order order) const {
    const i64 tiles = tiles_of(sequence);
    const int kv_heads = problem().kv_heads;
    worker.share(tiles * kv_heads, [&](i64 task) {
      const int kv_head = static_cast<int>(task % kv_heads);
      const i64 turn = task / kv_heads;
      const i64 tile = tiles - 1 - turn;
      int* progress = bias_chains_ == 0 ? nullptr : order.bias_progress + task;
      kernels().backward(call,
                         {.rows = tile_of(sequence, kv_head, tile),
                          .decoded = decodes(sequence),
                          .keys = key_tiles(sequence, tile),
                          .keys_of_previous = key_tiles(sequence, tile + 1),
                          .keys_of_next = key_tiles(sequence, tile - 1),
                          .turn = static_cast<int>(turn),
                          .turns = order.turns + kv_head * turns_in_head_,
                          .bias_progress = progress,
                          .bias_progress_of_previous = progress - bias_chains_},
                         scratch);
    });
  }

  // Padding, and the keys before and after all that any tile adds to.
  void share_zeros(const Call& call, Worker& worker, const Sequence& sequence) const {
    share_fill(worker, call.dq, sequence, Side::kQuery, {sequence.q.length, sequence.q.span},
               problem().heads);
    const Range before{0, key_tiles(sequence, 0).begin};
    const Range after{key_tiles(sequence, tiles_of(sequence) - 1).end, sequence.k.span};
    for (const Range keys : {before, after}) {
      share_fill(worker, call.dk, sequence, Side::kKey, keys, problem().kv_heads);
      share_fill(worker, call.dv, sequence, Side::kKey, keys, problem().kv_heads);
    }
  }

  void share_bias_rounding(Worker& worker, const Buffers& buffers, const Tensor& sums) const {
    const Layout& layout = problem().layouts[Operand::kDbias];
    const Tensor dbias = tensor_of(layout, buffers.data[Operand::kDbias], sums.width);
    share_score_rows(worker, layout, [&](int entry, int row, int head) {
      kernels().write_row(dbias, dbias.at(entry, row, head),
                          reinterpret_cast<const float*>(sums.at(entry, row, head)), 1);
    });
  }

  void share_sink_sums(Worker& worker, const Buffers& buffers, const Tensor& terms) const {
    const rules::Batch batch = batch_of(problem(), buffers);
    const rules::BroadcastView dsinks = broadcast_view_of(problem(), buffers, Operand::kDsinks);
    worker.share(problem().heads, [&](i64 task) {
      const auto head = static_cast<int>(task);
      double sum = 0;
      for (int seq = 0; seq < batch.sequences; ++seq) {
        const Sequence sequence = batch.at(seq);
        for (int query = 0; query < sequence.q.length; ++query) {
          float term = 0;
          std::memcpy(&term, terms.at(sequence, Side::kQuery, query, head), sizeof term);
          sum += term;
        }
      }
      *dsinks.at<float>(0, head) = static_cast<float>(sum);
    });
  }

  i64 turns_in_head_ = 0;
  std::size_t turns_offset_ = 0;
  bool own_sums_ = false;
  std::size_t sums_offset_ = 0;
  int bias_chains_ = 0;  // 0 without dbias, as are the next two
  i64 most_tiles_ = 0;
  i64 bias_sum_floats_ = 0;
  std::size_t bias_progress_offset_ = 0;
  std::size_t bias_sums_offset_ = 0;
  std::size_t sink_terms_offset_ = 0;
};

}  // namespace

std::unique_ptr<Plan> plan_backward(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<Backward>(problem, kernels);
}

}  // namespace foveate::cpu

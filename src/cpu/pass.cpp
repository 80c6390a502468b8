#include "cpu/pass.hpp"

#include <cstring>
#include <limits>

#include "cpu/graph_tiles.hpp"
#include "cpu/small_kernels.hpp"
#include "problem/description.hpp"
#include "problem/error.hpp"
#include "problem/flex.hpp"

namespace foveate::cpu {
namespace {

int threads_of(const Problem& problem) {
  constexpr double kWorthWaking = 2e5;  // multiply-adds
  const double rows = greater(1.0 * problem.rows_q * problem.group_size(), 8.0);
  const double work = rows * greater(problem.rows_k, 1) * problem.batch_entries() *
                      problem.kv_heads * (1.0 * problem.head_dim + problem.value_dim);
  return threads_for(problem.threads, work, kWorthWaking);
}

void fill_row(const Tensor& tensor, std::byte* row, float value) {
  const i64 bytes = bytes_of(tensor.dtype);
  if (value == 0 && tensor.element == bytes) {
    std::memset(row, 0, tensor.width * bytes);
    return;
  }
  for (int i = 0; i < tensor.width; ++i) std::memcpy(row + i * tensor.element, &value, bytes);
}

}  // namespace

Pass::Pass(const Problem& problem, const Kernels& kernels)
    : problem_(problem), kernels_(&kernels), threads_(threads_of(problem)) {
  if (problem.has(Operand::kMask) && !problem.mask_summarized) {
    summary_offset_ = reserve({mask_summary_of(problem, nullptr).bytes()});
  }
  if (problem.flex.graph == nullptr) return;
  graph_offset_ = reserve({sizeof(BoundFlex)});
  exact_sums_offset_ = reserve({problem.flex.exact_sums, sizeof(rules::ExactSum)});
  if (problem.flex.has_lists()) {
    const rules::BlockLists lists = empty_lists_of(problem);
    map_offset_ = reserve({lists.lines, lists.map.columns});
  }
}

std::string Pass::summary() const {
  return concat("cpu ", pass_name(problem_.direction), ": ", kernels_->name, " kernels, tiles of ",
                tiling_.tile_rows, " query rows, ", threads_,
                threads_ == 1 ? " thread" : " threads");
}

void Pass::choose_tiling(TileChoice choice, int decode_heads,
                         std::size_t (*scratch)(const Tiling&)) {
  const i64 panel = kernels_->panel;
  const i64 dims = i64{problem_.head_dim} + problem_.value_dim;
  const i64 rows = i64{problem_.rows_q} * problem_.group_size();
  const double all_rows = 1.0 * problem_.rows_q * problem_.heads * problem_.batch_entries();
  i64 tile = choice.best_rows * i64{256} / greater(dims, i64{128});
  while (tile > choice.least_rows && all_rows < static_cast<double>(tile * choice.wanted_tasks)) {
    tile /= 2;
  }
  // As many tiles as that size takes, but even ones.
  tile = greater(tile / panel, i64{1}) * panel;
  if (rows > 0) tile = round_up(ceil_div(rows, ceil_div(rows, tile)), panel);

  tiling_ = {problem_.head_dim, problem_.value_dim, static_cast<int>(tile), decode_heads};
  scratch_bytes_ = round_up<std::size_t>(scratch(tiling_), FOVEATE_WORKSPACE_ALIGNMENT);
  scratch_offset_ = reserve({threads_, static_cast<i64>(scratch_bytes_)});
}

std::size_t Pass::reserve(std::initializer_list<i64> factors) {
  constexpr i64 kMostBytes = i64{1} << 60U;
  i64 bytes = 1;
  for (const i64 factor : factors) {
    if (__builtin_mul_overflow(bytes, factor, &bytes) || bytes > kMostBytes) {
      fail(FOVEATE_OUT_OF_MEMORY, "the workspace would be larger than any address space");
    }
  }
  const std::size_t offset = workspace_bytes_;
  workspace_bytes_ += round_up<std::size_t>(bytes, FOVEATE_WORKSPACE_ALIGNMENT);
  return offset;
}

Tensor tensor_of(const Layout& layout, void* data, int width) {
  if (!layout.present) return {};
  const i64 bytes = bytes_of(layout.dtype);
  return {static_cast<std::byte*>(data),
          layout.dtype,
          width,
          layout.batch * bytes,
          layout.row * bytes,
          layout.head * bytes,
          width == 1 ? bytes : layout.dim * bytes};
}

ScoreTensor score_tensor_of(const Problem& problem, const Layout& layout, void* data) {
  if (!layout.present) return {};
  Tensor tensor = tensor_of(layout, data, layout.sizes[3]);
  if (tensor.width == 1) tensor.element = 0;
  return {tensor, problem.heads / layout.sizes[2]};
}

rules::MaskSummary Pass::find_mask(const Buffers& buffers) const {
  if (!problem_.has(Operand::kMask)) return {};
  if (!problem_.mask_summarized) {
    return summarize_mask(problem_, buffers, reserved(buffers, summary_offset_), threads_);
  }
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read
  return mask_summary_of(problem_, const_cast<void*>(buffers.mask_summary));
}

const BoundFlex* Pass::bind_graph(const Buffers& buffers) const {
  if (problem_.flex.graph == nullptr) return nullptr;
  const auto* flex = new (reserved(buffers, graph_offset_))
      BoundFlex(bind_flex(problem_, *buffers.flex, reserved(buffers, map_offset_),
                          reserved<rules::ExactSum>(buffers, exact_sums_offset_)));
  prepare_graph(*flex);
  return flex;
}

Call Pass::start(const Buffers& buffers) const {
  using enum Operand;
  check_index_data(problem_, buffers);
  const auto scores = [&](Operand operand) {
    return score_tensor_of(problem_, problem_.layouts[operand], buffers.data[operand]);
  };
  const auto tensor = [&](Operand operand, int width) {
    return tensor_of(problem_.layouts[operand], buffers.data[operand], width);
  };
  const auto broadcast = [&](Operand operand) {
    return broadcast_view_of(problem_, buffers, operand);
  };
  const ScoreRules score_rules = score_rules_of(problem_, buffers);
  return {.tiling = tiling_,
          .group = problem_.group_size(),
          .band = problem_.band,
          .scale = problem_.scores.scale,
          .rules = score_rules,
          .has_derivative = has_derivative(score_rules),
          .pages = pages_of(problem_, buffers),
          .q_scale = broadcast(kQScale),
          .k_scale = broadcast(kKScale),
          .v_scale = broadcast(kVScale),
          .sinks = broadcast(kSinks),
          .mask = find_mask(buffers),
          .dropout = {problem_.dropped_steps, buffers.dropout_state},
          .plain = score_rules.count == 0 && problem_.dropped_steps == 0 && !problem_.has(kBias) &&
                   !problem_.has(kMask) && problem_.flex.graph == nullptr,
          .bias = scores(kBias),
          .weights = scores(kWeights),
          .q = tensor(kQ, problem_.head_dim),
          .k = tensor(kK, problem_.head_dim),
          .v = tensor(problem_.has(kV) ? kV : kK, problem_.value_dim),
          .out = tensor(kOut, problem_.value_dim),
          .lse = tensor(kLse, 1),
          .dout = tensor(kDout, problem_.value_dim),
          .dlse = tensor(kDlse, 1),
          .dq = tensor(kDq, problem_.head_dim),
          .dk = tensor(kDk, problem_.head_dim),
          .dv = tensor(kDv, problem_.value_dim),
          .out_residual = tensor(kOutResidual, problem_.value_dim),
          .softmax_state = tensor(kSoftmaxState, 2),
          .max_scores = tensor(kMaxScores, 1),
          .graph = problem_.flex.graph,
          .flex = bind_graph(buffers),
          .learns = problem_.flex.graph != nullptr && problem_.flex.graph->learns()};
}

std::byte* Pass::scratch_of(const Buffers& buffers, const Worker& worker) const {
  return reserved(buffers, scratch_offset_) + worker.index() * scratch_bytes_;
}

QueryRows Pass::tile_of(const Sequence& sequence, int kv_head, i64 tile) const {
  const i64 first = tile * tiling_.tile_rows;
  return {sequence, kv_head, first,
          static_cast<int>(lesser<i64>(tiling_.tile_rows, rows_of(sequence) - first))};
}

Range Pass::keys_seen_by(const QueryRows& rows) const {
  const rules::Visibility visibility{problem_.band, rows.sequence.q.length, rows.sequence.k.length};
  const i64 group = problem_.group_size();
  const Range positions{static_cast<int>(rows.first / group),
                        static_cast<int>(ceil_div(rows.first + rows.count, group))};
  const Range keys = visibility.reach(Side::kQuery, positions).any;
  return keys.empty() ? Range{0, 0} : keys;
}

void clear_scores(Worker& worker, const Layout& layout, const Tensor& tensor) {
  if (tensor.data == nullptr) return;
  share_score_rows(worker, layout, [&](int entry, int row, int head) {
    fill_row(tensor, tensor.at(entry, row, head), 0);
  });
  worker.wait_for_all();
}

void share_fill(Worker& worker, const Tensor& tensor, const Sequence& sequence, Side side,
                Range positions, int heads, float value) {
  constexpr int kRowsInTask = 256;
  if (tensor.data == nullptr) return;
  worker.share_in_runs(positions.size(), kRowsInTask, [&](i64 index) {
    const int row = positions.begin + static_cast<int>(index);
    for (int head = 0; head < heads; ++head) {
      fill_row(tensor, tensor.at(sequence, side, row, head), value);
    }
  });
}

void share_padding(Worker& worker, std::initializer_list<Tensor> values,
                   std::initializer_list<Tensor> logarithms, const Sequence& sequence, int heads) {
  const Range padding{sequence.q.length, sequence.q.span};
  for (const Tensor& tensor : values)
    share_fill(worker, tensor, sequence, Side::kQuery, padding, heads);
  for (const Tensor& tensor : logarithms) {
    share_fill(worker, tensor, sequence, Side::kQuery, padding, heads,
               -std::numeric_limits<float>::infinity());
  }
}

}  // namespace foveate::cpu

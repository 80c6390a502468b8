// What the plans of the passes have in common.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <string>

#include "cpu/team.hpp"
#include "cpu/work.hpp"
#include "problem/backend.hpp"

namespace foveate::cpu {

std::unique_ptr<Plan> plan_forward(const Problem& problem, const Kernels& kernels);
std::unique_ptr<Plan> plan_backward(const Problem& problem, const Kernels& kernels);
std::unique_ptr<Plan> plan_tangent(const Problem& problem, const Kernels& kernels);
// Forward or backward.
std::unique_ptr<Plan> plan_dynamic_mask(const Problem& problem, const Kernels& kernels);

class Pass : public Plan {
 public:
  std::size_t workspace_bytes() const final { return workspace_bytes_; }
  std::string summary() const override;

 protected:
  // The tile is `best_rows` at head dim 128, and shrinks until there are `wanted_tasks` of them.
  struct TileChoice {
    int best_rows;
    int least_rows;
    i64 wanted_tasks;
  };

  Pass(const Problem& problem, const Kernels& kernels);

  const Problem& problem() const { return problem_; }
  const Kernels& kernels() const { return *kernels_; }
  int threads() const { return threads_; }
  const Tiling& tiling() const { return tiling_; }

  // Fixes the tiling, and reserves each thread's scratch.
  void choose_tiling(TileChoice choice, int decode_heads, std::size_t (*scratch)(const Tiling&));

  // Adds the product of `factors` to the workspace, and returns the offset of those bytes.
  std::size_t reserve(std::initializer_list<i64> factors);

  template <class Item = std::byte>
  static Item* reserved(const Buffers& buffers, std::size_t offset) {
    return reinterpret_cast<Item*>(static_cast<std::byte*>(buffers.workspace) + offset);
  }

  // Checks the index data, summarises the mask if the caller hasn't, and prepares any graph.
  Call start(const Buffers& buffers) const;
  std::byte* scratch_of(const Buffers& buffers, const Worker& worker) const;

  // A sequence's query rows for each KV head.
  i64 rows_of(const Sequence& sequence) const {
    return i64{sequence.q.length} * problem_.group_size();
  }
  // Whether a token must have the same bits however its sequence is cut into steps.
  bool ignores_steps() const { return problem_.batch_invariant && problem_.cached(); }
  bool decodes(const Sequence& sequence) const {
    return !ignores_steps() && rows_of(sequence) <= kernels_->decode_rows;
  }
  i64 tiles_of(const Sequence& sequence) const {
    return ceil_div<i64>(rows_of(sequence), tiling_.tile_rows);
  }
  QueryRows tile_of(const Sequence& sequence, int kv_head, i64 tile) const;
  Range keys_seen_by(const QueryRows& rows) const;

 private:
  rules::MaskSummary find_mask(const Buffers& buffers) const;
  const BoundFlex* bind_graph(const Buffers& buffers) const;

  Problem problem_;
  const Kernels* kernels_;
  int threads_;
  Tiling tiling_{};
  std::size_t summary_offset_ = 0;
  std::size_t graph_offset_ = 0;
  std::size_t map_offset_ = 0;
  std::size_t exact_sums_offset_ = 0;
  std::size_t scratch_offset_ = 0;
  std::size_t scratch_bytes_ = 0;
  std::size_t workspace_bytes_ = 0;
};

Tensor tensor_of(const Layout& layout, void* data, int width);
ScoreTensor score_tensor_of(const Problem& problem, const Layout& layout, void* data);

// Lists the tasks that call visit(batch entry, row, head) for each row of a bias or the weights.
template <class Visit>
void share_score_rows(Worker& worker, const Layout& layout, Visit visit) {
  const int rows = layout.sizes[1];
  const int heads = layout.sizes[2];
  const i64 in_task = ceil_div(1 << 16, greater(layout.sizes[3], 64));
  worker.share_in_runs(i64{layout.sizes[0]} * heads * rows, in_task, [&](i64 i) {
    visit(static_cast<int>(i / rows / heads), static_cast<int>(i % rows),
          static_cast<int>(i / rows % heads));
  });
}

// Writes 0 to all of a tensor with the layout's shape, and waits until that is done.
void clear_scores(Worker& worker, const Layout& layout, const Tensor& tensor);

// Lists the tasks that write `value`, which is 0 unless the tensor is fp32, to some of a sequence's
// rows in all of their heads.
void share_fill(Worker& worker, const Tensor& tensor, const Sequence& sequence, Side side,
                Range positions, int heads, float value = 0);

// Likewise for forward's results in a sequence's unused rows: 0 in `values`, and -inf in
// `logarithms`.
void share_padding(Worker& worker, std::initializer_list<Tensor> values,
                   std::initializer_list<Tensor> logarithms, const Sequence& sequence, int heads);

}  // namespace foveate::cpu

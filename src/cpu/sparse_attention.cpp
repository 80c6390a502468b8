// The forward pass of sparse attention on the CPU.
#include <algorithm>

#include "cpu/sparse_passes.hpp"
#include "rules/combine.hpp"

namespace foveate::cpu {
namespace {

void end_head(const SparseScratch& scratch, const HeadTile& tile, int i, RunningSoftmax softmax) {
  const rules::SparseOperands& operands = scratch.operands;
  const int head = tile.heads.begin + i;
  rules::Combination all{{softmax.top, static_cast<float>(softmax.sum)}, 1, 0};
  if (operands.sinks.given() && tile.query.used()) {
    all = rules::combine(all.state, {*operands.sinks.at<float>(0, head), 1},
                         [](float x) { return std::exp(x); });
  }
  const float factor =
      softmax.sum == 0 ? 0
                       : all.first / all.state.sum * operands.value_scale(tile.query, tile.group);
  store_row(operands.out, operands.out.row_at(tile.batch, tile.row, head), scratch.sums[i],
            operands.value_dim, factor);
  if (operands.lse.given()) {
    rules::float_at(operands.lse, tile.batch, tile.row, head) =
        all.state.top + std::log(all.state.sum);
  }
}

void attend_with_heads(SparseScratch& scratch, const HeadTile& tile) {
  const int heads = tile.heads.size();
  const int width = scratch.value_width;
  std::array<RunningSoftmax, kTileHeads> softmax;
  for (int i = 0; i < heads; ++i) std::fill_n(scratch.sums[i], width, 0.0F);
  if (tile.query.used()) scratch.load_heads(tile);
  scratch.each_block(tile, [&] {
    scratch.find_logits(tile);
    for (int i = 0; i < heads; ++i) {
      const float shrink = softmax[i].absorb(scratch.scores[i], scratch.count);
      for (int column = 0; column < width && shrink != 1; ++column)
        scratch.sums[i][column] *= shrink;
    }
    scratch.products.add_sums(
        {scratch.sums, scratch.scores, scratch.v, heads, scratch.count, width});
  });
  for (int i = 0; i < heads; ++i) end_head(scratch, tile, i, softmax[i]);
}

void find_mass(SparseScratch& scratch, QueryPart list) {
  const rules::SparseOperands& operands = scratch.operands;
  const auto mass = [&](int place) -> float& {
    return rules::float_at(operands.mass, list.batch, list.row, list.part, place);
  };
  for (int place = 0; place < operands.lists.keep; ++place) mass(place) = 0;
  const int groups = operands.groups / operands.lists.count;
  const int heads = groups * operands.members();
  const auto add_tile = [&](const HeadTile& tile) {
    if (tile.query.used()) scratch.load_heads(tile);
    std::array<HeadSummary, kTileHeads> summaries{};
    scratch.summarize(tile, summaries.data());
    scratch.each_block(tile, [&] {
      scratch.find_weights(tile, summaries.data());
      double sum = 0;
      for (int j = 0; j < scratch.count; ++j) {
        for (int i = 0; i < tile.heads.size(); ++i) sum += scratch.scores[i][j];
        if (j + 1 < scratch.count && scratch.places[j + 1] == scratch.places[j]) continue;
        mass(scratch.places[j]) += static_cast<float>(sum / heads);
        sum = 0;
      }
    });
  };
  for (int group = list.part * groups; group < (list.part + 1) * groups; ++group) {
    each_head_tile(operands, list.batch, list.row, group, add_tile);
  }
}

}  // namespace

void attend_sparsely(SparseScratch& scratch, Worker& worker) {
  const rules::SparseOperands& operands = scratch.operands;
  worker.share(operands.all_queries() * operands.groups, [&](i64 index) {
    const QueryPart group(operands, index, operands.groups);
    each_head_tile(operands, group.batch, group.row, group.part,
                   [&](const HeadTile& tile) { attend_with_heads(scratch, tile); });
  });
  if (!scratch.problem.has_mass) return;
  worker.share(operands.all_queries() * operands.lists.count,
               [&](i64 index) { find_mass(scratch, {operands, index, operands.lists.count}); });
}

}  // namespace foveate::cpu

// An indexer and its selection on the CPU, one list at a time.
#include <algorithm>
#include <functional>

#include "cpu/sparse_passes.hpp"

namespace foveate::cpu {
namespace {

void add_block_of_scores(const SparseScratch& scratch, const HeadTile& tile, float* scores) {
  const rules::SparseOperands& operands = scratch.operands;
  std::array<float, kBlockKeys> factors{};
  for (int j = 0; j < scratch.count; ++j) {
    const auto [entry, row] = rules::locate(operands.pages, tile.query, scratch.keys[j]);
    const rules::View& given = operands.key_factors;
    factors[j] =
        given.given() ? rules::float_at(given, entry, row, operands.kv_head_of(tile.group)) : 1;
  }
  scratch.find_dots(tile.heads.size());
  if (!scratch.problem.weighted) {
    for (int j = 0; j < scratch.count; ++j) scores[j] = scratch.scores[0][j] * factors[j];
    return;
  }
  for (int i = 0; i < tile.heads.size(); ++i) {
    const float weight =
        rules::float_at(operands.weights, tile.batch, tile.row, tile.heads.begin + i);
#pragma omp simd
    for (int j = 0; j < scratch.count; ++j) {
      scores[j] += weight * rules::rectified(scratch.scores[i][j] * factors[j]);
    }
  }
}

void score_keys(SparseScratch& scratch, QueryPart list, int keys, float* scores) {
  std::fill_n(scores, keys, 0.0F);
  each_head_tile(scratch.operands, list.batch, list.row, list.part, [&](const HeadTile& tile) {
    scratch.load_heads(tile);
    for (int first = 0; first < keys; first += kBlockKeys) {
      scratch.count = lesser(keys - first, kBlockKeys);
      for (int j = 0; j < scratch.count; ++j) scratch.keys[j] = first + j;
      scratch.load_keys(tile.query, tile.group);
      add_block_of_scores(scratch, tile, scores + first);
    }
  });
}

void select_keys(const rules::SparseOperands& operands, QueryPart list, int keys,
                 const Candidates& candidates) {
  const int block = operands.lists.block;
  const int entries = ceil_div(keys, block);
  const auto bits = [&](int key) { return std::bit_cast<u32>(candidates.scores[key]); };
  // A rank is an entry's order, and then the complement of its peak.
  const auto peak_of = [](u64 rank) { return static_cast<int>(~static_cast<u32>(rank)); };
  u64* ranks = candidates.ranks;
  for (int entry = 0; entry < entries; ++entry) {
    int peak = entry * block;
    for (int key = peak + 1; key < lesser((entry + 1) * block, keys); ++key) {
      if (rules::Ranking::order_of(bits(key)) > rules::Ranking::order_of(bits(peak))) peak = key;
    }
    ranks[entry] =
        u64{operands.ranking.order_of(bits(peak), entry, entries)} << 32U | ~static_cast<u32>(peak);
  }
  const int kept = lesser(entries, operands.lists.keep);
  std::nth_element(ranks, ranks + kept, ranks + entries, std::greater{});
  std::sort(ranks, ranks + kept, [&](u64 a, u64 b) { return peak_of(a) < peak_of(b); });

  for (int place = 0; place < operands.lists.keep; ++place) {
    const int peak = place < kept ? peak_of(ranks[place]) : -1;
    operands.lists.at(list.batch, list.row, list.part).set(place, peak < 0 ? -1 : peak / block);
    if (operands.peaks.data != nullptr) {
      operands.peaks.at(list.batch, list.row, list.part).set(place, peak);
    }
    if (!operands.scores.given()) continue;
    rules::float_at(operands.scores, list.batch, list.row, list.part, place) =
        peak < 0 ? kMinusInfinity : candidates.scores[peak];
  }
}

}  // namespace

void find_top_keys(SparseScratch& scratch, Worker& worker, const Candidates& candidates) {
  const rules::SparseOperands& operands = scratch.operands;
  worker.share(operands.all_queries() * operands.groups, [&](i64 index) {
    const QueryPart list(operands, index, operands.groups);
    const int keys = operands.queries.at(list.batch, list.row).keys;
    if (keys > 0) score_keys(scratch, list, keys, candidates.scores);
    select_keys(operands, list, keys, candidates);
  });
}

}  // namespace foveate::cpu

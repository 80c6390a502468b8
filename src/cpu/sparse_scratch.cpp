#include "cpu/sparse_scratch.hpp"

#include <algorithm>

namespace foveate::cpu {
namespace {

static_assert(kTileHeads == kBlockKeys, "every matrix has this many rows");

struct LibraryTanh {
  static float tanh(float x) { return std::tanh(x); }
};

template <class Bits, class Widen>
void widen_neighbours(float* to, const char* from, int count, Widen widen) {
#pragma omp simd
  for (i64 i = 0; i < count; ++i) {
    Bits bits{};
    std::memcpy(&bits, from + i * sizeof bits, sizeof bits);
    to[i] = widen(bits);
  }
}

void widen_row(float* to, rules::Format format, const char* from, i64 step, int count) {
  if (format == rules::Format::kFloat32 && step == 4) {
    widen_neighbours<float>(to, from, count, [](float x) { return x; });
  } else if (format == rules::Format::kBFloat16 && step == 2) {
    widen_neighbours<u16>(to, from, count, [](u16 x) { return from_bfloat16(x); });
  } else {
    for (int i = 0; i < count; ++i) to[i] = load_number(format, from + i * step);
  }
}

void widen_scaled_row(float* to, const char* from, rules::ScaledRow row) {
  for (int column = 0; column < row.value_dim; ++column) {
    to[column] = load_number(rules::Format::kE4m3, from + column) *
                 load_number(rules::Format::kFloat32, from + row.factor_byte(column));
  }
  widen_row(to + row.value_dim, rules::Format::kBFloat16, from + row.wide_byte(row.value_dim), 2,
            row.head_dim - row.value_dim);
}

void load_padded_row(float* to, const rules::View& view, const char* row, int count) {
  widen_row(to, view.format, row, view.column_bytes(), count);
  std::fill(to + count, to + round_up(count, kSparseColumns), 0.0F);
}

}  // namespace

float RunningSoftmax::absorb(float* logits, int count) {
  const float earlier = top;
  for (int j = 0; j < count; ++j) top = greater(top, logits[j]);
  const float anchor = greater(top, rules::kLowestFloat32);
  const float shrink = std::exp(earlier - anchor);
  sum *= shrink;
  for (int j = 0; j < count; ++j) sum += logits[j] = std::exp(logits[j] - anchor);
  return shrink;
}

std::size_t SparseScratch::floats_for(const SparseProblem& problem) {
  const i64 widths = i64{round_up(problem.operands.head_dim, kSparseColumns)} +
                     round_up(problem.operands.value_dim, kSparseColumns);
  return 3 * (widths + kBlockKeys) * kTileHeads;
}

SparseScratch::SparseScratch(const SparseProblem& posed, const SparseProducts& chosen,
                             float* memory)
    : problem(posed),
      operands(posed.operands),
      products(chosen),
      head_width(round_up(operands.head_dim, kSparseColumns)),
      value_width(round_up(operands.value_dim, kSparseColumns)) {
  const auto take = [&memory](i64 pitch) {
    const FloatRows rows{memory, pitch};
    memory += pitch * kTileHeads;
    return rows;
  };
  q = take(head_width);
  dout = take(value_width);
  scores = take(kBlockKeys);
  slopes = take(kBlockKeys);
  ds = take(kBlockKeys);
  k = take(head_width);
  v = problem.values_in_keys() ? k : take(value_width);
  sums = take(i64{head_width} + value_width);
}

void SparseScratch::load_heads(const HeadTile& tile) {
  for (int i = 0; i < tile.heads.size(); ++i) {
    const auto load = [&](FloatRows to, const rules::View& view, int dim) {
      load_padded_row(to[i], view, view.row_at(tile.batch, tile.row, tile.heads.begin + i), dim);
    };
    load(q, operands.q, operands.head_dim);
    if (problem.pass == SparsePass::kBackward) load(dout, operands.dout, operands.value_dim);
  }
}

void SparseScratch::load_keys(const rules::Query& query, int group) {
  const int head = operands.kv_head_of(group);
  for (int i = 0; i < count; ++i) {
    const auto [entry, row] = rules::locate(operands.pages, query, keys[i]);
    const char* key = operands.k.row_at(entry, row, head);
    if (problem.scaled_rows) {
      widen_scaled_row(k[i], key, {operands.head_dim, operands.value_dim});
      std::fill(k[i] + operands.head_dim, k[i] + head_width, 0.0F);
    } else {
      load_padded_row(k[i], operands.k, key, operands.head_dim);
    }
    if (!problem.values_in_keys()) {
      load_padded_row(v[i], operands.v, operands.v.row_at(entry, row, head), operands.value_dim);
    }
  }
}

void SparseScratch::find_dots(int heads) const {
  products.find_dots({scores, q, k, heads, count, head_width});
}

void SparseScratch::find_logits(const HeadTile& tile) const {
  find_dots(tile.heads.size());
  const float factor = operands.scale * operands.key_scale(tile.query, tile.group);
  const bool capped = problem.dense.scores.softcap != 0;
  for (int i = 0; i < tile.heads.size(); ++i) {
    for (int j = 0; j < count; ++j) {
      const float score = scores[i][j] * factor;
      const auto logit =
          capped ? operands.capped<LibraryTanh>(score) : rules::Dual<float>{score, 1};
      scores[i][j] = logit.value;
      slopes[i][j] = logit.derivative;
    }
  }
}

void SparseScratch::find_weights(const HeadTile& tile, const HeadSummary* summaries) const {
  find_logits(tile);
  for (int i = 0; i < tile.heads.size(); ++i) {
    for (int j = 0; j < count; ++j) {
      scores[i][j] = std::exp(scores[i][j] - summaries[i].top) * summaries[i].inverse;
    }
  }
}

void SparseScratch::find_dp(int heads) const {
  products.find_dots({ds, dout, v, heads, count, value_width});
}

// dO . O is the weighted mean of dP. Found so, no rounding of the output touches it.
void SparseScratch::summarize(const HeadTile& tile, HeadSummary* summaries) {
  const bool backward = problem.pass == SparsePass::kBackward;
  std::array<RunningSoftmax, kTileHeads> softmax;
  std::array<double, kTileHeads> dp_sums{};
  each_block(tile, [&] {
    find_logits(tile);
    if (backward) find_dp(tile.heads.size());
    for (int i = 0; i < tile.heads.size(); ++i) {
      dp_sums[i] *= softmax[i].absorb(scores[i], count);
      for (int j = 0; j < count && backward; ++j) dp_sums[i] += double{scores[i][j]} * ds[i][j];
    }
  });
  for (int i = 0; i < tile.heads.size(); ++i) {
    const int head = tile.heads.begin + i;
    const bool has_sink = operands.sinks.given() && tile.query.used();
    float sink = has_sink ? *operands.sinks.at<float>(0, head) : kMinusInfinity;
    dp_sums[i] *= softmax[i].absorb(&sink, 1);
    const double inverse = softmax[i].sum == 0 ? 0 : 1 / softmax[i].sum;
    const bool has_dlse = operands.dlse.given() && inverse != 0;
    const float dlse = has_dlse ? rules::float_at(operands.dlse, tile.batch, tile.row, head) : 0;
    summaries[i] = {greater(softmax[i].top, rules::kLowestFloat32), static_cast<float>(inverse),
                    static_cast<float>(sink * inverse),
                    static_cast<float>(dp_sums[i] * inverse - dlse)};
  }
}

}  // namespace foveate::cpu

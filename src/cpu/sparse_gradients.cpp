// The backward passes of sparse attention and of an indexer's scores, on the CPU.
//
// Threads first share out the queries, for dQ. Then they share out the keys, and each looks through
// the lists for its own. So no two add to one sum, and the bits don't depend on their number.
#include <algorithm>
#include <utility>

#include "cpu/sparse_passes.hpp"

namespace foveate::cpu {
namespace {

class SparseGradients {
 public:
  SparseGradients(SparseScratch& scratch, const SparseGradientSums& sums)
      : scratch_(scratch),
        operands_(scratch.operands),
        sums_(sums),
        of_attention_(scratch.problem.pass == SparsePass::kBackward) {}

  void of_queries(const HeadTile& tile) {
    const int heads = tile.heads.size();
    if (tile.query.used()) scratch_.load_heads(tile);
    if (of_attention_) scratch_.summarize(tile, summaries_of(tile));
    std::array<double, kTileHeads> dweights{};
    for (int i = 0; i < heads; ++i) std::fill_n(scratch_.sums[i], scratch_.head_width, 0.0F);
    scratch_.each_block(tile, [&] {
      find_ds(tile);
      scratch_.products.add_sums(
          {scratch_.sums, scratch_.ds, scratch_.k, heads, scratch_.count, scratch_.head_width});
      for (int i = 0; i < heads && scratch_.problem.weighted; ++i) {
        for (int j = 0; j < scratch_.count; ++j) {
          dweights[i] += dscore(tile, j) * rules::rectified(scratch_.scores[i][j]);
        }
      }
    });
    for (int i = 0; i < heads; ++i) {
      const int head = tile.heads.begin + i;
      store_row(operands_.dq, operands_.dq.row_at(tile.batch, tile.row, head), scratch_.sums[i],
                operands_.head_dim, 1.0F);
      if (!scratch_.problem.weighted) continue;
      rules::float_at(operands_.dweights, tile.batch, tile.row, head) =
          static_cast<float>(dweights[i]);
    }
  }

  void of_keys(const rules::Sequence& sequence, int kv_head, int part) {
    // Neighbours are often listed together, and early keys more often than late ones.
    const auto owned = [&](int key) { return key / kNeighbours % sums_.key_parts == part; };
    for (int key = 0; key < sequence.k.span; ++key) {
      if (owned(key)) std::fill_n(sums_of(sequence, key, kv_head), scratch_.sums.pitch, 0.0);
    }
    const auto add_tile = [&](const HeadTile& tile) {
      bool loaded = false;
      scratch_.each_block(tile, owned, [&] {
        if (!std::exchange(loaded, true)) scratch_.load_heads(tile);
        add_to_keys(tile, sequence, kv_head);
      });
    };
    const int groups = operands_.groups / operands_.kv_heads;
    for (int query = 0; query < sequence.q.length; ++query) {
      for (int group = kv_head * groups; group < (kv_head + 1) * groups; ++group) {
        each_head_tile(operands_, sequence.batch, sequence.q.start + query, group, add_tile);
      }
    }
    for (int key = 0; key < sequence.k.span; ++key) {
      if (owned(key)) store_key(sequence, key, kv_head);
    }
  }

  void of_sink(int head) const {
    double sum = 0;
    for (i64 query = 0; query < operands_.all_queries(); ++query) {
      const HeadSummary& summary = sums_.summaries[query * operands_.heads + head];
      sum -= double{summary.sink_weight} * summary.delta;
    }
    *operands_.dsinks.at<float>(0, head) = static_cast<float>(sum);
  }

 private:
  static constexpr int kNeighbours = 16;

  HeadSummary* summaries_of(const HeadTile& tile) const {
    const i64 query = i64{tile.batch} * operands_.rows_q() + tile.row;
    return sums_.summaries + query * operands_.heads + tile.heads.begin;
  }

  double* sums_of(const rules::Sequence& sequence, int key, int kv_head) const {
    const i64 row = i64{sequence.kv_batch} * operands_.rows_k() + sequence.k.start + key;
    return sums_.keys + (row * operands_.kv_heads + kv_head) * scratch_.sums.pitch;
  }

  float dscore(const HeadTile& tile, int j) const {
    return rules::float_at(operands_.dscores, tile.batch, tile.row, tile.group, scratch_.places[j]);
  }

  // The gradient of the dot products. `scores` gets attention's weights, or an indexer's dots.
  void find_ds(const HeadTile& tile) const {
    if (of_attention_) {
      scratch_.find_weights(tile, summaries_of(tile));
      scratch_.find_dp(tile.heads.size());
    } else {
      scratch_.find_dots(tile.heads.size());
    }
    for (int i = 0; i < tile.heads.size(); ++i) {
      const int head = tile.heads.begin + i;
      const float* scores = scratch_.scores[i];
      float* ds = scratch_.ds[i];
      if (of_attention_) {
        const float delta = summaries_of(tile)[i].delta;
        for (int j = 0; j < scratch_.count; ++j) {
          ds[j] = scores[j] * (ds[j] - delta) * scratch_.slopes[i][j] * operands_.scale;
        }
      } else if (scratch_.problem.weighted) {
        const float weight = rules::float_at(operands_.weights, tile.batch, tile.row, head);
        for (int j = 0; j < scratch_.count; ++j)
          ds[j] = scores[j] <= 0 ? 0 : dscore(tile, j) * weight;
      } else {
        for (int j = 0; j < scratch_.count; ++j) ds[j] = dscore(tile, j);
      }
    }
  }

  void add_to_keys(const HeadTile& tile, const rules::Sequence& sequence, int kv_head) const {
    find_ds(tile);
    const int heads = tile.heads.size();
    const int count = scratch_.count;
    const FloatRows dk = scratch_.sums;
    const FloatRows dv{dk.data + (scratch_.problem.separate_dv() ? scratch_.head_width : 0),
                       dk.pitch};
    std::fill_n(dk.data, count * dk.pitch, 0.0F);
    scratch_.products.add_sums(
        {dk, scratch_.ds, scratch_.q, count, heads, scratch_.head_width, true});
    scratch_.products.add_sums(
        {dv, scratch_.scores, scratch_.dout, count, heads, scratch_.value_width, true});
    for (int j = 0; j < count; ++j) {
      double* sums = sums_of(sequence, scratch_.keys[j], kv_head);
#pragma omp simd
      for (i64 column = 0; column < dk.pitch; ++column) sums[column] += dk[j][column];
    }
  }

  void store_key(const rules::Sequence& sequence, int key, int kv_head) const {
    const auto store = [&](const rules::View& view, int first, int dim) {
      store_row(view, view.row_at(sequence.kv_batch, sequence.k.start + key, kv_head),
                sums_of(sequence, key, kv_head) + first, dim, 1.0);
    };
    store(operands_.dk, 0, operands_.head_dim);
    if (scratch_.problem.separate_dv())
      store(operands_.dv, scratch_.head_width, operands_.value_dim);
  }

  SparseScratch& scratch_;
  const rules::SparseOperands& operands_;
  const SparseGradientSums& sums_;
  bool of_attention_;
};

}  // namespace

void differentiate_sparsely(SparseScratch& scratch, Worker& worker,
                            const SparseGradientSums& sums) {
  const rules::SparseOperands& operands = scratch.operands;
  SparseGradients gradients(scratch, sums);
  worker.share(operands.all_queries() * operands.groups, [&](i64 index) {
    const QueryPart group(operands, index, operands.groups);
    each_head_tile(operands, group.batch, group.row, group.part,
                   [&](const HeadTile& tile) { gradients.of_queries(tile); });
  });
  worker.wait_for_all();
  const rules::Batch& batch = operands.queries.batch;
  const i64 each = i64{operands.kv_heads} * sums.key_parts;
  worker.share(batch.all_sequences() * each, [&](i64 index) {
    gradients.of_keys(batch.at(static_cast<int>(index / each)),
                      static_cast<int>(index % each / sums.key_parts),
                      static_cast<int>(index % sums.key_parts));
  });
  if (!operands.dsinks.given()) return;
  worker.share(operands.heads, [&](i64 head) { gradients.of_sink(static_cast<int>(head)); });
}

}  // namespace foveate::cpu

// An indexer's scores for a slab of queries. A CTA holds a tile of keys as rows, and streams the
// heads of a run of queries past it as columns. So a thread sums over the heads in its own
// registers.
#pragma once

#include "kernels/sparse/dots.cuh"

namespace foveate::sparse {

constexpr int kSpan = kConfig.span;
static_assert(kShape.slices == 1 && (kConfig.weighted ? kSpan % 8 == 0 : kSpan == 1));

// A block is multiplied in parts, so that the warpgroups fall out of step and keep the tensor cores
// busy.
constexpr int kPartColumns = lesser(kColumns, 64);
constexpr int kParts = kColumns / kPartColumns;
// The copies hold up their warps, so they go out while other warps have products to run.
constexpr bool kLoadsLate = kShape.stages == 2 && kParts > 1;

// The weights of the current block's columns, and of the next one's.
using StagedWeights = float[2 * kColumns];
static_assert(sizeof(StagedWeights) <= kConfig.control_bytes());

// Neighbouring queries of one sequence, and one list of each.
class Run {
 public:
  FOVEATE_DEVICE Run(const Params& params, const PlacedQuery& first, int in_slab, int count,
                     int list)
      : operands_(params.operands),
        first_(first),
        query_pitch_(params.slab.pitch * operands_.lists.count),
        orders_(params.slab.orders + in_slab * query_pitch_ + list * params.slab.pitch),
        count_(count),
        list_(list),
        members_(operands_.members()) {}

  // For the keys from `first_key` that the tile has room for, up to `end`.
  FOVEATE_DEVICE void score(int first_key, int end) const {
    const Tile<kRows, kHeadDim> keys{kConfig.control_bytes()};
    const auto slot_of = [&](int row) {
      return rules::locate(operands_.pages, first_, first_key + row < end ? first_key + row : -1);
    };
    fill_keys(keys, operands_.k, operands_.kv_head_of(list_), slot_of);
    const auto factors = portable::striped([&](int stripe) {
      return kernels::both([&](int half) {
        if (kConfig.keys == Storage::kPlain || !operands_.key_factors.given()) return 1.0F;
        const auto [entry, row] = slot_of(portable::stripe_row(stripe) + kernels::thread_row(half));
        if (entry < 0 || row < 0) return 1.0F;
        return rules::float_at(operands_.key_factors, entry, row, operands_.kv_head_of(list_));
      });
    });

    post(0, weight_at(0));
    if constexpr (kShape.stages == 2) load(0);
    const LeftRows left(keys, portable::stripe_row(0));
    float sums[portable::kStripes][2] = {};
    FOVEATE_NO_UNROLL
    for (int block = 0; block * kColumns < count_ * kSpan; ++block) {
      if constexpr (kShape.stages == 1) load(block);
      await_tiles();
      if constexpr (kShape.stages == 2 && !kLoadsLate) load(block + 1);
      const float next_weight = weight_at(block + 1);
      const int parts = ptx::from_lane(
          lesser(ceil_div(count_ * kSpan - block * kColumns, int{kPartColumns}), int{kParts}), 0);
      FOVEATE_NO_UNROLL
      for (int part = 0; part < parts; ++part) {
        const int first_column = block * kColumns + part * kPartColumns;
        auto dots = left.template dots<kPartColumns>(heads_of(block), part * kPartColumns);
        portable::each_stripe([&](int stripe) {
          dots[stripe].each([&](float& x, Cell cell) { x *= factors[stripe][cell.half()]; });
        });
        if constexpr (kConfig.weighted) {
          add_heads(sums, dots, first_column, {first_key, end});
        } else {
          portable::each_stripe([&](int stripe) {
            dots[stripe].each([&](float& x, Cell cell) {
              store(first_column + kernels::thread_column() + cell.column(), {first_key, end},
                    stripe, cell.half(), x);
            });
          });
        }
        if (kLoadsLate && part == 0) load(block + 1);
      }
      post(block + 1, next_weight);
      if constexpr (kShape.stages == 1) __syncthreads();
    }
    __syncthreads();
  }

 private:
  FOVEATE_DEVICE static Tile<kColumns, kHeadDim> heads_of(u32 block) {
    return {kConfig.first_stage() + block % kShape.stages * kConfig.stage_bytes()};
  }

  // -1 for a column that only pads a query's heads, or the run.
  FOVEATE_DEVICE int head_at(int column) const {
    const int member = column % kSpan;
    return column < count_ * kSpan && member < members_ ? list_ * members_ + member : -1;
  }

  FOVEATE_DEVICE void load(int block) const {
    if (block * kColumns >= count_ * kSpan) return;
    fill_heads(heads_of(block), operands_.q, [&](int in_block) -> const char* {
      u32 row = in_block;
      ptx::pin(row);  // or the addresses would be kept in registers through the main loop
      const int column = block * kColumns + static_cast<int>(row);
      const int head = head_at(column);
      return head < 0 ? nullptr
                      : operands_.q.row_at(first_.batch, first_.row + column / kSpan, head);
    });
  }

  // These two are about the thread's own column of the block, if it has one.
  FOVEATE_DEVICE float weight_at(int block) const {
    const int column = block * kColumns + static_cast<int>(threadIdx.x);
    const int head = head_at(column);
    if (!kConfig.weighted || threadIdx.x >= kColumns || head < 0) return 0;
    return rules::float_at(operands_.weights, first_.batch, first_.row + column / kSpan, head);
  }
  FOVEATE_DEVICE static void post(int block, float weight) {
    if (threadIdx.x < kColumns)
      shared_at<StagedWeights>(0)[block % 2 * kColumns + threadIdx.x] = weight;
  }

  // Eight columns belong to one query, and after its last the quad adds up.
  FOVEATE_DEVICE void add_heads(float (&sums)[portable::kStripes][2],
                                const Striped<Fragment<kPartColumns>>& dots, u32 first_column,
                                Range keys) const {
    const float* staged =
        &shared_at<StagedWeights>(0)[first_column % (2 * kColumns) + kernels::thread_column()];
    FOVEATE_UNROLL
    for (int octet = 0; octet < kPartColumns / 8; ++octet) {
      const auto weights = reinterpret_cast<const ptx::Pair&>(staged[8 * octet]);
      const u32 end = first_column + 8 * octet + 8;
      portable::each_stripe([&](int stripe) {
        FOVEATE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const float* x = &dots[stripe].value[4 * octet + 2 * half];
          float& sum = sums[stripe][half];
          // Skipping a term takes one instruction fewer than rectifying it.
          sum = x[0] < 0 ? sum : fmaf(weights.low, x[0], sum);
          sum = x[1] < 0 ? sum : fmaf(weights.high, x[1], sum);
        }
      });
      if ((kPartColumns % kSpan == 0 ? 8 * octet + 8 : end) % kSpan != 0) continue;
      // Each of a quad's threads stores another row's score.
      const int own = ptx::lane() % 4;
      float score = 0;
      FOVEATE_UNROLL
      for (int i = 0; i < 2 * portable::kStripes; ++i) {
        const float total = kernels::quad_sum(sums[i / 2][i % 2]);
        score = own == i ? total : score;
        sums[i / 2][i % 2] = 0;
      }
      if (own < 2 * portable::kStripes)
        store(static_cast<int>(end / kSpan) - 1, keys, own / 2, own % 2, score);
    }
  }

  FOVEATE_DEVICE void store(int query, Range keys, int stripe, int half, float score) const {
    const int key = keys.begin + portable::stripe_row(stripe) + kernels::thread_row(half);
    if (query < count_ && key < keys.end)
      orders_[query * query_pitch_ + key] = rules::Ranking::order_of(__float_as_uint(score));
  }

  const rules::SparseOperands& operands_;
  const PlacedQuery& first_;
  i64 query_pitch_;
  u32* orders_;  // of the first query
  int count_;
  int list_;
  int members_;  // found by a division, which the main loop has no time for
};

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_scores(const __grid_constant__ Params params) {
  const Slab& slab = params.slab;
  const int lists = params.operands.lists.count;
  const i64 tiles = ceil_div(slab.count, slab.queries_a_tile);
  share_among_ctas(tiles * lists * slab.lanes, [&](i64 index) {
    const auto lane = static_cast<int>(index % slab.lanes);
    const auto list = static_cast<int>(index / slab.lanes % lists);
    const int begin = static_cast<int>(index / slab.lanes / lists) * slab.queries_a_tile;
    const int end = lesser(begin + slab.queries_a_tile, slab.count);
    FOVEATE_NO_UNROLL
    for (int at = begin; at < end;) {
      const PlacedQuery first(params, slab.first + at);
      const int count = clamped(first.rows_left, 1, end - at);
      // The run's last query sees the most.
      const int keys = PlacedQuery(params, slab.first + at + count - 1).keys;
      const Run run(params, first, at, count, list);
      FOVEATE_NO_UNROLL
      for (int key = lane * kRows; key < keys; key += slab.lanes * kRows) run.score(key, keys);
      at += count;
    }
  });
}

}  // namespace foveate::sparse

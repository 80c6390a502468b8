// Joins the parts of split tiles. A block takes one part at a time, and with it a share of that
// tile's rows and columns. Expects `constexpr Element kElement`.
#pragma once

#include "kernels/common/row_end.cuh"

namespace foveate::kernels {

// Four columns of one row, over some of the parts.
struct alignas(16) Columns {
  float value[4];
};

struct Merged {
  rules::Mass mass{-ptx::infinity(), 0};
  Columns columns{};

  FOVEATE_DEVICE void add(rules::Mass other_mass, const Columns& other) {
    const rules::Blend joined = rules::blend(mass, other_mass, natural_exp);
    mass = joined.mass;
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      columns.value[i] = columns.value[i] * joined.first + other.value[i] * joined.second;
    }
  }

  FOVEATE_DEVICE void add_lane(int lane_xor) {
    Columns other;
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) other.value[i] = ptx::exchange(columns.value[i], lane_xor);
    add({ptx::exchange(mass.top, lane_xor), ptx::exchange(mass.sum, lane_xor)}, other);
  }
};

constexpr int kPartsAtOnce = 4;

// Parts `first`, `first + step`, ... of one row. Their loads go out together.
FOVEATE_DEVICE Merged merge_parts(const Partials& partials, const schedule::WorkItem& item, int row,
                                  int column, int first, int step) {
  Merged merged;
  FOVEATE_NO_UNROLL
  for (; first < item.splits; first += kPartsAtOnce * step) {
    Merged part[kPartsAtOnce];
    FOVEATE_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i * step >= item.splits) continue;
      const int slot = item.slot - item.split + first + i * step;
      part[i].mass = partials.mass(slot, row);
      part[i].columns = *reinterpret_cast<const Columns*>(partials.row_of(slot, row) + column);
    }
    FOVEATE_UNROLL
    for (const Merged& other : part) merged.add(other.mass, other.columns);
  }
  return merged;
}

FOVEATE_DEVICE void store_columns(const MergeSplitsParams& params, const Row& row, int column,
                                  const Merged& merged) {
  const Finish finish = end_row(params.results, row, merged.mass, column == 0);
  u16* out = params.results.out.at(row.position);
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (column + i >= params.value_dim) continue;
    out[column + i] = static_cast<u16>(finish.word<kElement>(merged.columns.value[i], 0));
  }
}

FOVEATE_DEVICE void merge_share(const MergeSplitsParams& params, const schedule::WorkItem& item) {
  const Partials& partials = params.partials;
  // Neighbouring lanes share four columns, so that each has few parts to wait for.
  int sharers = 1;
  while (sharers < 32 && sharers * kPartsAtOnce < item.splits) sharers *= 2;
  const int across = partials.columns / 4;
  const int rows = lesser(item.sequence.q.span * params.pack - item.row, partials.rows);
  const int thread = static_cast<int>(threadIdx.x);
  const int per_block = kSmallKernelThreads / sharers;
  for (int base = item.split * per_block; base < rows * across; base += item.splits * per_block) {
    const int place = base + thread / sharers;
    const bool inside = place < rows * across;
    const int column = place % across * 4;
    Merged merged = merge_parts(partials, item, place / across, column,
                                inside ? thread % sharers : item.splits, sharers);
    for (int step = 1; step < sharers; step *= 2) merged.add_lane(step);
    if (inside && thread % sharers == 0) {
      store_columns(params, Row(item, Side::kQuery, place / across, params.pack), column, merged);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_merge_splits(const __grid_constant__ MergeSplitsParams params) {
  ptx::wait_for_previous_kernel();
  // The first item is fetched beside the count, before it is known to be one.
  schedule::WorkItem item = params.partials.items[blockIdx.x];
  const u32 count = *params.partials.count;
  for (u32 slot = blockIdx.x; slot < count; slot += gridDim.x) {
    if (slot != blockIdx.x) item = params.partials.items[slot];
    merge_share(params, item);
  }
}

}  // namespace foveate::kernels

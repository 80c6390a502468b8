// How a kernel finds a query, and the rows of its heads.
#pragma once

#include "kernels/fragment/rows.cuh"
#include "kernels/sparse/params.hpp"

namespace foveate::sparse {

struct PlacedQuery : rules::Query {
  int batch;
  int row;

  // `index` counts the rows of q over the whole batch.
  FOVEATE_DEVICE PlacedQuery(const Params& params, i64 index)
      : rules::Query{},
        batch(static_cast<int>(index / params.operands.rows_q())),
        row(static_cast<int>(index - i64{batch} * params.operands.rows_q())) {
    const rules::Queries& queries = params.operands.queries;
    static_cast<rules::Query&>(*this) = params.table.queries != nullptr
                                            ? params.table.queries[row]
                                            : queries.of(queries.batch.at(batch), row);
  }

  // As a sequence of one query, whose packed rows are the group's heads. It has no keys yet.
  FOVEATE_DEVICE schedule::WorkItem as_item(int group) const {
    schedule::WorkItem item{};
    item.sequence.batch = batch;
    item.sequence.q = {row, 1, used() ? 1 : 0};
    item.sequence.faulty = faulty;
    item.sequence.index = sequence;
    item.head = group;
    return item;
  }

  // One of the `members` heads of a group, or a row past them.
  FOVEATE_DEVICE kernels::Row head_row(int group, int members, int member) const {
    return {as_item(group), Side::kQuery, member, members};
  }
};

// Calls visit(0) to visit(count - 1), each in one CTA.
template <class Visit>
FOVEATE_DEVICE void share_among_ctas(i64 count, Visit visit) {
  FOVEATE_NO_UNROLL
  for (i64 index = blockIdx.x; index < count; index += gridDim.x) visit(index);
}

// Likewise in one warp of a small kernel.
template <class Visit>
FOVEATE_DEVICE void share_among_warps(i64 count, Visit visit) {
  constexpr i64 kWarps = kSmallThreads / 32;
  FOVEATE_NO_UNROLL
  for (i64 index = blockIdx.x * kWarps + threadIdx.x / 32; index < count;
       index += gridDim.x * kWarps) {
    visit(index);
  }
}

template <Element kElement>
FOVEATE_DEVICE void store_element(char* to, float x) {
  if constexpr (kElement == Element::kFloat32) {
    *reinterpret_cast<float*>(to) = x;
  } else {
    *reinterpret_cast<u16*>(to) = static_cast<u16>(ptx::pack<kElement>(x, 0));
  }
}

// In two exact steps, as the power may lie outside fp32's range.
FOVEATE_DEVICE float times_power_of_two(float x, int exponent) {
  const auto power = [](int n) { return __uint_as_float(static_cast<u32>(127 + n) << 23U); };
  return x * power(exponent / 2) * power(exponent - exponent / 2);
}

}  // namespace foveate::sparse

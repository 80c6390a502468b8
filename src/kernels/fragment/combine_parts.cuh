// Combines split results that lie side by side.
#pragma once

#include "kernels/fragment/residual.cuh"
#include "kernels/fragment/row_end.cuh"

namespace foveate::kernels {

// Four columns of one row, over some of the parts.
struct Combined {
  rules::SoftmaxState state{-ptx::infinity(), 0};
  Four columns{};

  // All are weighed against one top, so that none waits for another. A NaN in any state reaches the
  // sum.
  template <int kCount>
  FOVEATE_DEVICE void add(const Combined (&others)[kCount], Units units) {
    float top = state.top;
    FOVEATE_UNROLL
    for (const Combined& other : others) top = fmaxf(top, other.state.top);
    const float base2 = units.base2_at(top);
    // Equal tops may both be -inf, whose difference is NaN.
    const auto weight = [&](float own) {
      return own == top ? 1.0F : ptx::exp2((own - top) * base2);
    };
    const float kept = weight(state.top);
    state = {top, state.sum * kept};
    FOVEATE_UNROLL
    for (float& x : columns.of) x *= kept;
    FOVEATE_UNROLL
    for (const Combined& other : others) {
      const float factor = weight(other.state.top);
      state.sum = fmaf(other.state.sum, factor, state.sum);
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) columns.of[i] = fmaf(other.columns.of[i], factor, columns.of[i]);
    }
  }

  FOVEATE_DEVICE void add_lane(int lane_xor, Units units) {
    Combined other[1] = {
        {{ptx::exchange(state.top, lane_xor), ptx::exchange(state.sum, lane_xor)}}};
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) other[0].columns.of[i] = ptx::exchange(columns.of[i], lane_xor);
    add(other, units);
  }

  // As a part of a still larger whole.
  FOVEATE_DEVICE void store(const SplitResults& to, int index, int row, int column) const {
    if (column == 0) to.state(index, row) = state;
    *reinterpret_cast<Four*>(to.row_of(index, row) + column) = columns;
  }

  template <Element kElement>
  FOVEATE_DEVICE void finish(const Results& results, const Row& row, int column, int dim,
                             Units units) const {
    const Finish finish = end_row(results, row, state, units, column == 0);
    u16* out = results.out.at(row.position);
    const bool at_once = kElement != Element::kFloat32 && column + 4 <= dim;
    if constexpr (kElement != Element::kFloat32) {
      struct alignas(8) Rounded {
        u32 word[2];
      };
      if (at_once) {
        *reinterpret_cast<Rounded*>(out + column) = {
            {finish.word<kElement>(columns.of[0], columns.of[1]),
             finish.word<kElement>(columns.of[2], columns.of[3])}};
      }
    }
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (at_once || column + i >= dim) continue;
      if constexpr (kElement == Element::kFloat32) {
        reinterpret_cast<float*>(out)[column + i] = finish.scaled(columns.of[i]);
      } else {
        out[column + i] = static_cast<u16>(finish.word<kElement>(columns.of[i], 0));
      }
    }
    if constexpr (kElement != Element::kFloat32) {
      if (results.residuals.data == nullptr) return;
      const auto scaled = [&](int i) { return finish.scaled(columns.of[i]); };
      const u32 bytes = residuals_of<kElement>({scaled(0), scaled(1), scaled(2), scaled(3)});
      char* residuals = results.residuals.at(row.position);
      FOVEATE_NO_UNROLL
      for (int i = 0; i < lesser(dim - column, 4); ++i) {
        residuals[column + i] = static_cast<char>(bytes >> (8 * i));
      }
    }
  }
};

// The parts of one tile, and which of the CTAs that combine them this is.
struct Share {
  int first_index;
  int parts;
  int cta;
  int ctas;

  // There is a CTA for each part.
  FOVEATE_DEVICE static Share of(const schedule::WorkItem& part) {
    return {part.split_result - part.split, part.splits, part.split, part.splits};
  }
};

constexpr int kPartsAtOnce = 4;

// Where four columns of one row of a split result lie.
struct Part {
  const rules::SoftmaxState* state;
  const Four* columns;

  FOVEATE_DEVICE Part(const SplitResults& results, int index, int row, int column)
      : state(&results.state(index, row)),
        columns(reinterpret_cast<const Four*>(results.row_of(index, row) + column)) {}
};

// Parts `first`, `first + step`, ... of `count`, which `part_at` finds. Their loads go out
// together.
template <class PartAt>
FOVEATE_DEVICE Combined combine_parts(int first, int count, int step, Units units, PartAt part_at) {
  Combined combined;
  FOVEATE_NO_UNROLL
  for (; first < count; first += kPartsAtOnce * step) {
    Combined loaded[kPartsAtOnce];
    FOVEATE_UNROLL
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (first + i * step >= count) continue;
      const Part part = part_at(first + i * step);
      loaded[i] = {*part.state, *part.columns};
    }
    combined.add(loaded, units);
  }
  return combined;
}

// 2^spread neighbouring lanes share four columns, so that each has few parts to wait for.
FOVEATE_DEVICE int spread_for(int parts) {
  return lesser(schedule::top_bit((parts - 1) / kPartsAtOnce * 2 + 1), 5);
}

// Calls `keep(row, column, combined)` for this CTA's share of the tile's first `rows`.
template <int kThreads, class Keep>
FOVEATE_DEVICE void combine_share(const SplitResults& split_results, const Share& share, int rows,
                                  Units units, Keep keep) {
  const int spread = spread_for(share.parts);
  const int sharers = 1 << spread;
  const u32 across = split_results.columns / 4;
  const u32 places = rows * across;
  const int sharer = static_cast<int>(threadIdx.x) & (sharers - 1);
  const u32 per_cta = kThreads >> spread;
  FOVEATE_NO_UNROLL
  for (u32 base = share.cta * per_cta; base < places; base += share.ctas * per_cta) {
    const u32 place = base + (threadIdx.x >> spread);
    const int row = static_cast<int>(place / across);
    const int column = static_cast<int>(place % across * 4);
    Combined combined = combine_parts(
        place < places ? sharer : share.parts, share.parts, sharers, units,
        [&](int part) { return Part(split_results, share.first_index + part, row, column); });
    FOVEATE_NO_UNROLL
    for (int step = 1; step < sharers; step *= 2) combined.add_lane(step, units);
    if (place < places && sharer == 0) keep(row, column, combined);
  }
}

}  // namespace foveate::kernels

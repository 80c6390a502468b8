// The arithmetic for 16-bit inputs, on tensor cores.
#pragma once

#include "kernels/fragment/residual.cuh"
#include "kernels/portable/results.cuh"

namespace foveate::portable {

// The dot product of each of the warp's rows with each row of a block.
template <int kDim>
FOVEATE_DEVICE Striped<Scores> dots_of(const Held<kDim>& held, Tile<kColumns, kDim> block) {
  block = block.moved(score_column(), 0);
  Striped<Scores> dots;
  each_stripe([&](int stripe) { dots[stripe].clear(); });
  const auto add = [&](int step) {
    const auto left = striped([&](int stripe) { return held.left(stripe, step); });
    FOVEATE_UNROLL
    for (int i = 0; i < Scores::kSize; i += 8) {
      const wave::Right right = wave::load_right_transposed(block.operand(2 * i, step));
      each_stripe([&](int stripe) {
        wave::multiply<kElement>(&dots[stripe].value[i], left[stripe], right);
      });
    }
  };
  // Unrolled, the loads of a long row would run too far ahead for the registers.
  constexpr int kSteps = padded(kDim) / 16;
  constexpr int kLoopedPanels = kSteps > (kShape.staged ? 16 : 4) ? kSteps / 4 : 0;
  FOVEATE_NO_UNROLL
  for (int panel = 0; panel < kLoopedPanels; ++panel) {
    FOVEATE_UNROLL
    for (int step = 0; step < 4; ++step) add(4 * panel + step);
  }
  FOVEATE_UNROLL
  for (int step = 4 * kLoopedPanels; step < kSteps; ++step) add(step);
  return dots;
}

// For a warp that takes kSteps of 16 columns from `first_step`, a multiple of that. Moves the
// tile's corner there if the swizzle allows, and returns the steps that are still to be added.
template <int kSteps, class AnyTile>
FOVEATE_DEVICE int start_at_step(AnyTile& tile, int first_step) {
  if (kSteps > 2 && kSteps % 4 != 0) return first_step;
  tile = tile.moved(0, 32 * first_step);
  return 0;
}

// Adds the weighted rows of a block to the warp's slice. `left_of(stripe, i)` gives the weights of
// the i-th 16 rows.
template <int kDim, class LeftOf>
FOVEATE_DEVICE void add_products(Striped<Slice<kDim>>& sums, LeftOf left_of,
                                 Tile<kColumns, kDim> block) {
  constexpr int kSteps = kShape.slice_of(kDim) / 16;
  const int first_step = start_at_step<kSteps>(block, warp_slice() * kSteps);
  FOVEATE_UNROLL
  for (int i = 0; i < kColumns / 16; ++i) {
    const auto left = striped([&](int stripe) { return left_of(stripe, i); });
    FOVEATE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const wave::Right right = wave::load_right(block.operand(16 * i, first_step + step));
      each_stripe([&](int stripe) {
        wave::multiply<kElement>(&sums[stripe].value[i64{8} * step], left[stripe], right);
      });
    }
  }
}

// For each row, the power of two that brings its largest weight to the top of fp16's range.
FOVEATE_DEVICE Both<float> lifts_for(Scores weights) {
  float most[2] = {0x1p-40F, 0x1p-40F};
  weights.each(
      [&](float& x, Cell cell) { most[cell.half()] = fmaxf(most[cell.half()], fabsf(x)); });
  return kernels::both([&](int half) {
    return 0x1p14F / ptx::power_of_two_below(fminf(kernels::quad_max(most[half]), 0x1p14F));
  });
}

template <int kDim>
FOVEATE_DEVICE void add_weighted(Striped<Slice<kDim>>& sums, Striped<Scores> weights,
                                 Tile<kColumns, kDim> block) {
  const auto rounded = [&](int stripe, i64 i) {
    const float* x = &weights[stripe].value[8 * i];
    return wave::Left{{ptx::pack<kElement>(x[0], x[1]), ptx::pack<kElement>(x[2], x[3]),
                       ptx::pack<kElement>(x[4], x[5]), ptx::pack<kElement>(x[6], x[7])}};
  };
  if constexpr (wave::kFlushesFloat16 && kElement == Element::kFloat16) {
    // A long row's weights and dS are mostly under 2^-14, so they and the sums are lifted
    // meanwhile.
    const auto lifts = striped([&](int stripe) { return lifts_for(weights[stripe]); });
    each_stripe([&](int stripe) {
      weights[stripe].each([&](float& x, Cell cell) { x *= lifts[stripe][cell.half()]; });
      sums[stripe].each([&](float& x, Cell cell) { x *= lifts[stripe][cell.half()]; });
    });
    add_products(sums, rounded, block);
    each_stripe([&](int stripe) {
      const Both<float> back = kernels::both([&](int half) { return 1 / lifts[stripe][half]; });
      sums[stripe].each([&](float& x, Cell cell) { x *= back[cell.half()]; });
    });
  } else {
    add_products(sums, rounded, block);
  }
}

// Of sixteen bytes of two rows. It must cancel dP, so it drops what a matrix product would.
FOVEATE_DEVICE float dot(const ptx::Words& a, const ptx::Words& b) {
  const auto unpack = [](u32 word) {
    const ptx::Pair pair = ptx::unpack<kElement>(word);
    if (!wave::kFlushesFloat16 || kElement != Element::kFloat16) return pair;
    const auto kept = [](float x) { return fabsf(x) < 0x1p-14F ? 0 : x; };
    return ptx::Pair{kept(pair.low), kept(pair.high)};
  };
  float sum = 0;
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const ptx::Pair x = unpack(a.word[i]);
    const ptx::Pair y = unpack(b.word[i]);
    sum = fmaf(x.high, y.high, fmaf(x.low, y.low, sum));
  }
  return sum;
}

using kernels::Softmax;

template <int kDim>
FOVEATE_DEVICE void store_slice(const Result& tensor, const Both<Row>& rows,
                                const Slice<kDim>& from, const Both<Finish>& finish) {
  constexpr int kWidth = kShape.slice_of(kDim);
  constexpr int kWhole = kDim / kWidth;
  if (warp_slice() < kWhole) {
    kernels::store_rows<kElement, kWidth>(tensor, rows, from, finish, slice_column<kDim>());
  } else if (warp_slice() == kWhole) {
    kernels::store_rows<kElement, kDim % kWidth>(tensor, rows, from, finish, kWhole * kWidth);
  }
}

FOVEATE_DEVICE void store_slice_residuals(const Strided<char>& tensor, const Both<Row>& rows,
                                          const Slice<kVariant.value_dim>& from,
                                          const Both<Finish>& finish) {
  constexpr int kDim = kVariant.value_dim;
  constexpr int kWidth = kShape.slice_of(kDim);
  if (warp_slice() < kDim / kWidth) {
    kernels::store_residuals<kElement, kWidth>(tensor, rows, from, finish, slice_column<kDim>());
  } else if (warp_slice() == kDim / kWidth) {
    kernels::store_residuals<kElement, kDim % kWidth>(tensor, rows, from, finish,
                                                      slice_column<kDim>());
  }
}

// Of eight columns of dO with what rounding took from the output.
FOVEATE_DEVICE float dot_with_lost(const ptx::Words& dout, const ptx::Words& out,
                                   const Input& residuals, const Row& row, int column) {
  if (residuals.data == nullptr || !row.used) return 0;
  ptx::Pair sums{};
  kernels::add_restored<kElement, true>(
      sums, dout, out,
      kernels::load_residuals<kVariant.value_dim>(residuals.at(row.position), column));
  return sums.low + sums.high;
}

}  // namespace foveate::portable

// The statistics of each query that all gradients need.
#pragma once

#include "kernels/portable/arithmetic.cuh"

namespace foveate::portable {

// Of a row of dO with that of O. The quad shares the columns.
FOVEATE_DEVICE float row_dot(const QueryGradientParams& params, const Row& row) {
  constexpr int kBytes = kVariant.value_dim * kElementBytes;
  constexpr int kRun = lesser(round_up(kBytes, 64), 256);
  const char* out = params.out.at(row.position);
  const char* dout = params.common.dout.at(row.position);
  float sum = 0;
  FOVEATE_NO_UNROLL
  for (int first = 0; first < kBytes; first += kRun) {
    FOVEATE_UNROLL
    for (int byte = 0; byte < kRun; byte += 64) {
      const int at = first + byte + 8 * kernels::thread_column();
      const int left = row.used ? kBytes - at : 0;
      sum += dot(fetch<16, kBytes % 16 == 0>(out + at, left),
                 fetch<16, kBytes % 16 == 0>(dout + at, left));
    }
  }
  return kernels::quad_sum(sum);
}

// Where a row is all one key, dP and that dot product must cancel. sm_75 truncates dP's sum after
// every 8 products, which is too often for that unless both are summed alike.
constexpr bool kSumsLikeDp =
    wave::kWarps == 1 && !wave::kHasAsyncCopies && kElement == Element::kFloat16;

template <class Right = wave::Right>
FOVEATE_DEVICE Both<float> dots_like_dp(const QueryGradientParams& params, const Both<Row>& rows) {
  constexpr int kBytes = 2 * kVariant.value_dim;
  float sums[8] = {};
  FOVEATE_NO_UNROLL
  for (int first = 0; first < kBytes; first += 32) {
    const auto word = [&](const Input& input, int half, int byte) {
      const int at = first + byte + 2 * kernels::thread_column();
      return fetch<4, kBytes % 4 == 0>(input.at(rows[half].position) + at,
                                       rows[half].used ? kBytes - at : 0)
          .word[0];
    };
    const Input& dout = params.common.dout;
    const Input& out = params.out;
    wave::multiply<kElement>(
        sums, {{word(dout, 0, 0), word(dout, 1, 0), word(dout, 0, 16), word(dout, 1, 16)}},
        Right{{word(out, 0, 0), word(out, 0, 16), word(out, 1, 0), word(out, 1, 16)}});
  }
  // Each row's own column, of the 16.
  const int column = kernels::thread_row(0);
  return kernels::both([&](int half) {
    const float own = column % 2 == 0 ? sums[6 * half] : sums[6 * half + 1];
    return ptx::from_lane(own, 4 * column + column / 2);
  });
}

FOVEATE_DEVICE kernels::RowTerms find_terms(const QueryGradientParams& params,
                                            const Both<Row>& rows) {
  kernels::RowTerms terms;
  Both<float> dots{};
  if constexpr (kSumsLikeDp) dots = dots_like_dp(params, rows);
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Row& row = rows[half];
    const float lse = row.used ? *params.lse.at(row.position) : 0;
    // A row without keys has an infinite LSE, whose gradient may well be NaN.
    const bool has_dlse = row.used && params.dlse.data != nullptr && fabsf(lse) != ptx::infinity();
    terms.shifts[half] = shift_of(lse);
    terms.deltas[half] = (kSumsLikeDp ? dots[half] : row_dot(params, row)) -
                         (has_dlse ? *params.dlse.at(row.position) : 0);
  }
  return terms;
}

FOVEATE_DEVICE void publish(const kernels::RowStatistics& statistics, const Both<Row>& rows,
                            const kernels::RowTerms& terms) {
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Row& row = rows[half];
    if (!row.owned || kernels::thread_column() != 0 || warp_slice() != 0) continue;
    *statistics.shift.at(row.position) = terms.shifts[half].value;
    *statistics.delta.at(row.position) = row.faulty ? ptx::not_a_number() : terms.deltas[half];
  }
}

}  // namespace foveate::portable

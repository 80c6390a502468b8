// Products of fp32 matrices on NVIDIA's tensor cores. Three bf16 numbers add up to each element
// exactly, and of their nine products the six largest hold all that fp32 has room for.
#pragma once

#include "kernels/portable/results.cuh"

namespace foveate::portable {

// An operand of the wave layer, as its three pieces from the largest down.
struct Pieces {
  ptx::Words of[3];

  // The first piece is cut off, as rounding it could overflow.
  FOVEATE_DEVICE void set(int word, float low, float high) {
    constexpr Element kPiece = Element::kBFloat16;
    of[0].word[word] = ptx::pick_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
    low -= __uint_as_float(__float_as_uint(low) & 0xffff0000U);
    high -= __uint_as_float(__float_as_uint(high) & 0xffff0000U);
    of[1].word[word] = ptx::pack<kPiece>(low, high);
    const ptx::Pair middle = ptx::unpack<kPiece>(of[1].word[word]);
    of[2].word[word] = ptx::pack<kPiece>(low - middle.low, high - middle.high);
  }

  FOVEATE_DEVICE void set(int word, int next_word, const ptx::Words& four) {
    set(word, __uint_as_float(four.word[0]), __uint_as_float(four.word[1]));
    set(next_word, __uint_as_float(four.word[2]), __uint_as_float(four.word[3]));
  }
};

// Tensor cores truncate as they add. So they start from 0 with the smallest terms, and leave the
// running sums to the ordinary adders. A transposed product gets the same bits.
FOVEATE_DEVICE void multiply(float* sums, const Pieces& left, const Pieces& right) {
  float run[8] = {};
  const auto add = [&](int first, int second) {
    const bool swapped = kSide == Side::kKey;
    wave::multiply<Element::kBFloat16>(run, left.of[swapped ? second : first],
                                       right.of[swapped ? first : second]);
  };
  add(0, 2);
  add(2, 0);
  add(1, 1);
  add(0, 1);
  add(1, 0);
  add(0, 0);
  FOVEATE_UNROLL
  for (int i = 0; i < 8; ++i) sums[i] += run[i];
}

// The dot product of each of the warp's rows with each row of a block.
template <int kDim>
FOVEATE_DEVICE Striped<Scores> dots_of(const Held<kDim>& held, Tile<kColumns, kDim> block) {
  Striped<Scores> dots;
  each_stripe([&](int stripe) { dots[stripe].clear(); });
  // The order of the columns is free, so a thread takes the four from this byte.
  const auto add = [&](int byte) {
    const auto left = striped([&](int stripe) {
      Pieces pieces;
      pieces.set(0, 2, held.template bytes<16>(stripe, 0, byte));
      pieces.set(1, 3, held.template bytes<16>(stripe, 1, byte));
      return pieces;
    });
    FOVEATE_UNROLL
    for (int i = 0; i < Scores::kSize; i += 8) {
      const auto four = [&](int octet) {
        return shared_at<ptx::Words>(block.offset(kernels::thread_row(0), 0, i / 4 + octet, byte));
      };
      Pieces right;
      right.set(0, 1, four(0));
      right.set(2, 3, four(1));
      each_stripe([&](int stripe) { multiply(&dots[stripe].value[i], left[stripe], right); });
    }
  };
  // In a whole panel a quad takes every other 16 bytes, which avoids bank conflicts.
  constexpr int kWhole = block.kRowBytes / kPanelBytes * kPanelBytes;
  FOVEATE_NO_UNROLL
  for (int first = 0; first < kWhole; first += kPanelBytes / 2) {
    add(first / kPanelBytes * kPanelBytes + first / 64 % 2 * 16 + 16 * kernels::thread_column());
  }
  if constexpr (kWhole < block.kRowBytes) add(kWhole + 8 * kernels::thread_column());
  return dots;
}

// Adds the weighted rows of a block to the warp's slice.
template <int kDim>
FOVEATE_DEVICE void add_weighted(Striped<Slice<kDim>>& sums, const Striped<Scores>& weights,
                                 Tile<kColumns, kDim> block) {
  FOVEATE_UNROLL
  for (int i = 0; i < kColumns / 16; ++i) {
    const auto left = striped([&](int stripe) {
      const float* x = &weights[stripe].value[8 * i];
      Pieces pieces;
      FOVEATE_UNROLL
      for (int word = 0; word < 4; ++word) pieces.set(word, x[2 * word], x[2 * word + 1]);
      return pieces;
    });
    FOVEATE_UNROLL
    for (int first = 0; first < Slice<kDim>::kSize; first += 8) {
      Pieces right;
      FOVEATE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const auto at = [&](int row) {
          return shared_at<float>(block.offset(
              kernels::thread_column() + row, 4 * kernels::thread_row(0), 2 * i + word % 2,
              4 * (slice_column<kDim>() + 2 * first + word / 2 * 8)));
        };
        right.set(word, at(0), at(1));
      }
      each_stripe([&](int stripe) { multiply(&sums[stripe].value[first], left[stripe], right); });
    }
  }
}

}  // namespace foveate::portable

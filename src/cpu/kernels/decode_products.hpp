// The two products of decode, whose few queries can't fill the lanes. Here the lanes run along the
// head dim, and keys and values are read where they lie, once, without packing.
#pragma once

#include <type_traits>

#include "cpu/kernels/prefetch.hpp"
#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/scratch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kDecodeRows = lesser(kLanes, 8);
// Short, so that this tile and the next stay in the cache for all of a task's heads.
constexpr int kDecodeKeys = greater(kPanel, 16);
static_assert(kSplitUnit % kDecodeKeys == 0);

using DecodeCursor = Prefetcher<kDecodeKeys>;

// Calls `action` with the least power of two that holds `count` rows, as a constant. It is
// at least 2, since the softmax takes a tile of two lines or more.
template <int kRows = 2, class Action>
FOVEATE_INLINE void with_decode_rows(int count, Action action) {
  if constexpr (kRows < kDecodeRows) {
    if (count > kRows) return with_decode_rows<2 * kRows>(count, action);
  }
  action(std::integral_constant<int, kRows>{});
}

// A line in whichever order is cheapest to widen: for bf16, even elements and then odd ones.
template <class Type>
FOVEATE_INLINE Line read_shuffled(const std::byte* row, int column) {
  if constexpr (std::is_same_v<Type, Bfloat16>) {
    const Bits pairs = load<Bits>(row + column * Type::kBytes);
    return {as<Floats>(pairs << 16U), as<Floats>(pairs & 0xffff0000U)};
  } else {
    return widen_line<Type>(row + column * Type::kBytes);
  }
}

// Where read_shuffled puts a line's element.
template <class Type>
constexpr int place_of(int element) {
  return std::is_same_v<Type, Bfloat16> ? element / 2 + element % 2 * kLanes : element;
}

// Leaves the row's lines `stride` apart.
template <class Type>
void shuffle_row(const float* from, int width, float* to, i64 stride) {
  for (int column = 0; column < width; column += kPanel, to += stride) {
    for (int i = 0; i < kPanel; ++i) to[place_of<Type>(i)] = from[column + i];
  }
}

template <class Type>
void unshuffle_row(const float* from, int width, float* to) {
  for (int column = 0; column < width; column += kPanel) {
    for (int i = 0; i < kPanel; ++i) to[column + i] = from[column + place_of<Type>(i)];
  }
}

// Lists a tile's rows `heads` further on than `first`. Those that can't be read as whole lines are
// replaced by padded copies.
template <class Type>
void find_readable(const Tensor& tensor, RowList first, int heads, RowList rows, Matrix copies) {
  const bool whole_lines = RowFormat<Type>(tensor).whole_lines();
  const i64 offset = heads * tensor.head;
  if (whole_lines && first[0] != nullptr && first[kDecodeKeys - 1] != nullptr) [[likely]] {
    FOVEATE_UNROLL
    for (int i = 0; i < kDecodeKeys; ++i) rows[i] = first[i] + offset;
    return;
  }
  for (int i = 0; i < kDecodeKeys; ++i) {
    if (whole_lines && first[i] != nullptr) {
      rows[i] = first[i] + offset;
      continue;
    }
    fill(copies.row(i), padded(tensor.width), 0);
    auto* copy = reinterpret_cast<std::byte*>(copies.row(i));
    if (first[i] != nullptr) {
      copy_elements<Type>(first[i] + offset, tensor.element, copy, Type::kBytes, tensor.width);
    }
    rows[i] = copy;
  }
}

// dots[key][row], for kDecodeKeys keys.
template <class Type, int kRows>
[[gnu::noinline]] void decode_dots(const float* queries, RowList keys, int width, float* dots,
                                   DecodeCursor& cursor) {
  DecodeCursor ahead = cursor;
  constexpr int kKeys = kLanes / kRows;
  int round = 0;
  for (int key = 0; key < kDecodeKeys; key += kKeys, dots += kLanes) {
    Floats sums[kLanes] = {};
    const float* query = queries;
    for (int column = 0; column < width; column += kPanel, query += i64{kRows} * kPanel) {
      ahead.keep_pace<kKeys * kPanel * Type::kBytes>(round++);
      FOVEATE_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const float* at = query + i64{i} * kPanel;
        const Line q{in_register(load(at)), in_register(load(at + kLanes))};
        FOVEATE_UNROLL
        for (int j = 0; j < kKeys; ++j) {
          const Line line = read_shuffled<Type>(keys[key + j], column);
          Floats& sum = sums[j * kRows + i];
          sum = multiply_add(q.high, line.high, multiply_add(q.low, line.low, sum));
        }
      }
    }
    store(dots, sum_each(sums));
  }
  cursor = ahead;
}

// weighted[row] = weighted[row] * rescale[row] + the sum over keys of weights[key][row] * value.
template <class Type, int kRows>
[[gnu::noinline]] void decode_values(const float* weights, RowList values, int width,
                                     const float* rescale, Matrix weighted, DecodeCursor& cursor) {
  DecodeCursor ahead = cursor;
  // Eight sums under way hide the latency of a multiply-add. Fewer rows take keys in turns.
  constexpr int kTogether = lesser(kRows, FOVEATE_REGISTERS / 4);
  constexpr int kRun = 4;
  constexpr int kTurns = greater(4 / kTogether, 1);
  for (int column = 0; column < width; column += kPanel) {
    for (int row = 0; row < kRows; row += kTogether) {
      Floats low[kTurns * kTogether] = {};
      Floats high[kTurns * kTogether] = {};
      for (int key = 0; key < kDecodeKeys; key += kRun) {
        if (row == 0) ahead.keep_pace<kRun * kPanel * Type::kBytes>(key / kRun);
        FOVEATE_UNROLL
        for (int turn = 0; turn < kRun; ++turn) {
          const Line line = read_shuffled<Type>(values[key + turn], column);
          FOVEATE_UNROLL
          for (int i = 0; i < kTogether; ++i) {
            const Floats weight = splat(weights[(key + turn) * kRows + row + i]);
            const int n = turn % kTurns * kTogether + i;
            low[n] = multiply_add(weight, line.low, low[n]);
            high[n] = multiply_add(weight, line.high, high[n]);
          }
        }
      }
      FOVEATE_UNROLL
      for (int n = kTogether; n < kTurns * kTogether; ++n) {
        low[n % kTogether] += low[n];
        high[n % kTogether] += high[n];
      }
      FOVEATE_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        float* at = weighted.row(row + i) + column;
        const Floats factor = splat(rescale[row + i]);
        store_line(at, {multiply_add(load(at), factor, low[i]),
                        multiply_add(load(at + kLanes), factor, high[i])});
      }
    }
  }
  cursor = ahead;
}

// The functions for one dtype of the keys and one count of rows.
struct DecodeProducts {
  int slots = 0;  // rows, with padding
  decltype(&shuffle_row<Float32>) shuffle = nullptr;
  decltype(&unshuffle_row<Float32>) unshuffle = nullptr;
  decltype(&find_readable<Float32>) find = nullptr;
  decltype(&decode_dots<Float32, 2>) dots = nullptr;
  decltype(&decode_values<Float32, 2>) values = nullptr;

  // Stores the queries line by line: the first line of each, then the second of each, and so on.
  void pack_queries(const Call& call, const QueryRows& rows, float* staging, float* to) const {
    const std::byte* list[kDecodeRows];
    list_queries(call, call.q, rows, {0, slots}, list);
    for (int i = 0; i < slots; ++i) {
      read_row(call.q, list[i], staging);
      shuffle(staging, call.q.width, to + i64{i} * kPanel, i64{slots} * kPanel);
    }
  }
};

inline DecodeProducts decode_products(foveate_dtype dtype, int rows) {
  DecodeProducts products;
  with_cache_dtype(dtype, [&]<class Type>(Type) {
    with_decode_rows(rows, [&]<int kRows>(std::integral_constant<int, kRows>) {
      products = {kRows,
                  shuffle_row<Type>,
                  unshuffle_row<Type>,
                  find_readable<Type>,
                  decode_dots<Type, kRows>,
                  decode_values<Type, kRows>};
    });
  });
  return products;
}

}  // namespace foveate::cpu::FOVEATE_TARGET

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

using DecodeCursor = NextTile<kDecodeKeys>::Cursor;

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

template <class Type>
void unshuffle(const float* from, int width, float* to) {
  for (int column = 0; column < width; column += kPanel) {
    for (int i = 0; i < kPanel; ++i) {
      to[column + i] = from[column + (std::is_same_v<Type, Bfloat16> ? i / 2 + i % 2 * kLanes : i)];
    }
  }
}

// Repoints the rows that can't be read as whole lines at padded copies. Only the last can be null.
template <class Type>
[[gnu::noinline]] void make_readable(const Tensor& tensor, RowList rows, int count, Matrix copies) {
  const bool in_place = RowFormat<Type>(tensor).whole_lines();
  for (int i = count - 1; i >= 0 && (!in_place || rows[i] == nullptr); --i) {
    fill(copies.row(i), padded(tensor.width), 0);
    auto* copy = reinterpret_cast<std::byte*>(copies.row(i));
    if (rows[i] != nullptr) {
      copy_elements<Type>(rows[i], tensor.element, copy, Type::kBytes, tensor.width);
    }
    rows[i] = copy;
  }
}

// Stores the queries line by line: the first line of each, then the second of each, and so on.
template <class Type>
void pack_decode_queries(const Call& call, const QueryRows& rows, int slots, Matrix copies,
                         float* to) {
  const std::byte* list[kDecodeRows];
  list_queries(call, call.q, rows, {0, slots}, list);
  make_readable<Type>(call.q, list, slots, copies);
  for (int column = 0; column < call.q.width; column += kPanel) {
    for (int i = 0; i < slots; ++i, to += kPanel) {
      store_line(to, read_shuffled<Type>(list[i], column));
    }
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

}  // namespace foveate::cpu::FOVEATE_TARGET

// Reading and writing rows of the caller's tensors, whatever their dtype and strides.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cpu/kernels/vector.hpp"
#include "cpu/work.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

struct Float32 {
  using Packed = Floats;
  static constexpr i64 kBytes = 4;
  FOVEATE_INLINE static Floats widen(Floats x) { return x; }
  FOVEATE_INLINE static Floats narrow(Floats x) { return x; }
};

struct Float16 {
  using Packed = Shorts;
  static constexpr i64 kBytes = 2;
  FOVEATE_INLINE static Floats widen(Shorts x) { return from_half(x); }
  FOVEATE_INLINE static Shorts narrow(Floats x) { return to_half(x); }
};

struct Bfloat16 {
  using Packed = Shorts;
  static constexpr i64 kBytes = 2;
  FOVEATE_INLINE static Floats widen(Shorts x) { return as<Floats>(zero_extend(x) << 16U); }
  FOVEATE_INLINE static Shorts narrow(Floats x) {
    const Bits bits = as<Bits>(x);
    const Bits rounded = (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
    const Ints is_nan = as<Ints>(bits & 0x7fffffffU) > 0x7f800000;
    return __builtin_convertvector(is_nan ? Bits{} + 0x7fc0U : rounded, Shorts);
  }
};

// Calls `action` with the type of the problem's dtype. Targets that multiply bf16 serve no other.
template <class Action>
FOVEATE_INLINE void with_dtype(foveate_dtype dtype, Action action) {
  if constexpr (kPerWord == 1) {
    if (dtype == FOVEATE_FLOAT32) return action(Float32{});
    if (dtype == FOVEATE_FLOAT16) return action(Float16{});
  }
  action(Bfloat16{});
}

template <class Type>
FOVEATE_INLINE Line widen_line(const std::byte* from) {
  using Packed = typename Type::Packed;
  return {Type::widen(load<Packed>(from)), Type::widen(load<Packed>(from + sizeof(Packed)))};
}

template <class Type>
FOVEATE_INLINE void narrow_line(std::byte* to, Line line) {
  store(to, Type::narrow(line.low));
  store(to + sizeof(typename Type::Packed), Type::narrow(line.high));
}

template <class Type>
[[gnu::noinline]] void copy_elements(const std::byte* from, i64 from_step, std::byte* to,
                                     i64 to_step, int count) {
  if (from_step == Type::kBytes && to_step == Type::kBytes) {
    __builtin_memcpy(to, from, count * Type::kBytes);
    return;
  }
  for (int i = 0; i < count; ++i) {
    __builtin_memcpy(to + i * to_step, from + i * from_step, Type::kBytes);
  }
}

// How a tensor's rows are cut into lines. Past its width a row reads as 0, as does a null row.
template <class Type>
class RowFormat {
 public:
  explicit RowFormat(const Tensor& tensor)
      : step_(tensor.element),
        width_(tensor.width),
        in_place_(step_ == Type::kBytes ? width_ / kPanel * kPanel : 0) {}

  int width() const { return width_; }
  bool whole_lines() const { return in_place_ == width_; }

  FOVEATE_INLINE Line read(const std::byte* row, int column) const {
    if (row == nullptr) return Line{};
    if (column < in_place_) [[likely]] {
      return widen_line<Type>(row + column * Type::kBytes);
    }
    std::byte line[kPanel * Type::kBytes] = {};
    copy_elements<Type>(row + column * step_, step_, line, Type::kBytes, rest(column));
    return widen_line<Type>(line);
  }

  FOVEATE_INLINE void write(std::byte* row, int column, Line values) const {
    if (column < in_place_) [[likely]] {
      narrow_line<Type>(row + column * Type::kBytes, values);
      return;
    }
    std::byte line[kPanel * Type::kBytes];
    narrow_line<Type>(line, values);
    copy_elements<Type>(line, Type::kBytes, row + column * step_, step_, rest(column));
  }

 private:
  int rest(int column) const { return lesser(kPanel, width_ - column); }

  i64 step_;
  int width_;
  int in_place_;  // columns before this are in whole, contiguous lines
};

// Writes values / divisor. `values` is padded to whole lines.
[[gnu::noinline]] inline void write_row(const Tensor& tensor, std::byte* row, const float* values,
                                        float divisor) {
  with_dtype(tensor.dtype, [&]<class Type>(Type) {
    const RowFormat<Type> format(tensor);
    for (int column = 0; column < format.width(); column += kPanel) {
      const Line line = load_line(values + column);
      format.write(row, column, {line.low / divisor, line.high / divisor});
    }
  });
}

// Kernels reach rows through lists of addresses, so they don't know how a sequence is laid out.
using RowList = const std::byte**;

// Keys past the sequence's length are null.
inline void list_keys(const Tensor& tensor, const Sequence& sequence, int kv_head, Range keys,
                      RowList list) {
  const int end = clamped(sequence.k.length, keys.begin, keys.end);
  if (keys.begin < end) {
    const std::byte* first = tensor.at(sequence, Side::kKey, keys.begin, kv_head);
    const i64 stride = tensor.row;
    for (int i = 0; i < end - keys.begin; ++i) *list++ = first + i * stride;
  }
  for (int key = end; key < keys.end; ++key) *list++ = nullptr;
}

// To the second-level cache: the first can't hold many rows at the usual strides.
FOVEATE_INLINE void prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// What is worth prefetching of a row.
inline i64 dense_bytes(const Tensor& tensor) {
  const i64 element = tensor.dtype == FOVEATE_FLOAT32 ? Float32::kBytes : Float16::kBytes;
  return tensor.element == element ? tensor.width * element : 0;
}

struct Query {
  int position;
  int head;
};

inline Query query_at(const Call& call, const QueryRows& rows, int index) {
  const i64 row = rows.first + index;
  return {static_cast<int>(row / call.group),
          rows.kv_head * call.group + static_cast<int>(row % call.group)};
}

inline std::byte* row_of(const Tensor& tensor, const QueryRows& rows, Query query) {
  return tensor.at(rows.sequence, Side::kQuery, query.position, query.head);
}

// Indices past the rows' count are null.
inline void list_queries(const Call& call, const Tensor& tensor, const QueryRows& rows,
                         Range indices, RowList list) {
  for (int i = indices.begin; i < indices.end; ++i) {
    *list++ = i < rows.count ? row_of(tensor, rows, query_at(call, rows, i)) : nullptr;
  }
}

}  // namespace foveate::cpu::FOVEATE_TARGET

// Cuts a thread's scratch memory into buffers. Without memory, it only measures.
#pragma once

#include <cstddef>

#include "cpu/kernels/vector.hpp"
#include "cpu/work.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// A width, in whole lines.
FOVEATE_INLINE int padded(int width) { return round_up(width, kPanel); }

class Scratch {
 public:
  explicit Scratch(std::byte* memory) : memory_(memory) {}

  std::size_t used() const { return static_cast<std::size_t>(used_); }

  template <class Item = float>
  Item* take(i64 count) {
    void* start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(count * static_cast<i64>(sizeof(Item)), kCacheLine);
    return static_cast<Item*>(start);
  }

  Matrix panel(i64 lines) { return {take(lines * kPanel), kPanel}; }

  // Rows are an odd number of cache lines apart, so that a column spreads over the whole cache.
  Matrix matrix(i64 rows, i64 columns) {
    constexpr i64 kWords = kCacheLine / sizeof(float);
    const i64 stride = (ceil_div(columns, kWords) | 1) * kWords;
    return {take(rows * stride), stride};
  }

 private:
  std::byte* memory_;
  i64 used_ = 0;
};

template <class Buffers, class... Sizes>
std::size_t scratch_bytes(const Tiling& tiling, Sizes... sizes) {
  Scratch scratch(nullptr);
  const Buffers buffers(scratch, tiling, sizes...);
  return scratch.used();
}

}  // namespace foveate::cpu::FOVEATE_TARGET

// Loops that do nothing but arithmetic, or nothing but read, to find what the machine can do.
#pragma once

#include <cstddef>

#include "cpu/kernels/prefetch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

inline double run_arithmetic(int rounds) {
  [[maybe_unused]] const ProductScope scope;
  return 2 * static_cast<double>(multiply_in_registers(rounds));
}

// Several streams keep more reads under way than one does. Reads one vector of each cache line, and
// prefetches kAhead bytes further on, unless that is 0.
template <std::size_t kCount, std::size_t kAhead>
std::size_t read_streams(const std::byte* memory, std::size_t bytes) {
  constexpr std::size_t kStep = kCacheLine;
  const std::size_t length = bytes / (kCount * kStep) * kStep;
  Bits seen{};
  for (std::size_t at = 0; at < length; at += kStep) {
    const std::size_t later = lesser(at + kAhead, length - kStep);
    FOVEATE_UNROLL
    for (std::size_t i = 0; i < kCount; ++i) {
      if constexpr (kAhead != 0) prefetch(memory + i * length + later);
      seen |= load<Bits>(memory + i * length + at);
    }
  }
  keep(seen);
  return length * kCount;
}

inline std::size_t run_reads(const std::byte* memory, std::size_t bytes, bool prefetching) {
  return prefetching ? read_streams<2, 4096>(memory, bytes) : read_streams<8, 0>(memory, bytes);
}

}  // namespace foveate::cpu::FOVEATE_TARGET

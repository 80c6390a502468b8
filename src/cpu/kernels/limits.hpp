// Loops that do nothing but arithmetic, or nothing but read, to find what the machine can do.
#pragma once

#include <cstddef>

#include "cpu/kernels/vector.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

inline double run_arithmetic(int rounds) {
  [[maybe_unused]] const ProductScope scope;
  return 2 * static_cast<double>(multiply_in_registers(rounds));
}

// Several streams keep more reads under way than one does. Reads one vector of each cache line.
inline std::size_t run_reads(const std::byte* memory, std::size_t bytes) {
  constexpr std::size_t kStreams = 8;
  constexpr std::size_t kStep = kCacheLine;
  const std::size_t length = bytes / (kStreams * kStep) * kStep;
  Bits seen{};
  for (std::size_t at = 0; at < length; at += kStep) {
    FOVEATE_UNROLL
    for (std::size_t i = 0; i < kStreams; ++i) seen |= load<Bits>(memory + i * length + at);
  }
  keep(seen);
  return length * kStreams;
}

}  // namespace foveate::cpu::FOVEATE_TARGET

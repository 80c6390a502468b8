// Measures what the machine can do, for benchmarks to compare with.
#pragma once

#include <cstddef>

#include "foveate/foveate.h"

namespace foveate::cpu {

struct Limits {
  double flop_per_second;
  double bytes_per_second;
};

// Serves foveate_measure_cpu.
Limits measure_limits(foveate_dtype dtype, int threads, const void* memory, std::size_t bytes);

}  // namespace foveate::cpu

// Scheduling code runs on a team of threads: a warp or a CTA on a GPU, any number on the host. A
// team has rank(), size() and sync(), and what all of its threads call together: sums(value),
// either(bits) for the union of their bits, and count(condition). A struct to be summed has
// `+`, and `mapped(f)`, which applies f to each of its numbers.
#pragma once

#include "base/math.hpp"

namespace foveate::schedule {

template <class T>
struct Sums {
  T before;  // over the threads of lower rank
  T total;   // the same bits in every thread, and in every run
};

// The index of the highest set bit; `bits` isn't 0.
FOVEATE_SHARED int top_bit(u32 bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(bits));
#else
  return 31 - __builtin_clz(bits);
#endif
}

template <class T>
FOVEATE_SHARED T fetch_add(T* counter, T amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

template <class T>
FOVEATE_SHARED void fetch_min(T* least, T value) {
#ifdef __CUDA_ARCH__
  atomicMin(least, value);
#else
  for (T seen = __atomic_load_n(least, __ATOMIC_RELAXED); value < seen;) {
    if (__atomic_compare_exchange_n(least, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      break;
  }
#endif
}

}  // namespace foveate::schedule

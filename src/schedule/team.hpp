// Scheduling code runs on a team of threads: a warp or a block on a GPU, any number on the host.
// A team has rank(), size(), sync(), and sums(value), which all of its threads call together.
#pragma once

#include "rules/portable.hpp"

namespace foveate::schedule {

template <class T>
struct Sums {
  T before;  // over the threads of lower rank
  T total;   // the same bits in every thread, and in every run
};

template <class T>
FOVEATE_SHARED T fetch_add(T* counter, T amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

}  // namespace foveate::schedule

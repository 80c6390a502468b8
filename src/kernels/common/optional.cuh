// Parts of a kernel that its configuration may leave out, without the standard library.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::kernels {

template <bool kFirst, class First, class Second>
struct Picker {
  using Type = First;
};

template <class First, class Second>
struct Picker<false, First, Second> {
  using Type = Second;
};

template <bool kFirst, class First, class Second>
using Pick = typename Picker<kFirst, First, Second>::Type;

// An array that may have no elements. As a [[no_unique_address]] member it then takes no room.
template <class T, int kCount>
struct Some {
  T item[kCount];

  FOVEATE_DEVICE T& operator[](int i) { return item[i]; }
};

template <class T>
struct Some<T, 0> {
  // Only so that code in a branch that is never taken compiles.
  FOVEATE_DEVICE T& operator[](int) { return *reinterpret_cast<T*>(this); }
};

}  // namespace foveate::kernels

// What an expression graph is given at each launch. None of it is compiled into a kernel.
#pragma once

#include "base/element.hpp"
#include "rules/block_map.hpp"
#include "rules/exact_sum.hpp"

namespace foveate::rules {

// Where a score lies.
struct Place {
  int batch;
  int head;
  int query;
  int key;
};

// What a part of a graph may depend on, beside the batch and the head.
enum class Along : int { kQuery, kKey, kDistance };

// A tensor that a graph reads. One of a lower rank has the last axes.
struct CapturedTensor {
  static constexpr int kAxes = 4;

  const char* data;
  i64 outer_steps[kAxes - 1];  // in bytes
  u32 last_step;
  u32 sizes[kAxes];  // at least 1
  bool exact;        // whether the gradient's bits must repeat
  void* sums;        // of a learned tensor's gradient, contiguous: floats, or else each an ExactSum

  template <class T, class... Index>
  FOVEATE_SHARED T read(Index... indices) const {
    const char* at = data;
    [[maybe_unused]] int axis = kAxes - static_cast<int>(sizeof...(Index));
    ((at += offset(axis, within(indices, sizes[axis])), ++axis), ...);
    return *reinterpret_cast<const T*>(at);
  }

  // The element's number in the gradient.
  template <class... Index>
  FOVEATE_SHARED u32 element(Index... indices) const {
    u32 number = 0;
    [[maybe_unused]] int axis = kAxes - static_cast<int>(sizeof...(Index));
    ((number = number * sizes[axis] + within(indices, sizes[axis]), ++axis), ...);
    return number;
  }

  // A negative index counts from the end, and one past either end means the last element.
  template <class Index>
  FOVEATE_SHARED static constexpr u32 within(Index index, u32 size) {
    using Unsigned = Either<sizeof(Index) == 8, u64, u32>;
    const auto given = static_cast<Unsigned>(index);
    return static_cast<u32>(lesser<Unsigned>(lesser<Unsigned>(given, given + size), size - 1));
  }

  FOVEATE_SHARED constexpr i64 offset(int axis, u32 index) const {
    return axis == kAxes - 1 ? static_cast<i64>(u64{index} * last_step) : index * outer_steps[axis];
  }

  // `Atomics` adds to a float or an i64.
  template <class Atomics>
  FOVEATE_SHARED void add_to_gradient(u32 number, float term) const {
    if (term == 0) return;
    if (!exact) return Atomics::add(static_cast<float*>(sums) + number, term);
    const ExactSum::Term whole = ExactSum::term_of(Atomics::bits_of(term));
    Atomics::add(&static_cast<ExactSum*>(sums)[number].parts[whole.part], whole.value);
  }
};

// It has no initialisers, so that no compiler puts a kernel's other arguments in its padding.
struct alignas(64) GraphArguments {
  static constexpr int kMostTensors = 10;
  static constexpr int kMostWords = 112;

  CapturedTensor tensors[kMostTensors];
  BlockMap map;
  SharedMask shared_mask;
  u32 words[kMostWords];  // of the graph's numbers

  FOVEATE_SHARED constexpr int int_at(int word) const { return static_cast<int>(words[word]); }
  FOVEATE_SHARED constexpr i64 long_at(int word) const {
    return static_cast<i64>(u64{words[word + 1]} << 32U | words[word]);
  }
  FOVEATE_SHARED constexpr Divisor divisor_at(int word) const {
    return {int_at(word), words[word + 1], words[word + 2]};
  }
};

// Those of a graph's tensors, as they are before and after backward adds to them.
struct GraphGradients {
  struct Gradient {
    float* data;
    ExactSum* exact;  // may be null
    i64 elements;     // 0 unless the tensor is learned

    FOVEATE_SHARED void clear(i64 i) const {
      if (exact == nullptr) {
        data[i] = 0;
      } else {
        exact[i] = {};
      }
    }
  };

  Gradient of[GraphArguments::kMostTensors];
};

// What a score adds to one element of a tensor's gradient, for each unit of its own.
struct Share {
  u32 element;
  float derivative;
};

}  // namespace foveate::rules

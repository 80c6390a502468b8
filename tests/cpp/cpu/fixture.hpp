// What the tests that run on every set of kernels share.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <random>
#include <utility>

#include "cpu/case.hpp"
#include "cpu/variants.hpp"

namespace foveate::cpu::test {

// Sanitizers and an emulated processor each make a problem many times slower.
#ifdef SLOW_RUNS
constexpr int kRandomProblems = 20;
#else
constexpr int kRandomProblems = 60;
#endif

class OnEachVariant : public testing::TestWithParam<Variant> {
 protected:
  static const Kernels& kernels() { return *GetParam().kernels; }

  static Case make(Spec spec) {
    spec.dtype = GetParam().dtype;
    return Case(std::move(spec));
  }

  static void check_both(Case given) {
    given.check_forward(kernels());
    given.check_backward(kernels());
  }

  static void run_both(Case& given) {
    given.run(kernels(), FOVEATE_FORWARD);
    given.run(kernels(), FOVEATE_BACKWARD);
  }
};

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  int pick(std::initializer_list<int> choices) {
    return std::data(choices)[random_() % choices.size()];
  }
  bool one_in(unsigned count) { return random_() % count == 0; }
  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(random_()) * 0x1p-32;
  }

  Spec spec() {
    Spec spec;
    for (int count = pick({1, 1, 2, 3}); count > 0; --count) {
      spec.sequences.push_back({pick({0, 1, 1, 2, 3, 8, 17, 33, 64, 90}),
                                pick({0, 1, 5, 31, 64, 65, 130, 200}), pick({0, 0, 3}),
                                pick({0, 0, 40})});
    }
    spec.packed = pick({0, 1}) == 1;
    spec.lead = spec.packed ? pick({0, 2}) : 0;
    spec.kv_heads = pick({1, 1, 2, 3});
    spec.heads = spec.kv_heads * pick({1, 1, 2, 3, 4});
    spec.head_dim = pick({1, 7, 16, 32, 40, 64});
    spec.value_dim = pick({spec.head_dim, spec.head_dim, 3, 33});
    constexpr int kAll = rules::Band::kUnbounded;
    spec.band = {pick({kAll, kAll, 0, 9, 70}), pick({kAll, kAll, 0, 0, 20}), pick({0, 0, 0, 24})};
    spec.strides = static_cast<Strides>(pick({0, 0, 1, 2}));
    spec.threads = pick({1, 2, 5});
    return spec;
  }

 private:
  std::mt19937 random_;
};

}  // namespace foveate::cpu::test

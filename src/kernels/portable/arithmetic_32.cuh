// The arithmetic for fp32 inputs. Both headers of products offer the same names.
#pragma once

#ifdef FOVEATE_SPLITS_FLOATS
#include "kernels/portable/split_products.cuh"
#else
#include "kernels/portable/fma_products.cuh"
#endif

namespace foveate::portable {

static_assert(kVariant.folded == kernels::Folded::kNothing, "logits are in natural units here");

// Of sixteen bytes of two rows.
FOVEATE_DEVICE float dot(const ptx::Words& a, const ptx::Words& b) {
  float sum = 0;
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i)
    sum = fmaf(__uint_as_float(a.word[i]), __uint_as_float(b.word[i]), sum);
  return sum;
}

// The running softmax of a thread's two rows. Unlike the 16-bit one it subtracts the maximum before
// any rounding, so that the largest weight is exactly 1.
class Softmax {
 public:
  FOVEATE_DEVICE void begin() {
    state_[0] = state_[1] = {-ptx::infinity(), 0};
    excess_[0] = excess_[1] = 0;
  }

  FOVEATE_DEVICE void absorb(Scores& logits, kernels::Units) {
    float top[2] = {state_[0].top, state_[1].top};
    logits.each([&](float& x, Cell cell) { top[cell.half()] = fmaxf(top[cell.half()], x); });
    const auto tops = kernels::both([&](int half) { return kernels::quad_max(top[half]); });
    const auto weight = [&](float x, int half) {
      return kernels::natural_exp(x - fmaxf(tops[half], rules::kLowestFloat32));
    };
    float run[2] = {};
    logits.each([&](float& x, Cell cell) { run[cell.half()] += x = weight(x, cell.half()); });
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      shrink_[half] = weight(state_[half].top, half);
      const float earlier = ptx::rounded_product(state_[half].sum, shrink_[half]);
      const float added = run[half] - excess_[half] * shrink_[half];
      state_[half] = {tops[half], earlier + added};
      excess_[half] = (state_[half].sum - earlier) - added;
    }
  }

  FOVEATE_DEVICE float shrink(int half) const { return shrink_[half]; }
  FOVEATE_DEVICE float top(int half) const { return state_[half].top; }
  FOVEATE_DEVICE float shrink_since(int half, float earlier_top, kernels::Units) const {
    return kernels::natural_exp(earlier_top - fmaxf(top(half), rules::kLowestFloat32));
  }

  template <Element>
  FOVEATE_DEVICE kernels::Softmax::Total total(int half, kernels::Units) const {
    return {{state_[half].top, kernels::quad_sum(state_[half].sum)}, 1};
  }

 private:
  rules::SoftmaxState state_[2];
  float excess_[2];  // what rounding has added to the sum, as in Kahan's summation
  float shrink_[2];
};

template <int kDim>
FOVEATE_DEVICE void store_slice(const Result& tensor, const Both<Row>& rows,
                                const Slice<kDim>& from, const Both<Finish>& finish) {
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (!rows[half].owned) continue;
    store_floats<kDim>(reinterpret_cast<float*>(tensor.at(rows[half].position)), from, half,
                       finish[half]);
  }
}

// An fp32 output has no residuals.
FOVEATE_DEVICE void store_slice_residuals(const Strided<char>&, const Both<Row>&,
                                          const Slice<kVariant.value_dim>&, const Both<Finish>&) {}
FOVEATE_DEVICE float dot_with_lost(const ptx::Words&, const ptx::Words&, const Input&, const Row&,
                                   int) {
  return 0;
}

}  // namespace foveate::portable

// A warp's 16 keys in KeySums.
#pragma once

#include "kernels/fragment/rows.cuh"
#include "kernels/hopper/config.hpp"
#include "kernels/hopper/params.hpp"
#include "kernels/ptx/sums.cuh"

namespace foveate::hopper {

template <int kDim, bool kHalved>
class KeySlab {
  static constexpr int kWidth = tile_width(kDim, kHalved);

 public:
  using Sums = kernels::Fragment<KeySums::floats(kWidth)>;

  FOVEATE_DEVICE KeySlab(const KeySums& sums, const kernels::Both<kernels::Row>& rows)
      : sums_(sums), rows_(rows) {}

  FOVEATE_DEVICE void clear() const {
    each_run(0, 0, [](float* run, int) { ptx::store_global(run, {}); });
  }

  // To the only copy, which is cleared.
  FOVEATE_DEVICE void add(const Sums& part) const {
    each_run(0, 0, [&](float* run, int first) {
      const kernels::Four x = four_of(part, first);
      if constexpr (ptx::kAddsFour) {
        ptx::add_four(run, x.of);
      } else {
        FOVEATE_UNROLL
        for (int i = 0; i < 4; ++i) ptx::add_one(run + i, x.of[i]);
      }
    });
  }

  FOVEATE_DEVICE void write(const Sums& part, int copy, int first_column) const {
    each_run(copy, first_column, [&](float* run, int first) {
      ptx::store_global(run, ptx::words_of(four_of(part, first).of));
    });
  }

  // Adds up the copies in their order, and writes the result over them. The sums that lie in the
  // result's rows all belong to the first half.
  template <Element kElement>
  FOVEATE_DEVICE void round() const {
    round_columns<kElement, lesser(kDim, kWidth)>(0);
    if constexpr (kDim > kWidth) round_columns<kElement, kDim - kWidth>(kWidth);
  }

 private:
  template <Element kElement, int kCount>
  FOVEATE_DEVICE void round_columns(int first_column) const {
    Sums total;
    total.clear();
    FOVEATE_NO_UNROLL
    for (int copy = 0; copy < sums_.copies; ++copy) {
      each_run(copy, first_column, [&](const float* run, int first) {
        float x[4];
        ptx::copy_floats(x, ptx::load_global(run));
        FOVEATE_UNROLL
        for (int i = 0; i < 4; ++i) total.value[first + step(i)] += x[i];
      });
    }
    __syncwarp();
    kernels::store_rows<kElement, kCount>(sums_.result, rows_, total, scaling(rows_, 1),
                                          first_column);
  }

  // How far a thread's i-th value of a run is from its first, in a fragment.
  FOVEATE_DEVICE static constexpr int step(int i) { return i / 2 * 4 + i % 2; }

  // The products are in registers of their own. A store straight from the accumulators would want
  // them in another order than wgmma does, and spill.
  FOVEATE_DEVICE kernels::Four four_of(const Sums& part, int first) const {
    const float* x = &part.value[first];
    const float by = sums_.factor;
    return {{x[step(0)] * by, x[step(1)] * by, x[step(2)] * by, x[step(3)] * by}};
  }

  // Calls visit(run, first) with the thread's four floats of each run of its used rows, and the
  // first of them in a fragment.
  template <class Visit>
  FOVEATE_DEVICE void each_run(int copy, int first_column, Visit visit) const {
    constexpr int kFloats = KeySums::floats(kDim);
    constexpr int kInResult = KeySums::floats_in_result(kDim);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!rows_[half].used) continue;
      const kernels::Position at = rows_[half].position;
      const int mine = 2 * kernels::thread_column();
      float* late = sums_.rest.at(at) + copy * kFloats + mine;
      float* early =
          copy == 0 ? reinterpret_cast<float*>(sums_.result.at(at)) + mine : late - kInResult;
      FOVEATE_UNROLL
      for (int own = 0; own < KeySums::floats(kWidth); own += KeySums::kRun) {
        const int column = first_column + own;
        if (column >= kFloats) continue;
        visit(column < kInResult ? early + column : late + (column - kInResult),
              own / 2 + 2 * half);
      }
    }
  }

  const KeySums& sums_;
  const kernels::Both<kernels::Row>& rows_;
};

}  // namespace foveate::hopper

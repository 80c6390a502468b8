// Adds a block's part of dK and dV to the sums of its keys. The products have keys for rows, and
// take dS from the first exchange and the weights from the second.
#pragma once

#include "kernels/ptx/atomics.cuh"
#include "kernels/sparse/gather.cuh"

namespace foveate::sparse {

// The warps share out the block's stripes of keys, and then their steps of 16 columns.
constexpr int kKeyWarps = greater(kColumns / kStripeRows, wave::kWarps);
constexpr int kStepWarps = kWarps / kKeyWarps;
static_assert(kKeyWarps * kStepWarps == kWarps);

FOVEATE_DEVICE int first_key() { return warp_index() % kKeyWarps * kStripeRows % kColumns; }

// What each of a warp's keys takes from each head.
class KeyFactors {
 public:
  FOVEATE_DEVICE explicit KeyFactors(const Fragment<kRows>& factors) : factors_(factors) {
    if constexpr (wave::kFlushesFloat16 && kElement == Element::kFloat16) {
      // Most would be subnormal, so a power of two lifts each key's largest to the top of the
      // range.
      float most[2] = {0x1p-40F, 0x1p-40F};
      factors_.each(
          [&](float& x, Cell cell) { most[cell.half()] = fmaxf(most[cell.half()], fabsf(x)); });
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        unit_[half] =
            0x1p-14F * ptx::power_of_two_below(fminf(kernels::quad_max(most[half]), 0x1p14F));
      }
      factors_.each([&](float& x, Cell cell) { x /= unit_[cell.half()]; });
    }
    if constexpr (kElement != Element::kFloat32) rounded_.assign(factors_);
  }

  // The weighted sums of the heads' rows, in columns [16 * step, 16 * step + 16).
  template <int kDim>
  FOVEATE_DEVICE Fragment<16> sums_of(Tile<kRows, kDim> held, int step) const {
    Fragment<16> sums;
    sums.clear();
    if constexpr (kElement == Element::kFloat32) {
      FOVEATE_NO_UNROLL
      for (int member = 0; member < 4; ++member) {  // of the quad, whose factors all now use
        FOVEATE_UNROLL
        for (int i = 0; i < kRows / 4; ++i) {
          const auto factor = kernels::both([&](int half) {
            return ptx::from_lane(factors_.value[i / 2 * 4 + 2 * half + i % 2],
                                  ptx::lane() / 4 * 4 + member);
          });
          sums.each([&](float& x, Cell cell) {
            const u32 at =
                held.offset(2 * member + i % 2, 4 * (kernels::thread_column() + cell.index % 2),
                            i / 2, 64 * step + cell.index / 4 * 32);
            x = fmaf(factor[cell.half()], shared_at<float>(at), x);
          });
        }
      }
    } else {
      FOVEATE_UNROLL
      for (int i = 0; i < kRows / 16; ++i) {
        const u32* words = &rounded_.value[4 * i];
        wave::multiply<kElement>(sums.value, {{words[0], words[1], words[2], words[3]}},
                                 wave::load_right(held.operand(16 * i, step)));
      }
    }
    sums.each([&](float& x, Cell cell) { x *= unit_[cell.half()]; });
    return sums;
  }

 private:
  Fragment<kRows> factors_;
  kernels::Packed<kElement, kRows> rounded_;
  float unit_[2] = {1, 1};
};

// Where a thread's terms go in one row of dK or dV.
class FloatSums {
 public:
  FOVEATE_DEVICE FloatSums(const KeySums& sums, i64 first, i64 /*bound*/, bool wanted)
      : first_(wanted ? static_cast<float*>(sums.data) + first : nullptr) {}

  FOVEATE_DEVICE void add(int step, const float (&terms)[4]) const {
    if (first_ == nullptr) return;
    if constexpr (ptx::kAddsFour) {
      ptx::add_four(first_ + 16 * step, terms);
    } else {
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) ptx::add_one(first_ + 16 * step + i, terms[i]);
    }
  }
  FOVEATE_DEVICE void end() const {}

 private:
  float* first_;
};

class FixedPointSums {
 public:
  FOVEATE_DEVICE FixedPointSums(const KeySums& sums, i64 first, i64 bound, bool wanted)
      : sums_(sums),
        first_(wanted ? static_cast<i64*>(sums.data) + first : nullptr),
        shared_bound_(wanted ? sums.bounds + bound : nullptr),
        bound_(wanted && !sums.measuring ? *shared_bound_ : 0) {}

  FOVEATE_DEVICE void add(int step, const float (&terms)[4]) {
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (sums_.measuring) {
        bound_ = greater(bound_, __float_as_uint(terms[i]) & 0x7fffffffU);
      } else if (first_ != nullptr && !KeySums::is_spoiled(bound_)) {
        const float units = times_power_of_two(terms[i], sums_.shift_for(bound_));
        ptx::Atomics::add(first_ + 16 * step + i, static_cast<i64>(units));
      }
    }
  }

  // For a whole warp.
  FOVEATE_DEVICE void end() const {
    if (!sums_.measuring) return;
    u32 most = greater(bound_, ptx::exchange(bound_, 1));
    most = greater(most, ptx::exchange(most, 2));
    if (first_ != nullptr && kernels::thread_column() == 0) ptx::raise_to(shared_bound_, most);
  }

 private:
  const KeySums& sums_;
  i64* first_;
  u32* shared_bound_;
  u32 bound_;
};

// Of the keys' sums.
FOVEATE_DEVICE i64 row_of(const rules::SparseOperands& operands, rules::CacheSlot slot,
                          int kv_head) {
  return (i64{slot.entry} * operands.rows_k() + slot.row) * operands.kv_heads + kv_head;
}

// `x` is a thread's values of columns [16 * step, 16 * step + 16).
template <class BothSums>
FOVEATE_DEVICE void add_terms(BothSums& rows, int step, const float* x) {
  rows.of[0].add(step, {x[0], x[1], x[4], x[5]});
  rows.of[1].add(step, {x[2], x[3], x[6], x[7]});
}

// `kMatrix` is 0 for dK and 1 for dV. `terms_of(step)` gives 16 columns for the warp's keys.
template <int kMatrix, int kDim, class TermsOf>
FOVEATE_DEVICE void scatter(const Params& params, const HeadTile& tile, const Block& block,
                            TermsOf terms_of) {
  const KeySums& sums = params.sums;
  auto rows = kernels::both([&](int half) {
    const rules::CacheSlot slot = block.slot(first_key() + kernels::thread_row(half));
    const bool repeated = warp_index() % kKeyWarps * kStripeRows >= kColumns;
    const i64 row = row_of(params.operands, slot, tile.kv_head);
    return Either<kConfig.fixed_point, FixedPointSums, FloatSums>(
        sums, row * sums.pitch + kMatrix * sums.first_of_dv + 2 * kernels::thread_column(),
        2 * row + kMatrix, slot.row != rules::kNoKey && !repeated);
  });
  FOVEATE_NO_UNROLL
  for (int step = warp_index() / kKeyWarps; step < padded(kDim) / 16; step += kStepWarps) {
    const Fragment<16> terms = terms_of(step);
    add_terms(rows, step, terms.value);
  }
  rows[0].end();
  rows[1].end();
}

}  // namespace foveate::sparse

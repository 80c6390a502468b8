// Forward mode. With dS the logits' tangent and R = P * dS, the LSE's tangent is a row's sum of R,
// and the output's is P dV + R V, less that sum times the output.
#pragma once

#include "kernels/fragment/carry.cuh"
#include "kernels/fragment/logits.cuh"
#include "kernels/fragment/lse_delta.cuh"
#include "rules/residual.hpp"

namespace foveate::kernels {

// For a thread's two rows.
template <Variant kVariant>
class Tangent {
 public:
  // Those terms cancel what a row's dS have in common, and an fp32 result would show their
  // rounding. So there a first sweep over the keys only weighs, and is followed by `centre`.
  static constexpr bool kCentres = kVariant.element == Element::kFloat32;

  FOVEATE_DEVICE Tangent(const TangentOperands& operands, const schedule::WorkItem& item,
                         const Both<Row>& rows)
      : operands_(operands), item_(item), rows_(rows) {
    shifts_.read<false>(operands.normalizers, {}, rows);
  }

  // Takes a block's dot products and their tangents. Leaves P and R after dropout, not yet scaled
  // for it. `apply_rules(on_derivative)` turns `weights` into logits.
  template <int kColumns, class ApplyRules>
  FOVEATE_DEVICE void weigh(Fragment<kColumns>& weights, Fragment<kColumns>& ds,
                            const Logits<kVariant, Side::kQuery>& logits, int column, float scale,
                            ApplyRules apply_rules) {
    apply_rules([&](Cell cell, float derivative) { ds.value[cell.index] *= derivative; });
    ds.each([&](float& x, Cell) { x *= scale; });
    if (kVariant.bias != Access::kNone && operands_.dbias.given()) add_bias(weights, ds, column);
    if (kCentres) ds.each([&](float& x, Cell cell) { x -= centres_[cell.half()]; });
    recompute_weights(weights, logits.units(), ptx::any_lane(shifts_.large()), shifts_);
    const auto survivors = logits.template survivors<kColumns>(column);
    FOVEATE_UNROLL
    for (int i = 0; i < kColumns / 2; i += 2) {
      // Summed as the product will see them, so that what the values have in common cancels.
      const ptx::Pair r =
          rounded({ds.value[i] * weights.value[i], ds.value[i + 1] * weights.value[i + 1]});
      sums_[Cell{i}.half()] += r.low + r.high;
      ds.value[i] = survivors.keep(Cell{i}, r.low);
      ds.value[i + 1] = survivors.keep(Cell{i + 1}, r.high);
    }
    weights.each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
  }

  // From now on, the LSE's tangent is taken from each dS.
  FOVEATE_DEVICE void centre() {
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      centres_[half] = total(half);
      sums_[half] = 0;
    }
  }

  // Turns the sums of some columns into the output's tangent, and says how to store that.
  template <int kColumns>
  FOVEATE_DEVICE Both<Finish> finish(Fragment<kColumns>& sums, int first_column,
                                     float survivor_scale) const {
    const Both<float> totals = both([&](int half) { return total(half); });
    const auto outputs = both([&](int half) { return Output(operands_, rows_[half]); });
    sums.each([&](float& x, Cell cell) {
      const int column = first_column + thread_column() + cell.column();
      x = x * survivor_scale -
          totals[cell.half()] * outputs[cell.half()].at(lesser(column, kVariant.value_dim - 1));
    });
    return both([&](int half) {
      const Row& row = rows_[half];
      const bool has_keys = Normalizer(operands_.normalizers, row.position, row.used).has_keys();
      if (row.owned && first_column + thread_column() == 0 && operands_.dlse.data != nullptr) {
        const float dlse = kCentres ? centres_[half] + totals[half] : totals[half];
        *operands_.dlse.at(row.position) = Finish(row, 1, has_keys).scaled(dlse);
      }
      return Finish(row, 1, has_keys);
    });
  }

 private:
  static constexpr Element kElement = kVariant.element;

  FOVEATE_DEVICE static ptx::Pair rounded(ptx::Pair x) {
    if constexpr (kElement == Element::kFloat32) {
      return x;
    } else {
      return ptx::unpack<kElement>(ptx::pack<kElement>(x.low, x.high));
    }
  }

  template <int kColumns>
  FOVEATE_DEVICE void add_bias(const Fragment<kColumns>& logits, Fragment<kColumns>& ds,
                               int first) const {
    ds.each([&](float& x, Cell cell) {
      const Row& row = rows_[cell.half()];
      if (!row.used || logits.value[cell.index] == -ptx::infinity()) return;
      const int key = first + thread_column() + cell.column();
      const int sequence = item_.sequence.index;
      if constexpr (kVariant.bias_fp32 || kElement == Element::kFloat32) {
        x += *operands_.dbias.at<float>(sequence, row.position.head, row.token, key);
      } else {
        const u16 bits = *operands_.dbias.at<u16>(sequence, row.position.head, row.token, key);
        x += ptx::unpack<kElement>(bits).low;
      }
    });
  }

  // The LSE's tangent, less the row's centre.
  FOVEATE_DEVICE float total(int half) const {
    const Row& row = rows_[half];
    const float of_keys = quad_sum(sums_[half]);
    if (!row.used || !operands_.sinks.given()) return of_keys;
    const Normalizer found(operands_.normalizers, row.position, true);
    const int head = row.position.head;
    const float dsink = operands_.dsinks.given() ? *operands_.dsinks.at<float>(0, head) : 0;
    return of_keys + found.weight_of(*operands_.sinks.at<float>(0, head), operands_.normalizers) *
                         (dsink - centres_[half]);
  }

  // A row of the output. Something stands in for whatever is missing, so that the loads need no
  // branches and go out together.
  class Output {
   public:
    FOVEATE_DEVICE Output(const TangentOperands& operands, const Row& row)
        : restores_(operands.residuals.data != nullptr),
          out_(operands.out.at(place_of(row))),
          residuals_(restores_ ? operands.residuals.at(place_of(row))
                               : reinterpret_cast<const char*>(out_)) {}

    FOVEATE_DEVICE float at(int column) const {
      if constexpr (kElement == Element::kFloat32) {
        return reinterpret_cast<const float*>(out_)[column];
      } else {
        const auto residual = static_cast<signed char>(residuals_[column]);
        return __uint_as_float(
            rules::restored(__float_as_uint(ptx::unpack<kElement>(out_[column]).low),
                            restores_ ? residual : 0, kElement == Element::kFloat16));
      }
    }

   private:
    FOVEATE_DEVICE static Position place_of(const Row& row) {
      return row.used ? row.position : Position{};
    }

    bool restores_;
    const u16* out_;
    const char* residuals_;
  };

  const TangentOperands& operands_;
  const schedule::WorkItem& item_;
  Both<Row> rows_;
  RowLseDelta shifts_{};
  float centres_[2] = {};
  float sums_[2] = {};  // the thread's share
};

// Cuts a row's blocks of kKeys into runs, which are half as long as forward's: a key adds two
// products.
template <Element kElement, int kKeys>
class TangentRuns {
 public:
  template <int kColumns>
  FOVEATE_DEVICE void end_block(Fragment<kColumns>& sums, Carry<kColumns>& carry) {
    if ((blocks_ + 1) % kBlocksARun == 0) {
      join(sums, carry);
      carry.keep(sums, Settled{});
      sums.clear();
    }
    ++blocks_;
  }

  template <int kColumns>
  FOVEATE_DEVICE void join(Fragment<kColumns>& sums, const Carry<kColumns>& carry) const {
    if (blocks_ >= kBlocksARun) carry.add_to(sums, Settled{}, Units(1));
  }

 private:
  static constexpr u32 kBlocksARun = keys_a_run(kElement) / (2 * kKeys);

  // A softmax whose weights are final.
  struct Settled {
    FOVEATE_DEVICE static float top(int) { return 0; }
    FOVEATE_DEVICE static float shrink_since(int, float, Units) { return 1; }
  };

  u32 blocks_ = 0;
};

}  // namespace foveate::kernels

// A warp's share of a block's logits, and of the weights that later passes make of them.
#pragma once

#include "kernels/sparse/gather.cuh"

namespace foveate::sparse {

struct Products {
  Share dots;
  Share dp;  // in backward
};

// For all the threads that have a share.
FOVEATE_DEVICE Products products_of(const Block& block) {
  if constexpr (kConfig.pass != Pass::kBackward) {
    return {Block::dots(Tile(kQ), block.keys()), {}};
  } else if constexpr (!kConfig.wgmma) {
    return {Block::dots(Tile(kQ), block.keys()), Block::dots(Tile(kDout), block.values())};
  } else {
    // A narrow wgmma spends its time in reading the held matrix. So each of the two slices reads
    // only one, for all the keys, and they swap halves.
    const bool first = ptx::warp() < kShape.warps;
    const Fragment<kColumns> whole = first
                                         ? dots_of<kColumns>(Tile(kQ), 0, block.keys(), 0)[0]
                                         : dots_of<kColumns>(Tile(kDout), 0, block.values(), 0)[0];
    Share kept{};
    Share given{};
    kept.each([&](float& x, Cell cell) {
      const float low = whole.value[cell.index];
      const float high = whole.value[(Share::kSize + cell.index) % whole.kSize];
      x = first ? low : high;
      given.value[cell.index] = first ? high : low;
    });
    Exchange<0>::write(given, kShareColumns - share_column());
    __syncthreads();
    const Share got = Exchange<0>::read_share();
    return first ? Products{kept, got} : Products{got, kept};
  }
}

// Logits are in natural units, and rounded alike in every pass. `note(cell, derivative)` hears of
// the softcap's.
template <class Note = Ignore>
FOVEATE_DEVICE Share logits_of(const Params& params, const Block& block, Share logits, float scale,
                               Note note = {}) {
  logits.each([&](float& x, Cell cell) {
    x = ptx::rounded_product(x, scale);
    if constexpr (kConfig.softcap) {
      const rules::Dual<float> capped = params.operands.capped<kernels::DeviceMath>(x);
      x = capped.value;
      note(cell, capped.derivative);
    }
    if (block.hides(cell)) x = -ptx::infinity();
  });
  return logits;
}

// The softmax of a thread's two rows, for the passes after forward. They find it afresh, so that it
// suits their own logits bit for bit, whichever kernel forward took.
class RowSoftmax {
 public:
  // Goes over the whole list, for all the threads. `note(block, products)` hears of each share.
  template <class Note = Ignore>
  FOVEATE_DEVICE RowSoftmax(const Params& params, const HeadTile& tile, Range slots, float scale,
                            Note note = {})
      : params_(params), scale_(scale) {
    float sums[2] = {};
    float dp_sums[2] = {};
    const auto move_top = [&](int half, float top) {
      const float shrink = kernels::natural_exp(tops_[half] - top);
      sums[half] *= shrink;
      dp_sums[half] *= shrink;
      tops_[half] = top;
    };
    tile.each_block(slots, [&](const Block& block) {
      if (!has_share()) return;
      const Products products = products_of(block);
      note(block, products);
      Share logits = logits_of(params, block, products.dots, scale);
      float tops[2] = {tops_[0], tops_[1]};
      logits.each([&](float& x, Cell cell) { tops[cell.half()] = fmaxf(tops[cell.half()], x); });
      move_top(0, tops[0]);
      move_top(1, tops[1]);
      logits.each([&](float& x, Cell cell) {
        const float weight = kernels::natural_exp(x - tops_[cell.half()]);
        sums[cell.half()] += weight;
        dp_sums[cell.half()] = fmaf(weight, products.dp.value[cell.index], dp_sums[cell.half()]);
      });
    });

    const Both<Row> rows = tile.rows();
    const rules::BroadcastView& given = params.operands.sinks;
    const Both<float> sinks = kernels::both([&](int half) {
      return given.given() && rows[half].used ? *given.at<float>(0, rows[half].position.head)
                                              : -ptx::infinity();
    });
    const Both<float> tops =
        Exchange<0>::joined(tops_, [](float a, float b) { return fmaxf(a, b); });
    move_top(0, fmaxf(tops[0], sinks[0]));
    move_top(1, fmaxf(tops[1], sinks[1]));
    const Both<float> of_keys = Exchange<0>::totals(sums);
    const Both<float> of_dp = Exchange<0>::totals(dp_sums);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float of_sink = kernels::natural_exp(sinks[half] - tops_[half]);
      const float sum = of_keys[half] + of_sink;
      inverses_[half] = rows[half].used && sum != 0 ? 1 / sum : 0;
      sink_weights_[half] = of_sink * inverses_[half];
      mean_dp_[half] = of_dp[half] * inverses_[half];
    }
  }

  template <class Note = Ignore>
  FOVEATE_DEVICE Share weights_of(const Block& block, const Share& dots, Note note = {}) const {
    Share weights = logits_of(params_, block, dots, scale_, note);
    weights.each([&](float& x, Cell cell) {
      x = kernels::natural_exp(x - tops_[cell.half()]) * inverses_[cell.half()];
    });
    return weights;
  }

  // Whether the row is there, and has a key or a sink.
  FOVEATE_DEVICE bool has_weight(int half) const { return inverses_[half] != 0; }
  FOVEATE_DEVICE float sink_weight(int half) const { return sink_weights_[half]; }
  // In backward, dO . O. Found so, it cancels dP where one key has all of a row's weight, and no
  // rounding of the output touches it.
  FOVEATE_DEVICE float mean_dp(int half) const { return mean_dp_[half]; }

 private:
  const Params& params_;
  float scale_;
  float tops_[2] = {rules::kLowestFloat32, rules::kLowestFloat32};
  float inverses_[2];
  float sink_weights_[2];
  float mean_dp_[2];
};

}  // namespace foveate::sparse

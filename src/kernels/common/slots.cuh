// What an attention kernel does about keys that are a dynamic mask's slots: see
// rules/lifetimes.hpp.
#pragma once

#include "kernels/common/rows.cuh"
#include "kernels/common/variant.hpp"

namespace foveate::kernels {

// For a whole warp: cuts an item's columns down to those that its tile may see. A tile of unused
// slots is left without rows, so that it is neither read nor written.
template <schedule::TileShape kShape>
FOVEATE_DEVICE void narrow(const rules::Lifetimes& lifetimes, schedule::WorkItem& item) {
  constexpr bool kKeys = kShape.side == Side::kKey;
  Range seen{0, 0};
  if (!item.columns.empty()) {
    const int end = lesser(item.row + kShape.rows, item.sequence.extent(kShape.side).length);
    seen = lifetimes.partners(item.sequence, item.head, kShape.side, {item.row, end});
  }
  seen = seen.empty() ? Range{0, 0} : Range{seen.begin / kShape.columns * kShape.columns, seen.end};
  __syncwarp();
  if (ptx::lane() == 0) {
    item.columns = seen;
    item.blocks = greater(ceil_div(seen.size(), kShape.columns), 1);
    if (kKeys && seen.empty()) item.sequence.k.span = item.sequence.k.length = 0;
  }
  __syncwarp();
}

// A part of Logits, for a thread's two rows of kSide. apply() makes each `x` into x * factor plus
// its slot's score. On the side of the queries it also hides what lies outside the slot's life.
template <Access kAccess, Side kSide>
class Slots {};

template <Access kAccess>
  requires(kAccess != Access::kNone)
class Slots<kAccess, Side::kKey> {
 public:
  FOVEATE_DEVICE void begin() { scores_[0] = scores_[1] = gradients_[0] = gradients_[1] = 0; }

  FOVEATE_DEVICE void enter(const rules::Lifetimes& lifetimes, const rules::Sequence& sequence,
                            Both<int> heads, const int (&slots)[2], Range (&seen)[2]) {
    const rules::SlotBlock& block =
        lifetimes.block(sequence, heads[0] / lifetimes.group_size, slots[0]);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      scores_[half] = block.scores[slots[half] % rules::SlotBlock::kSize];
      seen[half] = seen[half].meet(block.lives[slots[half] % rules::SlotBlock::kSize]);
    }
  }

  template <int kColumns, class Block>
  FOVEATE_DEVICE void apply(Fragment<kColumns>& dots, const Block&, float factor,
                            const int (&)[2]) const {
    dots.each([&](float& x, Cell cell) { x = fmaf(x, factor, scores_[cell.half()]); });
  }

  template <int kColumns>
  FOVEATE_DEVICE void add(Fragment<kColumns>& slopes) {
    slopes.each([&](float& x, Cell cell) { gradients_[cell.half()] += x; });
  }

  FOVEATE_DEVICE void store(const rules::Lifetimes& lifetimes, const rules::Sequence& sequence,
                            const Both<Row>& rows) const {
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(gradients_[half]);
      const Row& row = rows[half];
      if (!lifetimes.for_scores || !row.used || thread_column() != 0) continue;
      lifetimes.block(sequence, row.position.head, row.token)
          .gradients[row.token % rules::SlotBlock::kSize] = sum;
    }
  }

 private:
  float scores_[2];
  float gradients_[2];
};

// `scores` and `lives` are those of the fragment's columns; the latter are read only if `masked`.
template <int kColumns>
FOVEATE_DEVICE void apply_slots(Fragment<kColumns>& dots, float factor, const int (&queries)[2],
                                const float* scores, const Range* lives, bool masked) {
  struct alignas(16) TwoLives {
    Range of[2];
  };
  // A thread's two neighbouring columns are read by one instruction.
  const auto* score_pairs = reinterpret_cast<const ptx::Pair*>(scores + thread_column());
  dots.each([&](float& x, Cell cell) {
    const ptx::Pair pair = score_pairs[cell.column() / 2];
    x = fmaf(x, factor, cell.index % 2 == 0 ? pair.low : pair.high);
  });
  if (!masked) return;
  const auto* life_pairs = reinterpret_cast<const TwoLives*>(lives + thread_column());
  dots.each([&](float& x, Cell cell) {
    const TwoLives pair = life_pairs[cell.column() / 2];
    x = pair.of[cell.index % 2].holds(queries[cell.half()]) ? x : -ptx::infinity();
  });
}

template <>
class Slots<Access::kStaged, Side::kQuery> {
 public:
  FOVEATE_DEVICE void begin() {}
  FOVEATE_DEVICE void enter(const rules::Lifetimes&, const rules::Sequence&, Both<int>,
                            const int (&)[2], Range (&)[2]) {}

  template <int kColumns, class Block>
  FOVEATE_DEVICE void apply(Fragment<kColumns>& dots, const Block& block, float factor,
                            const int (&queries)[2]) const {
    apply_slots(dots, factor, queries, block.slots().scores, block.slots().lives, block.masked);
  }
};

}  // namespace foveate::kernels

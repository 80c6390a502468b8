// Turns each row of a slab's scores into a list, a CTA for each. A radix selection finds the lowest
// order that is kept, and one more pass writes the entries in ascending order.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/ptx/atomics.cuh"
#include "kernels/sparse/queries.cuh"

namespace foveate::sparse {

using Team = kernels::CtaTeam<kSmallThreads>;

constexpr int kBins = 1 << kRadixBits;
constexpr int kBinsAThread = kBins / kSmallThreads;

// All the entries above `order` are kept, and the first `ties` that have it.
struct Cut {
  u32 order;
  int ties;
};

struct SelectShared {
  char of_team[kernels::kSmallKernelSharedBytes];
  Cut cut;
  u32 counts[kBins];
};
static_assert(sizeof(SelectShared) <= kSelectSharedBytes);

class Candidates {
 public:
  // With blocks, it overwrites each one's first two scores with the highest and that one's key.
  FOVEATE_DEVICE Candidates(const rules::SparseOperands& operands, float* scores, int keys)
      : ranking_(operands.ranking),
        bits_(reinterpret_cast<u32*>(scores)),
        block_(operands.lists.block),
        count_(ceil_div(keys, block_)) {
    if (block_ == 1) return;
    for (int entry = Team::rank(); entry < count_; entry += Team::size()) {
      const int first = entry * block_;
      int peak = first;
      u32 best = bits_[first];
      for (int key = first + 1; key < lesser(first + block_, keys); ++key) {
        if (rules::Ranking::order_of(bits_[key]) <= rules::Ranking::order_of(best)) continue;
        peak = key;
        best = bits_[key];
      }
      bits_[first] = best;
      bits_[first + 1] = peak;
    }
    Team::sync();
  }

  FOVEATE_DEVICE int count() const { return count_; }
  FOVEATE_DEVICE float score(int entry) const { return __uint_as_float(bits_[entry * block_]); }
  FOVEATE_DEVICE int peak(int entry) const {
    return block_ == 1 ? entry : static_cast<int>(bits_[entry * block_ + 1]);
  }
  FOVEATE_DEVICE u32 order(int entry) const {
    return ranking_.order_of(bits_[entry * block_], entry, count_);
  }

 private:
  rules::Ranking ranking_;
  u32* bits_;
  int block_;
  int count_;
};

// Requires more candidates than `keep`, which is at least 1. Each round settles the cut's next
// bits, and leaves as `ties` how many are still wanted of the candidates that share them.
FOVEATE_DEVICE Cut find_cut(const Candidates& candidates, int keep) {
  SelectShared& shared = ptx::dynamic_shared<SelectShared>();
  u32* own_counts = shared.counts + kBins - (Team::rank() + 1) * kBinsAThread;
  Cut cut{0, keep};
  FOVEATE_NO_UNROLL
  for (int open = 32; open > 0; open -= kRadixBits) {
    const int shift = greater(open - kRadixBits, 0);
    const u32 open_bits = ptx::low_bits(open);
    FOVEATE_UNROLL
    for (int i = 0; i < kBinsAThread; ++i) own_counts[i] = 0;
    Team::sync();
    constexpr int kBatch = 4;  // of loads that share one wait
    for (int first = Team::rank(); first < candidates.count(); first += kBatch * Team::size()) {
      u32 orders[kBatch];
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        orders[i] = candidates.order(lesser(first + i * Team::size(), candidates.count() - 1));
      }
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * Team::size() >= candidates.count() || (orders[i] & ~open_bits) != cut.order)
          continue;
        ptx::count_in_shared(&shared.counts[(orders[i] & open_bits) >> shift]);
      }
    }
    Team::sync();
    int own = 0;
    FOVEATE_UNROLL
    for (int i = 0; i < kBinsAThread; ++i) own += static_cast<int>(own_counts[i]);
    int wanted = cut.ties - Team::sums(own).before;
    for (int i = kBinsAThread - 1; i >= 0; --i) {
      const auto here = static_cast<int>(own_counts[i]);
      const auto bin = static_cast<u32>(own_counts + i - shared.counts);
      if (wanted > 0 && wanted <= here) shared.cut = {cut.order | bin << shift, wanted};
      wanted -= here;
    }
    Team::sync();
    cut = shared.cut;
  }
  return cut;
}

// Calls keep(place, entry) for each entry that the cut keeps.
template <class Keep>
FOVEATE_DEVICE void each_kept(const Candidates& candidates, Cut cut, Keep keep) {
  constexpr int kEach = 8;
  constexpr int kTie = 1 << 16;  // one sum counts both those above the cut and those on it
  int above = 0;
  int tied = 0;
  FOVEATE_NO_UNROLL
  for (int start = 0; start < candidates.count(); start += kEach * Team::size()) {
    const int first = start + kEach * Team::rank();
    int kinds[kEach];
    int own = 0;
    FOVEATE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const u32 order = candidates.order(lesser(first + i, candidates.count() - 1));
      const bool exists = first + i < candidates.count();
      own += kinds[i] = !exists || order < cut.order ? 0 : order == cut.order ? kTie : 1;
    }
    const schedule::Sums<int> sums = Team::sums(own);
    int before = sums.before;
    FOVEATE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int ties = tied + before / kTie;
      if (kinds[i] == 1 || (kinds[i] == kTie && ties < cut.ties)) {
        keep(above + before % kTie + lesser(ties, cut.ties), first + i);
      }
      before += kinds[i];
    }
    above += sums.total % kTie;
    tied += sums.total / kTie;
  }
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_select(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const int lists = operands.lists.count;
  const int keep = operands.lists.keep;
  share_among_ctas(i64{params.slab.count} * lists, [&](i64 index) {
    const PlacedQuery query(params, params.slab.first + index / lists);
    const auto list = static_cast<int>(index % lists);
    const auto write = [&](int place, int entry, int peak, float score) {
      operands.lists.at(query.batch, query.row, list).set(place, entry);
      if (operands.peaks.data != nullptr)
        operands.peaks.at(query.batch, query.row, list).set(place, peak);
      if (operands.scores.given())
        rules::float_at(operands.scores, query.batch, query.row, list, place) = score;
    };
    const Candidates candidates(operands, params.slab.scores + index * params.slab.pitch,
                                query.keys);
    const Cut cut = candidates.count() > keep ? find_cut(candidates, keep) : Cut{0, keep};
    each_kept(candidates, cut, [&](int place, int entry) {
      write(place, entry, candidates.peak(entry), candidates.score(entry));
    });
    for (int place = candidates.count() + Team::rank(); place < keep; place += Team::size()) {
      write(place, -1, -1, query.faulty != 0 ? ptx::not_a_number() : -ptx::infinity());
    }
  });
}

}  // namespace foveate::sparse

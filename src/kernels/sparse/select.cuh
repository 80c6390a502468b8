// Turns each row of a slab's scores into a list, a CTA for each. A radix selection finds the lowest
// order that is kept, and one more pass writes the entries in ascending order. Both go on in shared
// memory as soon as it has room for the entries that may still be kept.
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
  int sharing;  // how many have it
};

struct SelectShared {
  char of_team[kernels::kSmallKernelSharedBytes];
  Cut cut;
  u32 counts[kBins];
  ptx::Words orders[kShortlisted / 4];
  int entries[kShortlisted];
};
static_assert(sizeof(SelectShared) <= kSelectSharedBytes);

class Candidates {
 public:
  // With blocks, it overwrites each one's first two orders with the highest and that one's key.
  FOVEATE_DEVICE Candidates(const rules::SparseOperands& operands, u32* orders, int keys)
      : ranking_(operands.ranking),
        orders_(orders),
        block_(operands.lists.block),
        count_(ceil_div(keys, block_)) {
    if (block_ == 1) return;
    for (int entry = Team::rank(); entry < count_; entry += Team::size()) {
      const int first = entry * block_;
      int peak = first;
      u32 best = orders_[first];
      for (int key = first + 1; key < lesser(first + block_, keys); ++key) {
        if (orders_[key] <= best) continue;
        peak = key;
        best = orders_[key];
      }
      orders_[first] = best;
      orders_[first + 1] = peak;
    }
    Team::sync();
  }

  FOVEATE_DEVICE int count() const { return count_; }
  FOVEATE_DEVICE float score(int entry) const {
    return __uint_as_float(rules::Ranking::score_of(orders_[entry * block_]));
  }
  FOVEATE_DEVICE int peak(int entry) const {
    return block_ == 1 ? entry : static_cast<int>(orders_[entry * block_ + 1]);
  }
  // Of four entries from a multiple of four. Those past the last may have any.
  FOVEATE_DEVICE ptx::Words orders(int first) const {
    ptx::Words x;
    if (block_ == 1) {
      x = *reinterpret_cast<const ptx::Words*>(orders_ + first);
    } else {
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) x.word[i] = orders_[lesser(first + i, count_ - 1) * block_];
    }
    if (ranking_.always_first == 0 && ranking_.always_last == 0) return x;
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) x.word[i] = ranking_.forces(first + i, count_) ? ~0U : x.word[i];
    return x;
  }

 private:
  rules::Ranking ranking_;
  u32* orders_;
  int block_;
  int count_;
};

// Some of the candidates, in the same order.
class Shortlist {
 public:
  FOVEATE_DEVICE explicit Shortlist(int count) : count_(count) {}

  FOVEATE_DEVICE int count() const { return count_; }
  FOVEATE_DEVICE static ptx::Words orders(int first) { return shared().orders[first / 4]; }
  FOVEATE_DEVICE static int entry(int place) { return shared().entries[place]; }

  FOVEATE_DEVICE static void set(int place, int entry, u32 order) {
    shared().entries[place] = entry;
    shared().orders[place / 4].word[place % 4] = order;
  }

 private:
  FOVEATE_DEVICE static SelectShared& shared() { return ptx::dynamic_shared<SelectShared>(); }

  int count_;
};

// A thread's orders: kRuns of four entries, which start `step` apart. Their loads share one wait.
template <int kRuns>
class Batch {
 public:
  template <class List>
  FOVEATE_DEVICE Batch(const List& list, int first, int step)
      : first_(first), step_(step), end_(list.count()) {
    FOVEATE_UNROLL
    for (int i = 0; i < kRuns; ++i)
      runs_[i] = list.orders(lesser(first + i * step, (end_ - 1) & ~3));
  }

  // Calls visit(entry, order, whether the entry exists).
  template <class Visit>
  FOVEATE_DEVICE void each(Visit visit) const {
    FOVEATE_UNROLL
    for (int i = 0; i < 4 * kRuns; ++i) {
      const int entry = first_ + i / 4 * step_ + i % 4;
      visit(entry, runs_[i / 4].word[i % 4], entry < end_);
    }
  }

 private:
  ptx::Words runs_[kRuns];
  int first_;
  int step_;
  int end_;
};

constexpr int kRuns = 4;
constexpr int kEntriesAtOnce = 4 * kRuns * kSmallThreads;

// Settles the cut's next bits, of the lowest `open`, and leaves as `ties` how many are still wanted
// of the entries that share them. Requires that some are wanted, and no more than there are.
template <class List>
FOVEATE_DEVICE Cut narrowed(const List& list, Cut cut, int open) {
  SelectShared& shared = ptx::dynamic_shared<SelectShared>();
  u32* own_counts = shared.counts + kBins - (Team::rank() + 1) * kBinsAThread;
  const int shift = greater(open - kRadixBits, 0);
  const u32 open_bits = ptx::low_bits(open);
  FOVEATE_UNROLL
  for (int i = 0; i < kBinsAThread; ++i) own_counts[i] = 0;
  Team::sync();
  FOVEATE_NO_UNROLL
  for (int first = 4 * Team::rank(); first < list.count(); first += kEntriesAtOnce) {
    Batch<kRuns>(list, first, 4 * Team::size()).each([&](int, u32 order, bool exists) {
      if (exists && (order & ~open_bits) == cut.order)
        ptx::count_in_shared(&shared.counts[(order & open_bits) >> shift]);
    });
  }
  Team::sync();
  int own = 0;
  FOVEATE_UNROLL
  for (int i = 0; i < kBinsAThread; ++i) own += static_cast<int>(own_counts[i]);
  int wanted = cut.ties - Team::sums(own).before;
  for (int i = kBinsAThread - 1; i >= 0; --i) {
    const auto here = static_cast<int>(own_counts[i]);
    const auto bin = static_cast<u32>(own_counts + i - shared.counts);
    if (wanted > 0 && wanted <= here) shared.cut = {cut.order | bin << shift, wanted, here};
    wanted -= here;
  }
  Team::sync();
  return shared.cut;
}

// Calls keep(place, entry, order) for each entry that the cut keeps.
template <class List, class Keep>
FOVEATE_DEVICE void each_kept(const List& list, Cut cut, Keep keep) {
  constexpr int kTie = 1 << 16;  // one sum counts both those above the cut and those on it
  const auto kind_of = [&](u32 order, bool exists) {
    return !exists || order < cut.order ? 0 : order == cut.order ? kTie : 1;
  };
  int above = 0;
  int tied = 0;
  FOVEATE_NO_UNROLL
  for (int start = 0; start < list.count(); start += kEntriesAtOnce) {
    const Batch<kRuns> batch(list, start + 4 * kRuns * Team::rank(), 4);
    int own = 0;
    batch.each([&](int, u32 order, bool exists) { own += kind_of(order, exists); });
    const schedule::Sums<int> sums = Team::sums(own);
    int before = sums.before;
    batch.each([&](int entry, u32 order, bool exists) {
      const int kind = kind_of(order, exists);
      if (kind == 0) return;
      const int ties = tied + before / kTie;
      if (kind == 1 || ties < cut.ties)
        keep(above + before % kTie + lesser(ties, cut.ties), entry, order);
      before += kind;
    });
    above += sums.total % kTie;
    tied += sums.total / kTie;
  }
}

// Calls write(place, entry) for the best `keep`, which is at least 1.
template <class Write>
FOVEATE_DEVICE void select(const Candidates& candidates, int keep, Write write) {
  Cut cut{0, keep, candidates.count()};
  const auto in_the_running = [&] { return keep - cut.ties + cut.sharing; };
  int open = candidates.count() > keep ? 32 : 0;
  FOVEATE_NO_UNROLL
  for (; open > 0 && in_the_running() > kShortlisted; open -= kRadixBits) {
    cut = narrowed(candidates, cut, open);
  }
  if (open <= 0) {
    each_kept(candidates, cut, [&](int place, int entry, u32) { write(place, entry); });
    return;
  }
  const Shortlist shortlist(in_the_running());
  each_kept(candidates, {cut.order, candidates.count(), 0}, Shortlist::set);
  FOVEATE_NO_UNROLL
  for (; open > 0; open -= kRadixBits) cut = narrowed(shortlist, cut, open);
  each_kept(shortlist, cut, [&](int place, int at, u32) { write(place, Shortlist::entry(at)); });
}

extern "C" __global__ void __launch_bounds__(kSmallThreads, 4)
    foveate_sparse_select(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const int lists = operands.lists.count;
  const int keep = operands.lists.keep;
  share_among_ctas(i64{params.slab.count} * lists, [&](i64 index) {
    const PlacedQuery query(params, params.slab.first + index / lists);
    const auto list = static_cast<int>(index % lists);
    const rules::KeyList entries = operands.lists.at(query.batch, query.row, list);
    const Candidates candidates(operands, params.slab.orders + index * params.slab.pitch,
                                query.keys);
    const auto describe = [&](int place, int peak, float score) {
      if (operands.peaks.data != nullptr)
        operands.peaks.at(query.batch, query.row, list).set(place, peak);
      if (operands.scores.given())
        rules::float_at(operands.scores, query.batch, query.row, list, place) = score;
    };
    select(candidates, keep, [&](int place, int entry) { entries.set(place, entry); });
    Team::sync();
    const bool described = operands.peaks.data != nullptr || operands.scores.given();
    const int kept = lesser(candidates.count(), keep);
    for (int place = Team::rank(); described && place < kept; place += Team::size()) {
      const auto entry = static_cast<int>(entries.entry(place));
      describe(place, candidates.peak(entry), candidates.score(entry));
    }
    for (int place = candidates.count() + Team::rank(); place < keep; place += Team::size()) {
      entries.set(place, -1);
      describe(place, -1, query.faulty != 0 ? ptx::not_a_number() : -ptx::infinity());
    }
  });
}

}  // namespace foveate::sparse

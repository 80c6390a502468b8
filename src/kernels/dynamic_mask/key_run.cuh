// What the kernels of a dynamic mask's selection share: a CTA's run of keys, and sorted lists.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/dynamic_mask/selection_params.hpp"

namespace foveate::kernels {

using rules::Rank;

// These kernels mostly wait for memory, so on an H100 more threads are worth a spill or two.
#if __CUDA_ARCH__ == 900
constexpr int kSelectingCtas = 16;
constexpr int kUnpackingCtas = 3;
#else
constexpr int kSelectingCtas = 1;
constexpr int kUnpackingCtas = 1;
#endif

// Ranks, best first.
struct RankList {
  Rank* ranks;
  int size;

  // A step of a binary search for how many are better than `rank`.
  FOVEATE_DEVICE int advance(int count, int step, Rank rank) const {
    const Rank probed = count + step <= size ? ranks[count + step - 1] : 0;
    return probed > rank ? count + step : count;
  }

  FOVEATE_DEVICE int first_step() const { return 1 << schedule::top_bit(greater(size, 1)); }

  FOVEATE_DEVICE int count_better(Rank rank) const {
    int count = 0;
    for (int step = first_step(); step > 0; step /= 2) count = advance(count, step, rank);
    return count;
  }
};

// A sequence's keys are cut into chunks of the spans' size. Those from `base` on arrive with the
// queries of a span; the earlier ones come before the first query.
class KeyRun {
 public:
  // Waits for the previous kernel.
  FOVEATE_DEVICE explicit KeyRun(const Selection& selection) : selection_(selection) {
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    const schedule::WorkItem item = find_item(selection.schedule);
    sequence = item.sequence;
    head = item.head;
    first = item.row;
    length = sequence.k.length;
    base = selection.key_intervals.causal ? greater(length - sequence.q.length, 0) : length;
  }

  FOVEATE_DEVICE int thread_key() const { return first + static_cast<int>(threadIdx.x); }
  FOVEATE_DEVICE Position position(int key) const {
    return {sequence.kv_batch, head, sequence.k.start + key};
  }

  FOVEATE_DEVICE int chunk_size() const { return selection_.key_intervals.span_size; }
  FOVEATE_DEVICE rules::Spans spans() const { return {chunk_size(), lesser(base, chunk_size())}; }

  // Where the piece that holds `key` would start, when keys are cut every `unit` from `base`.
  FOVEATE_DEVICE int cut_before(int key, int unit) const {
    return key - (key + unit - base % unit) % unit;
  }
  FOVEATE_DEVICE Range piece(int cut, int unit) const {
    return Range{cut, cut + unit}.meet({0, length});
  }
  // Calls visit(keys) for the run that is cut within the CTA's keys, and in the first CTA also for
  // the short one before it.
  template <class Visit>
  FOVEATE_DEVICE void each_run(Visit visit) const {
    const int own = first + base % kKeyRun;
    FOVEATE_NO_UNROLL
    for (int cut = first == 0 ? own - kKeyRun : own; cut <= own; cut += kKeyRun) {
      if (!piece(cut, kKeyRun).empty()) visit(piece(cut, kKeyRun));
    }
  }

  FOVEATE_DEVICE Range arrivals(int span) const {
    return piece(base + span * chunk_size(), chunk_size());
  }

  // The list of at most `most` ranks that belongs to the chunk at `cut`.
  FOVEATE_DEVICE RankList list(const PerKey<Rank>& array, int cut, int most) const {
    const Range chunk = piece(cut, chunk_size());
    return {by_key(array) + chunk.begin, lesser(chunk.size(), most)};
  }

  template <class T>
  FOVEATE_DEVICE T* by_key(const PerKey<T>& array) const {
    return plane(array) + sequence.k.start;
  }
  template <class T>
  FOVEATE_DEVICE T* by_packed_key(const PerKey<T>& array) const {
    return plane(array) + 2 * sequence.k.start;
  }

  // The sequence as the packed problem has it.
  FOVEATE_DEVICE rules::Sequence in_packed_keys() const {
    rules::Sequence packed = sequence;
    packed.k = {2 * sequence.k.start, 0,
                selection_.key_intervals.packed_keys(sequence.q.length, length)};
    return packed;
  }

  rules::Sequence sequence;  // without rows if the CTA has no work
  int head;
  int first;
  int length;
  int base;

 private:
  // These kernels are so short that the scheduler's divisions would show. Early keys go first, as
  // they may have the most copies.
  FOVEATE_DEVICE static schedule::WorkItem find_item(const schedule::Schedule& schedule) {
    if (schedule.batch.ragged()) {
      return schedule::Scheduler<WarpTeam, kKeyTile>(schedule, schedule.table, {blockIdx.x, 0}, {})
          .next();
    }
    const u32 heads = schedule.tiling.heads;
    const u32 sequences = schedule.batch.sequences;
    const u32 rest = blockIdx.x / heads;
    schedule::WorkItem item{};
    item.sequence = schedule.batch.whole(static_cast<int>(rest % sequences));
    item.head = static_cast<int>(blockIdx.x % heads);
    item.row = static_cast<int>(rest / sequences) * kKeyRun;
    return item;
  }

  template <class T>
  FOVEATE_DEVICE T* plane(const PerKey<T>& array) const {
    return array.data +
           (i64{sequence.kv_batch} * selection_.key_intervals.kv_heads + head) * array.rows;
  }

  const Selection& selection_;
};

// For a whole CTA: calls visit(index, value, before) for the first `count` values, where `before`
// counts the earlier ones that choose(index, value). It may leave out those where that is `enough`.
template <int kWarps, class T, class Choose, class Visit>
FOVEATE_DEVICE void count_through(const T* values, int count, int enough, int (&totals)[kWarps],
                                  Choose choose, Visit visit) {
  constexpr int kInFlight = 4;
  const int share = round_up(ceil_div(count, kWarps), 32 * kInFlight);
  const int warp = ptx::warp();
  const Range mine = Range{warp * share, (warp + 1) * share}.meet({0, count});
  // A warp's loads go out together, and `use` is called by all its lanes.
  const auto read_from = [&](int start, auto use) {
    T loaded[kInFlight];
    FOVEATE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = values[lesser(start + 32 * i + ptx::lane(), count - 1)];
    }
    FOVEATE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int index = start + 32 * i + ptx::lane();
      use(index, loaded[i], ptx::ballot(index < count && choose(index, loaded[i])));
    }
  };

  // Nothing comes after the last warp's share.
  int total = 0;
  FOVEATE_NO_UNROLL
  for (int start = mine.begin; start < mine.end && total < enough && warp < kWarps - 1;
       start += 32 * kInFlight) {
    read_from(start, [&](int, T, u32 chosen) { total += ptx::count_bits(chosen); });
  }
  if (ptx::lane() == 0) totals[warp] = total;
  __syncthreads();

  int before = 0;
  for (int other = 0; other < warp; ++other) before += totals[other];
  FOVEATE_NO_UNROLL
  for (int start = mine.begin; start < mine.end && before < enough; start += 32 * kInFlight) {
    read_from(start, [&](int index, T value, u32 chosen) {
      const u32 lower_lanes = chosen & ((1U << ptx::lane()) - 1);
      if (index < count) visit(index, value, before + ptx::count_bits(lower_lanes));
      before += ptx::count_bits(chosen);
    });
  }
  __syncthreads();
}

}  // namespace foveate::kernels

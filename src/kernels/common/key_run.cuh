// What the kernels of a dynamic mask's selection share: a block's run of keys, and sorted lists.
#pragma once

#include "kernels/common/selection_params.hpp"
#include "kernels/common/teams.cuh"

namespace foveate::kernels {

using rules::Rank;

// Ranks, best first.
struct RankList {
  Rank* ranks;
  int size;

  // `widest` is a power of two that is more than half of the size.
  FOVEATE_DEVICE int count_better(Rank rank, int widest) const {
    int count = 0;
    for (int step = widest; step > 0; step /= 2) {
      if (count + step <= size && ranks[count + step - 1] > rank) count += step;
    }
    return count;
  }

  FOVEATE_DEVICE int count_better(Rank rank) const {
    return count_better(rank, 1 << schedule::top_bit(greater(size, 1)));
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
    const schedule::Schedule& schedule = selection.schedule;
    const schedule::WorkItem item =
        schedule::Scheduler<WarpTeam, kKeyTile>(schedule, schedule.table, blockIdx.x, 0, {}).next();
    sequence = item.sequence;
    head = item.head;
    first = item.row;
    length = sequence.k.length;
    base = selection.lifetimes.causal ? greater(length - sequence.q.length, 0) : length;
  }

  FOVEATE_DEVICE int thread_key() const { return first + static_cast<int>(threadIdx.x); }
  FOVEATE_DEVICE Position position(int key) const {
    return {sequence.kv_batch, head, sequence.k.start + key};
  }

  FOVEATE_DEVICE int chunk_size() const { return selection_.lifetimes.span_size; }
  FOVEATE_DEVICE rules::Spans spans() const { return {chunk_size(), lesser(base, chunk_size())}; }

  // Where the piece that holds `key` would start, when keys are cut every `unit` from `base`.
  FOVEATE_DEVICE int cut_before(int key, int unit) const {
    return key - (key + unit - base % unit) % unit;
  }
  FOVEATE_DEVICE Range piece(int cut, int unit) const {
    return Range{cut, cut + unit}.meet({0, length});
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
  FOVEATE_DEVICE T* by_slot(const PerKey<T>& array) const {
    return plane(array) + 2 * sequence.k.start;
  }

  // The sequence as the packed problem has it.
  FOVEATE_DEVICE rules::Sequence in_slots() const {
    rules::Sequence packed = sequence;
    packed.k = {2 * sequence.k.start, 0, selection_.lifetimes.slots(sequence.q.length, length)};
    return packed;
  }

  rules::Sequence sequence;  // without rows if the block has no work
  int head;
  int first;
  int length;
  int base;

 private:
  template <class T>
  FOVEATE_DEVICE T* plane(const PerKey<T>& array) const {
    return array.data +
           (i64{sequence.kv_batch} * selection_.lifetimes.kv_heads + head) * array.rows;
  }

  const Selection& selection_;
};

// For a whole block: calls visit(index, chosen, before) for the indices below `count`, where
// `before` counts the chosen indices below that one. It may leave out those where that is `enough`.
template <int kWarps, class Choose, class Visit>
FOVEATE_DEVICE void count_through(int count, int enough, int (&totals)[kWarps], Choose choose,
                                  Visit visit) {
  const int share = round_up(ceil_div(count, kWarps), 32);
  const int warp = ptx::warp();
  const Range mine = Range{warp * share, (warp + 1) * share}.meet({0, count});
  int total = 0;
  for (int index = mine.begin + ptx::lane(); index < mine.end; index += 32) {
    total += choose(index) ? 1 : 0;
  }
  FOVEATE_UNROLL
  for (int step = 1; step < 32; step *= 2) total += ptx::exchange(total, step);
  if (ptx::lane() == 0) totals[warp] = total;
  __syncthreads();

  int before = 0;
  for (int other = 0; other < warp; ++other) before += totals[other];
  for (int start = mine.begin; start < mine.end && before < enough; start += 32) {
    const int index = start + ptx::lane();
    const bool chosen = index < mine.end && choose(index);
    const u32 lanes = ptx::ballot(chosen);
    const u32 lower_lanes = lanes & ((1U << ptx::lane()) - 1);
    if (index < mine.end) visit(index, chosen, before + ptx::count_bits(lower_lanes));
    before += ptx::count_bits(lanes);
  }
  __syncthreads();
}

}  // namespace foveate::kernels

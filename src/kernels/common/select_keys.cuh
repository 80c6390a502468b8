// Finds when each key of a dynamic mask expires, without a serial pass.
//
// Keys are sorted by rank within runs, and then within chunks. A scan over the chunks, in rounds of
// doubling distance, gives each span its incumbents. Merged with the span's own keys, they tell
// each run of queries which keys are in danger during it.
#pragma once

#include "kernels/common/key_run.cuh"

namespace foveate::kernels {

constexpr int kNever = kMaxRows;

// Bad offsets stay bad when doubled, and a bad length becomes -1.
FOVEATE_DEVICE void describe_slots(const SelectParams& params) {
  const rules::Batch& batch = params.selection.schedule.batch;
  const i64 threads = i64{gridDim.x} * kKeyRun;
  for (i64 i = i64{blockIdx.x} * kKeyRun + threadIdx.x; i <= batch.sequences; i += threads) {
    const int index = static_cast<int>(i);
    if (params.slot_offsets != nullptr) {
      params.slot_offsets[i] = 2 * clamped(batch.k.offsets[index], -1, batch.k.rows + 1);
    }
    if (params.slot_counts == nullptr || index == batch.sequences) continue;
    const rules::Sequence sequence = batch.in_order(index) ? batch.at(index) : batch.spoiled();
    const int slots = params.selection.lifetimes.slots(sequence.q.length, sequence.k.length);
    params.slot_counts[i] = sequence.faulty != 0 ? -1 : slots;
  }
}

FOVEATE_DEVICE void sort_runs(const SelectParams& params, const KeyRun& run) {
  const Selection& selection = params.selection;
  describe_slots(params);

  // Runs are cut from `base`, so those of this block's keys may reach into its neighbours'.
  Rank* nearby = ptx::dynamic_shared<Rank[3 * kKeyRun]>() + kKeyRun;
  const int key = run.thread_key();
  FOVEATE_UNROLL
  for (int side = -1; side <= 1; ++side) {
    const int other = key + side * kKeyRun;
    if (other < 0 || other >= run.length) continue;
    const u32 score = *reinterpret_cast<const u32*>(selection.scores.at(run.position(other)));
    const bool left_out =
        params.key_mask.given() && *params.key_mask.at<char>(run.sequence.index, 0, 0, other) == 0;
    nearby[other - run.first] = rules::rank_of(score, other, left_out);
  }
  __syncthreads();
  if (key >= run.length) return;

  const Rank rank = nearby[key - run.first];
  const Range own = run.piece(run.cut_before(key, kKeyRun), kKeyRun);
  int place = own.begin;
  for (int other = own.begin; other < own.end; ++other) {
    place += nearby[other - run.first] > rank ? 1 : 0;
  }
  run.by_key(params.to)[place] = rank;
  run.by_key(selection.expiries)[key] = kNever;
  run.by_key(selection.homes)[key] = -1;
}

FOVEATE_DEVICE void sort_chunks(const SelectParams& params, const KeyRun& run) {
  const int key = run.thread_key();
  if (key >= run.length) return;
  Rank* runs = run.by_key(params.from);
  const Rank rank = runs[key];
  const Range chunk = run.piece(run.cut_before(key, run.chunk_size()), run.chunk_size());
  int place = chunk.begin;
  for (int cut = run.cut_before(chunk.begin, kKeyRun); cut < chunk.end; cut += kKeyRun) {
    const Range other = run.piece(cut, kKeyRun);
    place += RankList{runs + other.begin, other.size()}.count_better(rank, kKeyRun);
  }
  run.by_key(params.to)[place] = rank;
}

FOVEATE_DEVICE void merge_chunks(const SelectParams& params, const KeyRun& run) {
  const int key = run.thread_key();
  if (key >= run.length) return;
  const int keep = params.selection.keep;
  const bool whole_spans = params.step == Step::kListContenders;
  const int own_cut = run.cut_before(key, run.chunk_size());
  const int index = key - greater(own_cut, 0);

  // The thread's place in its chunk names a rank in two merges: as the later list's and the
  // earlier.
  FOVEATE_UNROLL
  for (int as_earlier = 0; as_earlier < 2; ++as_earlier) {
    const int cut = own_cut + as_earlier * params.distance;
    if (cut >= run.length || (whole_spans && cut < run.base)) continue;
    const RankList earlier = run.list(params.earlier, cut - params.distance, keep);
    const RankList later = run.list(params.from, cut, whole_spans ? kMaxRows : keep);
    RankList merged = run.list(params.to, cut, keep);
    if (whole_spans) {
      const int slot = run.spans().first_slot((cut - run.base) / run.chunk_size());
      merged = {run.by_slot(params.to) + slot, earlier.size + later.size};
    }
    const RankList own = as_earlier != 0 ? earlier : later;
    if (index >= own.size) continue;
    const Rank rank = own.ranks[index];
    const int place = index + (as_earlier != 0 ? later : earlier).count_better(rank);
    if (place < merged.size) merged.ranks[place] = rank;
  }
}

// A key that may expire during a run of queries.
struct Endangered {
  int place;    // among the span's contenders
  int chances;  // it expires when this many of the run's keys have beaten it; 0: it isn't kept
};

struct Contest {
  Endangered incumbents[kKeyRun];  // the worst, from the last
  Endangered arrivals[kKeyRun];
  int totals[kKeyRun / 32];
};
static_assert(sizeof(Contest) <= kSelectionSharedBytes);

FOVEATE_DEVICE void expire(const SelectParams& params, const KeyRun& run) {
  const Range arrivals = run.piece(run.base + run.first, kKeyRun);
  if (arrivals.empty()) return;
  const int keep = params.selection.keep;
  const int span = run.first / run.chunk_size();
  const Rank* contenders = run.by_slot(params.from) + run.spans().first_slot(span);
  const int count = lesser(run.arrivals(span).begin, keep) + run.arrivals(span).size();

  Contest& contest = ptx::dynamic_shared<Contest>();
  contest.incumbents[threadIdx.x] = contest.arrivals[threadIdx.x] = {};
  count_through(
      count, keep, contest.totals,
      [&](int place) { return rules::position_of(contenders[place]) < arrivals.begin; },
      [&](int place, bool earlier, int beaten_by) {
        const int chances = keep - beaten_by;
        const int key = rules::position_of(contenders[place]);
        if (chances <= 0 || rules::hidden(contenders[place])) return;
        if (earlier && chances <= kKeyRun) contest.incumbents[chances - 1] = {place, chances};
        if (arrivals.holds(key)) contest.arrivals[key - arrivals.begin] = {place, chances};
      });

  Endangered mine[2] = {contest.incumbents[threadIdx.x], contest.arrivals[threadIdx.x]};
  int expiries[2] = {kNever, mine[1].chances == 0 ? 0 : kNever};
  for (int start = 0; start < kKeyRun; start += 32) {
    u32 rivals = ptx::ballot(contest.arrivals[start + ptx::lane()].chances > 0);
    for (; rivals != 0; rivals &= rivals - 1) {
      const int rival = start + ptx::lowest_bit(rivals);
      const int place = contest.arrivals[rival].place;
      FOVEATE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (place < mine[i].place && --mine[i].chances == 0) expiries[i] = arrivals.begin + rival;
      }
    }
  }

  // Only the run in which a key expires writes about it.
  int* results = run.by_key(params.selection.expiries);
  const int key = arrivals.begin + static_cast<int>(threadIdx.x);
  if (expiries[0] != kNever) results[rules::position_of(contenders[mine[0].place])] = expiries[0];
  if (expiries[1] != kNever && key < arrivals.end) results[key] = greater(expiries[1], key);
}

extern "C" __global__ void __launch_bounds__(kKeyRun)
    foveate_select_keys(const __grid_constant__ SelectParams params) {
  const KeyRun run(params.selection);
  if (params.step == Step::kSortRuns) return sort_runs(params, run);
  if (params.step == Step::kSortChunks) return sort_chunks(params, run);
  if (params.step == Step::kExpire) return expire(params, run);
  merge_chunks(params, run);
}

}  // namespace foveate::kernels

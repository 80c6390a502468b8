// A step's last launch. It joins the split results, and writes NaN for each request that has a
// missing page or isn't as the schedule lists it. Each CTA audits whatever it writes, so none waits
// for another's verdict. Where there is room, it starts under the end of the attention kernels.
// Expects `constexpr Element kElement`.
#pragma once

#include "kernels/fragment/combine_parts.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/small/step_jobs.cuh"

namespace foveate::kernels {

struct Round {
  static constexpr int kJobs = 32;

  Job jobs[kJobs];
};
static_assert(sizeof(Round) <= FinishStepParams::kSharedBytes);

// Writes a share of a sequence's rows.
FOVEATE_DEVICE void spoil(const FinishStepParams& params, rules::Sequence sequence, u32 cta,
                          u32 ctas) {
  const schedule::Tiling& tiling = params.of.recipe.tiles;
  const int rows = sequence.q.span * tiling.pack;
  sequence.spoil();
  FOVEATE_NO_UNROLL
  for (i64 place = i64{cta} * kSmallKernelThreads + threadIdx.x; place < i64{rows} * tiling.heads;
       place += i64{ctas} * kSmallKernelThreads) {
    const Row row({sequence, static_cast<int>(place / rows)}, Side::kQuery,
                  static_cast<int>(place % rows), tiling.pack);
    FOVEATE_NO_UNROLL
    for (int column = 0; column < params.value_dim; column += 4) {
      Combined{}.finish<kElement>(params.results, row, column, params.value_dim, Units(1));
    }
  }
}

// Marks the jobs whose request lacks a page.
FOVEATE_DEVICE void audit_pages(const FinishStepParams& params, Job* jobs, int count) {
  const StepParams& of = params.of;
  int audited = -1;
  bool good = true;
  FOVEATE_NO_UNROLL
  for (Job* job = jobs; job < jobs + count; ++job) {
    if (job->request < 0) continue;
    if (job->request != audited) {
      audited = job->request;
      good = has_its_pages(of.step, of.step.requests[audited], of.pages, of.recipe.tiles.band,
                           static_cast<int>(threadIdx.x), kSmallKernelThreads);
    }
    if (!good) job->bad = true;
  }
}

// For a warp: the 32 lanes' worth of a job that starts at `first_lane`.
FOVEATE_DEVICE void join(const FinishStepParams& params, const Job& job, int first_lane) {
  const SplitResults& own = job.of_tile ? params.tile_parts : params.decode_parts;
  const int tile_rows = params.of.recipe.tiles.rows;
  const Units units(params.unit);
  const u32 across = ceil_div(params.value_dim, 4);
  const int sharers = 1 << job.spread;
  const int sharer = ptx::lane() & (sharers - 1);
  const int place = job.places.begin + ((first_lane + ptx::lane()) >> job.spread);
  const int row = static_cast<int>(place / across);
  const int column = static_cast<int>(place % across * 4);
  const int group_row = job.group_row + row;
  const int group_first =
      job.first_group_part + group_row / tile_rows * job.group_parts - job.parts;
  const int parts = place < job.places.end ? job.parts + job.group_parts : 0;
  Combined combined = combine_parts(sharer, parts, sharers, units, [&](int part) {
    return part < job.parts
               ? Part(own, job.first_part + part, row, column)
               : Part(params.tile_parts, group_first + part, group_row % tile_rows, column);
  });
  FOVEATE_NO_UNROLL
  for (int step = 1; step < sharers; step *= 2) combined.add_lane(step, units);
  if (parts == 0 || sharer != 0) return;
  const Row mine({job.sequence, job.head, job.row}, Side::kQuery, row, params.of.recipe.tiles.pack);
  combined.finish<kElement>(params.results, mine, column, params.value_dim, units);
}

constexpr int kWarps = kSmallKernelThreads / 32;

// The forward kernel seldom leaves room for these CTAs to start early. So they join first, and do
// it again with NaN if the audit then fails.
FOVEATE_DEVICE void join_tiles(const FinishStepParams& params, const Jobs& jobs) {
  const StepParams& of = params.of;
  CtaTeam<kSmallKernelThreads> team;
  int audited = -1;
  bool bad = false;
  FOVEATE_NO_UNROLL
  for (int number = jobs.tile_jobs().begin; number < jobs.tile_jobs().end;) {
    ptx::wait_for_previous_kernel();
    Job job = jobs.of_tile(number++);
    if (job.places.empty()) continue;
    const bool known = params.audited != 0 || job.request == audited;
    const rules::Sequence listed = job.sequence;
    if (!known && of.pages.paged() && team.rank() * 32 < ceil_div(listed.k.length, of.pages.size)) {
      ptx::prefetch_line(of.pages.table + listed.kv_batch * of.pages.row_stride +
                         32 * team.rank() * of.pages.column_stride);
    }
    if (!known && team.rank() == 0)
      ptx::prefetch_line(of.batch.k.lengths.data + job.request * of.batch.k.lengths.stride);
    if (known && bad) job.sequence.spoil();
    FOVEATE_NO_UNROLL
    for (int lane = 32 * ptx::warp(); lane < job.places.size() << job.spread;
         lane += kSmallKernelThreads) {
      join(params, job, lane);
    }
    if (known) continue;
    const bool good = schedule::has_pages(listed, rules::live_keys(listed, of.recipe.tiles.band, 0),
                                          listed.kv_batch, of.pages, team.rank(), team.size());
    bad =
        team.either(schedule::is_unchanged(listed, of.batch.at(job.request)) && good ? 0 : 1) != 0;
    audited = job.request;
    if (bad) --number;
  }
}

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads, FinishStepParams::kResident)
    foveate_finish_step(const __grid_constant__ FinishStepParams params) {
  const rules::Batch& batch = params.of.batch;
  const Jobs mine(params);
  CtaTeam<kSmallKernelThreads> team;
  if (!schedule::is_in_order(batch, team) || !params.of.step.fits()) {
    ptx::wait_for_previous_kernel();
    FOVEATE_NO_UNROLL
    for (int entry = 0; entry < (batch.packed() ? 1 : batch.sequences); ++entry) {
      spoil(params, batch.whole(entry), blockIdx.x, gridDim.x);
    }
    return;
  }
  Job* jobs = ptx::dynamic_shared<Round>().jobs;
  FOVEATE_NO_UNROLL
  for (int first = 0; first < mine.count(); first += Round::kJobs) {
    const int count = lesser(mine.count() - first, Round::kJobs);
    __syncthreads();
    if (team.rank() < count) jobs[team.rank()] = mine.at(first + team.rank());
    __syncthreads();
    audit_pages(params, jobs, count);
    __syncthreads();
    int turn = ptx::warp();
    FOVEATE_NO_UNROLL
    for (const Job* job = jobs; job < jobs + count; ++job) {
      const int warps = job->bad ? 0 : ceil_div(job->places.size() << job->spread, 32);
      if (warps == 0 && !(job->bad && job->spoils)) continue;
      ptx::wait_for_previous_kernel();
      if (job->bad) spoil(params, job->sequence, 0, 1);
      FOVEATE_NO_UNROLL
      for (; turn < warps; turn += kWarps) join(params, *job, 32 * turn);
      turn -= warps;
    }
  }
  join_tiles(params, mine);
  // The launch must end after the one before it. CTAs that have nothing to wait for make room.
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
}

}  // namespace foveate::kernels

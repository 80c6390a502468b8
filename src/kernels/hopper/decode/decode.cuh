// The forward pass for a few queries a KV head. Such a step is bound by memory and by its own
// start, so each warp streams keys of its own with small products, and no role waits for another. A
// second launch of the same code, which is then warm, combines the parts of sequences that were
// cut, unless a step's last launch does. Expects `constexpr DecodeConfig kConfig`.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/fragment/combine_parts.cuh"
#include "kernels/hopper/decode/warp.cuh"

namespace foveate::hopper {

// Tells the compiler what the host has promised, which leaves less code to fetch.
FOVEATE_DEVICE schedule::StreamKSchedule simplified(schedule::StreamKSchedule stream_k) {
  stream_k.tiling.side = Side::kQuery;
  stream_k.tiling.columns = kConfig.columns();
  stream_k.tiling.band.chunk = 0;
  stream_k.tiling.rows = kConfig.rows();
  stream_k.batch.k.offsets = {};
  if (kConfig.source == DecodeConfig::kDense)
    stream_k.batch.q.offsets = stream_k.batch.cache.fresh.offsets = {};
  return stream_k;
}

// The start of shared memory, which is all that the second launch has. The tiles follow.
struct Shared {
  char team[kernels::kSmallKernelSharedBytes];
  schedule::WorkItem item;  // here, it spares registers
  rules::SoftmaxState states[kConfig.kWarps * kConfig.warp_rows()];
};
static_assert(sizeof(Shared) <= kControlBytes);

// The teams' results take the place of their tiles.
FOVEATE_DEVICE kernels::SplitResults warp_results() {
  return {.states = ptx::dynamic_shared<Shared>().states,
          .values = reinterpret_cast<float*>(&ptx::dynamic_shared<char>() + kControlBytes),
          .rows = kConfig.rows(),
          .columns = kVariant.value_dim};
}

FOVEATE_DEVICE void attend(const DecodeParams& params, const schedule::StreamKSchedule& stream_k,
                           const schedule::WorkItem& item) {
  DecodeWarp warp(params, stream_k.tiling, item);
  // Any sooner, and the next launch would hold up these first loads.
  ptx::let_next_kernel_start();
  warp.run();
  __syncthreads();
  warp.store(warp_results());
  __syncthreads();
}

FOVEATE_DEVICE kernels::Results results_of(const DecodeParams& params) {
  const kernels::Results& all = params.results;
  return kConfig.cached ? kernels::Results{all.out, all.lse, all.sinks, {}, {}} : all;
}

constexpr bool kInStep = kConfig.source == DecodeConfig::kStep;

template <bool kOfStep = kInStep>
FOVEATE_DEVICE auto scheduler_for(const DecodeParams& params,
                                  const schedule::StreamKSchedule& stream_k) {
  if constexpr (kOfStep) {
    const int requests = stream_k.batch.all_sequences();
    // Which of them this CTA takes is a trip to memory away.
    for (int i = static_cast<int>(threadIdx.x); i < lesser(requests, 2 * kConfig.kThreads);
         i += kConfig.kThreads) {
      ptx::prefetch_line(params.step.requests + i);
    }
    return schedule::StepShare(params.step, stream_k.tiling, requests, blockIdx.x);
  } else {
    kernels::CtaTeam<kConfig.kThreads> team;
    return schedule::StreamK<kConfig.source == DecodeConfig::kPacked>(stream_k, blockIdx.x, team);
  }
}

template <class Scheduler>
FOVEATE_DEVICE bool has_group(const Scheduler& scheduler) {
  if constexpr (kInStep) return scheduler.has_group();
  return false;
}

extern "C" __global__ void __launch_bounds__(kConfig.kThreads, kConfig.most_ctas())
    foveate_decode(const __grid_constant__ DecodeParams params) {
  // The first launch has waited for the lengths by the time that the second starts. In a step, so
  // has the forward kernel, which this one runs beside.
  const bool combines = !kInStep && params.combines;
  if (!combines && !kInStep) ptx::wait_for_previous_kernel();
  const schedule::StreamKSchedule stream_k = simplified(params.stream_k);
  auto scheduler = scheduler_for(params, stream_k);
  schedule::WorkItem& item = ptx::dynamic_shared<Shared>().item;
  const kernels::Units units(params.scores.unit_of(kVariant));
  FOVEATE_NO_UNROLL
  while (true) {
    // Every thread does this. Left to one, ptxas lets it run on past the barrier without its warp.
    const schedule::WorkItem next = scheduler.next();
    if (ptx::uniform(next.blocks) == 0) break;
    __syncthreads();
    if (threadIdx.x == 0) item = next;
    __syncthreads();
    const bool whole = ptx::uniform(item.splits + (has_group(scheduler) ? 1 : 0)) == 1;
    kernels::SplitResults from = warp_results();
    kernels::Share share{0, kConfig.kWarps / kConfig.team, 0, 1};
    if (!combines) {
      attend(params, stream_k, item);
    } else if (!whole) {
      from.states = params.split_results.states;
      from.values = params.split_results.values;
      from.rows = params.split_results.rows;
      share = kernels::Share::of(item);
      ptx::wait_for_previous_kernel();
    } else {
      continue;
    }
    const int rows =
        kConfig.source == DecodeConfig::kDense
            ? params.split_results.rows
            : lesser(item.sequence.q.span * stream_k.tiling.pack - item.row, kConfig.rows());
    kernels::combine_share<kConfig.kThreads>(
        from, share, rows, units, [&](int row, int column, const kernels::Combined& combined) {
          if (combines || whole) {
            combined.finish<kVariant.element>(results_of(params),
                                              Row(item, Side::kQuery, row, stream_k.tiling.pack),
                                              column, kVariant.value_dim, units);
          } else {
            combined.store(params.split_results, item.split_result, row, column);
          }
        });
  }
  ptx::let_next_kernel_start();
  // One CTA is enough to make this launch end after the one before. More would keep others out.
  if (!kInStep || blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
}

}  // namespace foveate::hopper

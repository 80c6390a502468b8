// What each of the forward kernel's producer warps does.
#pragma once

#include "kernels/common/split_table.cuh"
#include "kernels/hopper/forward/load_pages.cuh"
#include "kernels/hopper/forward/load_queries.cuh"

namespace foveate::hopper {

// What each warpgroup sees of an item.
FOVEATE_DEVICE void find_reaches(rules::Reach* reaches, const ForwardParams& params,
                                 const schedule::WorkItem& item) {
  const int warpgroup = lesser(ptx::lane(), kShape.warpgroups - 1);
  const rules::Reach reach = warpgroup_reach(
      item.visibility(params.common.schedule.tiling.band), Side::kQuery,
      item.row + (kConfig.siblings ? 0 : warpgroup * kWarpgroupRows), pack_of(params));
  if (ptx::lane() == warpgroup) reaches[warpgroup] = reach.any.empty() ? rules::Reach{} : reach;
  __syncwarp();
}

FOVEATE_DEVICE void serve(Shared& shared, const ForwardParams& params) {
  constexpr schedule::TileShape kTile = kConfig.tile();
  const schedule::Schedule& schedule = params.common.schedule;
  const bool in_step = kConfig.split_kv && params.step.given();
  schedule::Table* table = in_step            ? params.step.table
                           : kConfig.split_kv ? kernels::table_of_parts<kTile>(
                                                    schedule, params.split_results, shared.table[0])
                                              : schedule.table;
  u32 count = 0;
  KeyBlocks::serve<kTile>(
      shared.work, params.common, table,
      [&](const schedule::WorkItem& item) {
        if (kConfig.split_kv && item.is_part() && ptx::lane() == 0) {
          params.split_results.items[item.split_result] = item;
        }
        if constexpr (kConfig.lazy)
          find_reaches(shared.reaches[WorkQueue::stage(count++)], params, item);
      },
      in_step ? params.step.turns_of(blockIdx.x) : schedule::Turns{blockIdx.x, gridDim.x});
}

FOVEATE_DEVICE void store_results(Shared& shared, const ForwardParams& params) {
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    FOVEATE_NO_UNROLL
    for (int warpgroup = 0; warpgroup < kShape.warpgroups; ++warpgroup) {
      shared.results.send(work.count(), warpgroup, params.out,
                          tma::rows_of(item, warpgroup, item.sequence.q.span));
    }
    work.release();
  }
}

// V alone, unless the products can't take K as it is.
template <class Memory>
FOVEATE_DEVICE void widen(Memory& shared) {
  // As registers allow.
  constexpr int kBatch = kConfig.kv == Load::kTma
                             ? (kConfig.warps().producer_registers() < 56 ? 2 : 4)
                         : kShape.warpgroups == 1 ? 16
                                                  : 4;
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      if constexpr (!kConfig.fp8_products) widen_next<kElement, kBatch>(shared.keys, step);
      if constexpr (kOwnValues) widen_next<kWeight, kBatch>(shared.values, step);
    }
  }
}

// A template, so that a kernel compiles only its own roles.
template <class Memory>
FOVEATE_DEVICE void produce(Memory& shared, const ForwardParams& params, int warp) {
  constexpr int kValueWarp = 2;
  constexpr int kQueryWarp = 3;
  constexpr int kStoringWarp = kConfig.kv == Load::kTma ? kValueWarp : kQueryWarp;
  if constexpr (kConfig.kv == Load::kTma) {
    if (warp == kLoaderWarp) return tma::load_keys_and_values(shared, params);
  } else if constexpr (kConfig.kv == Load::kPagedTma) {
    if (warp == kLoaderWarp)
      return paged::load_blocks<true>(shared, params, params.tma.k, shared.keys);
    if (warp == kValueWarp)
      return paged::load_blocks<false>(shared, params, params.tma.v, shared.values);
  } else if (warp == kLoaderWarp) {
    return cp_async::load_blocks<kVariant.head_dim, true>(shared, params, params.cp_async.k,
                                                          shared.keys);
  } else if (kOwnValues && warp == kValueWarp) {
    return cp_async::load_blocks<kVariant.value_dim, false>(shared, params, params.cp_async.v,
                                                            shared.values);
  }
  if constexpr (kConfig.q == Load::kCpAsync) {
    if (warp == kQueryWarp) return cp_async::load_queries(shared, params);
  }
  if constexpr (kVariant.fp8) {
    if (kConfig.kv == Load::kTma || warp >= 4) widen(shared);
  } else if constexpr (kConfig.stage_output) {
    if (warp == kStoringWarp) store_results(shared, params);
  }
}

}  // namespace foveate::hopper

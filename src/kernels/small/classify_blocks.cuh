// Finds which blocks a graph's mask hides, keeps or cuts. A CTA takes a patch, with a thread for
// each block, and a whole warp evaluates any block that its bounds leave open. Where patches are
// few, several CTAs share that. Expects `Generated` and `GeneratedBounds`.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/ptx/thread.cuh"
#include "kernels/small/classify_params.hpp"

namespace foveate::kernels {

using rules::Bounds;
using Classification = WithGraph<ClassifyParams>;
constexpr int kPatchSide = ClassifyParams::kPatchSide;

// AMD's lanes exchange 32 bits at a time.
FOVEATE_DEVICE i64 exchange(i64 x, int step) {
  const u64 high = ptx::exchange(static_cast<u32>(x >> 32U), step);
  return static_cast<i64>(high << 32U | ptx::exchange(static_cast<u32>(x), step));
}

// Half the warps take the rows and half the columns, with a few lanes for each.
FOVEATE_DEVICE void measure_parts(const Classification& job, const ClassifyParams::Patch& patch,
                                  ClassifyParams::PartBounds& found) {
  constexpr int kLanes = ClassifyParams::kThreads / 2 / kPatchSide;
  const int line = static_cast<int>(threadIdx.x) / kLanes % kPatchSide;
  const bool by_query = ptx::warp() < ClassifyParams::kThreads / 32 / 2;
  const Range positions = job.positions(patch, by_query ? Side::kQuery : Side::kKey, line);
  GeneratedBounds::Parts::each([&]<class Part>(Part, int index) {
    if ((Part::kAlong == rules::Along::kQuery) != by_query) return;
    const auto at = [&](int position) {
      return Bounds::only(Part::value(job, {patch.batch, patch.head, position, position}, 0));
    };
    Bounds all = at(positions.begin);
    for (int i = positions.begin + ptx::lane() % kLanes; i < positions.end; i += kLanes) {
      all = all.with(at(i));
    }
    FOVEATE_UNROLL
    for (int step = 1; step < kLanes; step *= 2) {
      all = all.with({exchange(all.low, step), exchange(all.high, step)});
    }
    if (ptx::lane() % kLanes == 0) found[index][line] = all;
  });
}

// A lane holds a few keys while the queries pass, so that what depends on a key alone is found
// once. A position past the block's end repeats its last.
FOVEATE_DEVICE Bounds evaluate(const rules::GraphArguments& given,
                               const ClassifyParams::Block& block) {
  constexpr int kKeys = 4;
  constexpr int kQueries = 8;
  bool some = false;
  bool all = true;
  FOVEATE_NO_UNROLL
  for (int key = block.keys.begin; key < block.keys.end; key += 32 * kKeys) {
    FOVEATE_NO_UNROLL
    for (int query = block.queries.begin; query < block.queries.end; query += kQueries) {
      FOVEATE_UNROLL
      for (int i = 0; i < kQueries * kKeys; ++i) {
        const rules::Place at{block.first.batch, block.first.head,
                              lesser(query + i / kKeys, block.queries.end - 1),
                              lesser(key + i % kKeys * 32 + ptx::lane(), block.keys.end - 1)};
        const bool kept = Generated::keeps(given, at, 0);
        some |= kept;
        all &= kept;
      }
      some = ptx::any_lane(some);
      all = !ptx::any_lane(!all);
      if (some && !all) return Bounds::any(true);
    }
  }
  return Bounds::only(all);
}

FOVEATE_DEVICE void classify(const Classification& job, const ClassifyParams::Patch& patch,
                             const ClassifyParams::PartBounds& parts, int share) {
  const auto block_of = [&](int thread) {
    return job.block(patch, thread / kPatchSide, thread % kPatchSide);
  };
  const auto thread = static_cast<int>(threadIdx.x);
  const ClassifyParams::Block block = block_of(thread);
  const bool own = block.state != nullptr && ptx::lane() % job.ctas_a_patch == share;
  Bounds kept = GeneratedBounds::keeps(job, block, parts, thread / kPatchSide, thread % kPatchSide);
  FOVEATE_NO_UNROLL
  for (u32 open = ptx::ballot(own && kept.varies()); open != 0; open &= open - 1) {
    const int lane = ptx::lowest_bit(open);
    const Bounds found = evaluate(job, block_of(thread - ptx::lane() + lane));
    if (lane == ptx::lane()) kept = found;
  }
  if (own) *block.state = block.state_for(kept);
}

extern "C" __global__ void __launch_bounds__(ClassifyParams::kThreads)
    foveate_classify_blocks(const __grid_constant__ Classification params) {
  auto& parts = ptx::dynamic_shared<ClassifyParams::PartBounds>();
  FOVEATE_NO_UNROLL
  for (i64 index = blockIdx.x; index < params.patches() * params.ctas_a_patch; index += gridDim.x) {
    const ClassifyParams::Patch patch = params.patch(index / params.ctas_a_patch);
    measure_parts(params, patch, parts);
    __syncthreads();
    classify(params, patch, parts, static_cast<int>(index % params.ctas_a_patch));
    __syncthreads();
  }
}

}  // namespace foveate::kernels

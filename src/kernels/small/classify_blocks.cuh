// Finds which blocks a graph's mask hides, keeps or cuts, a warp for each. Expects `Generated`.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/common/params.hpp"
#include "kernels/ptx/thread.cuh"

namespace foveate::kernels {

// A lane holds a few keys while the queries pass, so that what depends on a key alone is found
// once. A position past the block's end repeats its last.
template <class Rule>
FOVEATE_DEVICE rules::BlockState state_of(const rules::GraphArguments& given,
                                          const rules::BlockClassification::Block& block) {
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
        const rules::Place at{block.batch, block.head,
                              lesser(query + i / kKeys, block.queries.end - 1),
                              lesser(key + i % kKeys * 32 + ptx::lane(), block.keys.end - 1)};
        const bool kept = Rule::keeps(given, at, 0);
        some |= kept;
        all &= kept;
      }
      some = ptx::any_lane(some);
      all = !ptx::any_lane(!all);
      if (some && !all) return rules::BlockState::kPartial;
    }
  }
  return block.state(some, !all);
}

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_classify_blocks(const __grid_constant__ WithGraph<rules::BlockClassification> params) {
  constexpr i64 kWarps = kSmallKernelThreads / 32;
  const rules::BlockClassification& job = params;
  for (i64 index = blockIdx.x * kWarps + threadIdx.x / 32; index < job.blocks;
       index += gridDim.x * kWarps) {
    const rules::BlockState state = state_of<Generated>(params, job.at(index));
    if (ptx::lane() == 0) job.map.data[index] = state;
  }
}

}  // namespace foveate::kernels

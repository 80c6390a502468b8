// Widens blocks of FP8 to 16 bits on their way through shared memory.
#pragma once

#include "kernels/hopper/forward/shared.cuh"

namespace foveate::hopper {

// The first or the second eight of sixteen numbers.
template <Element kWide>
FOVEATE_DEVICE ptx::Words widened(const ptx::Words& narrow, int half) {
  ptx::Words wide;
  FOVEATE_UNROLL
  for (int j = 0; j < 4; ++j) {
    wide.word[j] =
        ptx::widen_e4m3<kWide>(static_cast<u16>(narrow.word[half * 2 + j / 2] >> (j % 2 * 16)));
  }
  return wide;
}

// For the widening warps, whose threads each have kBatch loads in flight: converts the stream's
// next block. Neighbouring lanes take neighbouring rows, which the swizzle puts in different banks.
template <Element kWide, int kBatch, class StreamType>
FOVEATE_DEVICE void widen_next(StreamType& stream, u32 use) {
  constexpr int kThreads = 32 * kWideningWarps;
  constexpr u32 kNarrowBytes = sizeof(stream.narrow[0]);
  constexpr u32 kWideBytes = sizeof(stream.wide[0]);
  constexpr int kSteps = kWideBytes / 32 / kThreads;
  constexpr int kAtOnce = kSteps <= kBatch ? kSteps : kSteps % kBatch == 0 ? kBatch : 1;
  const auto& from = stream.narrow[0];
  auto& to = stream.wide[0];
  // The swizzle is an exclusive or, so one register a side serves for every iteration.
  u32 thread = threadIdx.x % kThreads;
  ptx::pin(thread);  // There is no room to keep the offsets from block to block.
  const u32 source =
      stream.narrow_pipe.stage(use) * kNarrowBytes + from.offset(thread % kKeys, thread / kKeys);
  const u32 target =
      stream.pipe.stage(use) * kWideBytes + to.offset(thread % kKeys, thread / kKeys * 2);
  const auto at = [&](u32 first, int step, u32 chunk) {
    return (first ^ chunk % 8 * 16) + to.offset(step * kThreads % kKeys, chunk / 8 * 8);
  };
  stream.narrow_pipe.await(use);
  ptx::Barrier& full = stream.pipe.claim(use);
  FOVEATE_UNROLL
  for (int first = 0; first < kSteps; first += kAtOnce) {
    ptx::Words narrow[kAtOnce];
    FOVEATE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 offset = at(source, first + i, (first + i) * kThreads / kKeys);
      narrow[i] = *reinterpret_cast<const ptx::Words*>(&from.bytes[0] + offset);
    }
    FOVEATE_UNROLL
    for (int i = 0; i < 2 * kAtOnce; ++i) {
      const int step = first + i / 2;
      const u32 offset = at(target, step, step * kThreads / kKeys * 2 + i % 2);
      *reinterpret_cast<ptx::Words*>(&to.bytes[0] + offset) = widened<kWide>(narrow[i / 2], i % 2);
    }
  }
  // Beside cp.async, the consumers fence all writes.
  if constexpr (kConfig.kv != Load::kCpAsync) ptx::fence_async_reads();
  __syncwarp();
  if (ptx::lane() == 0) full.arrive();
  stream.narrow_pipe.release(use);
}

}  // namespace foveate::hopper

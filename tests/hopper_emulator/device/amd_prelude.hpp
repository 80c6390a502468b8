// The compiler's built-ins that src/kernels/cdna uses. Unlike NVIDIA's, those headers have no
// twins: they run as they are.
#pragma once

#include "emulator.hpp"

namespace foveate::emulator {

// The runtime's warps are the halves of a wave that may branch apart: lanes 0 to 7 of each 16, and
// lanes 8 to 15.
inline unsigned work_item() {
  const unsigned thread = place->thread.x;
  return thread / 64 * 64 + thread % 32 / 8 * 16 + thread / 32 % 2 * 8 + thread % 8;
}

inline int permute(int address, int value) {
  const int* values = gather("ds_bpermute", value);
  const unsigned source = address / 4 % 64;
  if (source / 8 % 2 != work_item() / 8 % 2) fault("a lane reads from the other half of its wave");
  return values[source / 16 * 8 + source % 8];
}

// The other half may or may not be taking part, so its bits are made to mislead.
inline u64 ballot(bool condition) {
  const bool* conditions = gather("ballot", condition);
  const unsigned half = work_item() / 8 % 2;
  u64 bits = 0;
  for (int i = 0; i < kLanes; ++i)
    bits |= u64{1} << (i / 8 * 16 + i % 8 + 8 * (conditions[i] ? half : 1 - half));
  return bits;
}

template <class Operand, class Sums>
Sums matrix_product(Operand a, Operand b, Sums sums, bool bfloat) {
  Mfma mine{reinterpret_cast<float*>(&sums), {}, {}, static_cast<int>(work_item() % 64)};
  __builtin_memcpy(mine.a, &a, sizeof a);
  __builtin_memcpy(mine.b, &b, sizeof b);
  mfma(mine, bfloat);
  return sums;
}

}  // namespace foveate::emulator

// Of the attributes, these two mean something to the host's compiler.
#define always_inline
#define amdgpu_flat_work_group_size(...) visibility("default")
#define __HIP__

// Turns the array's declaration into that of a function.
#define local_data_share (*emulated_data_share())
namespace foveate::ptx {
inline char local_data_share[] { return static_cast<char (*)[]>(emulator::dynamic_shared()); }
}  // namespace foveate::ptx

#define __builtin_amdgcn_workitem_id_x ::foveate::emulator::work_item
#define __builtin_amdgcn_workgroup_id_x() ::foveate::emulator::place->block.x
#define __builtin_amdgcn_workgroup_size_x() ::foveate::emulator::place->threads.x
#define __builtin_amdgcn_grid_size_x() \
  (::foveate::emulator::place->blocks.x * __builtin_amdgcn_workgroup_size_x())
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_wave_barrier() ::foveate::emulator::meet("wave_barrier")
#define __builtin_amdgcn_s_barrier() \
  ::foveate::emulator::named_barrier(0, __builtin_amdgcn_workgroup_size_x(), true)
#define __builtin_amdgcn_ds_bpermute ::foveate::emulator::permute
#define __builtin_amdgcn_ballot_w64 ::foveate::emulator::ballot
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_logf __builtin_log2f
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) \
  ::foveate::emulator::matrix_product(a, b, c, false)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) \
  ::foveate::emulator::matrix_product(a, b, c, true)

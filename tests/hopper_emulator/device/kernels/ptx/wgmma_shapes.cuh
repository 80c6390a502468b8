// The host's twin of src/kernels/ptx/wgmma_shapes.cuh.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveate::ptx {

template <Element kElement, int kN>
struct Wgmma {
  static_assert(kN % 16 == 0 && kN >= 16 && kN <= 256);

  template <int kTransposeA, int kTransposeB>
  static void from_shared(float* d, u64 a, u64 b, int add) {
    emulator::wgmma(
        {{a, b, kN, kElement, kTransposeA != 0, kTransposeB != 0, add != 0}, d, nullptr});
  }

  template <int kTransposeB>
  static void from_registers(float* d, const u32* a, u64 b, int add) {
    const u64 place = reinterpret_cast<u64>(a) - reinterpret_cast<u64>(d);
    emulator::wgmma({{place, b, kN, kElement, false, kTransposeB != 0, add != 0}, d, a});
  }
};

}  // namespace foveate::ptx

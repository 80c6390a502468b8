// Which kernels this machine runs.
#pragma once

#include "cpu/work.hpp"

namespace foveate::cpu {

extern const Kernels kGeneric;
extern const Kernels kAvx2;  // this one and the rest exist on x86-64 only
extern const Kernels kAvx512;
extern const Kernels kAvx512Bf16;
extern const Kernels kAmx;

// The fastest kernels for the dtype that the machine has and FOVEATE_CPU_ISA allows.
const Kernels& kernels_for(foveate_dtype dtype);

}  // namespace foveate::cpu

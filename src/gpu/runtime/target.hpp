// What kernels are compiled for: "sm_86" is an NVIDIA chip's machine code, "compute_86" its PTX,
// which later chips also run, and "gfx942" an AMD chip's.
#pragma once

#include <optional>
#include <string>

#include "problem/gpu.hpp"

namespace foveate::gpu {

struct Target {
  bool amd = false;
  bool ptx = false;
  int number = 0;  // of an NVIDIA target, such as 86; otherwise 0

  bool has_bfloat16() const { return amd || number >= 80; }
  bool has_async_copies() const { return number >= 80; }
  // Whether six bf16 products on its tensor cores beat one in fp32, as in a data centre's chips.
  bool splits_floats() const { return number == 80 || number == 90 || number / 10 == 10; }
  bool has_dependent_launch() const { return number >= 90; }
};

// Of anything that is no target, `amd` is false and `number` 0.
Target parse_target(const std::string& name);

// Says why no kernel runs on the device, if so, and on which devices they do.
std::optional<std::string> why_unsupported(const DeviceInfo& device);

// The target for all but the Hopper kernels: the device's own, or FOVEATE_TARGET.
std::string plain_target(const DeviceInfo& device);

// The most shared memory that a CTA of the portable kernels may take: the device's, or less as
// FOVEATE_SHARED_LIMIT says.
int shared_limit(const DeviceInfo& device);

}  // namespace foveate::gpu

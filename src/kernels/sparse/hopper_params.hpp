// The arguments of the sparse kernel for Hopper.
#pragma once

#include "kernels/hopper/params.hpp"
#include "kernels/sparse/params.hpp"

namespace foveate::sparse {

struct HopperParams {
  hopper::ForwardParams forward;  // without keys or a schedule, but for the tiling's pack
  CompactLists lists;
  u32 items;
};

}  // namespace foveate::sparse

// Where NVRTC may be.
#pragma once

#include <string>
#include <vector>

namespace foveate::gpu {

void add_library_folder(const std::string& folder);

// Names and paths to give the dynamic loader, the best first. `driver_major` is the newest CUDA
// that the driver runs, or 0 if there is no driver.
std::vector<std::string> nvrtc_candidates(int driver_major);

}  // namespace foveate::gpu

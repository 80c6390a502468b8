#include "core/backend.hpp"

namespace foveate::hopper {

const Backend kBackend{
    "hopper", FOVEATE_BACKEND_HOPPER, FOVEATE_DEVICE_CUDA,
    [](const Problem&) -> std::optional<std::string> { return "its kernels are not built"; },
    nullptr};

}  // namespace foveate::hopper

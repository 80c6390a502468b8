// The types of q. Tensor cores multiply the 16-bit ones.
#pragma once

namespace foveate {

enum class Element : int { kFloat16, kBFloat16, kFloat32 };

}  // namespace foveate

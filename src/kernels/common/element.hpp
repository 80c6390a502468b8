// The 16-bit types that tensor cores multiply.
#pragma once

namespace foveate {

enum class Element : int { kFloat16, kBFloat16 };

}  // namespace foveate

// Configures each Hopper kernel, for a variant in a size class.
#pragma once

#include <optional>

#include "gpu/hopper/size_class.hpp"

namespace foveate::hopper {

using gpu::Unsized;

// If there is one, it serves in place of the forward kernel.
std::optional<DecodeConfig> decode_config(const Unsized& problem, const SizeClass& size);
ForwardConfig forward_config(const Unsized& problem, const SizeClass& size);
QueryGradientConfig query_gradient_config(const Unsized& problem, const SizeClass& size);
KeyGradientConfig key_gradient_config(const Unsized& problem, const SizeClass& size);
// For the bias's gradient in backward; or for the weights in forward, in any class alike.
TangentConfig tangent_config(const Unsized& problem, const SizeClass& size);
ScoreOutputConfig score_output_config(const Unsized& problem, const SizeClass& size);

}  // namespace foveate::hopper

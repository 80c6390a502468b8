// What the Hopper back end serves.
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"
#include "gpu/steps/family.hpp"

namespace foveate::hopper {
namespace {

std::optional<std::string> why_unsupported(const Problem& problem, const gpu::DeviceInfo& device) {
  if (!device.amd_target.empty()) return concat("it needs an NVIDIA GPU, not ", device.name);
  if (device.major != 9 || device.minor != 0) {
    return concat("it needs compute capability 9.0 (H100, H200), and ", device.name, " has ",
                  device.major, ".", device.minor);
  }
  if (device.portable_only) return "FOVEATE_PORTABLE is set";
  if (problem.dtype == FOVEATE_FLOAT32) return "it takes float16 and bfloat16, and q is float32";
  const bool forward = problem.direction == FOVEATE_FORWARD;
  const int most_dim =
      problem.direction == FOVEATE_TANGENT ? TangentConfig::kMostDim : 2 * kMostDim;
  const int most_head_dim = forward ? kMostForwardHeadDim : most_dim;
  const int most_value_dim = forward ? kMostForwardValueDim : most_dim;
  if (problem.head_dim > most_head_dim || problem.value_dim > most_value_dim) {
    return concat("its ", pass_name(problem.direction), " pass takes head dims up to ",
                  most_head_dim, " for q and ", most_value_dim, " for v, and q has ",
                  problem.head_dim, " and v has ", problem.value_dim);
  }
  if (problem.has(Operand::kKeyScores) && greater(problem.head_dim, problem.value_dim) > kMostDim) {
    return concat("its dynamic mask takes head dims up to ", kMostDim);
  }
  // Both CTAs of a cluster would add to those.
  if (needs_halves(greater(problem.head_dim, problem.value_dim)) &&
      gpu::variant_of(problem, Access::kDirect, Access::kDirect).rules.learns) {
    return concat("it finds the gradients of captured tensors at head dims up to ", kMostDim);
  }
  if (problem.fnuz()) return "its FP8 is float8_e4m3, and k is float8_e4m3_fnuz";
  if (gpu::has_unaligned_cache(problem)) {
    return "it needs a cache whose rows are contiguous and start on 16-byte lines";
  }
  if (problem.fp8_inputs() && problem.has(Operand::kQRope) &&
      problem.layouts[Operand::kQ].sizes[3] % 16 != 0) {
    return "beside an FP8 q_rope it needs q to have a multiple of 16 columns";
  }
  const int dim = problem.head_dim;
  if (problem.fp8_inputs() && problem.cached() && dim % 16 != 0) {
    return concat(
        "with an FP8 q and a cache it takes a head dim that is a multiple of 16, and q has ", dim);
  }
  if (problem.fp8_inputs() && !problem.cached() && !suits_fp8_products(dim, problem.value_dim)) {
    return concat("with an FP8 q it takes head dim 64, 128 or 256 for both q and v, and q has ",
                  dim, " and v has ", problem.value_dim);
  }
  return std::nullopt;
}

std::string target(const gpu::DeviceInfo& /*device*/) { return kTarget; }

std::unique_ptr<Plan> plan(const Problem& problem, const gpu::DeviceInfo& device,
                           const SizeClass& size) {
  check_strides(problem);
  gpu::check_rope_start(problem);
  if (problem.direction == FOVEATE_BACKWARD) return plan_backward(problem, device, size);
  if (problem.direction == FOVEATE_TANGENT) {
    return plan_tangent(problem, device, tangent_config(problem, size));
  }
  const std::optional<DecodeConfig> decodes = decode_config(problem, size);
  if (decodes && decodes->source != DecodeConfig::kStep)
    return plan_decode(problem, device, *decodes);
  const ForwardConfig tiles = forward_config(problem, size);
  if (!problem.cached() || !tiles.split_kv) return plan_forward(problem, device, tiles);
  return plan_step(problem, device, tiles, decodes,
                   !decodes || size.requests != SizeClass::kSharing);
}

constexpr gpu::Family<SizeClass> kFamily{target, classify, classes, plan};

}  // namespace

constinit const Backend kBackend{"hopper",
                                 FOVEATE_BACKEND_HOPPER,
                                 FOVEATE_DEVICE_CUDA,
                                 why_unsupported,
                                 gpu::plan_with<kFamily>,
                                 Features::through(Feature::kFlex),
                                 gpu::list_kernels_of<kFamily>};

}  // namespace foveate::hopper

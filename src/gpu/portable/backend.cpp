// What the portable back end serves.
#include "gpu/portable/plans.hpp"
#include "gpu/runtime/target.hpp"
#include "gpu/steps/family.hpp"

namespace foveate::portable {
namespace {

std::optional<std::string> why_unsupported(const Problem& problem, const gpu::DeviceInfo& device) {
  if (auto reason = gpu::why_unsupported(device)) return reason;
  const std::string target = gpu::plain_target(device);
  const int shared_bytes = gpu::shared_limit(device);
  if (problem.dtype == FOVEATE_BFLOAT16 && !gpu::parse_target(target).has_bfloat16()) {
    return concat("q is bfloat16, which ", target, " can't multiply; use float16 or float32");
  }
  const bool forward = problem.direction == FOVEATE_FORWARD;
  const std::string dims = concat("q has ", problem.head_dim, " and v has ", problem.value_dim);
  const int most_head_dim = forward ? kMostHeadDim : kMostBackwardDim;
  if (problem.head_dim > most_head_dim || problem.value_dim > kMostValueDim) {
    return concat("its ", pass_name(problem.direction), " pass takes head dims up to ",
                  most_head_dim, " for q and ", kMostValueDim, " for v, and ", dims);
  }
  // The key gradient needs the most room of the backward kernels.
  const SizeClass size = classify(problem, device);
  Pass pass = forward                ? Pass::kForward
              : size.short_rows != 0 ? Pass::kShortBackward
                                     : Pass::kKeyGradient;
  if (problem.direction == FOVEATE_TANGENT) pass = Pass::kTangent;
  if (!configure(problem, pass, size, device)) {
    return concat("no tile fits in the ", shared_bytes, " bytes of shared memory of ", device.name,
                  " when ", dims, " columns of this type");
  }
  return std::nullopt;
}

constexpr gpu::Family<SizeClass> kFamily{gpu::plain_target, classify, classes, plan_pass};

// Hopper's own kernels have a multiprocessor to themselves, and wait through each short sequence.
bool excels(const Problem& problem, const gpu::DeviceInfo& device) {
  return short_rows_of(problem, device) != 0;
}

gpu::KernelList list_where_it_excels(const Problem& problem, const gpu::DeviceInfo& device) {
  if (short_classes(problem).empty()) return {};
  constexpr auto kAnyShort = [](const Problem& one, const gpu::DeviceInfo&) {
    return short_classes(one)[0];
  };
  static constexpr gpu::Family<SizeClass> kShort{gpu::plain_target, kAnyShort, short_classes,
                                                 plan_pass};
  return gpu::list_kernels_of<kShort>(problem, device);
}

}  // namespace

constinit const Backend kBackend{"portable",
                                 FOVEATE_BACKEND_PORTABLE,
                                 FOVEATE_DEVICE_CUDA,
                                 why_unsupported,
                                 gpu::plan_with<kFamily>,
                                 Features::through(Feature::kFlex),
                                 gpu::list_kernels_of<kFamily>,
                                 excels,
                                 list_where_it_excels};

}  // namespace foveate::portable

#include "gpu/hopper/specs.hpp"

#include <array>
#include <string>

#include "gpu/hopper/tune.hpp"

namespace foveate::hopper {
namespace {

std::string spell(int number) { return std::to_string(number); }
std::string spell(bool flag) { return flag ? "true" : "false"; }

std::string spell(Element element) {
  return element == Element::kFloat16 ? "Element::kFloat16" : "Element::kBFloat16";
}

std::string spell(Access access) {
  constexpr std::array kNames{"kNone", "kDirect", "kStaged"};
  return std::string("Access::") + kNames.at(static_cast<std::size_t>(access));
}

std::string spell(kernels::Folded folded) {
  constexpr std::array kNames{"kNothing", "kScale", "kSoftcap"};
  return std::string("kernels::Folded::") + kNames.at(static_cast<std::size_t>(folded));
}

std::string spell(const Variant& variant);
std::string spell(const Shape& shape);

// Callers take a struct apart by a structured binding, which stops compiling if it gains a field.
template <class... Fields>
std::string braced(const Fields&... fields) {
  std::string text = "{";
  ((text += spell(fields), text += ", "), ...);
  return text + "}";
}

std::string spell(const Variant& variant) {
  const auto& [element, head_dim, value_dim, folded, softcap, alibi, dropout, bias, bias_fp32, mask,
               fp8] = variant;
  return braced(element, head_dim, value_dim, folded, softcap, alibi, dropout, bias, bias_fp32,
                mask, fp8);
}

std::string spell(const Shape& shape) {
  const auto& [groups, columns, tile_stages, head_stages, value_stages] = shape;
  return braced(groups, columns, tile_stages, head_stages, value_stages);
}

std::string include(const std::string& name) {
  return "#include \"kernels/hopper/" + name + "\"\n";
}

gpu::KernelSpec spec(const std::string& kernel, const std::string& config,
                     const std::string& producers = "") {
  int experiment = 0;
  tune(kernel.substr(0, 1) + ".x", experiment);
  return {"foveate_" + kernel,
          "#define EXP " + std::to_string(experiment) + "\n" + include("config.hpp") +
              "namespace foveate::hopper {\nconstexpr auto kConfig = " + config + ";\n}\n" +
              producers + include(kernel + ".cuh"),
          kTarget};
}

}  // namespace

gpu::KernelSpec spec_of(const ForwardConfig& config) {
  const auto& [variant, shape, stage_output, gathered, values_in_keys, halved, fp8_stages] = config;
  return spec("forward",
              "ForwardConfig" + braced(variant, shape, stage_output, gathered, values_in_keys,
                                       halved, fp8_stages),
              include(gathered ? "forward_gathered.cuh" : "forward_boxed.cuh"));
}

gpu::KernelSpec spec_of(const QueryGradientConfig& config) {
  const auto& [variant, shape] = config;
  return spec("query_gradient", "QueryGradientConfig" + braced(variant, shape));
}

gpu::KernelSpec spec_of(const KeyGradientConfig& config) {
  const auto& [variant, shape, paired] = config;
  return spec("key_gradient", "KeyGradientConfig" + braced(variant, shape, paired));
}

gpu::KernelSpec spec_of(const SquaresConfig& config) {
  const auto& [variant, shape, gradient] = config;
  return spec("squares", "SquaresConfig" + braced(variant, shape, gradient));
}

std::string element_preamble(Element element) {
  return "#include \"kernels/common/element.hpp\"\nnamespace foveate {\nconstexpr auto kElement "
         "= " +
         spell(element) + ";\n}\n";
}

}  // namespace foveate::hopper

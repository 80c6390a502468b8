#include "gpu/hopper/specs.hpp"

#include <string>

#include "gpu/steps/variant.hpp"

namespace foveate::hopper {
namespace {

using gpu::braced;

std::string spell(const Shape& shape) {
  const auto& [warpgroups, columns, tile_stages, head_stages, value_stages] = shape;
  return braced(warpgroups, columns, tile_stages, head_stages, value_stages);
}

std::string spell(Load load) {
  return load == Load::kTma       ? "Load::kTma"
         : load == Load::kCpAsync ? "Load::kCpAsync"
                                  : "Load::kPagedTma";
}

std::string spell(DecodeConfig::Source source) {
  return "DecodeConfig::Source(" + std::to_string(source) + ")";
}

std::string include(const std::string& name) {
  return "#include \"kernels/hopper/" + name + "\"\n";
}

gpu::KernelSpec spec(const std::string& folder, const std::string& kernel, const Variant& variant,
                     const std::string& config, const std::string& parts = "") {
  return {"foveate_" + kernel,
          gpu::rules_preamble(variant) + include("config.hpp") +
              "namespace foveate::hopper {\nconstexpr auto kConfig = " + config + ";\n}\n" + parts +
              include(folder + "/" + kernel + ".cuh"),
          kTarget};
}

std::string cluster_if(bool halved) { return halved ? "#define FOVEATE_HALVED\n" : ""; }

}  // namespace

gpu::KernelSpec spec_of(const ForwardConfig& config) {
  const auto& [variant, shape, q, kv, pack_gqa, split_kv, lazy, stage_output, values_in_keys,
               halved, siblings, fp8_products, fp8_stages, widens_queries, q_rope, latent, paired] =
      config;
  const std::string spelled =
      "ForwardConfig" + braced(variant, spell(shape), spell(q), spell(kv), pack_gqa, split_kv, lazy,
                               stage_output, values_in_keys, halved, siblings, fp8_products,
                               fp8_stages, widens_queries, q_rope, latent, paired);
  if (latent) return spec("latent", paired ? "latent_pair" : "latent", variant, spelled);
  return spec("forward", "forward", variant, spelled,
              include(lazy ? "forward/lazy.cuh" : "forward/eager.cuh"));
}

gpu::KernelSpec spec_of(const DecodeConfig& config) {
  const auto& [variant, halves, cached, source, fp8_queries, team] = config;
  return spec("decode", "decode", variant,
              "DecodeConfig" + braced(variant, halves, cached, spell(source), fp8_queries, team));
}

gpu::KernelSpec spec_of(const QueryGradientConfig& config) {
  const auto& [variant, shape, halved] = config;
  return spec("backward", "query_gradient", variant,
              "QueryGradientConfig" + braced(variant, spell(shape), halved), cluster_if(halved));
}

gpu::KernelSpec spec_of(const KeyGradientConfig& config) {
  const auto& [variant, shape, paired, fused, split, halved] = config;
  return spec("backward", "key_gradient", variant,
              "KeyGradientConfig" + braced(variant, spell(shape), paired, fused, split, halved),
              cluster_if(halved));
}

gpu::KernelSpec spec_of(const PrePostConfig& config) {
  const auto& [element, head_dim, value_dim, post] = config;
  return spec("backward", "pre_post", {},
              "PrePostConfig" + braced(element, head_dim, value_dim, post));
}

gpu::KernelSpec spec_of(const KeyPrePostConfig& config) {
  const auto& [element, head_dim, value_dim, rows, post] = config;
  return spec("backward", "key_pre_post", {},
              "KeyPrePostConfig" + braced(element, head_dim, value_dim, rows, post));
}

gpu::KernelSpec spec_of(const TangentConfig& config) {
  const auto& [variant, shape] = config;
  return spec("tangent", "tangent", variant, "TangentConfig" + braced(variant, spell(shape)));
}

gpu::KernelSpec spec_of(const ScoreOutputConfig& config) {
  const auto& [variant, shape, gradient] = config;
  return spec("backward", "score_output", variant,
              "ScoreOutputConfig" + braced(variant, spell(shape), gradient));
}

}  // namespace foveate::hopper

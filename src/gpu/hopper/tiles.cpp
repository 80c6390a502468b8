#include "gpu/hopper/tiles.hpp"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "core/error.hpp"

namespace foveate::hopper {
namespace {

template <class T>
void tune(const std::string& name, T& value) {
  const char* text = std::getenv("FOVEATE_TUNE");
  if (text == nullptr) return;
  const std::string all = text;
  const auto at = all.find(name + "=");
  if (at != std::string::npos) value = static_cast<T>(std::atoi(text + at + name.size() + 1));
}

void tune_shape(const std::string& k, Shape& shape) {
  tune(k + ".groups", shape.groups);
  tune(k + ".columns", shape.columns);
  tune(k + ".tile", shape.tile_stages);
  tune(k + ".head", shape.head_stages);
  tune(k + ".value", shape.value_stages);
}

Variant variant_of(const Problem& problem) {
  return {problem.dtype == FOVEATE_FLOAT16 ? Element::kFloat16 : Element::kBFloat16,
          problem.head_dim, problem.value_dim, problem.scores.foldable()};
}

int widest(const Variant& variant) { return std::max(variant.head_dim, variant.value_dim); }

template <class Config>
bool fits(const Config& config) {
  return config.shared_bytes() <= kSharedLimit;
}

// Takes the widest block, up to the present one, that shared memory has room for.
template <class Config>
void narrow_to_fit(Config& config) {
  while (!fits(config)) config.shape.columns -= 16;
}

// Adds one to a field of `config` if shared memory has room.
template <class Config, class Field>
void raise_if_room(Config& config, Field& field) {
  const Field old = field;
  field = static_cast<Field>(old + 1);
  if (!fits(config)) field = old;
}

// The widest block whose `per_16_columns` registers fit in a thread beside `sums` accumulators.
int columns_for(int sums, int per_16_columns) {
  constexpr int kMatrixRegisters = 192;  // the rest hold addresses, masks and statistics
  return std::min(128, (kMatrixRegisters - sums) / per_16_columns * 16);
}

std::string spell(bool flag) { return flag ? "true" : "false"; }

gpu::KernelSpec spec(const std::string& kernel, const std::string& type, const Variant& variant,
                     const Shape& shape, const std::string& rest) {
  const char* element = variant.element == Element::kFloat16 ? "kFloat16" : "kBFloat16";
  int experiment = 0;
  tune(kernel.substr(0, 1) + ".x", experiment);
  return {"foveate_" + kernel,
          concat("#define EXP ", experiment, "\n#include \"kernels/hopper/config.hpp\"\n",
                 "namespace foveate::hopper {\nconstexpr ", type, " kConfig{\n",
                 "  .variant = {.element = Element::", element, ", .head_dim = ", variant.head_dim,
                 ", .value_dim = ", variant.value_dim,
                 ", .fold_scale = ", spell(variant.fold_scale), "},\n",
                 "  .shape = {.groups = ", shape.groups, ", .columns = ", shape.columns,
                 ", .tile_stages = ", shape.tile_stages, ", .head_stages = ", shape.head_stages,
                 ", .value_stages = ", shape.value_stages, "},\n  ", rest, "};\n}\n",
                 "#include \"kernels/hopper/", kernel, ".cuh\"\n"),
          kTarget};
}

}  // namespace

ForwardConfig forward_config(const Problem& problem) {
  const Variant variant = variant_of(problem);
  // At small dims the softmax outlasts the products, and a third group keeps the tensor cores fed.
  const int groups = widest(variant) <= 64 ? 3 : 2;
  ForwardConfig config{variant, {groups, columns_for(padded(variant.value_dim) / 2, 12), 1, 2, 2}, false, false};
  narrow_to_fit(config);
  raise_if_room(config, config.shape.tile_stages);
  raise_if_room(config, config.stage_output);
  raise_if_room(config, config.shape.head_stages);
  raise_if_room(config, config.shape.value_stages);
  config.chain = config.shape.tile_stages > 1;
  tune_shape("f", config.shape);
  tune("f.chain", config.chain);
  tune("f.stage", config.stage_output);
  return config;
}

QueryGradientConfig query_gradient_config(const Problem& problem) {
  const Variant variant = variant_of(problem);
  QueryGradientConfig config{variant, {2, columns_for(padded(variant.head_dim) / 2, 16), 1, 2, 2}};
  narrow_to_fit(config);
  raise_if_room(config, config.shape.head_stages);
  raise_if_room(config, config.shape.tile_stages);
  raise_if_room(config, config.shape.value_stages);
  tune_shape("q", config.shape);
  return config;
}

KeyGradientConfig key_gradient_config(const Problem& problem) {
  const Variant variant = variant_of(problem);
  const int sums = (padded(variant.head_dim) + padded(variant.value_dim)) / 2;
  const bool paired = sums > 128;
  KeyGradientConfig config{variant, {2, widest(variant) <= 64 ? 128 : 64, 1, 2, 2}, paired};
  if (paired) config.shape.columns = columns_for(padded(widest(variant)) / 2, 12);
  narrow_to_fit(config);
  raise_if_room(config, config.shape.tile_stages);
  raise_if_room(config, config.shape.head_stages);
  raise_if_room(config, config.shape.value_stages);
  tune_shape("k", config.shape);
  tune("k.paired", config.paired);
  return config;
}

gpu::KernelSpec spec_of(const ForwardConfig& config) {
  return spec(
      "forward", "ForwardConfig", config.variant, config.shape,
      concat(".chain = ", spell(config.chain), ", .stage_output = ", spell(config.stage_output)));
}

gpu::KernelSpec spec_of(const QueryGradientConfig& config) {
  return spec("query_gradient", "QueryGradientConfig", config.variant, config.shape, "");
}

gpu::KernelSpec spec_of(const KeyGradientConfig& config) {
  return spec("key_gradient", "KeyGradientConfig", config.variant, config.shape,
              concat(".paired = ", spell(config.paired)));
}

}  // namespace foveate::hopper

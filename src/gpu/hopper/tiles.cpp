#include "gpu/hopper/tiles.hpp"

#include <algorithm>
#include <initializer_list>

#include "gpu/hopper/latent.hpp"

namespace foveate::hopper {
namespace {

// `best` is how the kernel would rather read a mask and a bias.
Variant variant_of(const Unsized& problem, const SizeClass& size, Access best) {
  return problem.variant(size.bias_by_tma ? best : Access::kDirect, best);
}

template <class Config>
bool fits(const Config& config) {
  return config.shared_bytes() <= kSharedLimit;
}

// Takes the widest block, up to the present one, that the variant allows and that has room.
template <class Config>
void narrow_to_fit(Config& config) {
  int& columns = config.shape.columns;
  const auto allowed = [&] {
    if (config.variant.reads_directly() && columns > 64) return false;
    if constexpr (requires { config.kv; }) {
      if (config.kv == Load::kCpAsync && columns % 32 != 0) return false;
    }
    return !(config.variant.skips() || config.variant.fp8) || 128 % columns == 0;
  };
  while (columns > 16 && !(allowed() && fits(config))) columns -= 16;
}

// Adds one to each of these fields of `config` in turn, where shared memory has room.
template <class Config>
void raise_if_room(Config& config, std::initializer_list<int*> fields) {
  for (int* field : fields) {
    if (++* field; !fits(config)) --*field;
  }
}

// The widest block whose `per_16_columns` registers fit in a thread beside `sums` accumulators.
int columns_for(const Variant& variant, int sums, int per_16_columns) {
  // The other registers hold addresses, masks, statistics, and whatever the rules need.
  const int registers = variant.plain() ? 192 : 170;
  return std::min(128, (registers - sums) / per_16_columns * 16);
}

// In backward, a third warpgroup gains only where the softmax outlasts the products.
int warpgroups_for(const Variant& variant, bool tall) {
  return tall && variant.widest() <= 64 && variant.plain() ? 3 : 2;
}

ForwardConfig tma_config(const Unsized& problem, const SizeClass& size) {
  const Variant variant = variant_of(problem, size, Access::kStaged);
  ForwardConfig config{
      .variant = variant,
      .shape = {2, columns_for(variant, padded(variant.value_dim) / 2, 12), 1, 2, 2},
      .fp8_products = variant.fp8,
      .fp8_stages = variant.fp8 ? 2 : 0};
  config.lazy = config.suits_lazy();
  // Taller tiles would straddle a list's rows of blocks.
  if (config.lazy && !variant.skips()) {
    config.shape.warpgroups = size.lazy.warpgroups;
    config.shape.columns = size.lazy.columns;
    config.siblings = size.lazy.siblings;
  }
  narrow_to_fit(config);
  // With FP8, the spare warps are busy widening V.
  ForwardConfig staged = config;
  staged.stage_output = true;
  if (!variant.fp8 && fits(staged)) config = staged;
  Shape& shape = config.shape;
  if (shape.warpgroups > 2) {
    // They drift apart by several blocks.
    raise_if_room(config, {&shape.head_stages, &shape.value_stages, &shape.head_stages,
                           &shape.value_stages, &shape.tile_stages});
  } else {
    raise_if_room(config, {&shape.tile_stages, &shape.head_stages});
    if (!variant.fp8) raise_if_room(config, {&shape.value_stages});
  }
  if (variant.fp8) raise_if_room(config, {&config.fp8_stages});
  return config;
}

// What every kernel of inference has.
ForwardConfig inference_config(const Unsized& problem, const SizeClass& size, Load kv) {
  const Variant variant = variant_of(problem, size, Access::kDirect);
  const bool products = problem.fp8_inputs() && problem.has(Operand::kV) &&
                        suits_fp8_products(variant.head_dim, variant.value_dim);
  return {.variant = variant,
          .shape = {},
          .q = Load::kCpAsync,
          .kv = kv,
          .pack_gqa = true,
          .split_kv = true,
          .fp8_products = products,
          .fp8_stages = variant.fp8 ? 1 : 0,
          .widens_queries = problem.fp8_inputs() && !products,
          .q_rope = problem.has(Operand::kQRope)};
}

// The dense kernel's loop and tiles, with either way of loading a cache.
ForwardConfig tall_config(const Unsized& problem, const SizeClass& size, Load kv) {
  ForwardConfig config = inference_config(problem, size, kv);
  const Variant& variant = config.variant;
  Shape& shape = config.shape;
  config.lazy = config.suits_lazy();
  shape = {2, columns_for(variant, padded(variant.value_dim) / 2, 12), 1, 2, 2};
  if (config.lazy)
    shape = {size.lazy.warpgroups, padded(variant.value_dim) > 192 ? 64 : size.lazy.columns, 1, 2,
             2};
  narrow_to_fit(config);
  if (variant.fp8) raise_if_room(config, {&config.fp8_stages, &config.fp8_stages});
  raise_if_room(config, {&shape.tile_stages});
  raise_if_room(config,
                {&shape.head_stages, &shape.value_stages, &shape.head_stages, &shape.value_stages});
  return config;
}

ForwardConfig cp_async_config(const Unsized& problem, const SizeClass& size) {
  ForwardConfig config = inference_config(problem, size, Load::kCpAsync);
  const Variant& variant = config.variant;
  const bool own_values = problem.has(Operand::kV);
  if (size.route == SizeClass::kCpAsync && own_values && variant.widest() <= kMostDim) {
    return tall_config(problem, size, Load::kCpAsync);
  }
  const bool narrow = variant.fp8 || variant.reads_directly() || variant.widest() > 128;
  const int columns = variant.widest() > kMostDim ? 32 : narrow ? 64 : 128;
  const bool tall =
      size.route == SizeClass::kCpAsync && !variant.fp8 && variant.widest() <= kMostDim;
  const bool halved = needs_halves(variant.value_dim);
  config.shape = {tall || halved ? 2 : 1, columns, 1, own_values ? 1 : 2, own_values ? 1 : 0};
  config.values_in_keys = !own_values;
  config.halved = halved;
  // Memory's latency is what limits this kernel, so all the room goes to blocks in flight.
  Shape& shape = config.shape;
  if (own_values) raise_if_room(config, {&shape.head_stages, &shape.value_stages});
  for (int stages = 2; stages < 8; ++stages) {
    if (variant.fp8) {
      raise_if_room(config, {&config.fp8_stages});
    } else {
      raise_if_room(config, {&shape.head_stages});
      if (own_values) raise_if_room(config, {&shape.value_stages});
    }
    if (stages == 2) raise_if_room(config, {&shape.tile_stages});
  }
  return config;
}

std::optional<KeyGradientConfig> fused_config(const Variant& variant) {
  const bool narrow = variant.head_dim <= kPanelColumns;
  if (variant.widest() > 128 || variant.reads_directly() ||
      (narrow && (variant.widest() > kPanelColumns || !variant.plain()))) {
    return std::nullopt;
  }
  KeyGradientConfig config{variant, {2, narrow ? 128 : 64, 1, 2, 2}, false, true};
  Shape& shape = config.shape;
  raise_if_room(config, {&shape.tile_stages, &shape.head_stages, &shape.value_stages});
  return fits(config) ? std::optional(config) : std::nullopt;
}

}  // namespace

std::optional<DecodeConfig> decode_config(const Unsized& problem, const SizeClass& size) {
  if (size.decode_rows == 0) return std::nullopt;
  Variant variant = variant_of(problem, size, Access::kDirect);
  if (variant.folds_late()) variant.folded = kernels::Folded::kNothing;
  const bool simple = problem.has(Operand::kV) && !problem.has(Operand::kWeights) &&
                      !problem.has(Operand::kQRope) && !variant.reads_directly() &&
                      !variant.dropout && !variant.max_scores && variant.rules.graph == nullptr;
  const bool sized = variant.widest() <= DecodeConfig::kMostDim && variant.head_dim % 32 == 0 &&
                     variant.value_dim % 32 == 0;
  if (!simple || !sized) return std::nullopt;
  const int team = ceil_div(size.decode_rows, kWarpRows);
  const auto alone = problem.packed ? DecodeConfig::kPacked : DecodeConfig::kDense;
  return DecodeConfig{variant,
                      size.decode_rows / team / 8,
                      problem.cached(),
                      size.requests == SizeClass::kAll ? alone : DecodeConfig::kStep,
                      problem.fp8_inputs(),
                      team};
}

ForwardConfig forward_config(const Unsized& problem, const SizeClass& size) {
  if (size.route == SizeClass::kPagedTma) return tall_config(problem, size, Load::kPagedTma);
  if (size.route == SizeClass::kLatent) return latent_config(problem, size.paired);
  return size.route == SizeClass::kTma ? tma_config(problem, size) : cp_async_config(problem, size);
}

QueryGradientConfig query_gradient_config(const Unsized& problem, const SizeClass& size) {
  const Variant variant = variant_of(problem, size, Access::kStaged);
  const int warpgroups = warpgroups_for(variant, size.tall_queries);
  const bool halved = needs_halves(variant.widest());
  const int sums = padded(tile_width(variant.head_dim, halved)) / 2;
  int columns = warpgroups == 3 ? 96 : columns_for(variant, sums, 16);
  if (variant.rules.graph != nullptr && variant.rules.count > 0) columns = std::min(columns, 96);
  // V is needed only at the start of a block's work, so one buffer does where room is short.
  QueryGradientConfig config{
      variant, {warpgroups, columns, 1, 2, variant.widest() > 192 ? 1 : 2}, halved};
  narrow_to_fit(config);
  Shape& shape = config.shape;
  if (shape.value_stages == 1) raise_if_room(config, {&shape.value_stages});
  raise_if_room(config, {&shape.tile_stages});
  return config;
}

KeyGradientConfig key_gradient_config(const Unsized& problem, const SizeClass& size) {
  const Variant variant = variant_of(problem, size, Access::kStaged);
  const bool halved = needs_halves(variant.widest());
  // The gradients of a dynamic mask's scores are sums over the group too.
  const bool split = size.group_parts > 1 && !problem.key_intervals;
  if (auto fused = fused_config(variant); fused && size.fuses) {
    fused->split = split;
    return *fused;
  }
  const int warpgroups = warpgroups_for(variant, size.tall_keys);
  const bool paired = padded(variant.head_dim) + padded(variant.value_dim) > 256;
  KeyGradientConfig config{variant, {warpgroups, 64, 1, 2, 2}, paired, false, split, halved};
  narrow_to_fit(config);
  Shape& shape = config.shape;
  raise_if_room(config, {&shape.tile_stages, &shape.head_stages, &shape.value_stages});
  return config;
}

TangentConfig tangent_config(const Unsized& problem, const SizeClass& size) {
  const Variant variant = variant_of(problem, size, Access::kStaged);
  TangentConfig config{variant,
                       {2, columns_for(variant, padded(variant.value_dim) / 2, 24), 1, 2, 2}};
  // A third warpgroup hides more of the others' softmax.
  if (variant.plain() && variant.widest() <= kPanelColumns) config.shape = {3, 64, 1, 2, 2};
  narrow_to_fit(config);
  raise_if_room(config, {&config.shape.tile_stages});
  return config;
}

ScoreOutputConfig score_output_config(const Unsized& problem, const SizeClass& size) {
  const bool gradient = problem.direction == FOVEATE_BACKWARD;
  const Variant variant = variant_of(problem, size, gradient ? Access::kStaged : Access::kDirect);
  ScoreOutputConfig config{
      variant, {variant.widest() > kMostDim ? 1 : 2, 128, 1, 1, gradient ? 1 : 0}, gradient};
  narrow_to_fit(config);
  raise_if_room(config, {&config.shape.head_stages});
  return config;
}

}  // namespace foveate::hopper

#include "gpu/portable/tiles.hpp"

#include <algorithm>
#include <array>

#include "gpu/runtime/target.hpp"
#include "gpu/steps/heuristics.hpp"
#include "gpu/steps/planned_schedule.hpp"

namespace foveate::portable {
namespace {

constexpr int kRegisterFile = 65536;
constexpr int kMostRegisters = 256;
constexpr int kSystemSharedBytes = 1024;  // of each CTA, beside its own
constexpr int kManyRows = 1024;

// Whether the forward pass takes the kernel of inference. With batch_invariant, nothing here may
// depend on the lengths; and never on the capacity, which rows_k is when the batch is ragged.
bool packs_heads(const Problem& problem, int multiprocessors) {
  if (problem.cached() || problem.splits > 1) return true;
  if (problem.key_intervals || problem.batch_invariant || problem.schedule != FOVEATE_SCHEDULE_AUTO)
    return false;
  const i64 tokens = i64{problem.batch_entries()} * problem.rows_q;
  if (tokens <= i64{kStripeRows} * problem.sequences) return true;
  const bool leaves_idle = tokens * problem.heads < i64{128} * multiprocessors;
  return leaves_idle && !problem.ragged() &&
         problem.rows_k >= std::max<i64>(1024, i64{8} * problem.rows_q);
}

bool suits(const Config& config) {
  const Shape& shape = config.shape;
  // A summarised mask comes in words of 32 bits.
  if (config.score_columns() < (config.variant.mask == Access::kStaged ? 32 : 16)) return false;
  if (config.variant.key_intervals != Access::kNone && shape.rows() > rules::PackedKeyBlock::kSize)
    return false;
  if (config.fused) return shape.staged && shape.columns >= 32;
  return shape.staged || !config.fp8_queries;
}

bool splits_floats(const Config& config, const gpu::Target& target) {
  return config.variant.element == Element::kFloat32 && target.splits_floats();
}

// A thread's registers: sums and scores, and a margin for addresses, operands and the rules.
int registers_of(const Config& config, bool splits) {
  const Variant& variant = config.variant;
  // It waits more than it multiplies, so more CTAs are worth a few spills.
  if (config.pass == Pass::kShortBackward) return 96 + padded(variant.widest());
  const Shape& shape = config.shape;
  const int head_sums = shape.slice_of(variant.head_dim) / 2;
  const int value_sums = shape.slice_of(variant.value_dim) / 2;
  int sums = shape.columns / 2;
  if (config.makes_values()) sums = value_sums;
  if (config.pass == Pass::kQueryGradient) sums = head_sums;
  if (config.pass == Pass::kKeyGradient) sums = head_sums + value_sums;
  int scores = (config.holds_values() ? 2 : 1) * config.score_columns() / 2;
  if (config.pass == Pass::kTangent) scores += shape.columns / 4 + 16;
  if (variant.element == Element::kFloat32)
    scores += splits ? 36 : std::max(shape.columns / 2, sums);
  const bool direct = variant.bias != Access::kNone || variant.reads_directly();
  const int rules = direct ? 16 + config.score_columns() / 4 : variant.plain() ? 0 : 16;
  if (config.fused) {
    const int of_queries = shape.columns * padded(variant.head_dim) / shape.threads();
    scores = std::max(scores, of_queries / shape.stripes);
  }
  const int loads = config.packs_and_splits || !shape.staged ? 24 : 0;
  return shape.stripes * (sums + scores + rules) + loads + 64;
}

// An estimate of the time for a sequence of `rows`, for comparing shapes alone.
double cost_of(const Config& config, int rows, bool async_copies) {
  const Shape& shape = config.shape;
  const bool gradient = config.pass == Pass::kQueryGradient || config.pass == Pass::kKeyGradient ||
                        config.pass == Pass::kTangent;
  // The share of the work that each further slice adds.
  const double repeated = config.fused ? 0.05 : gradient ? 0.6 : 0.5;
  const double products = (1 + repeated * (shape.slices - 1)) * (1 + 0.25 / shape.stripes) *
                          (1 + 12.0 / shape.columns) * (shape.staged ? 1 : 2);
  // Loading a block costs as much as this many rows' products, more so from memory or with sums to
  // add.
  const double loads = rows <= 64 ? 160 : config.fused ? 48 : 16;
  const double tiles = ceil_div(rows, shape.rows());
  const int idle_warps = std::max(8 - shape.resident * shape.threads() / 32, 0);
  const bool overlaps = shape.stages > 1 && async_copies;
  const double waits = shape.resident == 1 ? (overlaps ? 1.08 : 1.5) : overlaps ? 1 : 1.2;
  return tiles * (shape.rows() * products + loads) * (1 + 0.08 * idle_warps) * waits;
}

std::vector<Shape> shapes_for(const Config& config, const gpu::Target& target, bool async_copies) {
  const bool score_output = config.pass == Pass::kWeights || config.pass == Pass::kBiasGradient;
  const bool float32 = config.variant.element == Element::kFloat32;
  const bool wide = float32 && !splits_floats(config, target);
  // Beyond 64 columns only plain rules gain.
  const int most_columns = wide                                                            ? 32
                           : float32 || config.packs_and_splits || !config.variant.plain() ? 64
                                                                                           : 128;
  std::vector<Shape> shapes;
  for (int warps = target.amd ? 2 : 1; warps <= 8; warps *= 2) {
    for (int slices = ceil_div(4, warps); warps * slices <= 8; slices *= 2) {
      for (int columns = most_columns; columns >= 16; columns /= 2) {
        for (int stripes = 1; stripes <= (wide || score_output ? 1 : 2); ++stripes) {
          if (score_output && slices > 1) continue;
          for (const bool staged : {true, false}) {
            shapes.push_back({warps, stripes, slices, columns, 1, staged, 1});
            if (async_copies && !score_output)
              shapes.push_back({warps, stripes, slices, columns, 2, staged, 1});
          }
        }
      }
    }
  }
  return shapes;
}

int resident_of(const Config& config, int registers, const gpu::DeviceInfo& device) {
  const int threads = config.shape.threads();
  return std::min({(gpu::shared_limit(device) + kSystemSharedBytes) /
                       (config.shared_bytes() + kSystemSharedBytes),
                   kRegisterFile / (threads * std::min(registers, kMostRegisters)), 512 / threads});
}

// With `columns` of 0, any width of block will do.
std::optional<Config> cheapest(Config config, const gpu::DeviceInfo& device, int rows,
                               int columns) {
  const gpu::Target target = gpu::parse_target(gpu::plain_target(device));
  const int most_bytes = gpu::shared_limit(device);
  const bool async_copies = target.has_async_copies() && !config.variant.fp8 && !config.unaligned;
  std::optional<Config> best;
  double least = 0;
  for (const Shape& shape : shapes_for(config, target, async_copies)) {
    config.shape = shape;
    const int bytes = config.shared_bytes();
    if (bytes > most_bytes || (columns != 0 && shape.columns != columns)) continue;
    if (!suits(config)) continue;
    const int registers = registers_of(config, splits_floats(config, target));
    config.shape.resident = resident_of(config, registers, device);
    const double spills = registers > kMostRegisters ? registers / 32.0 : 1;
    const double cost = cost_of(config, rows, async_copies) * spills;
    if (!best || cost < least) {
      best = config;
      least = cost;
    }
  }
  return best;
}

std::string include(const std::string& name) {
  return "#include \"kernels/portable/" + name + "\"\n";
}

}  // namespace

i64 sums_a_head(const Problem& problem) {
  return i64{round_up(problem.rows_q, 8)} * padded(problem.head_dim);
}

std::vector<SizeClass> short_classes(const gpu::Unsized& problem) {
  const Variant variant = problem.variant(Access::kDirect, Access::kDirect);
  const bool trains = !problem.cached() && !problem.packed && !problem.fp8_inputs() &&
                      problem.direction != FOVEATE_TANGENT;
  const bool simple = !problem.key_intervals && !problem.has(Operand::kKeyScores) &&
                      !problem.has(Operand::kWeights) && variant.rules.graph == nullptr;
  // A bias's gradient is then not that of the scores.
  const bool two_gradients = problem.has(Operand::kDbias) && variant.rules.derivative;
  if (!trains || !simple || two_gradients || variant.element == Element::kFloat32 ||
      variant.widest() > 128) {
    return {};
  }
  return {{.short_rows = 32}, {.short_rows = 64}};
}

int short_rows_of(const Problem& problem, const gpu::DeviceInfo& device) {
  constexpr i64 kFewestWaves = 4;  // that are worth kernels of their own
  const int longest = std::max(problem.rows_q, problem.rows_k);
  const bool free =
      problem.schedule == FOVEATE_SCHEDULE_AUTO && problem.splits == 0 && !problem.batch_invariant;
  if (longest > 64 || std::min(problem.rows_q, problem.rows_k) == 0 || !free || problem.ragged() ||
      problem.group_size() != 1 ||
      i64{problem.sequences} * problem.heads < kFewestWaves * device.multiprocessors ||
      !device.amd_target.empty() || short_classes(problem).empty()) {
    return 0;
  }
  return longest <= 32 ? 32 : 64;
}

SizeClass classify(const Problem& problem, const gpu::DeviceInfo& device) {
  if (const int rows = short_rows_of(problem, device)) return {.short_rows = rows};
  if (problem.direction == FOVEATE_TANGENT) return {};
  if (problem.direction == FOVEATE_BACKWARD) {
    constexpr int kFewestKeys = 448;
    const i64 sums = sums_a_head(problem) * problem.batch_entries() * problem.heads;
    return {.fuses = gpu::repays_fusing(problem, kFewestKeys, sums)};
  }
  if (!packs_heads(problem, device.multiprocessors)) return {};
  const i64 rows = gpu::most_packed_rows(problem);
  return {rows <= 16   ? 16
          : rows <= 64 ? 64
                       : kManyRows,
          gpu::suits_stream_k(problem, kStripeRows, 16)};
}

std::vector<SizeClass> classes(const gpu::Unsized& problem) {
  std::vector<SizeClass> all = short_classes(problem);
  if (problem.direction == FOVEATE_BACKWARD) {
    all.insert(all.end(), {{}, {.fuses = true}});
    return all;
  }
  if (problem.key_intervals || problem.direction == FOVEATE_TANGENT) return {SizeClass{}};
  all.insert(all.end(), {{16}, {64}, {kManyRows}});
  if (!problem.packed) all.push_back({16, true});
  if (!problem.cached()) all.emplace_back();
  return all;
}

std::optional<Config> configure(const gpu::Unsized& problem, Pass pass, const SizeClass& size,
                                const gpu::DeviceInfo& device) {
  const bool packs = pass == Pass::kForward && size.packed_rows != 0;
  Config config{.variant = problem.variant(Access::kDirect, Access::kStaged),
                .pass = pass,
                .shape = {},
                .packs_and_splits = packs,
                .paged = problem.has(Operand::kPageTable),
                .values_in_keys = !problem.has(Operand::kV),
                .fp8_queries = problem.fp8_inputs(),
                .fnuz = problem.fnuz(),
                .unaligned = problem.unaligned_cache(),
                .q_rope = problem.has(Operand::kQRope)};
  config.stream_k = packs && size.stream_k;
  Variant& variant = config.variant;
  if (variant.element == Element::kFloat32 || config.fp8_queries || variant.folds_late())
    variant.folded = kernels::Folded::kNothing;

  if (size.short_rows != 0) {
    if (!device.amd_target.empty()) return std::nullopt;
    config.shape = {size.short_rows / kStripeRows, 1, 1, size.short_rows, 1, true, 1};
    config.shape.resident = resident_of(config, registers_of(config, false), device);
    return config.shared_bytes() <= gpu::shared_limit(device) ? std::optional(config)
                                                              : std::nullopt;
  }
  if (pass == Pass::kPrePost) {
    variant = {variant.element, variant.head_dim, variant.value_dim, kernels::Folded::kNothing};
    config.shape = {4, 1, 1, 16, 0, false, variant.head_dim > 128 ? 2 : 4};
    return config;
  }
  if (pass == Pass::kKeyGradient && size.fuses && !problem.key_intervals && !variant.rules.learns &&
      variant.element != Element::kFloat32 && variant.widest() <= 256 &&
      device.amd_target.empty()) {
    config.fused = true;
    // Fewer keys would add to each query's sums too often.
    const std::optional<Config> fused = cheapest(config, device, kManyRows, 0);
    if (fused && fused->shape.rows() >= 64) return fused;
    config.fused = false;
  }

  // The block's width decides the bits, so it is chosen before the lengths are looked at.
  const auto reference = [&] { return cheapest(config, device, packs ? 16 : kManyRows, 0); };
  if (variant.mask == Access::kStaged && (packs || pass == Pass::kWeights || !reference())) {
    variant.mask = Access::kDirect;
  }
  const std::optional<Config> usual = reference();
  if (!usual) return std::nullopt;
  return cheapest(config, device, packs ? size.packed_rows : kManyRows, usual->shape.columns);
}

gpu::KernelSpec spec_of(const Config& config, const std::string& target) {
  constexpr std::array kKernels{"forward",      "query_gradient", "key_gradient", "score_output",
                                "score_output", "pre_post",       "tangent",      "short_backward"};
  const auto& [variant, pass, shape, packs_and_splits, paged, values_in_keys, fp8_queries, fused,
               stream_k, fnuz, unaligned, q_rope] = config;
  const auto& [warps, stripes, slices, columns, stages, staged, resident] = shape;
  const std::string kernel = kKernels.at(static_cast<std::size_t>(pass));
  const std::string spelled = gpu::braced(
      variant, "Pass{" + std::to_string(static_cast<int>(pass)) + "}",
      gpu::braced(warps, stripes, slices, columns, stages, staged, resident), packs_and_splits,
      paged, values_in_keys, fp8_queries, fused, stream_k, fnuz, unaligned, q_rope);
  return {
      "foveate_portable_" + kernel,
      (splits_floats(config, gpu::parse_target(target)) ? "#define FOVEATE_SPLITS_FLOATS\n" : "") +
          gpu::rules_preamble(variant) + include("config.hpp") +
          "namespace foveate::portable {\nconstexpr Config kConfig" + spelled + ";\n}\n" +
          (fused ? include("fused.cuh") : "") + include(kernel + ".cuh"),
      target};
}

}  // namespace foveate::portable

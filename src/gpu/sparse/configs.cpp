#include "gpu/sparse/configs.hpp"

#include <array>
#include <vector>

#include "gpu/hopper/specs.hpp"
#include "gpu/runtime/target.hpp"
#include "gpu/steps/matrices.hpp"
#include "gpu/steps/variant.hpp"
#include "kernels/sparse/params.hpp"

namespace foveate::sparse {
namespace {

// No run of kernels/fragment/carry.cuh is shorter.
constexpr int kShortestRun = 2048;

Config features_of(const SparseProblem& problem, Pass pass, const gpu::Target& target) {
  const Problem& dense = problem.dense;
  const rules::KeyLists& lists = problem.operands.lists;
  const bool differentiates = pass == Pass::kBackward || pass == Pass::kScoreGradient;
  const bool float32 = dense.dtype == FOVEATE_FLOAT32;
  const bool fp8_keys = is_fp8(dense.layouts[Operand::kK].dtype);
  return {.element = element_of(dense.dtype),
          .pass = pass,
          .head_dim = dense.head_dim,
          .value_dim =
              pass == Pass::kMass ? (problem.scaled_rows ? dense.value_dim : 0) : dense.value_dim,
          .keys = problem.scaled_rows ? Storage::kScaledRows
                  : fp8_keys          ? Storage::kFp8
                                      : Storage::kPlain,
          .fnuz = dense.fnuz(),
          .unaligned = gpu::has_unaligned_cache(dense),
          .values_in_keys =
              (pass == Pass::kForward || pass == Pass::kBackward) && problem.values_in_keys(),
          .softcap = dense.scores.softcap != 0,
          .long_lists =
              pass == Pass::kForward && lists.keep * lists.block > (float32 ? 1 : 4) * kShortestRun,
          .separate_dv = problem.separate_dv(),
          // Thousands of fp32 additions would show in an fp32 result.
          .fixed_point = differentiates && (dense.deterministic || target.amd || float32),
          .weighted = problem.weighted,
          .fp8_queries = dense.fp8_inputs(),
          .span = pass == Pass::kScores && problem.weighted
                      ? round_up(problem.operands.members(), 8)
                      : 1};
}

// The best first. Tall tiles read a streamed row for more products, and two stages hide the
// reading.
std::vector<Config> candidates(Config config, int members, const gpu::Target& target, bool hopper) {
  const bool float32 = config.element == Element::kFloat32;
  const bool copies_plainly = config.pass == Pass::kScores
                                  ? !config.fp8_queries
                                  : config.keys == Storage::kPlain && !config.unaligned;
  std::vector<Config> found;
  const auto add = [&](int rows, int warps, int slices, std::initializer_list<int> widths) {
    config.wgmma = hopper && rows == warps * kStripeRows && warps % 4 == 0;
    for (int stages = target.has_async_copies() && copies_plainly ? 2 : 1; stages > 0; --stages) {
      for (const int columns : widths) {
        config.shape = {rows, columns, warps, slices, stages};
        if (!float32 || columns < 64) found.push_back(config);
      }
    }
  };
  if (config.pass == Pass::kScores) {
    if (hopper) add(256, 16, 1, {256, 128, 64});
    if (!float32) add(128, 4, 1, {64, 32});
    add(64, 4, 1, {64, 32, 16});
    add(32, 2, 1, {16});
    return found;
  }
  const int tallest = members > 32 && !float32 ? 64 : members > 16 ? 32 : 16;
  for (int rows = tallest; rows >= kStripeRows; rows /= 2) {
    const int warps = greater(rows / kStripeRows, target.amd ? 2 : 1);
    if (rows == 64) {
      add(rows, warps, 2, {64, 32});
    } else {
      add(rows, warps, 4, {64, 32, 16});
    }
  }
  return found;
}

std::string sparse_include(const std::string& name) {
  return "#include \"kernels/sparse/" + name + "\"\n";
}

}  // namespace

bool takes_wgmma(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  return device.major == 9 && device.minor == 0 && !device.portable_only &&
         problem.dense.backend != FOVEATE_BACKEND_PORTABLE &&
         problem.dense.dtype != FOVEATE_FLOAT32;
}

Config configure(const SparseProblem& problem, Pass pass, const gpu::DeviceInfo& device) {
  const std::string name = gpu::plain_target(device);
  const gpu::Target target = gpu::parse_target(name);
  const Config config = features_of(problem, pass, target);
  if (config.element == Element::kBFloat16 && !target.has_bfloat16()) {
    fail(FOVEATE_UNSUPPORTED, "q is bfloat16 or FP8, which ", name,
         " can't multiply; use float16 or float32");
  }
  const int widest = greater(config.head_dim, config.value_dim);
  if (widest > kMostDim) {
    fail(FOVEATE_UNSUPPORTED, "a head has ", widest,
         " columns, but the sparse kernels take at most ", kMostDim);
  }
  const rules::ScaledRow row{config.head_dim, config.value_dim};
  if (problem.scaled_rows &&
      (config.unaligned || row.wide_byte(row.value_dim) % gpu::kAlignment != 0)) {
    fail(FOVEATE_UNSUPPORTED,
         "on a GPU, the scaled rows of k must have 512 values, and start on 16-byte lines");
  }
  const bool hopper = takes_wgmma(problem, device);
  for (const Config& candidate : candidates(config, problem.operands.members(), target, hopper)) {
    if (candidate.shared_bytes() <= gpu::shared_limit(device)) return candidate;
  }
  fail(FOVEATE_UNSUPPORTED, "no tile fits in the ", gpu::shared_limit(device),
       " bytes of shared memory of ", device.name, " when a head has ", widest, " columns of ",
       dtype_text(problem.dense.dtype));
}

Config key_gradient_after(Config backward, int members) {
  backward.pass = Pass::kKeyGradient;
  backward.shape = {round_up(members, backward.shape.rows), 64, 8, 1, 1};
  backward.softcap = backward.hands_over = false;
  return backward;
}

gpu::ListedKernel kernel_of(const Config& config, const std::string& target) {
  constexpr std::array kNames{"forward",      "mass",           "backward",
                              "key_gradient", "score_gradient", "scores"};
  const auto& [element, pass, head_dim, value_dim, shape, keys, fnuz, unaligned, values_in_keys,
               softcap, long_lists, separate_dv, fixed_point, weighted, fp8_queries, wgmma, span,
               hands_over] = config;
  const auto& [rows, columns, warps, slices, stages] = shape;
  const std::string name = kNames.at(static_cast<std::size_t>(pass));
  const std::string spelled = gpu::braced(
      element, concat("Pass{", static_cast<int>(pass), "}"), head_dim, value_dim,
      gpu::braced(rows, columns, warps, slices, stages),
      concat("Storage{", static_cast<int>(keys), "}"), fnuz, unaligned, values_in_keys, softcap,
      long_lists, separate_dv, fixed_point, weighted, fp8_queries, wgmma, span, hands_over);
  const std::string source = std::string(wgmma ? "#define FOVEATE_SPARSE_WGMMA\n" : "") +
                             (hands_over ? "#define FOVEATE_SPARSE_HANDS_OVER\n" : "") +
                             gpu::rules_preamble(config.as_portable().variant) +
                             sparse_include("config.hpp") +
                             "namespace foveate::sparse {\nconstexpr Config kConfig" + spelled +
                             ";\n}\n" + sparse_include(name + ".cuh");
  return {{"foveate_sparse_" + name, source, wgmma ? hopper::kTarget : target},
          {shape.threads(), config.shared_bytes()}};
}

gpu::ListedKernel kernel_of(Small kernel, Element element, const std::string& target) {
  constexpr std::array kNames{"combine", "compact", "prepare", "round_sums", "select"};
  const std::string name = kNames.at(static_cast<std::size_t>(kernel));
  const bool rounds = kernel == Small::kCombine || kernel == Small::kRoundSums;
  return {{"foveate_sparse_" + name,
           (rounds ? gpu::element_preamble(element) : "") + sparse_include(name + ".cuh"), target},
          {kSmallThreads,
           kernel == Small::kSelect ? kSelectSharedBytes : kernels::kSmallKernelSharedBytes}};
}

}  // namespace foveate::sparse

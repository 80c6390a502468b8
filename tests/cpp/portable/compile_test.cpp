// Compiles a covering set of the portable kernels for every chip, and inspects the results.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "aot/list_kernels.hpp"
#include "api/planner.hpp"
#include "gpu/portable/tiles.hpp"
#include "gpu/runtime/target.hpp"
#include "gpu/support.hpp"

namespace foveate::portable {
namespace {

using enum Pass;

constexpr std::array kPasses{kForward, kQueryGradient, kKeyGradient, kWeights, kBiasGradient};

Problem training(int dim, foveate_dtype dtype = FOVEATE_FLOAT16) {
  Problem problem;
  problem.dtype = dtype;
  problem.sequences = 4;
  problem.rows_q = problem.rows_k = 8192;
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.head_dim = problem.value_dim = dim;
  problem.scores.scale = 0.1F;
  problem.layouts[Operand::kV].present = true;
  return problem;
}

Problem decoding(Problem problem, foveate_dtype cache = 0) {
  problem.rows_q = 1;
  problem.layouts[Operand::kCacheSeqlens].present = problem.layouts[Operand::kPageTable].present =
      true;
  problem.layouts[Operand::kK].dtype = cache;
  return problem;
}

Problem with_fp8_queries(Problem problem) {
  problem.layouts[Operand::kQ].dtype = problem.layouts[Operand::kK].dtype = FOVEATE_FLOAT8_E4M3;
  return problem;
}

Problem with_q_rope(Problem problem) {
  problem.head_dim = 576;
  problem.value_dim = 512;
  problem.layouts[Operand::kV].present = false;
  problem.layouts[Operand::kQRope].present = true;
  return problem;
}

Problem unaligned(Problem problem) {
  problem.cache_starts_unaligned = true;
  return problem;
}

Problem splitting(Problem problem) {
  problem.splits = 4;
  return problem;
}

Problem windows(Problem problem) {
  problem.sequences = 4096;
  problem.rows_q = problem.rows_k = 49;
  problem.kv_heads = problem.heads;
  return problem;
}

Problem with_every_rule(Problem problem) {
  for (const Operand rule : {Operand::kMask, Operand::kBias, Operand::kAlibiSlopes})
    problem.layouts[rule].present = true;
  problem.scores.softcap = 30;
  problem.dropped_steps = 6554;
  return problem;
}

std::optional<Config> choose_config(Problem problem, Pass pass, const gpu::DeviceInfo& chip) {
  problem.direction = pass == kForward || pass == kWeights ? FOVEATE_FORWARD : FOVEATE_BACKWARD;
  if (pass == kTangent) problem.direction = FOVEATE_TANGENT;
  return configure(problem, pass, classify(problem, chip), chip);
}

struct Case {
  const char* architecture;
  std::string name;
  Problem problem;
  Pass pass;
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.architecture << '_' << test.name; }

// Each alone, as the compiler lays a kernel out differently with each.
void add_each_rule(const char* architecture, std::vector<Case>& cases) {
  const auto add = [&](const std::string& name, auto change) {
    Problem problem = training(64);
    change(problem);
    cases.push_back({architecture, name + "_forward", problem, kForward});
    cases.push_back({architecture, name + "_dk", problem, kKeyGradient});
  };
  for (const Operand rule : {Operand::kAlibiSlopes, Operand::kMask, Operand::kBias})
    add(name_of(rule), [rule](Problem& problem) { problem.layouts[rule].present = true; });
  add("softcap", [](Problem& problem) { problem.scores.softcap = 30; });
  add("dropout", [](Problem& problem) { problem.dropped_steps = 6554; });
  add("dynamic_mask", [](Problem& problem) { problem.key_intervals = true; });
}

std::vector<Case> cases() {
  const Problem bfloat = training(128, FOVEATE_BFLOAT16);
  std::vector<Case> all{
      {"sm_75", "forward", training(128), kForward},
      {"sm_75", "dk", training(64), kKeyGradient},
      {"sm_75", "decode_fp8", decoding(training(128), FOVEATE_FLOAT8_E4M3), kForward},
      {"sm_90a", "forward", bfloat, kForward},
      {"sm_80", "dq", bfloat, kQueryGradient},
      {"sm_86", "dk", bfloat, kKeyGradient},
      {"sm_86", "dbias", with_every_rule(training(59)), kBiasGradient},
      {"sm_89", "dq_512", training(512), kQueryGradient},
      {"sm_80", "around_fused", bfloat, kPrePost},
      {"sm_90a", "float32", training(128, FOVEATE_FLOAT32), kKeyGradient},
      {"sm_90a", "short", windows(training(32, FOVEATE_BFLOAT16)), kShortBackward},
      {"sm_75", "short", windows(training(64)), kShortBackward},
      {"sm_100", "forward", training(256), kForward},
      {"sm_120", "decode", decoding(bfloat), kForward},
      {"sm_89", "split", splitting(decoding(bfloat)), kForward},
      {"sm_89", "decode_fp8_queries", with_fp8_queries(decoding(bfloat)), kForward},
      {"sm_80", "q_rope", with_q_rope(decoding(bfloat)), kForward},
      {"gfx90a", "forward", bfloat, kForward},
      {"gfx90a", "dq", training(64), kQueryGradient},
      {"gfx942", "dk", bfloat, kKeyGradient},
      {"gfx942", "decode_fp8", decoding(bfloat, FOVEATE_FLOAT8_E4M3), kForward},
      {"gfx950", "rules", with_every_rule(training(64, FOVEATE_BFLOAT16)), kForward},
      {"gfx942", "decode_fnuz", decoding(bfloat, FOVEATE_FLOAT8_E4M3_FNUZ), kForward},
      {"gfx942", "q_rope", with_q_rope(decoding(bfloat)), kForward},
      {"sm_80", "tangent", bfloat, kTangent},
      {"gfx942", "tangent", training(64), kTangent},
      {"sm_90a", "unaligned", unaligned(decoding(training(59))), kForward},
  };
  add_each_rule("gfx90a", all);
  return all;
}

// The number that follows or precedes `label` in the compiler's report.
int reported(const std::string& log, const std::string& label) {
  const std::size_t at = log.find(label);
  if (at == std::string::npos) throw std::runtime_error(label + " isn't in: " + log);
  return std::stoi(log.substr(label.ends_with(": ") ? at + label.size() : log.rfind(' ', at - 1)));
}

int matrix_instructions(const std::vector<char>& image, bool amd) {
  int count = 0;
  for (std::size_t at = 0; at + 16 <= image.size(); at += amd ? 4 : 16) {
    u32 word = 0;
    std::memcpy(&word, &image[at], sizeof word);
    // HMMA; or the 16 x 16 x 16 MFMA for fp16, and for bf16 on gfx90a and on later chips.
    const u32 opcode = amd ? word >> 16U : word & 0xfffU;
    count +=
        (amd ? opcode == 0xd3cd || opcode == 0xd3e7 || opcode == 0xd3e1 : opcode == 0x23c) ? 1 : 0;
  }
  return count;
}

// What a thread of NVIDIA's forward and tangent kernels keeps in local memory: see carry.cuh.
int carried_bytes(const Config& config) {
  const bool carries = config.pass == kForward || config.pass == kTangent;
  if (!carries || config.variant.element == Element::kFloat32) return 0;
  return config.shape.stripes * (2 * config.shape.slice_of(config.variant.value_dim) + 16);
}

bool lacks_a_compiler(const std::string& target) {
  try {
    gpu::compilation_key({"", "", target});
    return false;
  } catch (const Failure&) {
    return true;
  }
}

using PortableKernels = testing::TestWithParam<Case>;

TEST_P(PortableKernels, CompileCleanly) {
  const Case& test = GetParam();
  const gpu::DeviceInfo& chip = aot::gpu_architecture(test.architecture);
  const std::string target = gpu::plain_target(chip);
  if (lacks_a_compiler(target)) GTEST_SKIP() << "no compiler for " << target;
  const bool amd = gpu::parse_target(target).amd;
  const Config config = choose_config(test.problem, test.pass, chip).value_or(Config{});
  const gpu::Compiled compiled = gpu::compile(spec_of(config, target));
  if (!std::string_view(compiled.image.data(), 4).ends_with("ELF")) {
    GTEST_SKIP() << "this NVRTC is older than " << target << ", and made PTX";
  }
  EXPECT_EQ(compiled.log.find("warning"), std::string::npos) << compiled.log;
  // A few registers, which are stored once a tile.
  const char* const label = amd ? "ScratchSize [bytes/lane]: " : " bytes stack frame";
  EXPECT_LE(reported(compiled.log, label), 64 + (amd ? 0 : carried_bytes(config))) << compiled.log;
  if (test.problem.dtype != FOVEATE_FLOAT32 && test.pass != kPrePost) {
    EXPECT_GE(matrix_instructions(compiled.image, amd), 16);
  }
}

INSTANTIATE_TEST_SUITE_P(, PortableKernels, testing::ValuesIn(cases()),
                         testing::PrintToStringParamName());

// Between them these variants take every kernel but those of attention itself.
constexpr std::array kVariants{
    "cache dtype=fp16 head_dim=64 value_dim=64 mask=true",
    "backward dtype=fp16 head_dim=64 value_dim=64 mask=true sinks=true bias=true "
    "bias_gradient=true",
    "dynamic_mask dtype=fp16 head_dim=64 value_dim=64 causal=true gradients=true", "merge"};

using SmallPortableKernels = testing::TestWithParam<std::string>;

TEST_P(SmallPortableKernels, CompileCleanly) {
  if (lacks_a_compiler(GetParam())) GTEST_SKIP() << "no compiler for " << GetParam();
  std::set<std::string> compiled;
  for (const char* variant : kVariants) {
    for (const gpu::KernelSpec& spec :
         aot::list_kernels(aot::parse_entry(variant), GetParam(), built_backends())) {
      if (spec.entry.starts_with("foveate_portable") || !compiled.insert(spec.entry).second)
        continue;
      const std::string log = gpu::compile(spec).log;
      EXPECT_EQ(log.find("warning"), std::string::npos) << log;
    }
  }
  EXPECT_GE(compiled.size(), 9U);
}

INSTANTIATE_TEST_SUITE_P(, SmallPortableKernels, testing::Values("sm_75", "gfx90a"),
                         [](const auto& test) { return test.param; });

using OtherChips = support::WithNvrtc;

TEST_F(OtherChips, OneNewerThanTheCompilerGetsPtx) {
  gpu::KernelSpec spec = tiny_kernel("tiny");
  spec.target = "sm_990";
  const std::vector<char> image = gpu::compile(spec).image;
  ASSERT_EQ(image.back(), '\0');
  EXPECT_TRUE(support::contains(image.data(), ".entry tiny"));
}

TEST(PortableTargets, AnUnsupportedChipIsNamedBesideTheSupportedOnes) {
  const gpu::DeviceInfo radeon{.name = "Radeon", .amd_target = "gfx1100"};
  const gpu::DeviceInfo volta{.name = "V100", .major = 7};
  for (const char* text : {"Radeon is a gfx1100", "from 7.5", "gfx90a, gfx942, gfx950"}) {
    EXPECT_TRUE(support::fails([&] { gpu::plain_target(radeon); }, FOVEATE_UNSUPPORTED, text));
  }
  EXPECT_TRUE(support::fails([&] { gpu::plain_target(volta); }, FOVEATE_UNSUPPORTED,
                             "V100 has compute capability 7.0"));
}

TEST(PortableTargets, AWrongCompilerIsNamed) {
  const gpu::KernelSpec spec{"tiny", "", "gfx942"};
  const auto with = [&](const char* clang, foveate_status status, const char* text) {
    const support::ScopedSetting setting("FOVEATE_CLANG", clang);
    return support::fails([&] { gpu::compile(spec); }, status, text);
  };
  EXPECT_TRUE(with("/no/such/clang", FOVEATE_UNAVAILABLE, "FOVEATE_CLANG is /no/such/clang"));
  EXPECT_TRUE(
      with("/bin/true", FOVEATE_DEVICE_ERROR, "/bin/true couldn't compile tiny for gfx942"));
}

TEST(PortableTiles, FitEveryChipAtEveryDim) {
  for (const gpu::DeviceInfo& chip : aot::gpu_architectures()) {
    for (const foveate_dtype dtype : {FOVEATE_FLOAT16, FOVEATE_FLOAT32}) {
      // 64 KiB have no room for 16 rows of two fp32 matrices that are any wider.
      const int most = dtype == FOVEATE_FLOAT32 && chip.shared_bytes <= 65536 ? 448 : kMostValueDim;
      for (int dim = most; dim > 0; dim -= 37) {
        const Problem plain = training(dim, dtype);
        for (const Problem& problem : {plain, with_every_rule(plain), decoding(plain)}) {
          for (const Pass pass : std::span(kPasses).first(problem.cached() ? 1 : kPasses.size())) {
            const std::optional<Config> config = choose_config(problem, pass, chip);
            ASSERT_TRUE(config && config->shared_bytes() <= chip.shared_bytes &&
                        config->shape.resident > 0)
                << chip.name << ", dim " << dim << ", pass " << static_cast<int>(pass);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace foveate::portable

// Compiles a covering set of the Hopper kernels with the real NVRTC, and reads ptxas's report.
#include <gtest/gtest.h>

#include <cstring>
#include <limits>
#include <regex>
#include <string>
#include <vector>

#include "aot/list_kernels.hpp"
#include "gpu/hopper/specs.hpp"
#include "gpu/hopper/tiles.hpp"
#include "gpu/steps/dynamic_mask.hpp"
#include "gpu/steps/small_kernels.hpp"
#include "gpu/support.hpp"

namespace foveate::hopper {
namespace {

using enum Operand;

constexpr int kAnySpills = std::numeric_limits<int>::max();

SizeClass size_of(const Problem& problem) {
  return classify(problem, aot::gpu_architecture(kTarget));
}

struct Case {
  std::string name;
  Problem problem;
  int most_spills = 0;  // in bytes

  Case(std::string title, int head_dim, int value_dim) : name(std::move(title)) {
    problem.dtype = FOVEATE_BFLOAT16;
    problem.sequences = 4;
    problem.rows_q = problem.rows_k = 8192;
    problem.heads = 32;
    problem.kv_heads = 8;
    problem.head_dim = head_dim;
    problem.value_dim = value_dim;
    problem.scores.scale = 0.1F;
    problem.layouts[kV].present = true;
  }

  Case& with(Operand operand, foveate_dtype dtype = FOVEATE_BFLOAT16) {
    const i64 keys = problem.rows_k;
    problem.layouts[operand] = {true, dtype, {1, problem.rows_q, 1, problem.rows_k}, 0, keys, 0, 1};
    return *this;
  }

  template <class Change>
  Case& where(Change change) {
    change(problem);
    return *this;
  }

  Case& decoding(int queries = 1) {
    problem.rows_q = queries;
    return with(kCacheSeqlens).with(kPageTable);
  }

  Case& in_pages(int size, foveate_dtype dtype = FOVEATE_BFLOAT16) {
    for (const auto& [operand, dim] : {std::pair(kK, problem.head_dim), {kV, problem.value_dim}}) {
      const i64 row = i64{problem.kv_heads} * dim;
      problem.layouts[operand] = {true, dtype, {4096, size, problem.kv_heads, dim}, size * row, row,
                                  dim,  1};
    }
    return *this;
  }

  // A packed batch.
  Case& step(int tokens, int longest) {
    problem.packed = true;
    problem.max_seqlen_q = longest;
    return decoding(tokens);
  }

  Case& spilling(int bytes) {
    most_spills = bytes;
    return *this;
  }

  // A few spilled registers are the price of a rare combination.
  Case& untuned() { return spilling(kAnySpills); }
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }

void half(Problem& problem) { problem.dtype = FOVEATE_FLOAT16; }
void softcap(Problem& problem) { problem.scores.softcap = 30; }
void dropout(Problem& problem) { problem.dropped_steps = 6554; }
void packed_keys(Problem& problem) { problem.key_intervals = true; }
void shard(Problem& problem) { problem.causal_shard = true; }
void latent(Problem& problem) { problem.layouts[kV].present = false; }
void latent_in_pages(Problem& problem) {
  latent(problem);
  problem.layouts[kQ].sizes[3] = 576;
  problem.layouts[kK] = {true, problem.dtype, {512, 64, 1, 576}, i64{64} * 576, 576, 576, 1};
}
void strided_bias(Problem& problem) { problem.layouts[kBias].row = 8195; }

std::vector<Case> cases() {
  return {
      Case("dim64", 64, 64),
      Case("dim64_short", 64, 64).where([](Problem& p) { p.rows_q = p.rows_k = 128; }),
      Case("dim64_four_groups", 64, 64).where([](Problem& p) { p.rows_q = p.rows_k = 256; }),
      Case("dim96_half", 96, 96).where(half),
      Case("dim128", 128, 128),
      Case("dim128_short", 128, 128).where([](Problem& p) { p.rows_q = p.rows_k = 128; }),
      Case("dim192_128", 192, 128),
      Case("dim256", 256, 256),
      Case("dim512", 512, 512),
      Case("dim59_negative_scale", 59, 59).where([](Problem& p) { p.scores.scale = -1; }).untuned(),
      Case("alibi", 128, 128).with(kAlibiSlopes),
      Case("softcap", 128, 128).where(softcap),
      Case("dropout", 128, 128).where(dropout),
      Case("mask", 128, 128).with(kMask),
      Case("bias", 128, 128).with(kBias).with(kDbias),
      Case("strided_bias", 64, 64).with(kBias).where(strided_bias).with(kWeights).untuned(),
      Case("every_rule", 128, 128)
          .with(kBias, FOVEATE_FLOAT32)
          .with(kDbias)
          .with(kMask)
          .with(kAlibiSlopes)
          .where(softcap)
          .where(dropout)
          .untuned(),
      Case("every_rule_dim256", 256, 256)
          .with(kBias)
          .with(kMask)
          .with(kAlibiSlopes)
          .where(softcap)
          .where(dropout)
          .untuned(),
      // The fused kernel spills three registers.
      Case("dynamic_mask", 128, 128).where(packed_keys).untuned(),
      Case("fp8_dim64", 64, 64).with(kQ, FOVEATE_FLOAT8_E4M3),
      Case("fp8_dim128", 128, 128).with(kQ, FOVEATE_FLOAT8_E4M3),
      Case("fp8_dim256", 256, 256).with(kQ, FOVEATE_FLOAT8_E4M3),
      Case("decode", 128, 128).decoding(),
      Case("paged_prefill", 128, 128).decoding(512),
      Case("paged_prefill_dim256", 256, 256).decoding(512),
      Case("decode_fp8", 128, 128).decoding().with(kK, FOVEATE_FLOAT8_E4M3),
      Case("step_page16", 128, 128).step(35, 32).in_pages(16),
      Case("step_page1", 128, 128).step(35, 32).in_pages(1),
      Case("step_dim256", 256, 256).step(35, 32).in_pages(16),
      Case("step_fp8_cache", 128, 128).step(35, 32).in_pages(16, FOVEATE_FLOAT8_E4M3).spilling(16),
      Case("step_fp8_queries", 128, 128)
          .step(35, 32)
          .in_pages(16, FOVEATE_FLOAT8_E4M3)
          .spilling(16)
          .with(kQ, FOVEATE_FLOAT8_E4M3),
      Case("packed_decode", 128, 128).step(4, 1).in_pages(16),
      Case("packed_decode_32_rows", 128, 128).step(32, 8).in_pages(16),
      Case("packed_decode_dim256", 256, 256).step(16, 4).in_pages(16).spilling(128),
      Case("decode_tree", 128, 128).decoding(8).with(kTailMask, FOVEATE_BOOL),
      Case("decode_latent_tree", 576, 512).decoding(4).where(latent).with(kTailMask, FOVEATE_BOOL),
      Case("latent_kernel_tree", 576, 512)
          .decoding(4)
          .where(latent_in_pages)
          .with(kTailMask, FOVEATE_BOOL)
          .untuned(),
      Case("decode_shard", 128, 128).decoding(4).where(shard),
      Case("decode_latent_shard", 576, 512).decoding(4).where(latent).where(shard),
      Case("decode_dim512", 512, 512).decoding(),
      Case("decode_latent", 576, 512).decoding().where(latent),
      Case("decode_latent_fp8", 576, 512)
          .decoding()
          .where(latent)
          .with(kK, FOVEATE_FLOAT8_E4M3)
          .untuned(),
      Case("decode_every_rule", 64, 64)
          .decoding()
          .with(kBias)
          .with(kMask)
          .with(kAlibiSlopes)
          .where(softcap)
          .untuned(),
  };
}

gpu::Compiled expect_clean(const gpu::KernelSpec& spec, int most_spills) {
  gpu::Compiled compiled = gpu::compile(spec);
  const std::string& log = compiled.log;
  SCOPED_TRACE(spec.source + log);
  // C75xx: ptxas serialised the matrix products, or ignored setmaxnreg.
  EXPECT_EQ(log.find("(C75"), std::string::npos);
  EXPECT_EQ(log.find("warning"), std::string::npos);
  std::smatch bytes;
  const std::regex report(R"((\d+) bytes stack frame, (\d+) bytes spill)");
  EXPECT_TRUE(std::regex_search(log, bytes, report));
  if (!bytes.empty() && most_spills != kAnySpills) {
    EXPECT_LE(std::stoi(bytes[2]), most_spills);
    // A kilobyte of stack is what the driver keeps ready for a thread.
    EXPECT_TRUE(most_spills == 0 || std::stoi(bytes[1]) <= 1024);
  }
  return compiled;
}

template <class Config>
gpu::Compiled expect_clean(const Config& config, int most_spills) {
  EXPECT_LE(config.shared_bytes(), kSharedLimit);
  return expect_clean(spec_of(config), most_spills);
}

// Where ptxas can't tell that a warp stays together, it puts a BRA.DIV before each exchange.
int divergence_checks(const std::vector<char>& image) {
  constexpr u64 kOpcodeBits = 0x3'0000'0fff;
  constexpr u64 kBraDiv = 0x2'0000'0947;
  constexpr std::size_t kInstructionBytes = 16;
  int count = 0;
  for (std::size_t at = 0; at + kInstructionBytes <= image.size(); at += kInstructionBytes) {
    u64 word = 0;
    std::memcpy(&word, &image[at], sizeof word);
    count += (word & kOpcodeBits) == kBraDiv ? 1 : 0;
  }
  return count;
}

class HopperKernels : public support::WithNvrtc, public testing::WithParamInterface<Case> {};

TEST_P(HopperKernels, CompileCleanly) {
  Problem problem = GetParam().problem;
  const int spills = GetParam().most_spills;
  expect_clean(forward_config(problem, size_of(problem)), spills);
  if (const auto config = decode_config(problem, size_of(problem))) expect_clean(*config, spills);
  if (problem.has(kWeights)) expect_clean(score_output_config(problem, size_of(problem)), spills);
  if (problem.cached() || problem.fp8_inputs()) return;
  problem.direction = FOVEATE_BACKWARD;
  if (const auto config = key_gradient_config(problem, size_of(problem)); config.fused)
    expect_clean(config, spills);
  problem.deterministic = true;
  expect_clean(query_gradient_config(problem, size_of(problem)), spills);
  expect_clean(key_gradient_config(problem, size_of(problem)), spills);
  if (problem.has(kDbias)) expect_clean(score_output_config(problem, size_of(problem)), spills);
}

INSTANTIATE_TEST_SUITE_P(, HopperKernels, testing::ValuesIn(cases()),
                         testing::PrintToStringParamName());

using StepKernels = support::WithNvrtc;

// With three warpgroups the scheduler's warp has 32 registers, and spills. Consumers that seem to
// diverge make about 40 checks.
TEST_F(StepKernels, CompileWithConvergentConsumersAndFewSpills) {
  for (const auto& [dim, queries, warpgroups] :
       {std::tuple(128, 32, 2), {64, 6144, 3}, {128, 6144, 3}}) {
    const Problem problem = Case("", dim, dim).decoding(queries).in_pages(16).problem;
    const ForwardConfig config = forward_config(problem, size_of(problem));
    ASSERT_EQ(config.kv, Load::kPagedTma);
    ASSERT_EQ(config.shape.warpgroups, warpgroups);
    EXPECT_LE(divergence_checks(expect_clean(config, warpgroups == 3 ? 192 : 0).image), 10) << dim;
  }
}

TEST(HopperTiles, OfTheStepCasesAreTheOnesThatTheyName) {
  for (const Case& test : cases()) {
    const SizeClass size = size_of(test.problem);
    const auto decodes = decode_config(test.problem, size);
    if (test.name.starts_with("step_")) {
      EXPECT_EQ(size.route == SizeClass::kPagedTma, !test.name.ends_with("page1")) << test.name;
      EXPECT_TRUE(decodes && decodes->source == DecodeConfig::kStep) << test.name;
    } else if (test.name.starts_with("packed_decode")) {
      EXPECT_TRUE(decodes && decodes->source == DecodeConfig::kPacked) << test.name;
    }
  }
}

using LatentHopperKernels = support::WithNvrtc;

// It spills a few addresses.
TEST_F(LatentHopperKernels, CompileWithFewSpills) {
  const Case plain = Case("", 576, 512).decoding().where(latent_in_pages);
  const Case tall = Case(plain).decoding(32);
  for (const Case& test : {plain, Case(plain).where(half), Case(plain).where(softcap), tall,
                           Case(tall).where(softcap), Case(tall).where(shard)}) {
    const ForwardConfig config = forward_config(test.problem, size_of(test.problem));
    ASSERT_TRUE(config.latent);
    ASSERT_EQ(config.paired, test.problem.rows_q > 1);
    expect_clean(config, 448);
  }
}

using OtherHopperKernels = support::WithNvrtc;

TEST_F(OtherHopperKernels, OfTheLargestScoresCompileCleanly) {
  for (const int dim : {64, 128}) {
    const Problem problem = Case("", dim, dim).with(kMaxScores).problem;
    expect_clean(forward_config(problem, size_of(problem)), 0);
  }
}

TEST_F(OtherHopperKernels, OfTheTangentPassCompileCleanly) {
  for (Case test : {Case("", 64, 64), Case("", 128, 128),
                    Case("", 128, 128).with(kBias).with(kMask).where(softcap).untuned()}) {
    test.problem.direction = FOVEATE_TANGENT;
    expect_clean(tangent_config(test.problem, size_of(test.problem)), test.most_spills);
  }
}

using SmallKernels = support::WithNvrtc;

TEST_F(SmallKernels, CompileCleanly) {
  using enum gpu::Small;
  const Problem problem = Case("", 64, 64).where(half).problem;
  for (const gpu::Small kernel :
       {kPrepare, kSinkGradient, kSumBiasParts, kCombineSplits, kMakeStep}) {
    expect_clean(gpu::small_kernel(kernel, problem, kTarget).spec, 0);
  }
  // Its launch bounds trade a few spills for occupancy.
  expect_clean(gpu::small_kernel(kFinishStep, problem, kTarget).spec, 64);
}

TEST_F(SmallKernels, CompileCleanlyForADynamicMask) {
  Problem problem = Case("", 128, 59).problem;
  problem.keep = 100;
  const auto plan = gpu::plan_dynamic_mask(problem, aot::gpu_architecture(kTarget), kTarget,
                                           std::make_unique<support::ScriptedPlan>(0, nullptr));
  ASSERT_EQ(plan->kernels.size(), 2);
  // Their launch bounds trade a few spills for occupancy.
  for (const gpu::ListedKernel& listed : plan->kernels) expect_clean(listed.spec, kAnySpills);
}

TEST_F(SmallKernels, AroundAFusedOneCompileCleanly) {
  for (const bool after : {false, true}) {
    expect_clean(spec_of(PrePostConfig{Element::kBFloat16, 128, 128, after}), 0);
  }
}

using SplitHopperKernels = support::WithNvrtc;

TEST_F(SplitHopperKernels, CompileCleanly) {
  for (const int dim : {64, 128, 256, 512}) {
    for (const bool deterministic : {false, true}) {
      Problem problem = Case("", dim, dim).problem;
      problem.direction = FOVEATE_BACKWARD;
      problem.deterministic = deterministic;
      problem.sequences = problem.kv_heads = 1;
      problem.band.right = 0;
      const KeyGradientConfig config = key_gradient_config(problem, size_of(problem));
      ASSERT_TRUE(config.split);
      // With NVRTC 12.8, the fused kernel at dim 64 spills three registers.
      expect_clean(config, config.fused && dim == 64 ? 24 : 0);
      expect_clean(
          spec_of(KeyPrePostConfig{Element::kBFloat16, dim, dim, config.rows(), deterministic}), 0);
    }
  }
}

TEST(HopperGroups, AreSplitOnlyWhereKeyTilesAreFew) {
  const auto parts = [](int sequences, int heads, int kv_heads) {
    Problem problem = Case("", 128, 128).problem;
    problem.direction = FOVEATE_BACKWARD;
    problem.band.right = 0;
    problem.sequences = sequences;
    problem.heads = heads;
    problem.kv_heads = kv_heads;
    return size_of(problem).group_parts;
  };
  EXPECT_GE(parts(1, 8, 1), 4);
  EXPECT_EQ(parts(1, 1, 1), 1);
  EXPECT_EQ(parts(16, 8, 1), 1);
  EXPECT_EQ(parts(4, 32, 8), 1);
}

TEST(HopperTiles, AreValidAndFitSharedMemoryAtEveryDim) {
  for (const Case& base : cases()) {
    if (base.problem.fp8_inputs()) continue;  // its few dims are compiled above
    const bool cached = base.problem.cached();
    for (int head_dim = 8; head_dim <= (cached ? kMostForwardHeadDim : kMostDim); head_dim += 8) {
      for (int value_dim = 8; value_dim <= (cached ? kMostForwardValueDim : kMostDim);
           value_dim += 24) {
        Problem problem = base.problem;
        problem.head_dim = head_dim;
        problem.value_dim = problem.has(kV) ? value_dim : std::min(value_dim, head_dim);
        for (const SizeClass& size : classes(problem)) {
          ASSERT_TRUE(forward_config(problem, size).valid())
              << base.name << " at " << head_dim << "/" << problem.value_dim;
        }
        int most = 0;
        if (!cached) {
          most = score_output_config(problem, size_of(problem)).shared_bytes();
          problem.direction = FOVEATE_BACKWARD;
          most = std::max({most, query_gradient_config(problem, size_of(problem)).shared_bytes(),
                           key_gradient_config(problem, size_of(problem)).shared_bytes(),
                           score_output_config(problem, size_of(problem)).shared_bytes()});
        }
        ASSERT_LE(most, kSharedLimit)
            << base.name << " at " << head_dim << "/" << problem.value_dim;
      }
    }
  }
}

}  // namespace
}  // namespace foveate::hopper

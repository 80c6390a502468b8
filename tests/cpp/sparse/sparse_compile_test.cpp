// Plans sparse problems for every chip, and compiles a covering set of their kernels.
#include <gtest/gtest.h>

#include <regex>
#include <string>

#include "aot/list_kernels.hpp"
#include "gpu/runtime/target.hpp"
#include "gpu/sparse/plans.hpp"
#include "gpu/support.hpp"
#include "problem/sparse_reader.hpp"
#include "sparse/sparse_support.hpp"

namespace foveate::sparse {
namespace {

using enum SparsePass;

struct Call {
  SparsePass pass = kForward;
  foveate_dtype dtype = FOVEATE_BFLOAT16;
  int heads = 128;
  int dim = 576;
  int value_dim = 512;  // in the keys, if it is less than dim
  bool scaled_rows = false;
  bool cached = false;
  bool deterministic = false;
  std::int64_t queries = 4096;
  std::int64_t keys = 32768;
};

SparseProblem attention_problem(const Call& call) {
  support::Tensors tensors;
  foveate_sparse_problem given;
  foveate_sparse_problem_init(&given, sizeof given);
  given.device_type = FOVEATE_DEVICE_CUDA;
  given.deterministic = call.deterministic ? 1 : 0;
  given.scaled_rows = call.scaled_rows ? 1 : 0;
  const auto of_heads = [&](int dim) {
    return tensors.add(call.dtype, {1, call.queries, call.heads, dim});
  };
  const auto of_keys = [&](int dim) { return tensors.add(call.dtype, {1, call.keys, 1, dim}); };
  given.q = of_heads(call.dim);
  given.k = call.scaled_rows ? tensors.add(FOVEATE_FLOAT8_E4M3, {1, call.keys, 1, 656})
                             : of_keys(call.dim);
  if (call.value_dim == call.dim) given.v = of_keys(call.dim);
  given.indices = tensors.add(FOVEATE_INT32, {1, call.queries, 1, 2048});
  if (call.cached) given.cache_seqlens = tensors.add(FOVEATE_INT32, {1});
  if (call.pass == kForward) {
    given.out = of_heads(call.value_dim);
    given.mass = tensors.add(FOVEATE_FLOAT32, {1, call.queries, 1, 2048});
  } else {
    given.direction = FOVEATE_BACKWARD;
    given.dout = of_heads(call.value_dim);
    given.dq = of_heads(call.dim);
    given.dk = of_keys(call.dim);
    if (given.v != nullptr) given.dv = of_keys(call.dim);
  }
  return validate(given);
}

SparseProblem indexer_problem(const Call& call) {
  support::Tensors tensors;
  foveate_top_keys_problem given;
  foveate_top_keys_problem_init(&given, sizeof given);
  given.device_type = FOVEATE_DEVICE_CUDA;
  given.q = tensors.add(call.dtype, {1, call.queries, call.heads, call.dim});
  given.k = tensors.add(call.dtype, {1, call.keys, 1, call.dim});
  given.weights = tensors.add(FOVEATE_FLOAT32, {1, call.queries, call.heads});
  given.peaks = tensors.add(FOVEATE_INT32, {1, call.queries, 1, 2048});
  if (call.pass == kTopKeys) {
    given.indices = tensors.add(FOVEATE_INT32, {1, call.queries, 1, 2048});
  } else {
    given.direction = FOVEATE_BACKWARD;
    given.dscores = tensors.add(FOVEATE_FLOAT32, {1, call.queries, 1, 2048});
    given.dq = tensors.add(call.dtype, {1, call.queries, call.heads, call.dim});
    given.dk = tensors.add(call.dtype, {1, call.keys, 1, call.dim});
    given.dweights = tensors.add(FOVEATE_FLOAT32, {1, call.queries, call.heads});
  }
  return validate(given);
}

std::unique_ptr<Plan> plan_on(const gpu::DeviceInfo& chip, const Call& call) {
  const bool attends = call.pass == kForward || call.pass == kBackward;
  return plan(attends ? attention_problem(call) : indexer_problem(call), chip);
}

struct Compilation {
  const char* architecture;
  const char* kernel;
  Call call;
  int most_spills = 0;  // in bytes
};

void PrintTo(const Compilation& test, std::ostream* out) {
  *out << test.architecture << '_' << test.kernel << "_h" << test.call.heads << "_d"
       << test.call.dim << "_t" << test.call.dtype

       << (test.call.scaled_rows ? "_scaled" : "");
}

std::vector<Compilation> compilations() {
  const Call latent;
  const Call step{.cached = true, .queries = 1};
  const Call backward{.pass = kBackward};
  const Call indexer{.pass = kTopKeys, .heads = 64, .dim = 128};
  const Call indexer_backward{.pass = kScoreGradient, .heads = 64, .dim = 128};
  const auto grouped = [](SparsePass pass, foveate_dtype dtype) {
    return Call{.pass = pass, .dtype = dtype, .heads = 16, .dim = 128, .value_dim = 128};
  };
  return {
      // As in the dense latent kernel, the roles spill a few addresses.
      {"sm_90a", "latent", latent, 64},
      {"sm_90a", "compact", latent},
      {"sm_90a", "combine", step},
      {"sm_90a", "mass", latent},
      {"sm_90a", "forward", grouped(kForward, FOVEATE_BFLOAT16)},
      {"sm_90a", "backward", grouped(kBackward, FOVEATE_BFLOAT16)},
      {"sm_90a", "forward", {.scaled_rows = true, .cached = true, .queries = 1}},
      {"sm_90a", "backward", backward},
      {"sm_90a", "key_gradient", backward},
      {"sm_90a", "scores", indexer},
      {"sm_90a", "score_gradient", indexer_backward},
      {"sm_80", "forward", latent},
      {"sm_80", "scores", indexer},

      {"sm_86", "backward", grouped(kBackward, FOVEATE_FLOAT32)},
      {"sm_75", "backward", grouped(kBackward, FOVEATE_FLOAT16)},
      {"sm_75", "prepare", grouped(kBackward, FOVEATE_FLOAT16)},
      {"sm_75", "round_sums", grouped(kBackward, FOVEATE_FLOAT16)},
      {"sm_120", "select", indexer},
      {"gfx942", "forward", latent, 64},
      {"gfx942", "backward", backward, 64},
      {"gfx90a", "backward", grouped(kBackward, FOVEATE_FLOAT16), 64},
      {"gfx942", "scores", indexer},
      {"gfx942", "select", indexer, 64},
  };
}

using SparseKernels = testing::TestWithParam<Compilation>;

TEST_P(SparseKernels, CompileCleanly) {
  const Compilation& test = GetParam();
  const auto planned = plan_on(aot::gpu_architecture(test.architecture), test.call);
  const auto listed = std::ranges::find(planned->kernels, concat("foveate_sparse_", test.kernel),
                                        [](const gpu::ListedKernel& x) { return x.spec.entry; });
  ASSERT_NE(listed, planned->kernels.end()) << planned->summary();
  try {
    gpu::compilation_key(listed->spec);
  } catch (const Failure& failure) {
    GTEST_SKIP() << failure.what();
  }
  const gpu::Compiled compiled = gpu::compile(listed->spec);
  if (!std::string_view(compiled.image.data(), 4).ends_with("ELF")) {
    GTEST_SKIP() << "this NVRTC is older than " << listed->spec.target << ", and made PTX";
  }
  EXPECT_FALSE(std::regex_search(compiled.log, std::regex("warning|C75\\d\\d"))) << compiled.log;
  const std::regex spilled(gpu::parse_target(listed->spec.target).amd
                               ? R"(ScratchSize \[bytes/lane\]: (\d+))"
                               : R"((\d+) bytes spill stores)");
  std::smatch found;
  ASSERT_TRUE(std::regex_search(compiled.log, found, spilled)) << compiled.log;
  EXPECT_LE(std::stoi(found[1]), test.most_spills) << compiled.log;
}

INSTANTIATE_TEST_SUITE_P(, SparseKernels, testing::ValuesIn(compilations()),
                         testing::PrintToStringParamName());

TEST(SparsePlans, FitEveryChipIn16Bits) {
  for (const gpu::DeviceInfo& chip : aot::gpu_architectures()) {
    for (const SparsePass pass : {kForward, kBackward, kTopKeys, kScoreGradient}) {
      for (const auto& [dim, value_dim] : {std::pair(8, 8), {128, 128}, {256, 256}, {576, 512}}) {
        for (const int heads : {1, 24, 128}) {
          const Call call{pass, FOVEATE_FLOAT16, heads, dim, value_dim};
          const auto planned = plan_on(chip, call);
          for (const gpu::ListedKernel& listed : planned->kernels) {
            EXPECT_LE(listed.kernel.shared_bytes, chip.shared_bytes) << chip.name << ' ' << dim;
          }
        }
      }
    }
  }
}

TEST(SparsePlans, NameTheLimitThatAProblemPasses) {
  const auto refuses = [](const char* chip, const Call& call, const char* text) {
    return support::fails([&] { plan_on(aot::gpu_architecture(chip), call); }, FOVEATE_UNSUPPORTED,
                          text);
  };
  EXPECT_TRUE(refuses("sm_90a", {.dim = 584}, "at most 576"));
  EXPECT_TRUE(refuses("sm_75", {}, "use float16 or float32"));
  EXPECT_TRUE(refuses("gfx942", {.pass = kBackward, .dtype = FOVEATE_FLOAT32}, "no tile fits"));
  EXPECT_TRUE(refuses("sm_90a", {.pass = kBackward, .deterministic = true, .queries = 1 << 28},
                      "fewer than 2^38"));
}

TEST(SparsePlans, AnIndexersWorkspaceIsBounded) {
  const Call call{.pass = kTopKeys, .heads = 64, .dim = 128, .queries = 1 << 17, .keys = 1 << 17};
  EXPECT_LE(plan_on(aot::gpu_architecture("sm_90a"), call)->workspace_bytes(), 256U << 20U);
}

}  // namespace
}  // namespace foveate::sparse

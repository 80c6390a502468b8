// No problem of a manifest's entry needs a kernel that isn't listed for the entry.
#include "aot/list_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "api/planner.hpp"
#include "api/support.hpp"

namespace foveate::aot {
namespace {

using enum Operand;

// Makes problems by another road than problem_of().
class Generator {
 public:
  // Draws only what an entry fixes.
  Problem features() {
    Problem problem;
    problem.device_type = FOVEATE_DEVICE_CUDA;
    problem.dtype = one_of({FOVEATE_BFLOAT16, FOVEATE_BFLOAT16, FOVEATE_FLOAT16, FOVEATE_FLOAT32});
    problem.head_dim = one_of({32, 36, 64, 64, 64, 64, 96, 128, 128, 192, 256});
    problem.value_dim = chance(6) ? 32 : problem.head_dim;
    problem.scores = {chance(12) ? 0.0F : 0.1F, chance(10) ? 50.0F : 0.0F};
    if (problem.scores.softcap != 0 && chance(4)) problem.scores.softcap = 1e33F;
    if (chance(2)) problem.band.right = 0;
    problem.packed = chance(3);
    if (problem.packed) add(problem, kCuSeqlensQ);
    for (const Operand operand : {kQ, kK, kV, kOut}) add(problem, operand);
    if (chance(6)) {
      add(problem, kKeyScores);
      if (chance(2)) problem.direction = FOVEATE_BACKWARD;
      return problem;
    }
    if (chance(3)) problem.band.chunk = 1;
    for (const Operand operand : {kAlibiSlopes, kSinks}) add(problem, operand, 8);
    if (chance(10)) {
      problem.dtype = FOVEATE_BFLOAT16;
      for (const Operand input : {kQ, kK, kV}) problem.layouts[input].dtype = FOVEATE_FLOAT8_E4M3;
      add(problem, kCacheSeqlens, 2);
      if (!problem.cached()) return problem;
      add(problem, kPageTable, 2);
      add(problem, kTailMask, 6);
      if (chance(5)) problem.layouts[kV].present = false;
      return problem;
    }
    for (const Operand operand : {kMask, kBias}) add(problem, operand, 8);
    if (problem.has(kBias) && chance(2)) problem.layouts[kBias].dtype = FOVEATE_FLOAT32;
    if (chance(3)) {
      add(problem, kCacheSeqlens);
      add(problem, kPageTable, 2);
      add(problem, kTailMask, 6);
      if (chance(4)) problem.layouts[kK].dtype = problem.layouts[kV].dtype = FOVEATE_FLOAT8_E4M3;
      if (chance(8))
        problem.layouts[kK].dtype = problem.layouts[kV].dtype = FOVEATE_FLOAT8_E4M3_FNUZ;
      problem.cache_starts_unaligned = chance(8);
      add(problem, kQRope, 4);
      problem.layouts[kQ].sizes[3] = problem.has(kQRope) ? 16 : 1;
      problem.layouts[kQ].dim = 1;
      if (chance(5)) problem.layouts[kV].present = false;
      if (chance(4)) make_shard(problem);
      return problem;
    }
    if (chance(8)) problem.dropped_steps = 100;
    if (chance(2)) problem.direction = FOVEATE_BACKWARD;
    if (problem.direction == FOVEATE_FORWARD) add(problem, kWeights, 8);
    if (problem.direction == FOVEATE_BACKWARD && problem.has(kBias)) add(problem, kDbias, 2);
    return problem;
  }

  // Draws all that an entry leaves open.
  Problem completed(Problem problem) {
    problem.sequences = size(512);
    const bool windows = chance(10);
    const int len_q = size(windows ? 64 : 20000);
    const int len_k = chance(2) ? len_q : size(windows ? 64 : 200000);
    problem.rows_q = len_q * (problem.packed ? problem.sequences : 1);
    problem.rows_k = len_k * (problem.packed && !problem.cached() ? problem.sequences : 1);
    problem.kv_heads = 1 + size(8);
    problem.heads = problem.kv_heads * (windows ? 1 : 1 + size(16));
    if (problem.band.chunk != 0) {
      problem.band.chunk = 0;
      (chance(2) ? problem.band.chunk : problem.band.left) = 1 + size(10000);
    }
    for (const Operand operand : {kMask, kBias, kDbias, kWeights}) {
      problem.layouts[operand].sizes = {1, chance(4) ? 1 : len_q, 1, len_k};
      problem.layouts[operand].row = chance(4) ? len_k : round_up(len_k, 8);
      problem.layouts[operand].dim = 1;
    }
    problem.mask_summarized = problem.has(kMask) && chance(2);
    problem.deterministic = chance(2);
    if (chance(6)) problem.schedule = one_of({1, 2, 3});
    for (const Operand operand : {kLse, kSeqlensQ}) add(problem, operand, 4);
    if (problem.has(kKeyScores)) {
      problem.keep = std::clamp(size(10000), 1, std::max(problem.rows_k, 1));
      add(problem, kKeyMask, 2);
      if (problem.direction == FOVEATE_BACKWARD) add(problem, kDkeyScores, 2);
      return problem;
    }
    if (problem.direction == FOVEATE_BACKWARD) {
      add(problem, kDlse, 2);
      if (problem.has(kSinks)) add(problem, kDsinks, 2);
      return problem;
    }
    problem.splits = chance(6) && (problem.cached() || !problem.fp8_inputs()) ? size(64) : 0;
    problem.batch_invariant = chance(6);
    if (problem.cached()) {
      for (const Operand operand : {kKNew, kCacheRows, kLeftpad}) add(problem, operand, 2);
      if (problem.has(kKNew) && !problem.fp8_inputs() && chance(2)) problem.rotary_dim = 16;
      problem.scheduled = chance(2);
      if (problem.packed && chance(2)) problem.max_seqlen_q = size(20000);
      const int page = one_of({1, 16, 64});
      for (const Operand operand : {kK, kV}) {
        Layout& cache = problem.layouts[operand];
        cache.sizes = {1, page, 1, 16};
        cache.row = chance(8) ? 0 : 16;
        cache.dim = 1;
      }
    }
    return problem;
  }

 private:
  bool chance(int one_in) { return random_() % one_in == 0; }
  int one_of(std::initializer_list<int> values) {
    return values.begin()[random_() % values.size()];
  }

  // From 0, and as often small as large.
  int size(int most) {
    if (chance(40)) return 0;
    return static_cast<int>(std::pow(most, std::uniform_real_distribution(0.0, 1.0)(random_)));
  }

  void add(Problem& problem, Operand operand, int one_in = 1) {
    if (chance(one_in)) problem.layouts[operand] = {.present = true, .dtype = problem.dtype};
  }

  void make_shard(Problem& problem) {
    add(problem, kTotalSeqlens);
    for (const Operand refused : {kAlibiSlopes, kMask, kBias, kTailMask})
      problem.layouts[refused] = {};
    problem.causal_shard = problem.band.right == 0;
    problem.band = {};
  }

  std::mt19937 random_{8};
};

// None if no back end serves the problem.
std::set<gpu::KernelSpec> kernels_taken(const Problem& problem, const gpu::DeviceInfo& device) {
  std::set<gpu::KernelSpec> kernels;
  try {
    const auto plan = best_backend_for(problem, device, built_backends()).plan(problem, device);
    for (const gpu::ListedKernel& listed : plan->kernels) kernels.insert(listed.spec);
  } catch (const Failure& failure) {
    EXPECT_EQ(failure.status(), FOVEATE_UNSUPPORTED) << failure.what();
  }
  return kernels;
}

std::set<gpu::KernelSpec> kernels_listed(const Problem& problem, std::string_view architecture) {
  return list_kernels(parse_entry(entry_of(problem).text()), architecture, built_backends());
}

TEST(ListKernels, HasEveryKernelThatRandomProblemsTake) {
  constexpr int kRounds = 150;
  static Generator generator;  // so that --gtest_repeat goes on to new problems
  int checked = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::span<const gpu::DeviceInfo> all = gpu_architectures();
    gpu::DeviceInfo device =
        round % 3 == 0 ? all[round / 3 % all.size()] : gpu_architecture("sm_90a");
    const Problem features = generator.features();
    std::set<gpu::KernelSpec> taken;
    // A smaller card of the same family, and a green context.
    for (const int multiprocessors : {device.multiprocessors * 2 / 3, 8}) {
      device.multiprocessors = multiprocessors;
      for (int i = 0; i < 100; ++i) {
        const Problem problem = generator.completed(features);
        ASSERT_EQ(entry_of(problem).values, entry_of(features).values);
        taken.merge(kernels_taken(problem, device));
      }
    }
    if (taken.empty()) continue;
    const auto listed = kernels_listed(features, device.name);
    for (const gpu::KernelSpec& spec : taken) {
      EXPECT_TRUE(listed.contains(spec)) << device.name << ' ' << entry_of(features).text() << '\n'
                                         << spec.source;
    }
    ++checked;
  }
  EXPECT_GT(checked, kRounds / 2);
}

TEST(ListKernels, HasTheKernelOfAProblemWithoutQueries) {
  Problem problem;
  problem.device_type = FOVEATE_DEVICE_CUDA;
  problem.dtype = FOVEATE_BFLOAT16;
  problem.sequences = problem.heads = problem.kv_heads = 1;
  problem.rows_k = 100;
  problem.head_dim = problem.value_dim = 128;
  problem.scores.scale = 0.1F;
  for (const Operand input : {kQ, kK, kV}) {
    problem.layouts[input] = {.present = true, .dtype = FOVEATE_FLOAT8_E4M3};
  }
  const auto taken = kernels_taken(problem, gpu_architecture("sm_86"));
  EXPECT_FALSE(taken.empty());
  EXPECT_TRUE(std::ranges::includes(kernels_listed(problem, "sm_86"), taken));
}

TEST(ListKernels, NamesEachArchitectureAsALibraryWillFindIt) {
  for (const gpu::DeviceInfo& device : gpu_architectures()) {
    EXPECT_EQ(architecture_of(device), device.name);
  }
}

TEST(ListKernels, RefusesAnArchitectureWithoutKernels) {
  EXPECT_TRUE(support::fails([] { list_kernels({"merge"}, "sm_61", built_backends()); },
                             FOVEATE_UNSUPPORTED, "no kernels for sm_61"));
}

TEST(GpuPlanning, TakesOverridesFromTheDeviceAndNotFromTheEnvironment) {
  const support::ScopedSetting portable("FOVEATE_PORTABLE", "1");
  const support::ScopedSetting target("FOVEATE_TARGET", "nonsense");
  const support::ScopedSetting limit("FOVEATE_SHARED_LIMIT", "nonsense");
  const Problem problem =
      problem_of(parse_entry("forward dtype=fp16 head_dim=128 value_dim=128"), FOVEATE_DEVICE_CUDA);
  gpu::DeviceInfo device = gpu_architecture("sm_90a");
  const auto main_kernel = [&] {
    return backend_for(problem, device, built_backends()).plan(problem, device)->kernels.front();
  };
  EXPECT_EQ(main_kernel().spec.target, "sm_90a");
  device.portable_only = true;
  EXPECT_EQ(main_kernel().spec.target, "sm_90");
  device.forced_target = "compute_80";
  device.forced_shared_bytes = "30000";
  EXPECT_EQ(main_kernel().spec.target, "compute_80");
  EXPECT_LE(main_kernel().kernel.shared_bytes, 30000);
}

}  // namespace
}  // namespace foveate::aot

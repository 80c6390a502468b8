// No sparse problem of a manifest's entry needs a kernel that isn't listed for the entry.
#include "aot/list_sparse_kernels.hpp"

#include <cmath>
#include <random>

#include "aot/list_kernels.hpp"
#include "api/support.hpp"
#include "gpu/sparse/plans.hpp"
#include "problem/sparse_reader.hpp"
#include "sparse/sparse_support.hpp"

namespace foveate::aot {
namespace {

// What an entry fixes.
struct SparseFeatures {
  SparsePass pass = SparsePass::kForward;
  foveate_dtype dtype = FOVEATE_BFLOAT16;
  foveate_dtype key_dtype = FOVEATE_BFLOAT16;
  int head_dim = 576;
  int value_dim = 512;
  int index_heads = 0;  // 0: without weights
  bool causal = false;
  bool packed = false;
  bool cached = false;
  bool paged = false;
  bool unaligned = false;
  bool values_in_keys = true;
  bool scaled_rows = false;
  bool softcap = false;
  bool unusual_scale = false;
  bool sinks = false;
  bool mass = false;

  bool indexes() const {
    return pass == SparsePass::kTopKeys || pass == SparsePass::kScoreGradient;
  }
  bool backward() const { return pass != SparsePass::kForward && pass != SparsePass::kTopKeys; }
};

// Makes problems by another road than list_sparse_kernels().
class SparseGenerator {
 public:
  SparseFeatures features() {
    using enum SparsePass;
    SparseFeatures drawn;
    drawn.pass = one_of({kForward, kForward, kForward, kBackward, kTopKeys, kScoreGradient});
    drawn.dtype = one_of({FOVEATE_BFLOAT16, FOVEATE_BFLOAT16, FOVEATE_FLOAT16, FOVEATE_FLOAT32});
    drawn.key_dtype = drawn.dtype;
    if (drawn.indexes() || chance(2)) {
      drawn.head_dim = one_of({16, 48, 64, 128, 192, 256});
      drawn.value_dim = chance(4) ? 16 : drawn.head_dim;
      drawn.values_in_keys = chance(3);
    }
    drawn.causal = chance(2);
    drawn.packed = chance(2);
    drawn.cached = !drawn.backward() && chance(2);
    drawn.paged = drawn.cached && chance(2);
    drawn.unaligned = drawn.cached && chance(6);
    if ((drawn.cached || drawn.pass == kTopKeys) && chance(3)) {
      drawn.key_dtype = chance(4) ? FOVEATE_FLOAT8_E4M3_FNUZ : FOVEATE_FLOAT8_E4M3;
      if (drawn.indexes() && chance(2)) drawn.dtype = drawn.key_dtype;
    }
    if (drawn.indexes()) {
      drawn.index_heads = chance(3) ? 0 : 1 + size(128);
      return drawn;
    }
    if (drawn.cached && drawn.head_dim == 576 && drawn.dtype != FOVEATE_FLOAT32 && chance(3)) {
      drawn.scaled_rows = true;
      drawn.key_dtype = FOVEATE_FLOAT8_E4M3;
    }
    drawn.softcap = chance(3);
    drawn.unusual_scale = chance(4);
    drawn.sinks = chance(3);
    drawn.mass = !drawn.backward() && chance(3);
    return drawn;
  }

  // Draws all that an entry leaves open.
  SparseProblem completed(const SparseFeatures& features) {
    fixed_ = features;
    tensors_ = {};
    cached_ = fixed_.cached || (fixed_.pass == SparsePass::kTopKeys && chance(2));
    sequences_ = 1 + size(32);
    len_q_ = size(4000);
    len_k_ = size(200000);
    keep_ = size(20000);
    kv_heads_ = 1 + size(4);
    // The indexer's backward pass takes any number of heads.
    const bool fixed_heads = fixed_.pass == SparsePass::kTopKeys && fixed_.index_heads != 0;
    heads_ = kv_heads_ * (fixed_heads ? fixed_.index_heads : 1 + size(400));
    lists_ = fixed_.index_heads != 0 ? kv_heads_ : heads_;
    if (fixed_.indexes()) return validate(indexer());
    lists_ = one_of<i64>({1, 1, kv_heads_, heads_});
    return validate(attention());
  }

 private:
  using Shape = std::vector<std::int64_t>;

  bool chance(int one_in) { return random_() % one_in == 0; }
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }

  // From 0, and as often small as large.
  int size(int most) {
    if (chance(10)) return 0;
    return static_cast<int>(std::pow(most, std::uniform_real_distribution(0.0, 1.0)(random_)));
  }

  const foveate_tensor* of_queries(foveate_dtype dtype, const Shape& rest) {
    Shape shape = fixed_.packed ? Shape{sequences_ * len_q_} : Shape{sequences_, len_q_};
    shape.insert(shape.end(), rest.begin(), rest.end());
    return tensors_.add(dtype, shape);
  }
  const foveate_tensor* of_heads(int width) { return of_queries(fixed_.dtype, {heads_, width}); }
  const foveate_tensor* of_lists(foveate_dtype dtype) { return of_queries(dtype, {lists_, keep_}); }
  const foveate_tensor* of_keys(int width, void* data = nullptr) {
    Shape shape{sequences_, len_k_, kv_heads_, width};
    if (fixed_.packed && !cached_) shape = {sequences_ * len_k_, kv_heads_, width};
    if (fixed_.paged) shape = {100, 16, kv_heads_, width};
    return tensors_.add(fixed_.key_dtype, shape, data);
  }
  const foveate_tensor* of_sequences(i64 more = 0) {
    return tensors_.add(FOVEATE_INT32, {sequences_ + more});
  }

  template <class Given>
  void fill(Given& given) {
    given.direction = fixed_.backward() ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
    given.device_type = FOVEATE_DEVICE_CUDA;
    given.causal = fixed_.causal ? 1 : 0;
    given.deterministic = one_of({0, 1});
    given.block = one_of({1, 1, 4, 128});
    given.q = of_heads(fixed_.head_dim);
    given.k =
        of_keys(fixed_.scaled_rows ? 656 : fixed_.head_dim, fixed_.unaligned ? &line_[1] : nullptr);
    if (fixed_.backward()) {
      given.dq = of_heads(fixed_.head_dim);
      given.dk = of_keys(fixed_.head_dim);
    }
    if (fixed_.packed) given.cu_seqlens_q = of_sequences(1);
    if (fixed_.packed && !cached_) given.cu_seqlens_k = of_sequences(1);
    if (chance(4)) given.seqlens_q = of_sequences();
    if (cached_) given.cache_seqlens = of_sequences();
    if (cached_ && chance(2)) given.cache_rows = of_sequences();
    if (fixed_.paged) given.page_table = tensors_.add(FOVEATE_INT32, {sequences_, len_k_});
  }

  foveate_sparse_problem attention() {
    foveate_sparse_problem given;
    foveate_sparse_problem_init(&given, sizeof given);
    fill(given);
    given.scaled_rows = fixed_.scaled_rows ? 1 : 0;
    given.indices = of_lists(one_of({FOVEATE_INT32, FOVEATE_INT64}));
    if (!fixed_.values_in_keys) given.v = of_keys(fixed_.value_dim);
    if (fixed_.sinks) given.sinks = tensors_.add(FOVEATE_FLOAT32, {heads_});
    if (fixed_.softcap) given.softcap = 50;
    if (fixed_.unusual_scale) {
      const bool of_softcap = fixed_.softcap && chance(2);
      (of_softcap ? given.softcap : given.scale) = one_of({1e-33, 1e33});
    }
    if (fixed_.backward()) {
      given.dout = of_heads(fixed_.value_dim);
      if (given.v != nullptr || chance(2)) given.dv = of_keys(fixed_.value_dim);
      if (fixed_.sinks && chance(2)) given.dsinks = tensors_.add(FOVEATE_FLOAT32, {heads_});
      return given;
    }
    given.out = of_heads(fixed_.value_dim);
    if (fixed_.mass) given.mass = of_lists(FOVEATE_FLOAT32);
    if (cached_ && chance(3)) given.splits = size(64);
    return given;
  }

  foveate_top_keys_problem indexer() {
    foveate_top_keys_problem given;
    foveate_top_keys_problem_init(&given, sizeof given);
    fill(given);
    given.ratio = one_of({1, 4});
    if (fixed_.index_heads != 0) given.weights = of_queries(FOVEATE_FLOAT32, {heads_});
    if (fixed_.backward() || chance(2)) given.peaks = of_lists(FOVEATE_INT32);
    if (fixed_.backward()) {
      given.dscores = of_lists(FOVEATE_FLOAT32);
      if (given.weights != nullptr) given.dweights = of_queries(FOVEATE_FLOAT32, {heads_});
      return given;
    }
    given.indices = of_lists(FOVEATE_INT32);
    if (chance(2)) given.scores = of_lists(FOVEATE_FLOAT32);
    if (fixed_.causal && chance(2)) given.total_seqlens = of_sequences();
    return given;
  }

  alignas(16) std::array<float, 4> line_{};
  std::mt19937 random_{8};
  SparseFeatures fixed_;
  support::Tensors tensors_;
  bool cached_ = false;
  i64 sequences_ = 0;
  i64 len_q_ = 0;
  i64 len_k_ = 0;
  i64 keep_ = 0;
  i64 heads_ = 0;
  i64 kv_heads_ = 0;
  i64 lists_ = 0;
};

// None if the device doesn't serve the problem.
std::set<gpu::KernelSpec> sparse_kernels_taken(const SparseProblem& problem,
                                               const gpu::DeviceInfo& device) {
  std::set<gpu::KernelSpec> kernels;
  try {
    const auto plan = sparse::plan(problem, device);
    for (const gpu::ListedKernel& listed : plan->kernels) kernels.insert(listed.spec);
  } catch (const Failure& failure) {
    EXPECT_EQ(failure.status(), FOVEATE_UNSUPPORTED) << failure.what();
  }
  return kernels;
}

TEST(ListSparseKernels, HasEveryKernelThatRandomProblemsTake) {
  constexpr int kRounds = 300;
  static SparseGenerator generator;  // so that --gtest_repeat goes on to new problems
  int checked = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::span<const gpu::DeviceInfo> all = gpu_architectures();
    gpu::DeviceInfo device =
        round % 2 == 0 ? all[round / 2 % all.size()] : gpu_architecture("sm_90a");
    const SparseFeatures features = generator.features();
    const std::string entry = entry_of(generator.completed(features)).text();
    std::set<gpu::KernelSpec> taken;
    // A smaller card of the same family, and a green context.
    for (const int multiprocessors : {device.multiprocessors * 2 / 3, 8}) {
      device.multiprocessors = multiprocessors;
      for (int i = 0; i < 30; ++i) {
        const SparseProblem problem = generator.completed(features);
        ASSERT_EQ(entry_of(problem).text(), entry);
        taken.merge(sparse_kernels_taken(problem, device));
      }
    }
    if (taken.empty()) continue;
    const auto listed = list_sparse_kernels(parse_entry(entry), device.name);
    for (const gpu::KernelSpec& spec : taken) {
      EXPECT_TRUE(listed.contains(spec)) << device.name << ' ' << entry << '\n' << spec.source;
    }
    ++checked;
  }
  EXPECT_GT(checked, kRounds * 3 / 4);
}

}  // namespace
}  // namespace foveate::aot

#include "aot/list_sparse_kernels.hpp"

#include <algorithm>
#include <deque>
#include <vector>

#include "aot/list_kernels.hpp"
#include "gpu/sparse/plans.hpp"
#include "problem/sparse_reader.hpp"

namespace foveate::aot {
namespace {

// What an entry leaves open, and a planner may choose kernels by.
struct Choices {
  int heads = 1;
  int keep = 1;
  int splits = 0;
  bool deterministic = false;
  bool separate_dv = false;
};

// These find every kernel as long as each range of heads that has a tile of its own holds one of
// these powers of two, and lists are only short or long. None stands for the 10^9 rows that are too
// many for Hopper's latent kernel, as their output would take a terabyte.
std::vector<Choices> all_choices() {
  constexpr int kMostHeads = 256;
  constexpr int kLongList = 1 << 20;
  std::vector<Choices> all;
  for (int heads = 1; heads <= kMostHeads; heads *= 2) {
    all.push_back({.heads = heads});
    all.push_back({.heads = heads, .keep = kLongList, .splits = 2});
    all.push_back({.heads = heads, .deterministic = true});
    all.push_back({.heads = heads, .separate_dv = true});
    all.push_back({.heads = heads, .deterministic = true, .separate_dv = true});
  }
  return all;
}

// Poses a problem of an entry, with one query and one KV head. Its tensors have no memory.
class SparseSample {
 public:
  SparseSample(const ManifestEntry& entry, foveate_device_type device, const Choices& choices)
      : entry_(entry), device_(device), choices_(choices) {}

  SparseProblem problem() {
    SparseProblem posed = indexes_ ? validate(indexer()) : validate(attention());
    posed.dense.cache_starts_unaligned = is("unaligned_cache");
    return posed;
  }

 private:
  using Shape = std::vector<i64>;

  static constexpr i64 kKeyRows = 128;

  // Its address stands for that of the tensor's data.
  struct alignas(16) Held {
    foveate_tensor tensor;
  };

  bool is(const char* key) const { return entry_[key] != 0; }

  const foveate_tensor* tensor(foveate_dtype dtype, Shape shape, bool batched = false) {
    if (batched) shape.insert(shape.begin(), 1);
    const TensorDescription padded = padded_tensor(dtype, shape);
    foveate_tensor& made = held_.emplace_back().tensor;
    made = {sizeof made, &made, dtype, padded.rank, {}, {}};
    std::ranges::copy(padded.shape, made.shape);
    std::ranges::copy(padded.strides, made.strides);
    return &made;
  }
  const foveate_tensor* of_query(foveate_dtype dtype, const Shape& shape) {
    return tensor(dtype, shape, !is("packed"));
  }
  const foveate_tensor* of_heads(int width) { return of_query(dtype_, {1, heads_, width}); }
  const foveate_tensor* of_lists(foveate_dtype dtype) {
    const i64 lists = indexes_ && !is("weighted") ? heads_ : 1;
    return of_query(dtype, {1, lists, choices_.keep});
  }
  const foveate_tensor* of_keys(int width) {
    const foveate_dtype dtype = is("fp8_cache") || is("scaled_rows") ? fp8_ : dtype_;
    return tensor(dtype, {kKeyRows, 1, width}, cached_ || !is("packed"));
  }

  // `Given` is either of the C API's structs.
  template <class Given>
  Given common(int key_width) {
    Given given{};
    given.direction = backward_ ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
    given.device_type = device_;
    given.block = 1;
    given.causal = entry_["causal"];
    given.deterministic = choices_.deterministic ? 1 : 0;
    given.q = of_heads(head_dim_);
    given.k = of_keys(key_width);
    if (backward_) {
      given.dq = of_heads(head_dim_);
      given.dk = of_keys(head_dim_);
    }
    if (is("packed")) given.cu_seqlens_q = tensor(FOVEATE_INT32, {2});
    if (is("packed") && !cached_) given.cu_seqlens_k = tensor(FOVEATE_INT32, {2});
    if (cached_) given.cache_seqlens = tensor(FOVEATE_INT32, {1});
    if (is("paged")) given.page_table = tensor(FOVEATE_INT32, {1, 1});
    return given;
  }

  foveate_sparse_problem attention() {
    const int value_dim = entry_["value_dim"];
    const bool scaled_rows = is("scaled_rows");
    auto given = common<foveate_sparse_problem>(
        scaled_rows ? rules::ScaledRow{head_dim_, value_dim}.bytes() : head_dim_);
    given.scaled_rows = entry_["scaled_rows"];
    given.scale = is("unusual_scale") ? -1 : 1;
    given.softcap = is("softcap") ? 30 : 0;
    given.splits = cached_ ? choices_.splits : 0;
    given.indices = of_lists(FOVEATE_INT32);
    if (!is("values_in_keys") && !scaled_rows) given.v = of_keys(value_dim);
    if (is("sinks")) given.sinks = tensor(FOVEATE_FLOAT32, {heads_});
    if (is("mass")) given.mass = of_lists(FOVEATE_FLOAT32);
    (backward_ ? given.dout : given.out) = of_heads(value_dim);
    if (backward_ && (given.v != nullptr || choices_.separate_dv)) given.dv = of_keys(value_dim);
    if (backward_ && is("sinks")) given.dsinks = tensor(FOVEATE_FLOAT32, {heads_});
    return given;
  }

  foveate_top_keys_problem indexer() {
    auto given = common<foveate_top_keys_problem>(head_dim_);
    given.ratio = 1;
    (backward_ ? given.peaks : given.indices) = of_lists(FOVEATE_INT32);
    if (backward_) given.dscores = of_lists(FOVEATE_FLOAT32);
    if (is("weighted")) given.weights = of_query(FOVEATE_FLOAT32, {1, heads_});
    if (backward_ && is("weighted")) given.dweights = of_query(FOVEATE_FLOAT32, {1, heads_});
    return given;
  }

  const ManifestEntry& entry_;
  foveate_device_type device_;
  Choices choices_;
  bool indexes_ = entry_.module.starts_with("top_keys");
  bool backward_ = entry_.module.ends_with("backward");
  bool cached_ = entry_.module == "sparse_cache" || is("paged") || is("unaligned_cache");
  int heads_ = is("index_heads") ? entry_["index_heads"] : choices_.heads;
  int head_dim_ = entry_["head_dim"];
  foveate_dtype fp8_ = is("fnuz") ? FOVEATE_FLOAT8_E4M3_FNUZ : FOVEATE_FLOAT8_E4M3;
  foveate_dtype dtype_ = is_fp8(entry_["dtype"]) ? fp8_ : entry_["dtype"];
  std::deque<Held> held_;
};

}  // namespace

std::set<gpu::KernelSpec> list_sparse_kernels(const ManifestEntry& entry,
                                              std::string_view architecture) {
  if (architecture == "cpu") {  // which serves whatever is valid
    SparseSample(entry, FOVEATE_DEVICE_CPU, {}).problem();
    return {};
  }
  const gpu::DeviceInfo& device = gpu_architecture(architecture);
  std::set<gpu::KernelSpec> specs;
  const auto add = [&](const SparseProblem& problem) {
    const auto plan = sparse::plan(problem, device);
    for (const gpu::ListedKernel& listed : plan->kernels) specs.insert(listed.spec);
  };
  for (const Choices& choices : all_choices()) {
    SparseProblem problem = SparseSample(entry, FOVEATE_DEVICE_CUDA, choices).problem();
    add(problem);
    if (set_unusual_softcap(entry, problem.dense)) add(problem);
  }
  return specs;
}

}  // namespace foveate::aot

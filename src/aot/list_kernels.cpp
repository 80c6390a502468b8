#include "aot/list_kernels.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "gpu/steps/graph_steps.hpp"
#include "gpu/steps/merge.hpp"
#include "problem/error.hpp"
#include "problem/fork.hpp"
#include "problem/validate.hpp"

namespace foveate::aot {
namespace {

// Where q ends and q_rope begins. Kernels learn that at run time, so it is the roundest place.
int rope_start(int head_dim) {
  const int unit = head_dim > 64 ? 64 : head_dim > 8 ? 8 : 1;
  return (head_dim - 1) / unit * unit;
}

// Of one sequence with one head.
void add_tensors(const ManifestEntry& entry, Description& given) {
  using enum Operand;
  using Shape = std::vector<i64>;
  constexpr i64 kLength = 128;
  const auto is = [&](const char* key) { return entry[key] != 0; };
  const auto add = [&](bool wanted, Operand operand, foveate_dtype dtype, const Shape& shape) {
    if (wanted) given.add(operand, padded_tensor(dtype, shape));
  };
  const auto batched = [](bool packed, Shape shape) {
    if (!packed) shape.insert(shape.begin(), 1);
    return shape;
  };
  const bool backward = given.direction != FOVEATE_FORWARD;
  const bool cached = entry.module == "cache";
  const foveate_dtype fp8 = is("fnuz") ? FOVEATE_FLOAT8_E4M3_FNUZ : FOVEATE_FLOAT8_E4M3;
  const foveate_dtype dtype = is_fp8(entry["dtype"]) ? fp8 : entry["dtype"];
  const auto add_matrix = [&](Operand operand, Operand gradient, int width) {
    const bool in_cache = cached && (operand == kK || operand == kV);
    const Shape shape = batched(is("packed") && !in_cache, {kLength, 1, width});
    foveate_dtype own = in_cache && is("fp8_cache") ? fp8 : dtype;
    if (operand == kOut && is_fp8(dtype)) own = FOVEATE_BFLOAT16;
    add(true, operand, own, shape);
    add(backward, gradient, dtype, shape);
  };
  const int head_dim = entry["head_dim"];
  const int in_q = is("q_rope") ? rope_start(head_dim) : head_dim;
  add_matrix(kQ, kDq, in_q);
  add(is("q_rope"), kQRope, dtype, batched(is("packed"), {kLength, 1, head_dim - in_q}));
  add_matrix(kK, kDk, head_dim);
  if (!is("values_in_keys")) add_matrix(kV, kDv, entry["value_dim"]);
  add_matrix(kOut, kDout, entry["value_dim"]);

  const Shape each_row = batched(is("packed"), {1, kLength});
  add(backward || is("weights"), kLse, FOVEATE_FLOAT32, each_row);
  add(is("max_scores"), kMaxScores, FOVEATE_FLOAT32, each_row);
  add(entry.module == "dynamic_mask", kKeyScores, FOVEATE_FLOAT32, each_row);
  add(is("packed"), kCuSeqlensQ, FOVEATE_INT32, {2});
  add(is("packed") && !cached, kCuSeqlensK, FOVEATE_INT32, {2});
  add(cached, kCacheSeqlens, FOVEATE_INT32, {1});
  add(is("total_seqlens"), kTotalSeqlens, FOVEATE_INT32, {1});
  add(is("paged"), kPageTable, FOVEATE_INT32, {1, 1});
  add(is("alibi"), kAlibiSlopes, FOVEATE_FLOAT32, {1, 1});
  add(is("tail_mask"), kTailMask, FOVEATE_BOOL, {1, kLength, kLength});
  add(is("sinks"), kSinks, FOVEATE_FLOAT32, {1});

  const Shape scores{1, 1, kLength, kLength};
  const foveate_dtype bias = is("fp32_bias") ? FOVEATE_FLOAT32 : dtype;
  add(is("mask"), kMask, FOVEATE_BOOL, scores);
  add(is("weights"), kWeights, dtype, scores);
  add(is("bias"), kBias, bias, scores);
  add(is("bias") && is("bias_gradient"), kDbias, bias, scores);
}

FlexShape flex_of(const ManifestEntry& entry) {
  if (entry["graph"] == 0) return {};
  const graph::Graph& graph = graph::graph_numbered(entry["graph"]);
  return graph.has_mask() ? FlexShape{&graph, 1, 1, 128, 128} : FlexShape{&graph};
}

std::set<gpu::KernelSpec> classification_kernels(const ManifestEntry& entry,
                                                 std::string_view architecture) {
  const FlexShape flex = flex_of(entry);
  if (!flex.has_lists()) fail(FOVEATE_INVALID_ARGUMENT, "block_mask needs a graph with keep");
  if (architecture == "cpu") return {};
  return {gpu::classification_kernel(*flex.graph, gpu_architecture(architecture))};
}

}  // namespace

std::span<const gpu::DeviceInfo> gpu_architectures() {
  constexpr int kKiB = 1024;
  constexpr int kMiB = kKiB * kKiB;
  static Once<std::vector<gpu::DeviceInfo>> all;
  return all.get([] {
    return std::vector<gpu::DeviceInfo>{
        {"sm_75", 7, 5, 40, 64 * kKiB, 4 * kMiB},
        {"sm_80", 8, 0, 108, 163 * kKiB, 40 * kMiB},
        {"sm_86", 8, 6, 82, 99 * kKiB, 6 * kMiB},
        {"sm_87", 8, 7, 16, 163 * kKiB, 4 * kMiB},
        {"sm_89", 8, 9, 128, 99 * kKiB, 72 * kMiB},
        {"sm_90a", 9, 0, 132, 227 * kKiB, 50 * kMiB},
        {"sm_100", 10, 0, 148, 227 * kKiB, 126 * kMiB},
        {"sm_103", 10, 3, 148, 227 * kKiB, 126 * kMiB},
        {"sm_120", 12, 0, 170, 99 * kKiB, 96 * kMiB},
        {"sm_121", 12, 1, 48, 99 * kKiB, 24 * kMiB},
        {"gfx90a", 0, 0, 104, 64 * kKiB, 8 * kMiB, "gfx90a"},
        {"gfx942", 0, 0, 304, 64 * kKiB, 4 * kMiB, "gfx942"},
        {"gfx950", 0, 0, 256, 160 * kKiB, 4 * kMiB, "gfx950"},
    };
  });
}

const gpu::DeviceInfo& gpu_architecture(std::string_view name) {
  const auto found = std::ranges::find(gpu_architectures(), name, &gpu::DeviceInfo::name);
  if (found != gpu_architectures().end()) return *found;
  fail(FOVEATE_UNSUPPORTED, "this release has no kernels for ", name);
}

TensorDescription padded_tensor(foveate_dtype dtype, const std::vector<i64>& shape) {
  TensorDescription tensor{dtype, static_cast<int>(shape.size()), {}, {}};
  i64 stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
    stride = round_up<i64>(stride * shape[axis], 16);
  }
  return tensor;
}

bool set_unusual_softcap(const ManifestEntry& entry, Problem& problem) {
  if (entry["unusual_scale"] == 0 || entry["softcap"] == 0) return false;
  problem.scores.softcap = 1e35F;
  return true;
}

Problem problem_of(const ManifestEntry& entry, foveate_device_type device) {
  Description given;
  const bool backward = entry.module == "backward" || entry["gradients"] != 0;
  given.direction = backward ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
  if (entry["tangent"] != 0) given.direction = FOVEATE_TANGENT;
  given.device_type = device;
  given.scale_bits = std::bit_cast<u64>(entry["unusual_scale"] != 0 ? -1.0 : 1.0);
  given.softcap_bits = std::bit_cast<u64>(30.0 * entry["softcap"]);
  given.dropout_bits = std::bit_cast<u64>(0.5 * entry["dropout"]);
  given.causal = entry["causal"];
  given.window_left = given.window_right = entry["window"] != 0 ? 64 : -1;
  given.keep = entry.module == "dynamic_mask" ? 64 : 0;
  given.cache_starts_unaligned = entry["unaligned_cache"];
  given.flex = flex_of(entry);
  add_tensors(entry, given);
  return validate(given);
}

gpu::KernelList list_kernels(const ManifestEntry& entry, const gpu::DeviceInfo& device,
                             Backends backends) {
  Problem problem = problem_of(entry, FOVEATE_DEVICE_CUDA);
  const Backend& backend = backend_for(problem, device, backends);
  gpu::KernelList kernels;
  const auto add = [&] {
    kernels.splice(kernels.end(), backend.list_kernels(problem, device));
    for (const Backend* rival : rivals_for(problem, device, backends)) {
      kernels.splice(kernels.end(), rival->list_where_it_excels(problem, device));
    }
  };
  add();
  if (set_unusual_softcap(entry, problem)) add();
  return kernels;
}

std::set<gpu::KernelSpec> list_kernels(const ManifestEntry& entry, std::string_view architecture,
                                       Backends backends) {
  if (entry.module == "block_mask") return classification_kernels(entry, architecture);
  if (architecture == "cpu") {
    if (entry.module != "merge") backend_for(problem_of(entry, FOVEATE_DEVICE_CPU), {}, backends);
    return {};
  }
  const gpu::DeviceInfo& device = gpu_architecture(architecture);
  if (entry.module == "merge") return gpu::merge_kernels(device);
  std::set<gpu::KernelSpec> specs;
  for (const auto& listed : list_kernels(entry, device, backends)) specs.insert(listed.spec);
  return specs;
}

}  // namespace foveate::aot

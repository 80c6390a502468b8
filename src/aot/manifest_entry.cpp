#include "aot/manifest_entry.hpp"

#include <algorithm>
#include <array>

#include "gpu/steps/matrices.hpp"
#include "problem/error.hpp"
#include "problem/graph.hpp"

namespace foveate::aot {
namespace {

using enum Operand;
using P = const Problem&;
using S = const SparseProblem&;

template <Operand kOperand>
int has(P problem) {
  return problem.has(kOperand);
}

int has_window(P problem) {
  const rules::Band& band = problem.band;
  return band.left != rules::Band::kUnbounded || band.chunk != 0 ||
         (band.right != 0 && band.right != rules::Band::kUnbounded);
}

int has_unusual_scale(P problem) {
  const float softcap = problem.scores.softcap;
  return !rules::foldable(problem.scores.scale) || (softcap > 0 && !rules::foldable(softcap));
}

int has_fp32_bias(P problem) {
  return problem.has(kBias) && problem.layouts[kBias].dtype != problem.dtype;
}

// The tangent pass learns of a dbias at run time.
int has_bias_gradient(P problem) {
  return problem.has(kDbias) && problem.direction == FOVEATE_BACKWARD;
}

// The CPU reads any layout alike.
int has_unaligned_cache(P problem) {
  return problem.device_type != FOVEATE_DEVICE_CPU && gpu::has_unaligned_cache(problem);
}

// Scaled rows are FP8 and hold the values, which an entry doesn't repeat.
int has_plain_fp8_cache(S problem) { return problem.dense.fp8_cache() && !problem.scaled_rows; }
int has_values_in_plain_keys(S problem) { return problem.values_in_keys() && !problem.scaled_rows; }

constexpr auto kModules = std::to_array<const char*>(
    {"forward", "backward", "cache", "dynamic_mask", "merge", "block_mask", "sparse_forward",
     "sparse_backward", "sparse_cache", "top_keys", "top_keys_backward"});

// Empty if there is no such module.
constexpr Modules only(std::string_view module) {
  const auto* const found = std::ranges::find(kModules, module);
  return found == kModules.end() ? 0 : Modules{1} << (found - kModules.begin());
}

constexpr Modules kForward = only("forward");
constexpr Modules kBackward = only("backward");
constexpr Modules kCache = only("cache");
constexpr Modules kSparseCache = only("sparse_cache");
constexpr Modules kTopKeys = only("top_keys");
constexpr Modules kFixed = kForward | kBackward | kCache;  // dense, without a dynamic mask
constexpr Modules kListed = only("sparse_forward") | only("sparse_backward") | kSparseCache;
constexpr Modules kIndexer = kTopKeys | only("top_keys_backward");
constexpr Modules kAttention = kFixed | only("dynamic_mask") | kListed;
constexpr Modules kAll = kAttention | kIndexer;
constexpr Modules kAnyCache = kCache | kSparseCache | kTopKeys;

constexpr auto kKeys = std::to_array<Key>({
    {"dtype", Kind::kDtype, kAll,
     [](P p) -> int { return p.fp8_inputs() ? FOVEATE_FLOAT8_E4M3 : p.dtype; }},
    {"head_dim", Kind::kSize, kAll, [](P p) { return p.head_dim; }},
    {"value_dim", Kind::kSize, kAttention, [](P p) { return p.value_dim; }},
    {"causal", Kind::kEither, kAll, [](P p) -> int { return p.band.right == 0 || p.causal_shard; },
     "", [](S p) -> int { return p.operands.queries.causal; }},
    {"window", Kind::kEither, kFixed, has_window},
    {"packed", Kind::kEither, kAll, has<kCuSeqlensQ>},
    {"softcap", Kind::kFlag, kAttention, [](P p) -> int { return p.scores.softcap > 0; }},
    {"alibi", Kind::kFlag, kFixed, has<kAlibiSlopes>},
    {"sinks", Kind::kFlag, kFixed | kListed, has<kSinks>},
    {"mask", Kind::kFlag, kFixed, has<kMask>},
    {"bias", Kind::kFlag, kFixed, has<kBias>},
    {"fp32_bias", Kind::kFlag, kFixed, has_fp32_bias, "bias"},
    {"bias_gradient", Kind::kFlag, kBackward, has_bias_gradient, "bias"},
    {"dropout", Kind::kFlag, kForward | kBackward, [](P p) -> int { return p.dropped_steps != 0; }},
    {"weights", Kind::kFlag, kForward, has<kWeights>},
    {"unusual_scale", Kind::kFlag, kAttention, has_unusual_scale},
    {"paged", Kind::kFlag, kAnyCache, has<kPageTable>},
    {"fp8_cache", Kind::kFlag, kAnyCache, [](P p) -> int { return p.fp8_cache(); }, "",
     has_plain_fp8_cache},
    {"fnuz", Kind::kFlag, kForward | kAnyCache, [](P p) -> int { return p.fnuz(); }},
    {"unaligned_cache", Kind::kFlag, kAnyCache, has_unaligned_cache},
    {"values_in_keys", Kind::kFlag, kCache | kListed, [](P p) -> int { return !p.has(kV); }, "",
     has_values_in_plain_keys},
    {"tail_mask", Kind::kFlag, kCache, has<kTailMask>},
    {"q_rope", Kind::kFlag, kCache, has<kQRope>},
    {"total_seqlens", Kind::kFlag, kCache, has<kTotalSeqlens>},
    {"max_scores", Kind::kFlag, kForward, has<kMaxScores>},
    {"tangent", Kind::kFlag, kBackward, [](P p) -> int { return p.direction == FOVEATE_TANGENT; }},
    {"gradients", Kind::kEither, only("dynamic_mask"),
     [](P p) -> int { return p.direction == FOVEATE_BACKWARD; }},
    {"scaled_rows", Kind::kFlag, kSparseCache, nullptr, "",
     [](S p) -> int { return p.scaled_rows; }},
    {"mass", Kind::kFlag, only("sparse_forward") | kSparseCache, nullptr, "",
     [](S p) -> int { return p.has_mass; }},
    {"weighted", Kind::kFlag, kIndexer, nullptr, "", [](S p) -> int { return p.weighted; }},
    {"index_heads", Kind::kSize, kTopKeys, nullptr, "weighted",
     [](S p) { return p.weighted ? p.operands.members() : 0; }},
    {"graph", Kind::kGraph, kForward | kBackward | only("block_mask"),
     [](P p) { return p.flex.graph == nullptr ? 0 : p.flex.graph->number; }},
});

constexpr std::array<std::string_view, 6> kDtypes{"", "fp32", "fp16", "bf16", "", "fp8"};
static_assert(FOVEATE_FLOAT32 == 1 && FOVEATE_FLOAT16 == 2 && FOVEATE_BFLOAT16 == 3 &&
              FOVEATE_FLOAT8_E4M3 == 5);

std::string spell(const Key& key, int value, const char* quote) {
  if (key.kind == Kind::kDtype) return concat(quote, kDtypes.at(value), quote);
  if (key.kind == Kind::kSize) return std::to_string(value);
  if (key.kind == Kind::kGraph) return concat(quote, graph::graph_numbered(value).text, quote);
  return value != 0 ? "true" : "false";
}

int read(const Key& key, const std::string& text) {
  if (key.kind == Kind::kSize) return std::stoi(text);
  if (key.kind == Kind::kGraph) return graph::graph_of(text).number;
  if (key.kind != Kind::kDtype) return text == "true";
  return static_cast<int>(std::ranges::find(kDtypes, text) - kDtypes.begin());
}

// Whether an entry must spell the key out.
bool states(const ManifestEntry& entry, const Key& key) {
  const bool optional = key.kind == Kind::kFlag || key.kind == Kind::kGraph || *key.needs != 0;
  return entry.values.contains(key.name) && (!optional || entry[key.name] != 0);
}

const char* module_of(const SparseProblem& problem) {
  if (problem.pass == SparsePass::kTopKeys) return "top_keys";
  if (problem.pass == SparsePass::kScoreGradient) return "top_keys_backward";
  if (problem.pass == SparsePass::kBackward) return "sparse_backward";
  return problem.dense.cached() ? "sparse_cache" : "sparse_forward";
}

}  // namespace

std::span<const Key> keys() { return kKeys; }
std::span<const char* const> modules() { return kModules; }
Modules sparse_modules() { return kListed | kIndexer; }

std::vector<const char*> names_of(Modules set) {
  std::vector<const char*> names;
  for (const char* module : kModules) {
    if ((set & only(module)) != 0) names.push_back(module);
  }
  return names;
}

bool ManifestEntry::is_sparse() const { return (sparse_modules() & only(module)) != 0; }

int ManifestEntry::operator[](std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? 0 : found->second;
}

std::string ManifestEntry::text() const {
  std::string line = module;
  for (const Key& key : kKeys) {
    if (states(*this, key)) line += concat(' ', key.name, '=', spell(key, (*this)[key.name], ""));
  }
  return line;
}

std::string ManifestEntry::toml() const {
  std::string table = concat("[[variants]]\nmodules = [\"", module, "\"]");
  for (const Key& key : kKeys) {
    if (states(*this, key))
      table += concat('\n', key.name, " = [", spell(key, (*this)[key.name], "\""), ']');
  }
  return table;
}

ManifestEntry entry_of(const Problem& problem) {
  ManifestEntry entry{problem.direction == FOVEATE_FORWARD ? "forward" : "backward"};
  if (problem.cached()) entry.module = "cache";
  if (problem.has(kKeyScores)) entry.module = "dynamic_mask";
  const Modules own = only(entry.module);
  for (const Key& key : kKeys) {
    if ((key.modules & own) != 0) entry.values[key.name] = key.value_in(problem);
  }
  return entry;
}

ManifestEntry entry_of(const SparseProblem& problem) {
  ManifestEntry entry{module_of(problem)};
  const Modules own = only(entry.module);
  for (const Key& key : kKeys) {
    if ((key.modules & own) == 0) continue;
    entry.values[key.name] =
        key.value_in_sparse != nullptr ? key.value_in_sparse(problem) : key.value_in(problem.dense);
  }
  return entry;
}

ManifestEntry parse_entry(const std::string& text) {
  std::istringstream words(text);
  ManifestEntry entry;
  words >> entry.module;
  for (std::string word; words >> word;) {
    const std::string name = word.substr(0, word.find('='));
    const auto* const key = std::ranges::find(kKeys, name, &Key::name);
    if (key == kKeys.end()) fail(FOVEATE_INVALID_ARGUMENT, "a variant has no key ", name);
    entry.values[name] = read(*key, word.substr(name.size() + 1));
  }
  return entry;
}

std::string architecture_of(const gpu::DeviceInfo& device) {
  if (!device.amd_target.empty()) return device.amd_target;
  return concat("sm_", device.major, device.minor, device.major == 9 ? "a" : "");
}

}  // namespace foveate::aot

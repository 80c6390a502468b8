#include "gpu/hopper/size_class.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/hopper/group_split.hpp"
#include "gpu/hopper/latent.hpp"
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/tiles.hpp"
#include "gpu/steps/heuristics.hpp"
#include "gpu/steps/step_schedule.hpp"

namespace foveate::hopper {
namespace {

using enum Operand;

bool needs_inference_kernel(const gpu::Unsized& problem, const Variant& variant) {
  return problem.has(kPageTable) || problem.has(kQRope) || variant.widest() > kMostDim ||
         (problem.cached() && (problem.packed || variant.fp8 || !problem.has(kV)));
}

bool may_page_by_tma(const gpu::Unsized& problem, const Variant& variant) {
  return problem.cached() && problem.has(kV) && variant.widest() <= kMostDim;
}

// Whether the forward pass should take a kernel that packs heads and splits keys. With
// batch_invariant, nothing here may depend on the lengths; and never on the capacity, which rows_k
// is when the batch is ragged.
bool takes_inference_kernel(const Problem& problem, const Variant& variant, int multiprocessors) {
  if (problem.fp8_inputs() && !problem.cached()) return false;
  if (needs_inference_kernel(problem, variant) || problem.splits > 1) return true;
  const i64 tokens = i64{problem.batch_entries()} * problem.rows_q;
  const bool fills_the_gpu = tokens * problem.heads >= i64{multiprocessors} * 2 * kWarpgroupRows;
  if (problem.cached()) {
    const bool prefill = problem.rows_q >= 2 * kWarpgroupRows && fills_the_gpu;
    return !prefill || problem.batch_invariant || !suits_tma(problem, kK) ||
           !suits_tma(problem, kV);
  }
  if (problem.batch_invariant || problem.schedule != FOVEATE_SCHEDULE_AUTO) return false;
  const bool decodes = tokens <= i64{16} * problem.sequences;
  if (problem.ragged()) return decodes;
  const bool long_keys = problem.rows_k >= 1024 && problem.rows_k / 8 >= problem.rows_q;
  return (decodes && problem.group_size() > 1 &&
          problem.sequences * i64{problem.heads} > multiprocessors) ||
         (long_keys && (decodes || !fills_the_gpu));
}

// Then the decoding kernel's warps have no time or no registers to spare.
bool is_heavy(const Variant& variant) { return variant.fp8 || variant.widest() > 128; }
int most_decode_rows(const Variant& variant) {
  return is_heavy(variant) ? kWarpRows : DecodeConfig::kMostRows;
}

// The decoding kernel serves any length, so it is only slow if the hint is wrong.
void choose_decoding(const Problem& problem, const Variant& variant, SizeClass& size) {
  constexpr int kRows = kWarpRows;
  // Fewer requests seldom repay the launch that would read their prefix.
  constexpr int kFewestToShare = 32;
  if (problem.band.chunk != 0 || (problem.packed && !problem.cached()) ||
      !gpu::allows_stream_k(problem, kRows / 2, DecodeConfig{variant, 1, false}.columns())) {
    return;
  }
  const i64 longest = gpu::most_packed_rows(problem);
  if (longest <= most_decode_rows(variant)) {
    size.decode_rows = longest > kRows ? 2 * kRows : longest > kRows / 2 ? kRows : kRows / 2;
    const bool shares = problem.scheduled && problem.sequences >= kFewestToShare &&
                        gpu::may_share_prefixes(problem);
    size.requests = shares ? SizeClass::kSharing : SizeClass::kAll;
    return;
  }
  const bool all_long =
      !problem.packed || problem.group_size() > kRows ||
      (problem.sequences - 1) * longest + kRows < i64{problem.rows_q} * problem.group_size();
  if (all_long) return;
  size.decode_rows = is_heavy(variant) && problem.group_size() <= kRows / 2 ? kRows / 2 : kRows;
  size.requests = SizeClass::kShort;
}

// A shape of the lazy loop, and a model of its cost, fitted to an H100's times at 256 to 16k
// tokens.
struct Candidate {
  int warpgroups;
  int columns;
  double pace = 1;  // a tile's time for each key, against that of two warpgroups
  int ends = 240;   // starting and finishing a tile take as long as this many keys
};

// Each further warpgroup hides more of the others' softmax, and leaves fewer registers for a block.
// The first is the best on long sequences.
std::vector<Candidate> candidates_for(const Variant& variant) {
  if (variant.widest() <= kPanelColumns) {
    if (!variant.plain()) return {{2, 128}};
    if (variant.fp8) return {{3, 128, 1.37, 150}, {2, 128}};
    return {{3, 128, 1.37, 150}, {2, 128}, {4, 64, 2.1, 130}};
  }
  if (variant.fp8 && variant.widest() <= 128 && !variant.plain()) return {{2, 128}};
  if (variant.widest() <= 128) return {{3, 64, 1.42, 150}, {2, 128}};
  // With the widest values, 80 keys would fit, but a third buffer of 64 is worth more.
  return {{2, padded(variant.value_dim) > 192 ? 64 : 128}};
}

int keys_seen(const Problem& problem, int queries, int keys) {
  return rules::Visibility{problem.band, queries, keys}.typical_partners(Side::kQuery);
}

// Those of a query where most of the work is.
int typical_keys(const Problem& problem, int queries) {
  constexpr int kLongCache = 4096;
  if (problem.cached()) return keys_seen(problem, queries, std::max(queries, kLongCache));
  if (!problem.ragged()) return keys_seen(problem, queries, problem.rows_k);
  // Packed lengths vary, and the long ones, at about twice the mean, count the most.
  const int length = problem.packed ? std::min(2 * queries, problem.rows_q) : queries;
  return keys_seen(problem, length, length);
}

bool is_uneven(const Problem& problem) { return problem.ragged() || !problem.band.hides_nothing(); }

double cost(const Problem& problem, int multiprocessors, const Candidate& candidate) {
  const int queries = problem.mean_sequence().len_q;
  const double exact = static_cast<double>(queries) / (candidate.warpgroups * kWarpgroupRows);
  const double tiles = problem.packed ? std::max(exact + 0.5, 1.0) : std::ceil(exact);
  const double waves = tiles * problem.sequences * problem.heads / multiprocessors;
  const int edge = problem.band.hides_nothing() ? 0 : candidate.columns;
  const int keys = round_up(typical_keys(problem, queries), candidate.columns) + edge;
  if (!is_uneven(problem)) return std::ceil(waves) * candidate.pace * (keys + candidate.ends);
  // In a few waves, nothing evens out the longest tile.
  const Range last{greater(queries - 1, 0), queries};
  const int most_keys =
      problem.ragged() ? 0 : problem.mean_sequence().reach(Side::kQuery, last).any.size();
  return candidate.pace *
         std::max(std::max(waves, 1.0) * (keys + candidate.ends),
                  1.15 * (round_up(most_keys, candidate.columns) + candidate.ends));
}

// Small tiles waste the least of a batch that is mostly edges.
bool may_shrink_for_edges(const Variant& variant) {
  return !variant.fp8 && variant.widest() > kPanelColumns;
}

// The block's width decides the bits. So with batch_invariant the shape depends on the variant
// alone, and never on a count of keys that may be a capacity.
LazyShape best_lazy_shape(const Problem& problem, const Variant& variant, int multiprocessors) {
  std::vector<Candidate> candidates = candidates_for(variant);
  const int queries = problem.mean_sequence().len_q;
  if (problem.batch_invariant) {
    candidates.resize(1);
  } else if (may_shrink_for_edges(variant) && is_uneven(problem) &&
             (problem.ragged() || candidates.size() == 1 || queries <= 2 * kWarpgroupRows) &&
             keys_seen(problem, queries, queries) < 256) {
    return {2, 64, problem.group_size() % 2 == 0};
  } else if (candidates.back().warpgroups == 4 && queries > 2 * kWarpgroupRows &&
             !is_uneven(problem) && problem.rows_k <= 3 * 64) {
    return {4, 64};  // wider blocks would mostly lie past so few keys
  }
  const Candidate best = std::ranges::min(
      candidates, {}, [&](const Candidate& each) { return cost(problem, multiprocessors, each); });
  return {best.warpgroups, best.columns};
}

std::vector<Candidate> paged_candidates_for(const Variant& variant) {
  if (variant.widest() > 128) return candidates_for(variant);
  if (variant.fp8 || !variant.plain()) return {{2, 128}};
  return {{2, 128}, candidates_for(variant).front()};
}

// A third warpgroup pays only if tiles are full and make enough waves.
LazyShape best_paged_shape(const Problem& problem, const Variant& variant, const SizeClass& size,
                           int multiprocessors) {
  const std::vector<Candidate> candidates = paged_candidates_for(variant);
  const int decodes = size.decode_rows > 0 ? problem.sequences - 1 : 0;
  const i64 rows = (i64{problem.batch_entries()} * problem.rows_q - decodes) * problem.heads;
  const i64 longest = gpu::most_packed_rows(problem);
  const auto cost = [&](const Candidate& each) {
    const int tile = each.warpgroups * kWarpgroupRows;
    const double filled = static_cast<double>(longest) /
                          static_cast<double>(round_up<i64>(greater<i64>(longest, 1), tile));
    const double waves = static_cast<double>(rows) / (filled * tile * multiprocessors);
    return (waves + 0.25) * each.pace;
  };
  const bool free = !problem.batch_invariant && longest > 2 * kWarpgroupRows;
  const Candidate best = free ? std::ranges::min(candidates, {}, cost) : candidates.front();
  return {best.warpgroups, best.columns};
}

// In backward at small dims the softmax outlasts the products, and a third warpgroup makes each
// CTA `gain` times as fast. Its taller tile wastes more rows at a sequence's end and more of a
// band's edge.
bool repays_tall_tiles(const Problem& problem, Side side, double gain) {
  const rules::Visibility typical = problem.mean_sequence();
  const int rows = typical.length(side);
  const auto work = [&](int tile) {
    const int edge = problem.band.hides_nothing() ? 0 : tile;
    return static_cast<double>(round_up(rows, tile)) * (typical.typical_partners(side) + edge);
  };
  return work(3 * kWarpgroupRows) < gain * work(2 * kWarpgroupRows);
}

}  // namespace

SizeClass classify(const Problem& problem, const gpu::DeviceInfo& device) {
  const Variant variant = gpu::variant_of(problem, Access::kDirect, Access::kDirect);
  const Layout& bias = problem.layouts[kBias];
  SizeClass size{.bias_by_tma =
                     bias.sizes[1] > 1 && bias.sizes[3] > 1 && suits_tma(problem, kBias)};
  if (problem.direction == FOVEATE_TANGENT) return size;
  if (problem.direction == FOVEATE_BACKWARD) {
    // Two kernels each do the work of the softmax and the rules, which weighs more at small dims.
    const int fewest_keys = variant.widest() <= kPanelColumns ? 384 : variant.plain() ? 768 : 512;
    // A mid-sized problem's sums stay in L2, where their two passes cost little.
    const i64 sum_bytes = 4 * sum_floats(problem);
    const bool cached = sum_bytes >= device.l2_bytes / 16 && sum_bytes <= device.l2_bytes * 2 / 5;
    size.fuses = gpu::repays_fusing(problem, cached ? 256 : fewest_keys, sum_floats(problem));
    size.tall_queries = repays_tall_tiles(problem, Side::kQuery, 1.08);
    size.tall_keys = repays_tall_tiles(problem, Side::kKey, 1.15);
    size.group_parts =
        best_group_parts(problem, key_gradient_config(problem, size), device.multiprocessors);
  } else if (suits_latent_kernel(problem) && suits_paged_tma(problem) &&
             problem.layouts[kQ].sizes[3] ==
                 (problem.has(kQRope) ? problem.value_dim : problem.head_dim)) {
    size.route = SizeClass::kLatent;
    size.paired = device.multiprocessors > 1 && repays_pairs(problem);
  } else if (takes_inference_kernel(problem, variant, device.multiprocessors)) {
    choose_decoding(problem, variant, size);
    const bool tall = problem.batch_invariant || size.requests == SizeClass::kSharing ||
                      gpu::most_packed_rows(problem) > kWarpgroupRows;
    size.route = tall ? SizeClass::kCpAsync : SizeClass::kCpAsync64;
    if (may_page_by_tma(problem, variant) && suits_paged_tma(problem)) {
      size.route = SizeClass::kPagedTma;
      size.lazy = best_paged_shape(problem, variant, size, device.multiprocessors);
    }
  } else {
    size.lazy = best_lazy_shape(problem, variant, device.multiprocessors);
  }
  return size;
}

std::vector<SizeClass> classes(const gpu::Unsized& problem) {
  const Variant variant = problem.variant(Access::kDirect, Access::kDirect);
  std::vector<SizeClass> all;
  if (problem.direction == FOVEATE_TANGENT) {
    all.emplace_back();
  } else if (problem.direction == FOVEATE_BACKWARD) {
    // Each tile's height decides one kernel alone, so they needn't be crossed.
    all = {{}, {.tall_queries = true, .tall_keys = true}, {.fuses = true}};
    for (SizeClass size : std::vector(all)) {
      size.group_parts = 2;
      all.push_back(size);
    }
  } else {
    if (!needs_inference_kernel(problem, variant)) {
      if (may_shrink_for_edges(variant)) all = {{.lazy = {2, 64}}, {.lazy = {2, 64, true}}};
      for (const Candidate& each : candidates_for(variant)) {
        all.push_back({.lazy = {each.warpgroups, each.columns}});
      }
    }
    if (suits_latent_kernel(problem)) {
      all.insert(all.end(), {{SizeClass::kLatent}, {.route = SizeClass::kLatent, .paired = true}});
    }
    // A dynamic mask forces its schedule, which keeps it with TMA.
    if ((problem.cached() || !problem.fp8_inputs()) && !problem.key_intervals) {
      all.insert(all.end(), {{SizeClass::kCpAsync}, {SizeClass::kCpAsync64}});
      for (int rows = 8; rows <= most_decode_rows(variant); rows *= 2) {
        if (problem.cached() || !problem.packed)
          all.push_back({.route = SizeClass::kCpAsync, .decode_rows = rows});
        if (problem.cached())
          all.push_back(
              {.route = SizeClass::kCpAsync, .decode_rows = rows, .requests = SizeClass::kShort});
      }
    }
    for (const Candidate& each : paged_candidates_for(variant)) {
      if (may_page_by_tma(problem, variant))
        all.push_back({SizeClass::kPagedTma, {each.warpgroups, each.columns}});
    }
  }
  for (SizeClass size : std::vector(all)) {
    size.bias_by_tma = true;
    all.push_back(size);
  }
  return all;
}

}  // namespace foveate::hopper

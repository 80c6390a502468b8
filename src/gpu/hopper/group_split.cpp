#include "gpu/hopper/group_split.hpp"

#include <algorithm>
#include <cmath>

#include "gpu/hopper/operands.hpp"

namespace foveate::hopper {
namespace {

// Rough figures for an H100. Times are in microseconds.
constexpr double kFlops = 5e6;          // of one multiprocessor
constexpr double kOwnBytes = 4e4;       // what one multiprocessor moves
constexpr double kMemoryBytes = 2.5e6;  // and what all do
constexpr double kItemEnds = 2;         // starting and finishing an item
constexpr double kLaunch = 4;
// A split must beat the next smaller one by this factor, as the model is no finer.
constexpr double kLeastGain = 1.04;
constexpr int kMostParts = 64;

double count(int entries, int rows, int heads) { return 1.0 * entries * rows * heads; }

// The whole workspace stays within the size of the three gradients in fp32, and of two statistics.
bool has_room(const Problem& problem, const KeyGradientConfig& config, int parts) {
  const double queries = count(problem.batch_entries(), problem.rows_q, problem.heads);
  const double keys = count(problem.batch_entries(), problem.rows_k, problem.kv_heads);
  const int copies = copies_for(config, parts);
  const auto sums = static_cast<double>(KeySums::floats_in_rest(problem.head_dim, copies) +
                                        KeySums::floats_in_rest(problem.value_dim, copies));
  const double query_sums = config.fused ? static_cast<double>(sum_floats(problem)) : 0;
  const double tables = 1024 + 32.0 * problem.sequences;
  return keys * sums + query_sums + queries + tables <=
         queries * problem.head_dim + keys * (problem.head_dim + problem.value_dim);
}

// The key-gradient kernel's time, and that of the kernels which a split adds.
double time_with(const Problem& problem, const KeyGradientConfig& config, int multiprocessors,
                 int parts) {
  // Packed lengths vary, and most of the work is in the long ones: at about twice the mean.
  const int shares = problem.packed ? ceil_div(problem.sequences, 2) : 1;
  const int sequences = problem.packed ? shares : problem.sequences;
  const rules::Visibility typical{problem.band, problem.rows_q / shares, problem.rows_k / shares};
  const int tiles = ceil_div(typical.len_k, config.rows());
  const double all_tiles = count(sequences, tiles, problem.kv_heads);

  const int ctas = config.ctas_an_item();
  const int head_dim = round_up(problem.head_dim, kPanelColumns);
  const int dims = head_dim + round_up(problem.value_dim, kPanelColumns);
  const double query_time =
      2.0 * config.rows() * (2 * dims + (config.fused ? head_dim : 0)) / (ctas * kFlops);
  const auto head_time = [&](int tile) {
    const Range keys{tile * config.rows(), (tile + 1) * config.rows()};
    const int queries = greater(typical.reach(Side::kKey, keys).any.size(), 1);
    return query_time * round_up(queries, config.shape.columns);
  };
  const double first = head_time(0);
  const double middle = head_time(tiles / 2);
  const double last = head_time(greater(tiles - 1, 0));
  const double mean = (first + 4 * middle + last) / 6;
  const double most = std::max({first, middle, last});

  const double tile_bytes = 4.0 * config.rows() * dims;
  const double ends = kItemEnds + (parts > 1 ? tile_bytes / (ctas * kOwnBytes) : 0);
  const double longest = ceil_div(problem.group_size(), parts) * most + ends;
  const double waves = all_tiles * parts * ctas / multiprocessors;
  // Items of many lengths even out, nearly. Equal ones go in waves.
  const double share = waves * (mean * problem.group_size() / parts + ends);
  const bool uneven = problem.ragged() || most > 1.25 * mean;
  const double items = uneven ? std::max(longest, share + longest / 3) : std::ceil(waves) * longest;
  if (parts == 1) return items;

  const double pass = tile_bytes * std::max(1 / kOwnBytes, all_tiles / kMemoryBytes);
  return items + (config.fused ? 2 * kLaunch + 2 * pass : kLaunch + 1.75 * parts * pass);
}

}  // namespace

int best_group_parts(const Problem& problem, const KeyGradientConfig& config, int multiprocessors) {
  if (problem.group_size() < 2 || problem.key_intervals || problem.sequences == 0 ||
      problem.rows_q == 0 || problem.rows_k == 0) {
    return 1;
  }
  int best = 1;
  double best_time = time_with(problem, config, multiprocessors, 1);
  const int most = lesser(problem.group_size(), kMostParts);
  for (int parts = 2; parts <= most && has_room(problem, config, parts); ++parts) {
    const double time = time_with(problem, config, multiprocessors, parts);
    if (time * kLeastGain >= best_time) continue;
    best = parts;
    best_time = time;
  }
  return best;
}

}  // namespace foveate::hopper

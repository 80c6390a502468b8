#include "cpu/graph_tiles.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "cpu/graph_lanes.hpp"
#include "problem/flex.hpp"

namespace foveate::cpu {
namespace {

using rules::BlockMap, rules::BlockState;

constexpr int kGraphLanes = GraphLanes::kLanes;

struct HostAtomics {
  static u32 bits_of(float x) { return std::bit_cast<u32>(x); }

  template <class T>
  static void add(T* to, T x) {
    std::atomic_ref(*to).fetch_add(x, std::memory_order_relaxed);
  }
};

struct TeamOfOne {
  static int rank() { return 0; }
  static int size() { return 1; }
  static void sync() {}
};

// Evaluates the program for each run of the tile's scores, then calls visit(first, count).
template <class Visit>
void each_run(const Call& call, const GraphTile& tile, const graph::Program& program,
              const float* dots, GraphLanes& lanes, const Visit& visit) {
  const int shift = std::countr_zero(static_cast<u32>(tile.rows));
  lanes.batch = tile.sequence;
  for (int lane = 0; lane < kGraphLanes; ++lane) {
    const Query query = tile.queries[lane & (tile.rows - 1)];
    lanes.heads[lane] = query.head;
    lanes.queries[lane] = query.position;
  }
  lanes.run(program.of_rows);
  const int scores = tile.keys.size() * tile.rows;
  for (int first = 0; first < scores; first += kGraphLanes) {
    const int count = lesser(kGraphLanes, scores - first);
    for (int lane = 0; lane < kGraphLanes; ++lane) {
      lanes.keys[lane] = tile.keys.begin + ((first + lane) >> shift);
    }
    for (int lane = 0; lane < count; ++lane) lanes.scores[lane] = dots[first + lane] * call.scale;
    lanes.run(program.of_scores);
    visit(first, count);
  }
}

// `met` is what BlockMap::states says of the tile.
void hide_by_mask(const Call& call, const GraphTile& tile, u32 met, GraphLanes& lanes,
                  float* logits) {
  const BlockMap& map = call.flex->arguments.map;
  const auto state_of = [&](int lane) {
    if (met == BlockMap::bit(BlockState::kPartial)) return BlockState::kPartial;
    const i64 row = map.block_of(Side::kQuery, lanes.queries[lane]);
    return map.plane(
        tile.sequence,
        lanes.heads[lane])[row * map.columns + map.block_of(Side::kKey, lanes.keys[lane])];
  };
  each_run(call, tile, call.graph->for_keep, logits, lanes, [&](int first, int count) {
    const auto& kept = lanes.values<bool>(call.graph->keep);
    for (int lane = 0; lane < count; ++lane) {
      const BlockState state = state_of(lane);
      const bool shown =
          state == BlockState::kFull || (state == BlockState::kPartial && kept[lane]);
      logits[first + lane] = shown ? logits[first + lane] : -INFINITY;
    }
  });
}

// Of the derivative, which may be anything where the score is hidden.
void clear_hidden(const GraphTile& tile, const float* logits, float* derivatives) {
  for (int key = tile.keys.begin, at = 0; key < tile.keys.end; ++key) {
    for (int row = 0; row < tile.rows; ++row, ++at) {
      const bool hidden = logits[at] == -INFINITY || key < tile.begin[row] || key >= tile.end[row];
      derivatives[at] = hidden ? 0 : derivatives[at];
    }
  }
}

}  // namespace

Range listed_keys(const Call& call, const GraphTile& tile) {
  const BlockMap& map = call.flex->arguments.map;
  const auto hidden = [&](int key) {
    return !BlockMap::shows_some(
        map.states(tile.sequence, tile.heads, tile.positions, {key, key + 1}));
  };
  const int size = map.keys.value;
  Range keys = tile.keys;
  if (!call.graph->has_mask()) return keys;
  while (!keys.empty() && hidden(keys.begin)) keys.begin = (keys.begin / size + 1) * size;
  while (!keys.empty() && hidden(keys.end - 1)) keys.end = (keys.end - 1) / size * size;
  return keys.empty() ? Range{tile.keys.begin, tile.keys.begin} : keys;
}

void apply_graph(const Call& call, const GraphTile& tile, float* dots, float* derivatives) {
  const graph::Graph& graph = *call.graph;
  GraphLanes lanes(graph, call.flex->arguments);
  if (graph.logit == graph::kNoNode) {
    for (int at = 0; at < tile.keys.size() * tile.rows; ++at) dots[at] *= call.scale;
  } else {
    each_run(call, tile, graph.for_logit, dots, lanes, [&](int first, int count) {
      std::copy_n(lanes.values<float>(graph.logit).begin(), count, dots + first);
      if (!call.has_derivative) return;
      std::copy_n(lanes.values<float>(graph.derivative).begin(), count, derivatives + first);
    });
  }
  if (graph.has_mask()) {
    const u32 met =
        call.flex->arguments.map.states(tile.sequence, tile.heads, tile.positions, tile.keys);
    if (BlockMap::hides_some(met)) hide_by_mask(call, tile, met, lanes, dots);
  }
  if (call.has_derivative) clear_hidden(tile, dots, derivatives);
}

void learn_from(const Call& call, const GraphTile& tile, const float* dots, const float* dlogits) {
  GraphLanes lanes(*call.graph, call.flex->arguments);
  for (const graph::LearnedLoad& learned : call.graph->learned) {
    const graph::Node& load = call.graph->nodes[learned.load];
    const rules::CapturedTensor& tensor = call.flex->arguments.tensors[load.slot];
    // The tile's terms are gathered by element, so that few of them need an atomic.
    struct Sum {
      u32 element;
      double value;
    };
    std::array<Sum, 256> sums{};
    const auto flush = [&](const Sum& sum) {
      tensor.add_to_gradient<HostAtomics>(sum.element, static_cast<float>(sum.value));
    };
    each_run(call, tile, learned.program, dots, lanes, [&](int first, int count) {
      const auto elements = lanes.elements(load);
      const auto& derivatives = lanes.values<float>(learned.derivative);
      for (int lane = 0; lane < count; ++lane) {
        if (dlogits[first + lane] == 0) continue;
        Sum& sum = sums[elements[lane] % sums.size()];
        if (sum.element != elements[lane]) flush(std::exchange(sum, {elements[lane], 0}));
        sum.value += dlogits[first + lane] * derivatives[lane];
      }
    });
    std::ranges::for_each(sums, flush);
  }
}

void prepare_graph(const BoundFlex& flex) {
  for (i64 line = 0; line < flex.lists.lines; ++line) flex.lists.fill_line<TeamOfOne>(line);
  for (const auto& gradient : flex.gradients.of) {
    for (i64 i = 0; i < gradient.elements; ++i) gradient.clear(i);
  }
}

void round_exact_sums(const BoundFlex& flex) {
  for (const auto& [data, exact, elements] : flex.gradients.of) {
    for (i64 i = 0; exact != nullptr && i < elements; ++i) data[i] = exact[i].total(INFINITY);
  }
}

}  // namespace foveate::cpu

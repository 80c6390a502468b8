// Finds which blocks a graph's mask hides, keeps or cuts.
#include <cmath>

#include "cpu/graph_lanes.hpp"
#include "cpu/small_kernels.hpp"
#include "cpu/team.hpp"
#include "problem/flex.hpp"

namespace foveate::cpu {
namespace {

using rules::BlockClassification, rules::Bounds;

constexpr int kPatchSide = BlockClassification::kPatchSide;
static_assert(kPatchSide <= GraphLanes::kLanes);

class Classifier {
 public:
  explicit Classifier(const Classification& job)
      : job_(job), graph_(*job.graph), lanes_(graph_, job.arguments), bounds_(graph_.keep + 1) {}

  void classify(const BlockClassification::Patch& patch) {
    const BlockClassification& blocks = job_.blocks;
    const int rows = lesser(blocks.map.rows - patch.row, kPatchSide);
    const int columns = lesser(blocks.map.columns - patch.column, kPatchSide);
    lanes_.batch = patch.batch;
    lanes_.heads.fill(patch.head);
    for (int part = 0; const graph::Term& term : graph_.for_bounds.parts) {
      const bool by_query = term.along == rules::Along::kQuery;
      for (int line = 0; line < (by_query ? rows : columns); ++line) {
        parts_[part][line] =
            measure(term, blocks.positions(patch, by_query ? Side::kQuery : Side::kKey, line));
      }
      ++part;
    }
    for (int down = 0; down < rows; ++down) classify_row(patch, down, columns);
  }

 private:
  void classify_row(const BlockClassification::Patch& patch, int down, int columns) {
    std::array<BlockClassification::Block, kPatchSide> blocks{};
    for (int across = 0; across < columns; ++across) {
      blocks[across] = job_.blocks.block(patch, down, across);
      lanes_.queries[across] = blocks[across].first.query;
      lanes_.keys[across] = blocks[across].first.key;
    }
    run(graph_.for_keep);
    std::array<Bounds, kPatchSide> kept;
    for (int across = 0; across < columns; ++across) {
      kept[across] = bound(blocks[across], down, across);
    }
    for (int across = 0; across < columns; ++across) {
      const BlockClassification::Block& block = blocks[across];
      *block.state = block.state_for(kept[across].varies() ? evaluate(block) : kept[across]);
    }
  }

  Bounds measure(const graph::Term& part, Range positions) {
    Bounds all;
    for (int first = positions.begin; first < positions.end; first += GraphLanes::kLanes) {
      set_queries(first, positions.end);
      lanes_.keys = lanes_.queries;
      run(part.program);
      for (int lane = 0; lane < GraphLanes::kLanes; ++lane) {
        const Bounds one = with_value(part.node, lane, [](auto x) { return Bounds::only(x); });
        all = first + lane == positions.begin ? one : all.with(one);
      }
    }
    return all;
  }

  // Lane `across` has the values at the block's first score.
  Bounds bound(const BlockClassification::Block& block, int down, int across) {
    for (const graph::BoundsProgram::Step& step : graph_.for_bounds.steps) {
      const graph::Node& node = graph_.nodes[step.node];
      const bool by_query = node.depends == graph::Node::kOnQuery;
      const auto input = [&](int i) { return i < node.arity ? bounds_[node.inputs[i]] : Bounds{}; };
      if (step.part >= 0) {
        bounds_[step.node] = parts_[step.part][by_query ? down : across];
      } else if (node.op == graph::Op::kQuery || node.op == graph::Op::kKey) {
        bounds_[step.node] = Bounds::of(by_query ? block.queries : block.keys);
      } else {
        bounds_[step.node] = with_value(step.node, across, [&](auto sample) {
          return rules::bounds_of(step.rule, sample, input(0), input(1), input(2), input(3));
        });
      }
    }
    return bounds_[graph_.keep];
  }

  Bounds evaluate(const BlockClassification::Block& block) {
    int kept = 0;
    int hidden = 0;
    for (int query = block.queries.begin; query < block.queries.end; query += GraphLanes::kLanes) {
      set_queries(query, block.queries.end);
      lanes_.run(graph_.for_keep.of_rows);
      for (int key = block.keys.begin; key < block.keys.end; ++key) {
        lanes_.keys.fill(key);
        lanes_.run(graph_.for_keep.of_scores);
        for (const bool keeps : lanes_.values<bool>(graph_.keep)) {
          kept |= keeps ? 1 : 0;
          hidden |= keeps ? 0 : 1;
        }
        if (kept != 0 && hidden != 0) return Bounds::any(true);
      }
    }
    return Bounds::only(kept);
  }

  // Lanes past the end repeat the last.
  void set_queries(int first, int end) {
    for (int lane = 0; lane < GraphLanes::kLanes; ++lane) {
      lanes_.queries[lane] = lesser(first + lane, end - 1);
    }
  }

  void run(const graph::Program& program) {
    lanes_.run(program.of_rows);
    lanes_.run(program.of_scores);
  }

  template <class Use>
  Bounds with_value(int node, int lane, const Use& use) const {
    // clang-format off
    switch (graph_.nodes[node].type) {
      case graph::Type::kBool:  return use(lanes_.values<bool>(node)[lane]);
      case graph::Type::kInt:   return use(lanes_.values<int>(node)[lane]);
      case graph::Type::kLong:  return use(lanes_.values<i64>(node)[lane]);
      case graph::Type::kFloat: return use(lanes_.values<float>(node)[lane]);
      default:                  return use(job_.arguments.divisor_at(graph_.nodes[node].slot));
    }
    // clang-format on
  }

  const Classification& job_;
  const graph::Graph& graph_;
  GraphLanes lanes_;
  std::vector<Bounds> bounds_;  // by node
  BlockClassification::PartBounds parts_{};
};

}  // namespace

void classify_blocks(const Classification& job, int threads) {
  const BlockClassification& blocks = job.blocks;
  const double scores = 1.0 * blocks.len_q * blocks.len_k * static_cast<double>(blocks.planes);
  if (scores == 0) return;
  const double in_patch = scores / static_cast<double>(blocks.patches());
  const auto in_task = static_cast<i64>(std::ceil(kElementsWorthWaking / in_patch));
  run_team(threads_for(threads, scores, kElementsWorthWaking), [&](Worker& worker) {
    Classifier classifier(job);
    worker.share_in_runs(blocks.patches(), in_task,
                         [&](i64 index) { classifier.classify(blocks.patch(index)); });
  });
}

}  // namespace foveate::cpu

// Evaluates an expression graph for a few scores at once, a node at a time.
#pragma once

#include "problem/graph.hpp"
#include "rules/graph_arguments.hpp"

namespace foveate::cpu {

class GraphLanes {
 public:
  static constexpr int kLanes = 32;

  template <class T>
  using Lanes = std::array<T, kLanes>;

  // Most of its room is never touched.
  // NOLINTNEXTLINE(*-member-init)
  GraphLanes(const graph::Graph& graph, const rules::GraphArguments& given)
      : graph_(graph), given_(given) {}

  // Takes either part of a graph::Program.
  void run(const std::vector<int>& nodes);

  template <class T>
  const Lanes<T>& values(int node) const {
    return reinterpret_cast<const Lanes<T>&>(values_[node]);
  }

  // Of the tensor's gradient, for a load whose indices have been found.
  Lanes<u32> elements(const graph::Node& load) const;

  // What the graph is evaluated at.
  int batch = 0;
  Lanes<int> heads{};
  Lanes<int> queries{};
  Lanes<int> keys{};
  Lanes<float> scores{};

 private:
  template <class T>
  Lanes<T>& results(int node) {
    return reinterpret_cast<Lanes<T>&>(values_[node]);
  }

  void set_leaf(int index, const graph::Node& node);
  void load(int index, const graph::Node& node);
  Lanes<u32> positions(const graph::Node& load, int axis) const;
  template <class T>
  void compute(int index, const graph::Node& node);

  const graph::Graph& graph_;
  const rules::GraphArguments& given_;
  struct alignas(64) Room {
    std::array<std::byte, sizeof(Lanes<i64>)> bytes;
  };
  std::array<Room, graph::kMostNodes> values_;
};

}  // namespace foveate::cpu

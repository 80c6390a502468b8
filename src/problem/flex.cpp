#include "problem/flex.hpp"

#include <charconv>
#include <cstring>
#include <limits>
#include <utility>

#include "problem/error.hpp"
#include "problem/score_rules.hpp"
#include "problem/shapes.hpp"
#include "problem/validate.hpp"

namespace foveate {
namespace {

using graph::Graph;
using rules::GraphArguments;

static_assert(FOVEATE_MAX_GRAPH_TENSORS == GraphArguments::kMostTensors &&
              FOVEATE_MAX_GRAPH_WORDS == GraphArguments::kMostWords);

constexpr i64 kMostInt = std::numeric_limits<int>::max();
constexpr i64 kMostLearned = std::numeric_limits<u32>::max();

// What messages call an entry of one of the struct's arrays. It takes no time to make.
class EntryName {
 public:
  EntryName(std::string_view array, int index) {
    char* end = std::ranges::copy(array, text_.data()).out;
    *end++ = '[';
    *std::to_chars(end, end + 3, index).ptr = ']';
  }
  operator const char*() const { return text_.data(); }

 private:
  std::array<char, 16> text_{};
};

void check_array(const char* name, const void* array, i64 count, std::size_t read) {
  if (count != static_cast<i64>(read)) {
    fail(FOVEATE_INVALID_ARGUMENT, "flex has ", count, " ", name, ", but its graph reads ", read);
  }
  if (count > 0) require_pointer(array, name);
}

TensorDescription checked_tensor(const char* name, const foveate_tensor* given, foveate_dtype dtype,
                                 int rank) {
  require_pointer(given, name);
  const TensorDescription tensor = describe(name, *given);
  check_dtype(name, tensor.dtype, dtype);
  if (tensor.rank != rank) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has ", tensor.rank, " dimensions, but it must have ",
         rank);
  }
  for (int axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] >= 0 && tensor.shape[axis] <= kMostInt) continue;
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor),
         ", but its sizes must be from 0 to ", kMostInt);
  }
  check_strides(name, tensor, false);
  return tensor;
}

void* checked_data(const char* name, const foveate_tensor& tensor) {
  require_pointer(tensor.data, name);
  if (std::bit_cast<std::uintptr_t>(tensor.data) % bytes_of(tensor.dtype) != 0) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " is at address ", tensor.data,
         ", but it must be aligned to its elements' ", bytes_of(tensor.dtype), " bytes");
  }
  return tensor.data;
}

// Returns its number of elements.
i64 check_contiguous(const char* name, const TensorDescription& tensor) {
  i64 elements = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != elements && !tensor.empty()) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " has strides ", strides_text(tensor),
           ", but it must be contiguous");
    }
    elements *= tensor.shape[axis];
  }
  return elements;
}

// Returns its number of elements.
i64 check_gradient(const Graph& graph, const foveate_flex& flex, int slot) {
  const EntryName name("gradients", slot);
  require_pointer(static_cast<const void*>(flex.gradients), "with learn in the graph, gradients");
  const i64 elements = check_contiguous(
      name, checked_tensor(name, flex.gradients[slot], FOVEATE_FLOAT32, graph.tensors[slot].rank));
  if (elements > kMostLearned) {
    fail(FOVEATE_UNSUPPORTED, name, " has ", elements, " elements, but at most ", kMostLearned,
         " can be learned");
  }
  return elements;
}

rules::CapturedTensor bind_tensor(const Graph& graph, const foveate_flex& flex, int slot) {
  const graph::TensorUse& use = graph.tensors[slot];
  const EntryName name("tensors", slot);
  const TensorDescription tensor = checked_tensor(name, flex.tensors[slot], use.dtype, use.rank);
  if (tensor.empty()) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor),
         ", but the graph reads it, so it must have elements");
  }
  rules::CapturedTensor bound{};
  bound.data = static_cast<const char*>(checked_data(name, *flex.tensors[slot]));
  std::ranges::fill(bound.sizes, 1);
  for (int axis = 0; axis < use.rank; ++axis) {
    const int place = rules::CapturedTensor::kAxes - use.rank + axis;
    const i64 step = tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * bytes_of(use.dtype);
    bound.sizes[place] = static_cast<u32>(tensor.shape[axis]);
    if (axis + 1 < use.rank) {
      bound.outer_steps[place] = step;
    } else if (step <= kMostInt) {
      bound.last_step = static_cast<u32>(step);
    } else {
      fail(FOVEATE_UNSUPPORTED, name, " has strides ", strides_text(tensor),
           ", but the last must be at most ", kMostInt, " bytes");
    }
  }
  return bound;
}

// Of a learned tensor, which bind_tensor has checked.
rules::GraphGradients::Gradient bind_gradient(const foveate_flex& flex, int slot) {
  const EntryName name("gradients", slot);
  const EntryName tensor_name("tensors", slot);
  const TensorDescription gradient = describe(name, *flex.gradients[slot]);
  const TensorDescription tensor = describe(tensor_name, *flex.tensors[slot]);
  if (gradient.shape != tensor.shape) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(gradient), ", but it must be ",
         shape_text(tensor), " to match ", tensor_name);
  }
  if (flex.gradients[slot]->data == flex.tensors[slot]->data) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " is at the same address as ", tensor_name,
         ", but it is written, so it needs memory of its own");
  }
  return {static_cast<float*>(checked_data(name, *flex.gradients[slot])), nullptr,
          check_contiguous(name, gradient)};
}

void bind_integer(int slot, i64 value, graph::Type type, u32* words) {
  using enum graph::Type;
  const i64 least = type == kDivisor ? 1 : -kMostInt - 1;
  if (type != kLong && (value < least || value > kMostInt)) {
    fail(FOVEATE_INVALID_ARGUMENT, EntryName("integers", slot), " is ", value,
         ", but the graph needs it to be from ", least, " to ", kMostInt);
  }
  words[0] = static_cast<u32>(value);
  if (type == kLong) words[1] = static_cast<u32>(value >> 32U);
  if (type != kDivisor) return;
  const auto divisor = rules::Divisor::of(static_cast<int>(value));
  words[1] = divisor.multiplier;
  words[2] = divisor.shift;
}

void bind_numbers(const Graph& graph, const foveate_flex& flex, u32* words) {
  check_array("integers", flex.integers, flex.integer_count, graph.integers.size());
  check_array("reals", flex.reals, flex.real_count, graph.reals.size());
  for (int slot = 0; slot < flex.integer_count; ++slot) {
    const auto [word, type] = graph.integers[slot];
    if (word >= 0) bind_integer(slot, flex.integers[slot], type, words + word);
  }
  for (int slot = 0; slot < flex.real_count; ++slot) {
    const int word = graph.reals[slot].word;
    if (word >= 0) words[word] = std::bit_cast<u32>(static_cast<float>(flex.reals[slot]));
  }
}

GraphArguments arguments_of(const Graph& graph, const foveate_flex& flex) {
  GraphArguments arguments{};
  for (int slot = 0; slot < flex.tensor_count; ++slot) {
    if (graph.tensors[slot].dtype != 0) arguments.tensors[slot] = bind_tensor(graph, flex, slot);
  }
  bind_numbers(graph, flex, arguments.words);
  return arguments;
}

// The struct and its graph, with as many tensors as that reads.
const Graph& checked_graph(const foveate_flex& flex) {
  check_struct(flex);
  require_pointer(flex.graph, "graph");
  const Graph& graph =
      graph::graph_of({flex.graph, strnlen(flex.graph, FOVEATE_MAX_GRAPH_BYTES + 1)});
  check_array("tensors", static_cast<const void*>(flex.tensors), flex.tensor_count,
              graph.tensors.size());
  return graph;
}

int block_size(const char* name, i64 size) {
  if (size < 1) fail(FOVEATE_INVALID_ARGUMENT, name, " is ", size, ", but it must be positive");
  return static_cast<int>(lesser(size, i64{1} << 30U));
}

rules::BlockMap map_of(const FlexShape& shape, int len_q, int len_k) {
  const auto rows = static_cast<int>(greater<i64>(ceil_div<i64>(len_q, shape.block_q), 1));
  const auto columns = static_cast<int>(greater<i64>(ceil_div<i64>(len_k, shape.block_k), 1));
  constexpr double kMostBlocks = 0x1p56;
  if (1.0 * rows * columns * shape.heads * shape.batch > kMostBlocks) {
    fail(FOVEATE_OUT_OF_MEMORY, "the map of blocks would be larger than any address space");
  }
  const i64 plane = i64{rows} * columns;
  return {.data = nullptr,
          .batch_stride = shape.batch == 1 ? 0 : plane * shape.heads,
          .head_stride = shape.heads == 1 ? 0 : plane,
          .rows = rows,
          .columns = columns,
          .queries = rules::Divisor::of(shape.block_q),
          .keys = rules::Divisor::of(shape.block_k)};
}

struct NamedTensor {
  const char* name;
  const foveate_tensor* tensor;
};

rules::BlockList bind_list(const Problem& problem, NamedTensor counts, NamedTensor indices,
                           rules::BlockState state) {
  const FlexShape& shape = problem.flex;
  const i64 rows = ceil_div<i64>(problem.rows_q, shape.block_q);
  const auto checked = [&](NamedTensor named, int rank) {
    const TensorDescription tensor = checked_tensor(named.name, named.tensor, FOVEATE_INT32, rank);
    if (tensor.shape[0] != shape.batch || tensor.shape[1] != shape.heads ||
        tensor.shape[2] < rows) {
      fail(FOVEATE_INVALID_ARGUMENT, named.name, " has shape ", shape_text(tensor),
           ", but it must start with (", shape.batch, ", ", shape.heads, "), and have at least ",
           rows, " rows of blocks for ", problem.rows_q, " queries");
    }
    return tensor;
  };
  const TensorDescription of_counts = checked(counts, 3);
  const TensorDescription of_indices = checked(indices, 4);
  if (of_counts.empty() || of_indices.empty()) return {};
  rules::BlockList list{static_cast<const int*>(checked_data(counts.name, *counts.tensor)),
                        static_cast<const int*>(checked_data(indices.name, *indices.tensor)),
                        {},
                        {},
                        static_cast<int>(of_indices.shape[3]),
                        state};
  std::copy_n(of_counts.strides.begin(), 3, list.count_strides);
  std::copy_n(of_indices.strides.begin(), 4, list.index_strides);
  return list;
}

}  // namespace

FlexShape describe(const foveate_flex& flex, bool deterministic) {
  const Graph& graph = checked_graph(flex);
  FlexShape shape{.graph = &graph};
  for (int slot = 0; slot < flex.tensor_count; ++slot) {
    if (graph.tensors[slot].learned) {
      const i64 elements = check_gradient(graph, flex, slot);
      if (deterministic) shape.exact_sums += elements;
    } else if (flex.gradients != nullptr && flex.gradients[slot] != nullptr) {
      fail(FOVEATE_INVALID_ARGUMENT, EntryName("gradients", slot),
           " is given, but the graph has no learn.", slot);
    }
  }
  if (!graph.has_mask()) {
    if (flex.block_counts != nullptr || flex.block_indices != nullptr ||
        flex.full_block_counts != nullptr || flex.full_block_indices != nullptr) {
      fail(FOVEATE_INVALID_ARGUMENT, "lists of blocks are given, but the graph has no keep");
    }
    return shape;
  }
  const TensorDescription counts =
      checked_tensor("block_counts", flex.block_counts, FOVEATE_INT32, 3);
  shape.batch = static_cast<int>(counts.shape[0]);
  shape.heads = static_cast<int>(counts.shape[1]);
  shape.block_q = block_size("block_size_q", flex.block_size_q);
  shape.block_k = block_size("block_size_k", flex.block_size_k);
  return shape;
}

BoundRule rule_of(const Graph& graph) {
  return {graph.logit == graph::kNoNode ? nullptr : &graph.rule, {}};
}

std::string text_of(const FlexShape& shape) {
  if (shape.graph == nullptr) return "absent";
  return concat('"', shape.graph->text, "\" with lists of (", shape.batch, ", ", shape.heads,
                "), blocks of (", shape.block_q, ", ", shape.block_k, ") and ", shape.exact_sums,
                " deterministic gradient elements");
}

void check_flex(const Description& given, const Problem& problem) {
  using enum Operand;
  const FlexShape& shape = given.flex;
  if (shape.graph == nullptr) return;
  const auto refuse = [](const char* name, bool used) {
    if (used) fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but it can't be used with flex");
  };
  for (const Operand operand : {kCacheSeqlens, kCuSeqlensQ, kSeqlensQ, kSeqlensK, kKeyScores,
                                kAlibiSlopes, kBias, kMask, kWeights}) {
    refuse(name_of(operand), given.has(operand));
  }
  refuse("softcap", given.softcap() != 0);
  refuse("FOVEATE_TANGENT", given.direction == FOVEATE_TANGENT);
  refuse("an FP8 q", problem.fp8_inputs());
  if (shape.graph->learns() && given.direction == FOVEATE_FORWARD) {
    fail(FOVEATE_INVALID_ARGUMENT, "graph has learn, but the forward pass has no use for it");
  }
  if (!shape.graph->has_mask()) return;
  if ((shape.batch != 1 && shape.batch < problem.sequences) ||
      (shape.heads != 1 && shape.heads != problem.heads)) {
    fail(FOVEATE_INVALID_ARGUMENT, "the lists of blocks are for a batch of ", shape.batch, " and ",
         shape.heads, " heads, but q has ", problem.sequences, " and ", problem.heads,
         ", and each must match or be 1");
  }
}

rules::BlockLists empty_lists_of(const Problem& problem) {
  const FlexShape& shape = problem.flex;
  const rules::BlockMap map = map_of(shape, problem.rows_q, problem.rows_k);
  return {
      map, shape.heads, i64{lesser(shape.batch, problem.sequences)} * shape.heads * map.rows, {}};
}

BoundFlex bind_flex(const Problem& problem, const foveate_flex& flex, void* map,
                    rules::ExactSum* sums) {
  using enum rules::BlockState;
  const Graph& graph = *problem.flex.graph;
  BoundFlex bound{arguments_of(graph, flex), {}, {}};
  for (int slot = 0; slot < flex.tensor_count; ++slot) {
    if (!graph.tensors[slot].learned) continue;
    auto& gradient = bound.gradients.of[slot] = bind_gradient(flex, slot);
    rules::CapturedTensor& tensor = bound.arguments.tensors[slot];
    tensor.exact = problem.flex.exact_sums > 0;
    tensor.sums = gradient.data;
    if (tensor.exact) tensor.sums = gradient.exact = std::exchange(sums, sums + gradient.elements);
  }
  if (!graph.has_mask()) return bound;
  rules::BlockLists& lists = bound.lists = empty_lists_of(problem);
  lists.map.data = static_cast<rules::BlockState*>(map);
  bound.arguments.map = lists.map;
  lists.lists[0] =
      bind_list(problem, {"block_counts", flex.block_counts}, {"block_indices", flex.block_indices},
                graph.nodes[graph.keep].op == graph::Op::kTrue ? kFull : kPartial);
  if (flex.full_block_counts != nullptr || flex.full_block_indices != nullptr) {
    lists.lists[1] = bind_list(problem, {"full_block_counts", flex.full_block_counts},
                               {"full_block_indices", flex.full_block_indices}, kFull);
  }
  return bound;
}

Classification read_classification(const foveate_flex* flex, i64 len_q, i64 len_k,
                                   const foveate_tensor* states) {
  require_pointer(flex, "flex");
  const Graph& graph = checked_graph(*flex);
  if (!graph.has_mask() || graph.learns()) {
    fail(FOVEATE_INVALID_ARGUMENT, "to classify blocks, graph must have keep and no learn");
  }
  if (lesser(len_q, len_k) < 0 || greater(len_q, len_k) > kMaxRows) {
    fail(FOVEATE_INVALID_ARGUMENT, "the lengths are ", len_q, " and ", len_k,
         ", but each must be from 0 to ", kMaxRows);
  }
  const TensorDescription tensor = checked_tensor("states", states, FOVEATE_INT8, 4);
  const FlexShape shape{.batch = static_cast<int>(tensor.shape[0]),
                        .heads = static_cast<int>(tensor.shape[1]),
                        .block_q = block_size("block_size_q", flex->block_size_q),
                        .block_k = block_size("block_size_k", flex->block_size_k)};
  const i64 rows = ceil_div<i64>(len_q, shape.block_q);
  const i64 columns = ceil_div<i64>(len_k, shape.block_k);
  if (tensor.shape[2] != rows || tensor.shape[3] != columns) {
    fail(FOVEATE_INVALID_ARGUMENT, "states has shape ", shape_text(tensor),
         ", but it must end with the ", rows, " rows and ", columns, " columns of blocks");
  }
  const auto queries = static_cast<int>(len_q);
  const auto keys = static_cast<int>(len_k);
  const bool empty = check_contiguous("states", tensor) == 0;
  rules::BlockClassification blocks{map_of(shape, queries, keys), shape.heads,
                                    empty ? 0 : i64{shape.batch} * shape.heads, queries, keys};
  if (!empty) {
    blocks.map.data = static_cast<rules::BlockState*>(checked_data("states", *states));
  }
  return {&graph, arguments_of(graph, *flex), blocks};
}

}  // namespace foveate

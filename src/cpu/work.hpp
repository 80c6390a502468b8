// What the code that shares out the work and the kernels of each instruction set agree on.
//
// The kernels are compiled with wider instructions than the machine may have, and the linker keeps
// any one copy of an inline function. So functions here are either always inlined or out of line.
#pragma once

#include <cstddef>

#include "problem/score_rules.hpp"
#include "rules/dropout.hpp"

namespace foveate {
struct BoundFlex;
}

namespace foveate::cpu {

using rules::Sequence;

// An operand. Strides are in bytes.
struct Tensor {
  std::byte* data = nullptr;
  foveate_dtype dtype = FOVEATE_FLOAT32;
  int width = 0;  // elements in a row
  i64 batch = 0;
  i64 row = 0;
  i64 head = 0;
  i64 element = 0;

  [[gnu::always_inline]] std::byte* at(i64 entry, i64 row_index, i64 head_index) const {
    return data + (entry * batch + row_index * row + head_index * head);
  }

  // `position` counts from the sequence's start. Not for k and v, which may be paged.
  [[gnu::always_inline]] std::byte* at(const Sequence& sequence, Side side, int position,
                                       int head_index) const {
    return at(sequence.batch_of(side), sequence.extent(side).start + position, head_index);
  }
};

struct Query {
  int position;
  int head;
};

// An operand whose rows have an element for each key, and whose axes may be broadcast.
struct ScoreTensor {
  Tensor tensor;
  int heads_an_entry = 1;

  // `sequence` is Sequence::index.
  [[gnu::always_inline]] std::byte* at(int sequence, Query query, int key) const {
    return tensor.at(sequence, query.position, query.head / heads_an_entry) + key * tensor.element;
  }

  // How to read or write `keys` elements from such an address.
  [[gnu::always_inline]] Tensor part(int keys) const {
    Tensor narrowed = tensor;
    narrowed.width = keys;
    return narrowed;
  }
};

// What fixes the size of a thread's scratch memory.
struct Tiling {
  int head_dim;
  int value_dim;
  int tile_rows;     // the most rows in a task; a multiple of Kernels::panel
  int decode_heads;  // the most KV heads in a decode task

  // The same for heads of this many rows, whose queries and sums should stay in the nearest cache.
  [[gnu::always_inline]] int decode_heads_with(int rows) const {
    int heads = 32;
    for (int padded_rows = 2; padded_rows < rows; padded_rows *= 2) heads /= 2;
    return lesser(heads, decode_heads);
  }
};

// One run of a plan.
struct Call {
  Tiling tiling;
  int group;  // query heads for each KV head
  rules::Band band;
  float scale;
  ScoreRules rules;
  bool has_derivative;  // of the rules
  rules::Pages pages;
  rules::BroadcastView q_scale, k_scale, v_scale, sinks;
  rules::MaskSummary mask;  // without data if there is none
  rules::Dropout dropout;
  bool plain;  // nothing but the scale and the band acts on single scores
  ScoreTensor bias, weights;
  Tensor q, k, v, out, lse, dout, dlse, dq, dk, dv;
  Tensor out_residual{}, softmax_state{}, max_scores{};
  // Where backward gathers the query tiles' parts.
  Tensor dk_sums{}, dv_sums{}, sink_terms{};
  ScoreTensor dbias_sums{};
  // What the tangent pass reads.
  ScoreTensor dbias{};
  rules::BroadcastView dsinks{};
  const graph::Graph* graph = nullptr;
  const BoundFlex* flex = nullptr;  // what it is given
  bool learns = false;              // the graph's tensors have gradients
};

// The queries that share a KV head are numbered position * group + head, so that any run of them
// reads its keys once and sees nearly the same ones.
struct QueryRows {
  Sequence sequence;
  int kv_head;
  i64 first;
  int count;
};

// The most numbers that a kernel reads or writes at once.
constexpr int kWidestLine = 32;

// Forward's state for one row over some of its keys: the weighted sum of the values, padded for
// the widest vectors, and at the very end the largest logit and the sum of the weights.
[[gnu::always_inline]] inline i64 split_result_floats(int value_dim) {
  return round_up(value_dim, kWidestLine) + 16;
}

struct ForwardTask {
  QueryRows rows;
  int kv_heads;  // decode takes the same rows of this many consecutive KV heads
  Range keys;    // what the rows see, or one split of it
  // Null unless the keys are split; then the task's rows of split results, head by head.
  float* split_results;
};

// Combines the splits of one row and writes its results.
struct CombineTask {
  QueryRows row;
  float* split_results;
  int splits;
  i64 split_stride;
};

// Of a kernel that makes the weights again: to return them, or for the tangent pass.
struct WeightsTask {
  QueryRows rows;
  bool decoded;  // as in BackwardTask
  Range keys;
};

// Query tiles add their parts of dk and dv to each key tile in a fixed order, last tile first.
struct BackwardTask {
  QueryRows rows;
  bool decoded;  // forward used the decode kernel, which rounds its dot products differently
  Range keys;    // whole key tiles, as are the next two
  Range keys_of_previous;  // of the tile that adds just before this one
  Range keys_of_next;
  int turn;    // how many query tiles come before this one
  int* turns;  // for each key tile: the turn that may add to it next
  // With dbias: the keys before which this task, and the one that adds before it, are done with it.
  int* bias_progress;
  int* bias_progress_of_previous;
};

constexpr int kPastEveryKey = kMaxRows + 1;

// Returns when `current` has reached `turn`.
void await_turn(int& current, int turn);
void pass_turn(int& current, int turn);

// Kernels round ranges of keys out to a divisor of this, so splits must meet at its multiples.
constexpr int kSplitUnit = 32;

// The kernels of one instruction set.
struct Kernels {
  const char* name;
  int panel;          // query rows that go through the registers together
  int decode_rows;    // decode serves sequences with at most this many rows for each KV head
  int forward_rows;   // the best tile at head dim 128
  int backward_rows;  // likewise
  int backward_keys;

  std::size_t (*forward_scratch)(const Tiling&);  // serves decode and weights too
  std::size_t (*backward_scratch)(const Tiling&);
  std::size_t (*tangent_scratch)(const Tiling&);
  void (*forward)(const Call&, const ForwardTask&, std::byte* scratch);
  void (*decode)(const Call&, const ForwardTask&, std::byte* scratch);
  void (*combine)(const Call&, const CombineTask&);
  void (*weights)(const Call&, const WeightsTask&, std::byte* scratch);
  void (*backward)(const Call&, const BackwardTask&, std::byte* scratch);
  void (*tangent)(const Call&, const WeightsTask&, std::byte* scratch);
  void (*write_row)(const Tensor&, std::byte* row, const float* values, float divisor);

  // For measuring the machine. They return the FLOP done and the bytes read.
  double (*run_arithmetic)(int rounds);
  std::size_t (*run_reads)(const std::byte* memory, std::size_t bytes, bool prefetching);
};

}  // namespace foveate::cpu

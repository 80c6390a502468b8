// What a portable kernel is specialised for. The host chooses it and spells it into the source, as
// the constant kConfig.
#pragma once

#include "kernels/common/variant.hpp"

namespace foveate::portable {

using kernels::Access;
using kernels::Variant;

constexpr int kStripeRows = 16;   // of one product
constexpr int kPanelBytes = 128;  // the width of the swizzle

FOVEATE_SHARED constexpr int padded(int dim) { return round_up(dim, 16); }

enum class Pass : int {
  kForward,
  kQueryGradient,
  kKeyGradient,
  kWeights,
  kBiasGradient,
  kPrePost,
  kTangent,
  kShortBackward  // all the gradients of a sequence that is one tile and one block
};

// A CTA holds a tile of rows and streams blocks of `columns` past it: keys past queries, or queries
// past keys. Either side has a "head" matrix, Q or K, and a "value" one, dO or V.
struct Shape {
  int warps;    // that share out the rows
  int stripes;  // of rows in a warp, which all use each operand that it loads
  // This many warps take the same rows. Each finds their scores, and one slice of their results.
  int slices;
  int columns;
  int stages;    // buffers for blocks
  bool staged;   // the tile lies in shared memory; otherwise every product reads it in place
  int resident;  // CTAs that a multiprocessor runs at once

  FOVEATE_SHARED constexpr int rows() const { return warps * stripes * kStripeRows; }
  FOVEATE_SHARED constexpr int threads() const { return warps * slices * 32; }
  FOVEATE_SHARED constexpr int slice_of(int dim) const { return padded(ceil_div(dim, slices)); }
};

struct Config {
  Variant variant;
  Pass pass;
  Shape shape;
  bool packs_and_splits = false;  // a query group into a tile, and keys into parts
  bool paged = false;
  bool values_in_keys = false;
  bool fp8_queries = false;  // like FP8 keys and values, they are widened on their way in
  bool fused = false;        // the key-gradient kernel also adds to dQ
  bool stream_k = false;     // for a decoding step
  bool fnuz = false;         // its FP8 is AMD's form
  bool unaligned = false;    // its cache is read element by element
  bool q_rope = false;       // the queries' last columns come from a tensor of their own

  FOVEATE_SHARED constexpr Side side() const {
    return pass == Pass::kKeyGradient ? Side::kKey : Side::kQuery;
  }
  FOVEATE_SHARED constexpr int element_bytes() const {
    return variant.element == Element::kFloat32 ? 4 : 2;
  }
  FOVEATE_SHARED constexpr bool makes_values() const {
    return pass == Pass::kForward || pass == Pass::kTangent;
  }
  // Or, in the tangent pass, the tangent of Q.
  FOVEATE_SHARED constexpr bool holds_values() const {
    return pass != Pass::kForward && pass != Pass::kWeights;
  }
  FOVEATE_SHARED constexpr bool streams_values() const {
    return pass != Pass::kWeights && !values_in_keys;
  }

  FOVEATE_SHARED constexpr int score_columns() const {
    return shape.columns / (fused ? shape.slices : 1);
  }

  // Shared memory, in order: the work item, the tile's two matrices, the stages, and what the warps
  // of a fused kernel hand each other.
  FOVEATE_SHARED constexpr int control_bytes() const { return packs_and_splits ? 1024 : 128; }
  FOVEATE_SHARED constexpr int held_bytes(int dim) const {
    return shape.staged ? matrix_bytes(shape.rows(), dim) : 0;
  }
  FOVEATE_SHARED constexpr int first_stage() const {
    return control_bytes() + held_bytes(variant.head_dim) +
           (holds_values()
                ? held_bytes(pass == Pass::kTangent ? variant.head_dim : variant.value_dim)
                : 0);
  }

  // A stage has room for whole slices, though the last may lie past the data.
  FOVEATE_SHARED constexpr int head_block_bytes() const {
    const int sliced = makes_values() ? (values_in_keys ? variant.value_dim : 0) : variant.head_dim;
    return matrix_bytes(shape.columns,
                        greater(variant.head_dim, shape.slices * shape.slice_of(sliced)));
  }
  FOVEATE_SHARED constexpr int value_block_bytes() const {
    if (!streams_values()) return 0;
    return matrix_bytes(shape.columns, shape.slices * shape.slice_of(variant.value_dim));
  }
  FOVEATE_SHARED constexpr int stage_bytes() const {
    const int lse_delta =
        pass == Pass::kKeyGradient ? round_up(12 * shape.columns, kPanelBytes) : 0;
    return (head_block_bytes() + value_block_bytes()) * (pass == Pass::kTangent ? 2 : 1) +
           lse_delta;
  }
  FOVEATE_SHARED constexpr int handed_bytes() const {
    return fused ? matrix_bytes(shape.rows(), shape.columns) : 0;
  }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    return first_stage() + shape.stages * stage_bytes() + lesser(shape.slices, 2) * handed_bytes();
  }

 private:
  FOVEATE_SHARED constexpr int matrix_bytes(int rows, int dim) const {
    return rows * round_up(padded(dim) * element_bytes(), kPanelBytes);
  }
};

}  // namespace foveate::portable

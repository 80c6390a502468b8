// What a sparse kernel on the portable wave layer is specialised for. The host chooses it and
// spells it into the source, as the constant kConfig.
#pragma once

#include "kernels/portable/config.hpp"

namespace foveate::sparse {

using portable::kPanelBytes;
using portable::kStripeRows;
using portable::padded;

// kScores is an indexer's forward pass, and kKeyGradient ends what kBackward hands over. The others
// gather the keys of lists.
enum class Pass : int { kForward, kMass, kBackward, kKeyGradient, kScoreGradient, kScores };

constexpr int kPieceColumns = 192;  // of the keys' sums, which a CTA of kKeyGradient adds to

enum class Storage : int { kPlain, kFp8, kScaledRows };

// A CTA holds `rows` of one query's heads, and streams blocks of `columns` keys past them. With
// kScores it holds keys, and streams the heads of many queries.
struct Shape {
  int rows;
  int columns;
  int warps;   // that share out the rows; on AMD there may be two for one stripe
  int slices;  // warps that take the same rows, and a share of the scores and of the results each
  int stages;

  FOVEATE_SHARED constexpr int threads() const { return 32 * warps * slices; }
};

struct Config {
  Element element;
  Pass pass;
  int head_dim;
  int value_dim;  // 0 for an indexer
  Shape shape{};
  Storage keys = Storage::kPlain;
  bool fnuz = false;
  bool unaligned = false;  // its cache is read element by element
  bool values_in_keys = false;
  bool softcap = false;
  bool long_lists = false;   // forward sums in runs
  bool separate_dv = false;  // otherwise dK takes dV too
  bool fixed_point = false;  // dK and dV are summed as integers
  bool weighted = false;     // of an indexer
  bool fp8_queries = false;
  bool wgmma = false;       // finds the dot products
  int span = 1;             // with kScores, the columns that a query takes
  bool hands_over = false;  // backward leaves dK and dV to kKeyGradient

  FOVEATE_SHARED constexpr bool streams_values() const {
    return (pass == Pass::kForward || pass == Pass::kBackward) && !values_in_keys;
  }

  // The CTAs that a multiprocessor's registers should have room for.
  FOVEATE_SHARED constexpr int resident() const {
    if (pass == Pass::kKeyGradient) return 2;
    return shape.threads() <= 128 && greater(head_dim, value_dim) <= 128 &&
                   element != Element::kFloat32
               ? 3
               : 1;
  }

  // With this, the portable kernels' tiles, products and stores serve these.
  FOVEATE_SHARED constexpr portable::Config as_portable() const {
    const int stripes = greater(shape.rows / kStripeRows / shape.warps, 1);
    return {.variant = {element, head_dim, greater(value_dim, 1), kernels::Folded::kNothing},
            .pass = portable::Pass::kForward,
            .shape = {shape.warps, stripes, shape.slices, shape.columns, shape.stages, true, 1},
            .fnuz = fnuz};
  }

  // Shared memory, in order: some words, the held matrices, the stages and the exchanges.
  FOVEATE_SHARED constexpr int control_bytes() const {
    return round_up(64 + 24 * shape.columns, wgmma ? 1024 : kPanelBytes);
  }
  FOVEATE_SHARED constexpr int held_values() const {
    return control_bytes() + matrix_bytes(shape.rows, head_dim);
  }
  FOVEATE_SHARED constexpr int first_stage() const {
    return held_values() + (pass == Pass::kBackward ? matrix_bytes(shape.rows, value_dim) : 0);
  }
  // A stage has room for whole slices, though the last may lie past the data.
  FOVEATE_SHARED constexpr int key_block_bytes() const {
    const bool differentiates = pass == Pass::kBackward || pass == Pass::kScoreGradient;
    const int summed = differentiates ? head_dim : values_in_keys ? value_dim : 0;
    return matrix_bytes(shape.columns, greater(head_dim, sliced(summed)));
  }
  FOVEATE_SHARED constexpr int stage_bytes() const {
    return key_block_bytes() +
           (streams_values() ? matrix_bytes(shape.columns, sliced(value_dim)) : 0);
  }
  FOVEATE_SHARED constexpr int first_exchange() const {
    return first_stage() + shape.stages * stage_bytes();
  }
  // In floats. The padding spreads a column over the banks.
  FOVEATE_SHARED constexpr int exchange_pitch() const { return shape.columns + 4; }
  FOVEATE_SHARED constexpr int exchange_bytes() const { return 4 * shape.rows * exchange_pitch(); }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    if (pass == Pass::kKeyGradient)
      return control_bytes() + 2 * matrix_bytes(shape.rows, kPieceColumns);
    const int exchanges = pass == Pass::kScores ? 0 : pass == Pass::kBackward ? 2 : 1;
    return first_exchange() + exchanges * exchange_bytes();
  }

 private:
  FOVEATE_SHARED constexpr int sliced(int dim) const {
    return shape.slices * as_portable().shape.slice_of(dim);
  }
  FOVEATE_SHARED constexpr int matrix_bytes(int rows, int dim) const {
    return rows * round_up(padded(dim) * (element == Element::kFloat32 ? 4 : 2), kPanelBytes);
  }
};

}  // namespace foveate::sparse

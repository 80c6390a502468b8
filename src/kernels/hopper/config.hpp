// What a Hopper kernel is specialised for. The host chooses these and spells them into the source,
// as the constant kConfig.
#pragma once

#include "kernels/common/element.hpp"
#include "rules/portable.hpp"

namespace foveate::hopper {

constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;  // of one wgmma
constexpr int kWarpRows = 16;
constexpr int kPanelColumns = 64;  // 128 bytes: the width of the swizzle
constexpr int kSharedLimit = 227 * 1024;
constexpr int kControlBytes = 1024;  // barriers and the work queue

FOVEATE_SHARED constexpr int tile_bytes(int rows, int dim) {
  return rows * round_up(dim, kPanelColumns) * 2;
}

// The columns of a fragment that holds `dim` results.
FOVEATE_SHARED constexpr int padded(int dim) { return round_up(dim, 16); }

// Follows from the problem alone.
struct Variant {
  Element element;
  int head_dim;
  int value_dim;
  bool fold_scale;  // rules::Scores::foldable
};

// A block is one producer warpgroup and `groups` consumers. It holds a tile of rows and streams
// blocks of `columns` past it: keys past queries, or queries past keys.
struct Shape {
  int groups;
  int columns;
  int tile_stages;   // buffers for the held tile
  int head_stages;   // for the streamed operand of width head_dim: K or Q
  int value_stages;  // for the one of width value_dim: V or dO

  FOVEATE_SHARED constexpr int threads() const { return (groups + 1) * kGroupThreads; }
  FOVEATE_SHARED constexpr int consumer_warps() const { return groups * 4; }

  FOVEATE_SHARED constexpr int stream_bytes(const Variant& variant) const {
    return head_stages * tile_bytes(columns, variant.head_dim) +
           value_stages * tile_bytes(columns, variant.value_dim);
  }
};

struct ForwardConfig {
  Variant variant;
  Shape shape;
  bool chain;         // a tile's last product goes out together with the next tile's first
  bool stage_output;  // results leave through shared memory and the copy engine

  FOVEATE_SHARED constexpr int rows() const { return shape.groups * kGroupRows; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    return shape.tile_stages * tile_bytes(rows(), variant.head_dim) + shape.stream_bytes(variant) +
           (stage_output ? tile_bytes(rows(), variant.value_dim) : 0) + kControlBytes;
  }
};

struct QueryGradientConfig {
  Variant variant;
  Shape shape;

  FOVEATE_SHARED constexpr int rows() const { return shape.groups * kGroupRows; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int held = tile_bytes(rows(), variant.head_dim) + tile_bytes(rows(), variant.value_dim);
    return shape.tile_stages * held + shape.stream_bytes(variant) + kControlBytes;
  }
};

struct KeyGradientConfig {
  static constexpr int kHandoverStages = 2;

  Variant variant;
  Shape shape;
  // dK and dV together outgrow a warpgroup's registers, so two groups take the same keys, one for
  // each gradient, and the first hands its weights to the second.
  bool paired;

  FOVEATE_SHARED constexpr int rows() const { return (paired ? 1 : shape.groups) * kGroupRows; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int held = tile_bytes(rows(), variant.head_dim) + tile_bytes(rows(), variant.value_dim);
    const int statistics = round_up(shape.head_stages * shape.columns * 8, 1024);
    const int handover = paired ? kHandoverStages * kGroupRows * shape.columns * 2 : 0;
    return shape.tile_stages * held + shape.stream_bytes(variant) + statistics + handover +
           kControlBytes;
  }
};

}  // namespace foveate::hopper

// What a Hopper kernel is specialised for. The host chooses these and spells them into the source,
// as the constant kConfig.
#pragma once

#include "kernels/common/variant.hpp"
#include "schedule/work.hpp"

namespace foveate::hopper {

using kernels::Access;
using kernels::Variant;

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupRows = 64;  // of one wgmma
constexpr int kWarpRows = 16;
constexpr int kPanelColumns = 64;  // 128 bytes: the width of the swizzle
constexpr int kSharedLimit = 227 * 1024;
constexpr int kControlBytes = 1024;  // barriers and the work queue
constexpr int kRuleStages = 2;       // buffers for a staged mask and bias

FOVEATE_SHARED constexpr int tile_bytes(int rows, int dim) {
  return rows * round_up(dim, kPanelColumns) * 2;
}

// The columns of a fragment that holds `dim` results.
FOVEATE_SHARED constexpr int padded(int dim) { return round_up(dim, 16); }

// The widest matrix that TMA kernels take whole.
constexpr int kMostDim = 256;
FOVEATE_SHARED constexpr bool needs_halves(int dim) { return dim > kMostDim; }

// One's columns of a matrix. If `halved`, two share them out in whole panels.
FOVEATE_SHARED constexpr int tile_width(int dim, bool halved) {
  return halved ? round_up(dim, 2 * kPanelColumns) / 2 : dim;
}

// A CTA's warpgroups. They start with the same number of registers, then move them to where they
// are needed; two warpgroups already have all that they can address.
struct Warps {
  int consumer_warpgroups;
  int producer_warpgroups = 1;
  bool busy_producers = false;  // they copy rows, walk a mask or widen FP8; consumers spare some

  FOVEATE_SHARED constexpr int warpgroups() const {
    return consumer_warpgroups + producer_warpgroups;
  }
  FOVEATE_SHARED constexpr int threads() const { return warpgroups() * kWarpgroupThreads; }
  FOVEATE_SHARED constexpr int consumer_registers() const {
    if (warpgroups() == 5) return 112;
    if (warpgroups() == 4) return consumer_warpgroups == 3 ? 160 : 208;
    return busy_producers && consumer_warpgroups == 2 ? 224 : 232;
  }
  FOVEATE_SHARED constexpr int producer_registers() const {
    const int pool = 512 / warpgroups() / 8 * 8 * warpgroups();
    return (pool - consumer_warpgroups * consumer_registers()) / producer_warpgroups / 8 * 8;
  }
};

// A CTA has `warpgroups` consumer warpgroups. It holds a tile of rows and streams blocks of
// `columns` past it: keys past queries, or queries past keys.
struct Shape {
  int warpgroups;
  int columns;
  int tile_stages;   // buffers for the held tile
  int head_stages;   // for the streamed operand of width head_dim: K or Q
  int value_stages;  // for the one of width value_dim: V or dO

  FOVEATE_SHARED constexpr int consumer_warps() const { return warpgroups * 4; }

  FOVEATE_SHARED constexpr int stream_bytes(int head_dim, int value_dim) const {
    return head_stages * tile_bytes(columns, head_dim) +
           value_stages * tile_bytes(columns, value_dim);
  }

  // Of a block of fp32 for each consumer warp.
  FOVEATE_SHARED constexpr int partial_sum_bytes() const {
    return consumer_warps() * kWarpRows * columns * 4;
  }

  // Of a staged mask and bias, for a tile of `rows` of `side`.
  FOVEATE_SHARED constexpr int rule_bytes(const Variant& variant, Side side, int rows) const {
    const int queries = side == Side::kQuery ? rows : columns;
    const int keys = side == Side::kQuery ? columns : rows;
    const int bias = variant.bias == Access::kStaged
                         ? tile_bytes(queries, keys * (variant.bias_fp32 ? 2 : 1))
                         : 0;
    const int mask = variant.mask == Access::kStaged ? rows * columns / 8 : 0;
    const int packed_keys =
        variant.key_intervals != Access::kNone && side == Side::kQuery ? 12 * keys : 0;
    return round_up(kRuleStages * (bias + mask + packed_keys), 1024);
  }
};

enum class Load : int {
  kTma,       // whole tiles of rows that lie at equal steps
  kCpAsync,   // row by row, so it can follow any page table or pack heads
  kPagedTma,  // K and V of a cache, in boxes of at least 16 rows
};

struct ForwardConfig {
  Variant variant;
  Shape shape;
  Load q = Load::kTma;
  Load kv = Load::kTma;
  bool pack_gqa = false;      // a query group shares the rows of a tile
  bool split_kv = false;      // a tile's keys may be cut into parts
  bool lazy = false;          // a row's maximum is found only when its weights outgrow the old one
  bool stage_output = false;  // results leave through shared memory and TMA
  bool values_in_keys = false;  // then there are no value stages
  bool halved = false;  // two warpgroups take the same rows, and half of the value columns each
  // The warpgroups take the same tokens of neighbouring query heads, which share their keys.
  bool siblings = false;
  bool fp8_products = false;    // Q is e4m3 too, and meets K as it is
  int fp8_stages = 0;           // buffers for blocks that are yet to be widened
  bool widens_queries = false;  // Q is e4m3, and doesn't meet K as it is
  bool q_rope = false;          // Q's last columns come from a tensor of their own
  // The kernel of kernels/hopper/latent. Its two warpgroups take the same rows.
  bool latent = false;
  bool paired = false;  // and two of its CTAs, which share their loads, take half of a tile each

  // Any other config would hang, or give wrong results.
  FOVEATE_SHARED constexpr bool valid() const {
    if (latent) return valid_latent();
    const auto needs = [](bool choice, bool condition) { return !choice || condition; };
    const bool all_tma = q == Load::kTma && kv == Load::kTma;
    const bool staged_rules = variant.mask == Access::kStaged || variant.bias == Access::kStaged ||
                              variant.key_intervals != Access::kNone;
    const bool has_spare_warp = !variant.fp8 && (q == Load::kTma || kv == Load::kTma);
    return !paired && shared_bytes() <= kSharedLimit && variant.fp8 == (fp8_stages > 0) &&
           q != Load::kPagedTma && needs(kv == Load::kPagedTma, !staged_rules) &&
           values_in_keys == (shape.value_stages == 0) &&
           needs(pack_gqa, q == Load::kCpAsync && !staged_rules) &&
           needs(kv == Load::kCpAsync, shape.columns % 32 == 0) &&
           needs(lazy, suits_lazy() && lesser(shape.head_stages, shape.value_stages) > 1) &&
           needs(stage_output, has_spare_warp && !pack_gqa && !split_kv) &&
           needs(values_in_keys, kv == Load::kCpAsync && shape.head_stages > 1) &&
           needs(halved, shape.warpgroups == 2 && !lazy && !stage_output) &&
           needs(siblings, lazy && q == Load::kTma && !split_kv && !variant.skips()) &&
           needs(shape.warpgroups > 2,
                 lazy && kv != Load::kCpAsync && warps().producer_warpgroups == 1) &&
           needs(variant.fp8, 128 % shape.columns == 0) &&
           needs(widens_queries,
                 q == Load::kCpAsync && variant.head_dim % 16 == 0 && !fp8_products) &&
           needs(q_rope, q == Load::kCpAsync) &&
           needs(fp8_products, variant.fp8 && !values_in_keys) &&
           needs(variant.fp8, all_tma ? fp8_products : kv != Load::kTma);
  }
  FOVEATE_SHARED constexpr bool valid_latent() const {
    return shared_bytes() <= kSharedLimit && variant.head_dim == 576 && variant.value_dim == 512 &&
           !variant.fp8 && !variant.dropout && variant.bias == Access::kNone && !variant.skips() &&
           shape.warpgroups == 2 && shape.columns == kPanelColumns && q == Load::kCpAsync &&
           kv == Load::kPagedTma && pack_gqa && split_kv && values_in_keys;
  }
  // The lazy loop has no registers for most of these, and its split results have no true top.
  FOVEATE_SHARED constexpr bool suits_lazy() const {
    const bool lists = variant.mask == Access::kListed && variant.widest() <= 128 && !split_kv;
    return !variant.dropout && variant.bias == Access::kNone && (!variant.skips() || lists) &&
           !variant.reads_directly() && !(variant.max_scores && split_kv);
  }
  FOVEATE_SHARED constexpr bool copies_rows() const {
    return q == Load::kCpAsync || kv == Load::kCpAsync;
  }
  // In 16-bit columns, as tiles count.
  FOVEATE_SHARED constexpr int q_tile_dim() const {
    return variant.head_dim / (fp8_products ? 2 : 1);
  }
  // Lazy warpgroups pass over the blocks that their own rows don't see. They then finish a tile at
  // different times, so each has a buffer of Q to itself.
  FOVEATE_SHARED constexpr int q_parts() const { return lazy ? shape.warpgroups : 1; }
  FOVEATE_SHARED constexpr int rows() const {
    return (halved || latent ? 1 : shape.warpgroups) * kWarpgroupRows;
  }
  FOVEATE_SHARED constexpr int ctas_a_tile() const { return paired ? 2 : 1; }
  FOVEATE_SHARED constexpr schedule::TileShape tile() const {
    return {.side = Side::kQuery,
            .rows = siblings ? kWarpgroupRows : ctas_a_tile() * rows(),
            .columns = shape.columns,
            .pack_gqa = pack_gqa,
            .split_kv = split_kv,
            .siblings = siblings ? shape.warpgroups : 1,
            .grain = shape.warpgroups > 2 && !split_kv ? kWarpgroupRows : 0};
  }
  FOVEATE_SHARED constexpr Warps warps() const {
    return {shape.warpgroups, variant.fp8 && kv != Load::kTma ? 2 : 1,
            kv != Load::kTma || copies_rows() || variant.skips() || variant.fp8};
  }
  // The value columns of one warpgroup.
  FOVEATE_SHARED constexpr int out_dim() const { return tile_width(variant.value_dim, halved); }
  FOVEATE_SHARED constexpr int v_tile_dim() const { return (halved ? 2 : 1) * out_dim(); }
  // The second half of the values may reach a panel past the keys' own columns.
  FOVEATE_SHARED constexpr int k_tile_dim() const {
    return values_in_keys ? greater(variant.head_dim, v_tile_dim()) : q_tile_dim();
  }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int narrow_k = fp8_products ? 0 : tile_bytes(shape.columns, ceil_div(k_tile_dim(), 2));
    const int narrow_v = values_in_keys ? 0 : tile_bytes(shape.columns, ceil_div(v_tile_dim(), 2));
    const int v = tile_bytes(shape.columns, v_tile_dim());
    // The latent kernel keeps all but one panel of Q in registers.
    return shape.tile_stages * tile_bytes(rows(), latent ? kPanelColumns : q_tile_dim()) +
           shape.head_stages * tile_bytes(shape.columns, k_tile_dim()) + shape.value_stages * v +
           fp8_stages * (narrow_k + narrow_v) + shape.rule_bytes(variant, Side::kQuery, rows()) +
           (stage_output ? tile_bytes(rows(), variant.value_dim) : 0) +
           (1 + (split_kv ? 1 : 0) + (lazy ? 1 : 0)) * kControlBytes;
  }
};

// The kernel for a few queries a KV head. Each team of warps has one tile of K and one of V.
struct DecodeConfig {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kMostCtas = 2;  // on a multiprocessor
  static constexpr int kMostDim = 256;
  static constexpr int kMostRows = 2 * kWarpRows;

  enum Source : int {
    kDense,   // the kernel shares out the batch by itself
    kPacked,  // likewise
    kStep,    // it takes the short requests of a schedule::Step
  };

  Variant variant;
  int halves;   // of a warp's 16 rows that can hold queries
  bool cached;  // then backward never follows, and the code for it needn't be fetched
  Source source = kDense;
  bool fp8_queries = false;
  int team = 1;  // this many warps share their tiles, and each takes other rows

  FOVEATE_SHARED constexpr int most_ctas() const {
    return 2 * shared_bytes() <= kSharedLimit ? kMostCtas : 1;
  }
  FOVEATE_SHARED constexpr int warp_rows() const { return 8 * halves; }
  FOVEATE_SHARED constexpr int rows() const { return team * warp_rows(); }
  FOVEATE_SHARED constexpr int row_bytes(int dim) const { return variant.fp8 ? dim : 2 * dim; }
  FOVEATE_SHARED constexpr int warp_keys() const {
    return row_bytes(variant.widest()) > 128 ? 32 : 64;
  }
  FOVEATE_SHARED constexpr int columns() const { return kWarps * warp_keys(); }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    return kControlBytes + tile_bytes(columns(), row_bytes(variant.head_dim) / 2) +
           tile_bytes(columns(), row_bytes(variant.value_dim) / 2);
  }
};

struct QueryGradientConfig {
  Variant variant;
  Shape shape;
  bool halved = false;  // two CTAs take each item, and half of every matrix's columns each

  FOVEATE_SHARED constexpr int rows() const { return shape.warpgroups * kWarpgroupRows; }
  FOVEATE_SHARED constexpr Warps warps() const { return {shape.warpgroups, 1, variant.skips()}; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int head = tile_width(variant.head_dim, halved);
    const int value = tile_width(variant.value_dim, halved);
    return shape.tile_stages * (tile_bytes(rows(), head) + tile_bytes(rows(), value)) +
           shape.stream_bytes(head, value) + shape.rule_bytes(variant, Side::kQuery, rows()) +
           (halved ? shape.partial_sum_bytes() : 0) + kControlBytes;
  }
};

// Each buffer holds a matrix and its tangent.
struct TangentConfig {
  static constexpr int kMostDim = 128;

  Variant variant;
  Shape shape;

  FOVEATE_SHARED constexpr int rows() const { return shape.warpgroups * kWarpgroupRows; }
  FOVEATE_SHARED constexpr Warps warps() const { return {shape.warpgroups, 1, variant.skips()}; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    return 2 * (shape.tile_stages * tile_bytes(rows(), variant.head_dim) +
                shape.stream_bytes(variant.head_dim, variant.value_dim)) +
           shape.rule_bytes(variant, Side::kQuery, rows()) + kControlBytes;
  }
};

struct KeyGradientConfig {
  static constexpr int kHandoverStages = 2;

  Variant variant;
  Shape shape;
  // dK and dV together outgrow a warpgroup's registers, so two warpgroups take the same keys, one
  // for each gradient, and the first hands its weights to the second.
  bool paired;
  // It makes dQ too, which spares two of the pass's seven products but adds in no fixed order.
  bool fused = false;
  // An item takes a part of the query group, and leaves its dK and dV in KeySums.
  bool split = false;
  bool halved = false;  // as in QueryGradientConfig; then it is paired

  FOVEATE_SHARED constexpr int rows() const {
    return (paired ? 1 : shape.warpgroups) * kWarpgroupRows;
  }
  FOVEATE_SHARED constexpr int ctas_an_item() const { return halved ? 2 : 1; }
  FOVEATE_SHARED constexpr Warps warps() const { return {shape.warpgroups}; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int head = tile_width(variant.head_dim, halved);
    const int value = tile_width(variant.value_dim, halved);
    const int held =
        key_stages() * tile_bytes(rows(), head) + shape.tile_stages * tile_bytes(rows(), value);
    const int pool = 2 * tile_bytes(rows(), shape.columns) + rows() * kPanelColumns * 4;
    const int statistics = round_up((paired ? 4 : shape.head_stages) * shape.columns * 12, 1024);
    const int survivors = variant.dropout ? kWarpgroupThreads * 4 : 0;
    const int handover =
        paired ? kHandoverStages * (kWarpgroupRows * shape.columns * 2 + survivors) : 0;
    return held + shape.stream_bytes(head, value) + (fused ? pool : 0) +
           shape.rule_bytes(variant, Side::kKey, rows()) + statistics + handover +
           (halved ? shape.partial_sum_bytes() : 0) + kControlBytes;
  }
  // A tile's last piece of dQ is made during the next tile.
  FOVEATE_SHARED constexpr int key_stages() const { return fused ? 2 : shape.tile_stages; }
};

// The kernels around a fused one. The preprocess finds `lse` and `delta` and clears the sums of dQ,
// and the postprocess rounds them.
struct PrePostConfig {
  static constexpr schedule::TileShape kTile{Side::kQuery, 128, 128};
  static constexpr int kThreads = kTile.rows / kWarpRows * 32;

  Element element;
  int head_dim;
  int value_dim;
  bool post;
};

// The kernels around a split one, with its tiles. The first clears the sums of dK and dV, if they
// are shared, and the second adds them up and rounds them.
struct KeyPrePostConfig {
  Element element;
  int head_dim;
  int value_dim;
  int rows;
  bool post;

  FOVEATE_SHARED constexpr int threads() const { return rows / kWarpRows * 32; }
};

// The kernel whose result is shaped like the scores.
struct ScoreOutputConfig {
  Variant variant;
  Shape shape;
  bool gradient;  // of the bias; otherwise the result is the weights, and dO and V aren't loaded

  FOVEATE_SHARED constexpr int rows() const { return shape.warpgroups * kWarpgroupRows; }
  FOVEATE_SHARED constexpr Warps warps() const { return {shape.warpgroups}; }
  FOVEATE_SHARED constexpr int shared_bytes() const {
    const int held = tile_bytes(rows(), variant.head_dim) +
                     (gradient ? tile_bytes(rows(), variant.value_dim) : 0);
    const int column_sums = shape.consumer_warps() * shape.columns * 4;
    return shape.tile_stages * held + shape.stream_bytes(variant.head_dim, variant.value_dim) +
           shape.rule_bytes(variant, Side::kQuery, rows()) + round_up(column_sums, 1024) +
           kControlBytes;
  }
};

}  // namespace foveate::hopper

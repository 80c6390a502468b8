// dQ inside the key-gradient kernel. The two consumer warpgroups pool a block's dS in shared
// memory, each multiplies half of it with the held keys, and a spare warp adds that piece to
// QuerySums. A block's product runs one step late, even across tiles, so that neither warpgroup
// waits for the other and one's exponentials can run under the other's products.
#pragma once

#include "kernels/hopper/pipeline.cuh"
#include "kernels/ptx/counts.cuh"

namespace foveate::hopper {

using Piece = Fragment<kPanelColumns>;

// A member of the kernel's `Shared`, with buffers that follow `Previous`.
template <class Previous, KeyGradientConfig kConfig>
class DsPool {
  static constexpr Element kElement = kConfig.variant.element;
  static constexpr int kQueries = kConfig.shape.columns;
  static constexpr int kWarpgroups = kConfig.shape.warpgroups;
  // The warpgroups divide the columns of dQ if it has two panels, and otherwise its rows.
  static constexpr int kHeadDim = kConfig.variant.head_dim;
  static constexpr int kPanels = ceil_div(kHeadDim, kPanelColumns);
  static_assert(!kConfig.fused || kPanels * kQueries == kWarpgroups * kWarpgroupRows);
  // The loader leads the consumers by its stages and one more, and they the adding warps by two.
  static constexpr u32 kTargets = 8;
  static_assert(kConfig.shape.head_stages + 3 < kTargets);

  struct alignas(1024) Slab {
    ptx::Words words[32 * Piece::kSize / 4];
  };
  struct Target {
    int first_slab;
    int queries;
    int opens;  // the unit of the tile whose first block this is, or -1
  };

  enum class Parcel : int { kPiece, kLastPiece, kResults };  // what a warpgroup has staged
  struct Results {
    Tile<kWarpgroupRows, kHeadDim> dk;
    Tile<kWarpgroupRows, kConfig.variant.value_dim> dv;
  };

  using DsTiles = BuffersAfter<Previous, Tile<kConfig.rows(), kQueries>, kConfig.fused ? 2 : 0>;
  using Staging = BuffersAfter<DsTiles, Slab, kConfig.fused ? 4 * kWarpgroups : 0>;

 public:
  static constexpr u32 kEnd = Staging::kEnd;
  // A tile's dK and dV leave as the pieces do, if both fit. One after the other, they gain nothing.
  static constexpr bool kCarriesResults =
      kConfig.fused && !kConfig.split && sizeof(Results) <= 4 * sizeof(Slab);

  FOVEATE_DEVICE void init() {
    if (!kConfig.fused) return;
    pooled_.init(kWarpgroups);
    for (Pipeline<1>& pipe : staged_) pipe.init(4, 1);
    for (Parcel& parcel : parcels_) parcel = Parcel::kPiece;
    targets_[kTargets - 1] = {};  // the very first piece is of nothing
  }

  // For the loader's warp, before it loads the block's queries.
  FOVEATE_DEVICE void aim(u32 step, const PrePostOperands& pre_post, const schedule::WorkItem& item,
                          int head, int query, bool first) {
    targets_[step % kTargets] = {pre_post.sums.slab(item.sequence, head, query),
                                 item.columns.end - query,
                                 first ? pre_post.overlap.unit_of(item) : -1};
    __syncwarp();
  }

  // Waits for the block before `step`. Everyone has then finished with the one before that, too.
  FOVEATE_DEVICE void await(u32 step) { pooled_.wait((step + 1) % 2); }

  // Starts a consumer warp's piece of the block before `step`.
  template <class Keys>
  FOVEATE_DEVICE static void start(Piece& piece, u32 step, int warp, const Keys& keys) {
    const int column = warp / 4 * kPanelColumns;
    start_transposed_sum<kElement>(
        piece,
        DsTiles{}[(step + 1) % 2].template columns_from<kWarpgroupRows>(kPanels == 1 ? column : 0),
        keys.template columns_from<kPanelColumns>(kPanels == 1 ? 0 : column));
  }

  FOVEATE_DEVICE static void put(u32 step, int warp, const Packed<kElement, kQueries>& ds) {
    store_packed(DsTiles{}[step % 2], warp * kWarpRows, ds);
  }

  // After put() and the wait for the piece. `tiles` have been finished.
  FOVEATE_DEVICE void finish(const Piece& piece, u32 step, u32 tiles, int warp, bool last) {
    stage(use_of(step, tiles), warp, last ? Parcel::kLastPiece : Parcel::kPiece, [&] {
      FOVEATE_UNROLL
      for (int i = 0; i < Piece::kSize / 4; ++i) {
        Staging{}[warp].words[32 * i + ptx::lane()] = ptx::words_of(&piece.value[4 * i]);
      }
    });
  }

  // `write(results)` fills in the warp's rows.
  template <class Write>
  FOVEATE_DEVICE void finish_tile(u32 step, u32 tiles, int warp, const Window& rows, Write write) {
    stage(use_of(step, tiles), warp, Parcel::kResults, [&] {
      rows_[warp / 4] = rows;
      write(results(warp / 4));
    });
  }

  // For a warpgroup's adding warp. A fence takes several hundred cycles while products run, which
  // the consumers can't spare; this one covers their dS too.
  FOVEATE_DEVICE void add_pieces(const KeyGradientParams& params, int warpgroup) {
    const PrePostOperands& pre_post = params.pre_post;
    const int column = warpgroup % kPanels * kPanelColumns;
    const u32 bytes = sizeof(float) * QuerySums::kSlabRows *
                      lesser(QuerySums::columns(kHeadDim) - column, kPanelColumns);
    int unit = -1;
    FOVEATE_NO_UNROLL
    for (u32 step = 0, use = 0;; ++use) {
      staged_[warpgroup].await(use);
      ptx::fence_async_reads();
      const auto parcel = static_cast<Parcel>(ptx::uniform(static_cast<int>(parcels_[warpgroup])));
      const int opens = ptx::uniform(targets_[step % kTargets].opens);
      if (kCarriesResults && parcel == Parcel::kResults) {
        if (ptx::elect()) {
          results(warpgroup).dk.store(params.dk_map, rows_[warpgroup]);
          results(warpgroup).dv.store(params.dv_map, rows_[warpgroup]);
          ptx::wait_for_store_reads();
          parcels_[warpgroup] = Parcel::kPiece;
        }
        __syncwarp();
        staged_[warpgroup].release(use);
        continue;
      }
      if (ptx::elect()) {
        const Target target = targets_[(step - 1) % kTargets];
        pooled_.arrive();
        FOVEATE_NO_UNROLL
        for (int warp = 4 * warpgroup; warp < 4 * warpgroup + 4; ++warp) {
          const int slab = kPanels == 1 ? warp : warp % 4;
          if (slab * QuerySums::kSlabRows >= target.queries) break;
          ptx::add_floats(pre_post.sums.at<kHeadDim>(target.first_slab + slab, column),
                          ptx::shared_address(&Staging{}[warp]), bytes);
        }
        ptx::commit_stores();
        ptx::wait_for_store_reads();
      }
      if (parcel == Parcel::kLastPiece) return;
      staged_[warpgroup].release(use);
      ++step;
      if (opens >= 0 && pre_post.overlap.units > 0) {
        if (ptx::elect()) report(pre_post.overlap, unit, opens);
        unit = opens;
      }
      __syncwarp();
    }
  }

 private:
  FOVEATE_DEVICE static u32 use_of(u32 step, u32 tiles) {
    return step + (kCarriesResults ? tiles : 0);
  }

  template <class Write>
  FOVEATE_DEVICE void stage(u32 use, int warp, Parcel parcel, Write write) {
    ptx::Barrier& full = staged_[warp / 4].claim(use);
    write();
    if (parcel != Parcel::kPiece) parcels_[warp / 4] = parcel;
    __syncwarp();
    full.arrive_as_warp();
  }

  FOVEATE_DEVICE static Results& results(int warpgroup) {
    return reinterpret_cast<Results&>(Staging{}[4 * warpgroup]);
  }

  // The warpgroup has added the last piece of one tile, and done the next one's share of the pre-
  // and postprocess. Its very last tile goes unreported, which leaves that unit to the postprocess
  // kernel.
  FOVEATE_DEVICE static void report(const schedule::Overlap& overlap, int closed, int opened) {
    ptx::finish_writes();
    if (closed >= 0) ptx::raise_count(overlap.summed + closed);
    if (opened + overlap.lead < overlap.units)
      ptx::raise_count(overlap.prepared + opened + overlap.lead);
  }

  ptx::Barrier pooled_;
  Pipeline<1> staged_[kWarpgroups];
  Target targets_[kTargets];
  Parcel parcels_[kWarpgroups];
  Window rows_[kWarpgroups];
};

}  // namespace foveate::hopper

// dQ inside the key-gradient kernel. The two consumer groups pool a block's dS in shared memory,
// each multiplies half of it with the held keys, and the pieces are added to QuerySums.
#pragma once

#include "kernels/hopper/ring.cuh"

namespace foveate::hopper {

// The members of the kernel's `Shared`, with buffers that follow `Previous`.
template <class Previous, KeyGradientConfig kConfig>
struct SlopePool {
  static constexpr int kWarps = kConfig.shape.consumer_warps();
  struct alignas(1024) Slab {
    ptx::Words words[QuerySums::kSlabFloats / 4];
  };

  BuffersAfter<Previous, Tile<kConfig.rows(), kConfig.shape.columns>, kConfig.fused ? 2 : 0> slopes;
  BuffersAfter<decltype(slopes), Slab, kConfig.fused ? kWarps : 0> staging;
  ptx::Barrier pooled;

  static constexpr u32 kEnd = decltype(staging)::kEnd;

  FOVEATE_DEVICE void init() {
    if (kConfig.fused) pooled.init(kWarps);
  }
};

// A block's product runs one step late, even across tiles, so that neither group waits for the
// other and one's exponentials can run under the other's products.
template <KeyGradientConfig kConfig, class Pool>
class QuerySummer {
  static constexpr Element kElement = kConfig.variant.element;
  static constexpr int kQueries = kConfig.shape.columns;
  static constexpr int kPanels = QuerySums::panels(kConfig.variant.head_dim);
  // The groups divide the columns of dQ if it has two panels, and otherwise its rows.
  static_assert(!kConfig.fused || kPanels * kQueries == 2 * kGroupRows);

 public:
  using Piece = Fragment<kPanelColumns>;

  FOVEATE_DEVICE QuerySummer(Pool& pool, const QuerySums& sums, int warp)
      : pool_(pool), sums_(sums), warp_(warp) {}

  FOVEATE_DEVICE void enter(const schedule::WorkItem& item, int head) {
    first_slab_ = ptx::uniform(sums_.slab(item.sequence, head, warp_query()));
    end_ = ptx::uniform(item.columns.end - warp_query());
  }

  // Waits for the block before `step`. Everyone has then finished with the one before that, too.
  FOVEATE_DEVICE void await(u32 step) { pool_.pooled.wait((step + 1) % 2); }

  // Starts the piece of the block before `step`. The very first is of nothing, and is dropped.
  template <class Keys>
  FOVEATE_DEVICE void start(Piece& piece, u32 step, const Keys& keys) {
    const auto& slopes = pool_.slopes[(step + 1) % 2];
    const int column = warp_ / 4 * kPanelColumns;
    start_transposed_sum<kElement>(
        piece, slopes.template columns_from<kGroupRows>(kPanels == 1 ? column : 0),
        keys.template columns_from<kPanelColumns>(kPanels == 1 ? 0 : column));
  }

  FOVEATE_DEVICE void pool(u32 step, const Packed<kElement, kQueries>& slopes) {
    store_packed(pool_.slopes[step % 2], warp_ * kWarpRows, slopes);
  }

  // After pool() and the wait for the piece. The block just pooled starts at `query`.
  FOVEATE_DEVICE void finish(const Piece& piece, int query) {
    const bool wanted = pending_slab_ >= 0;
    float* to = sums_.template at<kPanels>(pending_slab_, kPanels == 1 ? 0 : warp_ / 4);
    pending_slab_ = query < end_ ? first_slab_ + query / kWarpRows : -1;
    auto& staging = pool_.staging[warp_];
    ptx::wait_for_store_reads();
    __syncwarp();
    FOVEATE_UNROLL
    for (int i = 0; i < Piece::kSize / 4; ++i) {
      staging.words[32 * i + ptx::lane()] = ptx::words_of(&piece.value[4 * i]);
    }
    ptx::fence_async_reads();
    __syncwarp();
    if (ptx::elect()) {
      pool_.pooled.arrive();
      if (wanted) ptx::add_floats(to, ptx::shared_address(&staging), sizeof(staging));
      ptx::commit_stores();
    }
  }

 private:
  // Of a block's queries, the first in this warp's part of a piece.
  FOVEATE_DEVICE int warp_query() const { return (kPanels == 1 ? warp_ : warp_ % 4) * kWarpRows; }

  Pool& pool_;
  const QuerySums& sums_;
  int warp_;
  int first_slab_ = 0;
  int end_ = 0;
  int pending_slab_ = -1;
};

}  // namespace foveate::hopper

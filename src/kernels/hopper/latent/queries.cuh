// A tile's queries, which go from global memory straight to the score warps' registers.
#pragma once

#include "kernels/hopper/latent/shared.cuh"
#include "kernels/ptx/mma.cuh"

namespace foveate::hopper {

// Where the two parts of a row of Q lie.
struct QueryRow {
  const u16* main;
  const u16* rope;

  FOVEATE_DEVICE QueryRow(const ForwardParams& params, const Row& row)
      : main(reinterpret_cast<const u16*>(params.cp_async.q.at(row.position))),
        rope(reinterpret_cast<const u16*>(params.q_rope.at(row.position))) {}
};

// Waits for all the score warps.
FOVEATE_DEVICE void sync_score_warps() { ptx::named_sync(1, kWarpgroupThreads); }

// As wgmma's left operand. Registers have no room for the rotary part, which is in shared memory.
class Queries {
 public:
  FOVEATE_DEVICE void load(Shared& shared, const ForwardParams& params, const Both<Row>& rows,
                           int warp) {
    // All the loads go out before the first is used.
    ptx::Words main[2][kValueDim / 32];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const QueryRow from(params, rows[half]);
      copy_share(shared.q_rope[0], warp * kWarpRows + kernels::thread_row(half), from.rope,
                 rows[half].used);
      load_share(main[half], from.main, rows[half].used);
    }
    ptx::commit_copies();
    FOVEATE_UNROLL
    for (int part = 0; part < kValueDim / 32; ++part) {
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        ptx::Words& x = main[half][part];
        kernels::transpose_in_quad(x);
        FOVEATE_UNROLL
        for (int i = 0; i < 4; ++i) main_.value[8 * part + 2 * i + half] = x.word[i];
      }
    }
    pin(main_);
  }

  // Follows load(), but not at once, or ptxas would put off some loads until the others are back.
  FOVEATE_DEVICE static void await() {
    ptx::wait_for_copies<0>();
    ptx::fence_async_reads();
    sync_score_warps();
  }

  // Starts dots = queries * keys^T.
  FOVEATE_DEVICE void start_dots(Fragment<kKeys>& dots, const Shared& shared,
                                 const KeyBlock& keys) {
    using Wgmma = ptx::Wgmma<kElement, kKeys>;
    constexpr int kMainSteps = kValueDim / 16;
    constexpr int kPanelSteps = kPanelColumns / 16;
    const ptx::Descriptor rope = shared.q_rope[0].descriptor();
    const ptx::Descriptor b = keys.descriptor();
    ptx::wgmma_begin();
    FOVEATE_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      Wgmma::from_shared<0, 0>(dots.value, rope.at(Panel::column_step(step)),
                               b.at(KeyBlock::column_step(kMainSteps + step)), step > 0);
    }
    FOVEATE_UNROLL
    for (int step = 0; step < kMainSteps; ++step) {
      Wgmma::from_registers<0>(dots.value, &main_.value[4 * step],
                               b.at(KeyBlock::column_step(step)), 1);
    }
    ptx::wgmma_commit();
  }

 private:
  // The thread's 8 columns of every 32. RowShare would take registers for each one's address.
  template <int kParts>
  FOVEATE_DEVICE static void load_share(ptx::Words (&parts)[kParts], const u16* row, bool wanted) {
    const u16* mine = row + 4 * kernels::thread_column();
    ptx::pin(mine);
    FOVEATE_UNROLL
    for (int part = 0; part < kParts; ++part) {
      parts[part] = wanted ? ptx::load_global(mine + 32 * part) : ptx::Words{};
    }
  }

  // The same share, into a row of shared memory.
  FOVEATE_DEVICE static void copy_share(const Panel& panel, int in_tile, const u16* row,
                                        bool wanted) {
    FOVEATE_UNROLL
    for (int part = 0; part < kPanelColumns / 32; ++part) {
      const int chunk = 4 * part + ptx::lane() % 4;
      ptx::copy_async<16>(panel.address() + Panel::offset(in_tile, chunk), row + 8 * chunk,
                          wanted ? 16 : 0);
    }
  }

  Packed<kElement, kValueDim> main_;
};

// For a spare warp. Brings each item's queries as far as L2, while the item before is still
// running.
FOVEATE_DEVICE void prefetch_queries(Shared& shared, const ForwardParams& params) {
  for (auto work = shared.work.first(); work; work = work.next()) {
    FOVEATE_NO_UNROLL
    for (int in_tile = ptx::lane(); in_tile < kWarpgroupRows; in_tile += 32) {
      const Row row(work.item(), Side::kQuery, first_row() + in_tile,
                    params.common.schedule.tiling.pack);
      if (!row.used) continue;
      const QueryRow from(params, row);
      ptx::prefetch_line(from.rope);
      FOVEATE_UNROLL
      for (int column = 0; column < kValueDim; column += kPanelColumns) {
        ptx::prefetch_line(from.main + column);
      }
    }
    work.release();
  }
}

}  // namespace foveate::hopper

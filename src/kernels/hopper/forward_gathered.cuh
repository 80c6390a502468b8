// The forward kernel's producers when rows are gathered one by one: a warp for Q and K, one for V,
// and a warpgroup that widens FP8.
#pragma once

#include "kernels/hopper/forward_shared.cuh"

namespace foveate::hopper {

// Stands in for a page that doesn't exist. All ones is NaN in every element type.
struct alignas(16) PoisonRow {
  u32 word[round_up(greater(kVariant.head_dim, kVariant.value_dim), 2) / 2];

  FOVEATE_DEVICE constexpr PoisonRow() : word{} {
    for (u32& each : word) each = ~0U;
  }
};
__device__ const PoisonRow kPoisonRow;

// Claims the ring's next buffer, and fills row r with the kBytes at `row_at(r)`, or with zeros if
// that is null. Each lane looks up a few rows; then 8 lanes copy each 128-byte line.
template <int kBytes, int kStages, class Tiles, class RowAt>
FOVEATE_DEVICE void gather_next(Ring<kStages>& ring, Tiles tiles, u32 use, RowAt row_at) {
  using Target = typename Tiles::Item;
  constexpr int kRows = Target::kPanelBytes / Target::kRowBytes;
  const int lane = ptx::lane();
  u64 rows[ceil_div(kRows, 32)];
  FOVEATE_UNROLL
  for (int i = 0; i < kRows / 32; ++i) rows[i] = reinterpret_cast<u64>(row_at(32 * i + lane));
  ptx::Barrier& full = ring.claim(use);
  const u32 base = tiles[ring.stage(use)].address();
  FOVEATE_UNROLL
  for (int i = 0; i < kRows / 32; ++i) {
    FOVEATE_NO_UNROLL
    for (int eight = 0; eight < 32; eight += 8) {
      FOVEATE_UNROLL
      for (int four = 0; four < 8; four += 4) {
        const u64 row = ptx::from_lane(rows[i], eight + four + lane / 8);
        const u32 to =
            base + (32 * i + eight) * Target::kRowBytes + Target::offset(four + lane / 8, lane % 8);
        FOVEATE_UNROLL
        for (int panel = 0; panel < Target::kPanels; ++panel) {
          const int at = 128 * panel + lane % 8 * 16;
          const int bytes = 128 * panel + 128 <= kBytes ? 16 : clamped(kBytes - at, 0, 16);
          ptx::copy_async<16>(to + panel * Target::kPanelBytes,
                              reinterpret_cast<const char*>(row + at), row != 0 ? bytes : 0);
        }
      }
    }
  }
  full.arrive_after_copies();
}

// For the widening warpgroup: converts the stream's next block. Neighbouring lanes take
// neighbouring rows, which the swizzle puts in different banks.
template <class StreamType>
FOVEATE_DEVICE void widen_next(StreamType& stream, u32 use) {
  const auto& from = stream.narrow[stream.narrow_ring.stage(use)];
  auto& to = stream.wide[stream.ring.stage(use)];
  constexpr int kAtOnce = greater(kGroupThreads / kKeys, 1);
  const u32 thread = threadIdx.x % kGroupThreads;
  const u32 row = thread % kKeys;
  stream.narrow_ring.await(use);
  ptx::Barrier& full = stream.ring.claim(use);
  FOVEATE_UNROLL
  for (u32 first = 0; first < sizeof(to) / kKeys / 32; first += kAtOnce) {
    const u32 chunk = first + thread / kKeys;
    const auto narrow = *reinterpret_cast<const ptx::Words*>(from.bytes + from.offset(row, chunk));
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      ptx::Words wide;
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) {
        wide.word[i] = ptx::widen_e4m3<kElement>(
            static_cast<u16>(narrow.word[2 * half + i / 2] >> (i % 2 * 16)));
      }
      *reinterpret_cast<ptx::Words*>(to.bytes + to.offset(row, 2 * chunk + half)) = wide;
    }
  }
  ptx::fence_async_reads();
  full.arrive();
  __syncwarp();
  stream.narrow_ring.release(use);
}

class Producers {
  static constexpr schedule::TileShape kTileShape{Side::kQuery, kConfig.rows(), kKeys, true};

 public:
  FOVEATE_DEVICE static void schedule(Shared& shared, const ForwardParams& params) {
    const schedule::Schedule& schedule = params.common.schedule;
    const kernels::Partials& partials = params.partials;
    kernels::WarpTeam team;
    schedule::Table* table = schedule.table;
    if (table == nullptr && schedule.listed()) {
      fill_small_table(shared.table[0], schedule.tiling.with(kTileShape), schedule.batch,
                       schedule.splitting, team);
      table = &shared.table[0].table;
    }
    if (partials.count != nullptr && blockIdx.x == 0 && ptx::lane() == 0) {
      *partials.count = table->split_units * schedule.tiling.heads;
    }
    shared.work.serve(schedule::Scheduler<kernels::WarpTeam, kTileShape>(
                          schedule, table, blockIdx.x, gridDim.x, team),
                      [&](const schedule::WorkItem& item) {
                        if (item.splits > 1 && ptx::lane() == 0) partials.items[item.slot] = item;
                      });
  }

  FOVEATE_DEVICE static void produce(Shared& shared, const ForwardParams& params, int warp) {
    if (warp == kLoaderWarp) {
      gather<kVariant.head_dim, true>(shared, params, params.gathered.k, shared.keys);
    } else if (kOwnValues && warp == kSecondLoaderWarp) {
      gather<kVariant.value_dim, false>(shared, params, params.gathered.v, shared.values);
    } else if (kVariant.fp8 && warp >= 4) {
      widen(shared);
    }
  }

 private:
  template <int kDim, bool kLeads, class StreamType>
  FOVEATE_DEVICE static void gather(Shared& shared, const ForwardParams& params,
                                    const Strided<const char>& tensor, StreamType& stream) {
    const schedule::Tiling& tiling = params.common.schedule.tiling;
    u32 step = 0;
    for (auto work = shared.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      const int kv_head = item.head * tiling.pack / params.common.group_size;
      // Keys before the window may lie on pages that have been freed.
      const int first_live = rules::live_keys(item.sequence, tiling.band, 0).begin;
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        if (kLeads) shared.work.report_blocks_left(left, work.blocks());
        const auto row_at = [&](int row) -> const void* {
          const int key = item.columns.begin + (left - 1) * kKeys + row;
          if (key < first_live || key >= item.columns.end) return nullptr;
          const rules::Slot slot = params.gathered.pages.locate(item.sequence, key);
          if (slot.entry < 0) return &kPoisonRow;
          return tensor.at({slot.entry, kv_head, slot.row});
        };
        if constexpr (kVariant.fp8) {
          gather_next<kDim>(stream.narrow_ring, stream.narrow, step, row_at);
        } else {
          gather_next<2 * kDim>(stream.ring, stream.wide, step, row_at);
        }
        if (kLeads && left == work.blocks()) gather_queries(shared, params, work);
      }
    }
  }

  FOVEATE_DEVICE static void gather_queries(Shared& shared, const ForwardParams& params,
                                            const WorkQueue::Cursor& work) {
    gather_next<2 * kVariant.head_dim>(shared.q_ring, shared.q, work.count(), [&](int index) {
      const Row row(work.item(), Side::kQuery, index, params.common.schedule.tiling.pack);
      return row.used ? params.gathered.q.at(row.position) : nullptr;
    });
  }

  FOVEATE_DEVICE static void widen(Shared& shared) {
    u32 step = 0;
    for (auto work = shared.work.first(); work; work = work.next()) {
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        widen_next(shared.keys, step);
        if constexpr (kOwnValues) widen_next(shared.values, step);
      }
    }
  }
};

}  // namespace foveate::hopper

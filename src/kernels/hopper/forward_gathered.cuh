// The forward kernel's producers when rows are gathered one by one: a warp each for Q, K and V,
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

// Fills a tile's row r with the kBytes at rows[r / 32] of lane r % 32, or with zeros where that is
// null. Eight lanes copy each 128-byte line.
template <int kBytes, class Target, int kCount>
FOVEATE_DEVICE void copy_rows(const Target& tile, const u64 (&rows)[kCount]) {
  // The exchanges of a batch go out together, since each is slow to return behind the copies.
  constexpr int kBatch = kConfig.shape.groups == 1 ? 8 : 4;
  const int lane = ptx::lane();
  const u32 to[2] = {tile.address() + Target::offset(lane / 8, lane % 8),
                     tile.address() + Target::offset(4 + lane / 8, lane % 8)};
  FOVEATE_UNROLL
  for (int first = 0; first < 8 * kCount; first += kBatch) {
    u64 from[kBatch];
    FOVEATE_UNROLL
    for (int i = 0; i < kBatch; ++i)
      from[i] = ptx::from_lane(rows[first / 8], (first + i) % 8 * 4 + lane / 8);
    FOVEATE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      FOVEATE_UNROLL
      for (int panel = 0; panel < Target::kPanels; ++panel) {
        const int at = 128 * panel + lane % 8 * 16;
        const int bytes = 128 * panel + 128 <= kBytes ? 16 : clamped(kBytes - at, 0, 16);
        ptx::copy_async<16>(
            to[i % 2] + (first + i) / 2 * 8 * Target::kRowBytes + panel * Target::kPanelBytes,
            reinterpret_cast<const char*>(from[i] + at), from[i] != 0 ? bytes : 0);
      }
    }
  }
}

// Claims the ring's next buffer, and fills it.
template <int kBytes, int kStages, class Tiles, int kCount>
FOVEATE_DEVICE void gather_next(Ring<kStages>& ring, Tiles tiles, u32 use,
                                const u64 (&rows)[kCount]) {
  ptx::Barrier& full = ring.claim(use);
  if (!(EXP & 4)) copy_rows<kBytes>(tiles[ring.stage(use)], rows);
  full.arrive_after_copies();
}

// For the widening warpgroup: converts the stream's next block. Neighbouring lanes take
// neighbouring rows, which the swizzle puts in different banks.
template <class StreamType>
FOVEATE_DEVICE void widen_next(StreamType& stream, u32 use) {
  const auto& from = stream.narrow[stream.narrow_ring.stage(use)];
  auto& to = stream.wide[stream.ring.stage(use)];
  constexpr int kChunksAtOnce = kGroupThreads / kKeys;
  constexpr int kTurns = sizeof(to) / 32 / kGroupThreads;
  constexpr int kBatch = kShape.groups == 1 ? kTurns : 1;  // as registers allow
  const u32 thread = threadIdx.x % kGroupThreads;
  const u32 row = thread % kKeys;
  stream.narrow_ring.await(use);
  ptx::Barrier& full = stream.ring.claim(use);
  FOVEATE_UNROLL
  for (int first = 0; first < (EXP & 2 ? 0 : kTurns); first += kBatch) {
    const auto chunk = [&](int i) { return (first + i) * kChunksAtOnce + thread / kKeys; };
    ptx::Words narrow[kBatch];
    FOVEATE_UNROLL
    for (int i = 0; i < kBatch; ++i)
      narrow[i] = *reinterpret_cast<const ptx::Words*>(from.bytes + from.offset(row, chunk(i)));
    FOVEATE_UNROLL
    for (int i = 0; i < 2 * kBatch; ++i) {
      ptx::Words wide;
      FOVEATE_UNROLL
      for (int j = 0; j < 4; ++j) {
        wide.word[j] = ptx::widen_e4m3<kElement>(
            static_cast<u16>(narrow[i / 2].word[i % 2 * 2 + j / 2] >> (j % 2 * 16)));
      }
      *reinterpret_cast<ptx::Words*>(to.bytes + to.offset(row, 2 * chunk(i / 2) + i % 2)) = wide;
    }
  }
  // The consumers fence these writes, as they do gathered rows.
  __syncwarp();
  if (ptx::lane() == 0) full.arrive();
  stream.narrow_ring.release(use);
}

// Where this lane's rows of a block lie in a cache. The page table is read a block ahead, so
// nothing here waits for it until the next block's rows are needed.
class BlockRows {
 public:
  static constexpr int kCount = kKeys / 32;

  FOVEATE_DEVICE BlockRows(const ForwardParams& params, const schedule::WorkItem& item)
      : pages_(params.gathered.pages),
        kv_batch_(item.sequence.kv_batch),
        start_(item.sequence.k.start),
        // Keys before the window may lie on pages that have been freed.
        live_{greater(rules::live_keys(item.sequence, params.common.schedule.tiling.band, 0).begin,
                      item.columns.begin),
              item.columns.end} {}

  FOVEATE_DEVICE void look_up(int first_key) {
    FOVEATE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int key = first_key + 32 * i + ptx::lane();
      const rules::PagePlace place = pages_.place_of(start_ + key);
      const bool live = live_.holds(key);
      row_[i] = live ? place.row : -1;
      entry_[i] = kv_batch_;
      if (live && pages_.paged()) entry_[i] = pages_.page(kv_batch_, place.column);
    }
  }

  FOVEATE_DEVICE void addresses(const Strided<const char>& head, u64 (&rows)[kCount]) const {
    FOVEATE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const void* address = head.at({entry_[i], 0, row_[i]});
      if (pages_.paged() && !pages_.exists(entry_[i])) address = &kPoisonRow;
      rows[i] = row_[i] < 0 ? 0 : reinterpret_cast<u64>(address);
    }
  }

 private:
  const rules::Pages& pages_;
  int kv_batch_;
  int start_;
  Range live_;
  int entry_[kCount];
  int row_[kCount];  // negative: the key isn't wanted
};

class Producers {
  static constexpr schedule::TileShape kTileShape{Side::kQuery, kConfig.rows(), kKeys, true};

 public:
  FOVEATE_DEVICE static void schedule(Shared& shared, const ForwardParams& params) {
    const schedule::Schedule& schedule = params.common.schedule;
    const kernels::Partials& partials = params.partials;
    kernels::WarpTeam team;
    schedule::Table* table = schedule.table;
    if (table == nullptr && schedule.listed()) {
      fill_table<true>(shared.table[0].table, schedule.tiling.with(kTileShape), schedule.batch,
                       schedule.splitting, team);
      team.sync();
      table = &shared.table[0].table;
      STAMP(1);
    }
    if (partials.count != nullptr && blockIdx.x == 0 && ptx::lane() == 0) {
      *partials.count = table->split_units * schedule.tiling.heads;
    }
    shared.work.serve(
        schedule::Scheduler<kernels::WarpTeam, kTileShape>(schedule, table, blockIdx.x, gridDim.x,
                                                           team),
        [&](const schedule::WorkItem& item) {
          if (item.splits > 1 && ptx::lane() == 0) partials.items[item.slot] = item;
        },
        kRehearsals);
  }

  FOVEATE_DEVICE static void produce(Shared& shared, const ForwardParams& params, int warp) {
    if (warp == kLoaderWarp) {
      gather<kVariant.head_dim, true>(shared, params, params.gathered.k, shared.keys);
    } else if (kOwnValues && warp == kValueLoaderWarp) {
      gather<kVariant.value_dim, false>(shared, params, params.gathered.v, shared.values);
    } else if (warp == kQueryLoaderWarp) {
      gather_queries(shared, params);
    } else if constexpr (kVariant.fp8) {
      if (warp >= 4) widen(shared, warp / 4 - 1);
    }
  }

  // For the consumers, before their first item. A step of a small batch is bound by latency, so
  // this starts its keys and values towards L2 without waiting for the schedule. It is only a hint.
  FOVEATE_DEVICE static void warm_up(const ForwardParams& params, int thread) {
    if (!(EXP & 192)) return;
    const GatheredInputs& inputs = params.gathered;
    const rules::Batch& batch = params.common.schedule.batch;
    if (inputs.warm_keys == 0) return;
    const u32 slot = blockIdx.x % batch.sequences;
    const int length = batch.k.lengths.given() ? batch.k.lengths[slot] : batch.k.rows;
    const int entry = batch.cache.rows.given() ? batch.cache.rows[slot] : slot;
    if (length > lesser(inputs.warm_keys, batch.k.rows)) return;
    constexpr int kThreads = kShape.groups * kGroupThreads;
    constexpr int kBytes = kVariant.fp8 ? 1 : 2;
    const int stride = gridDim.x / batch.sequences * kThreads;
    FOVEATE_NO_UNROLL
    for (u32 i = blockIdx.x / batch.sequences * kThreads + thread; i < length * inputs.kv_heads;
         i += stride) {
      const rules::Slot at = inputs.pages.locate({0, {}, {}, 0, entry, 0}, i / inputs.kv_heads);
      const Position row{at.entry, static_cast<int>(i % inputs.kv_heads), at.row};
      const auto fetch = [](const char* p, int bytes) {
        FOVEATE_UNROLL
        for (int b = 0; b < bytes; b += (EXP & 64) ? 128 : 256) {
#ifdef __CUDACC__
          if (EXP & 64)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(p + b));
          else
            asm volatile("{.reg .b32 t; ld.volatile.global.L2::256B.b32 t, [%0];}" ::"l"(p + b));
#endif
        }
      };
      fetch(inputs.k.at(row), kVariant.head_dim * kBytes);
      if (kOwnValues) fetch(inputs.v.at(row), kVariant.value_dim * kBytes);
    }
  }

 private:
  static constexpr int kValueLoaderWarp = 2;
  static constexpr int kQueryLoaderWarp = 3;

  template <int kDim, bool kLeads, class StreamType>
  FOVEATE_DEVICE static void gather(Shared& shared, const ForwardParams& params,
                                    const Strided<const char>& tensor, StreamType& stream) {
    u32 step = 0;
    for (auto work = shared.work.first(); work; work = work.next()) {
      const schedule::WorkItem& item = work.item();
      if (kLeads) STAMP(2);
      Strided<const char> head = tensor;
      head.data = tensor.at(
          {0, item.head * params.common.schedule.tiling.pack / params.common.group_size, 0});
      BlockRows block(params, item);
      const int first_key = item.columns.begin;
      // The first turn only looks up.
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left >= 0; --left) {
        u64 rows[BlockRows::kCount];
        if (left < work.blocks()) block.addresses(head, rows);
        block.look_up(first_key + (left - 1) * kKeys);
        if (left == work.blocks()) continue;
        if (kLeads && work.count() >= kRehearsals)
          shared.work.report_blocks_left(left + 1, work.blocks());
        if constexpr (kVariant.fp8) {
          gather_next<kDim>(stream.narrow_ring, stream.narrow, step++, rows);
        } else {
          gather_next<2 * kDim>(stream.ring, stream.wide, step++, rows);
        }
      }
      if (kLeads) STAMP(3);
    }
  }

  FOVEATE_DEVICE static void gather_queries(Shared& shared, const ForwardParams& params) {
    for (auto work = shared.work.first(); work; work = work.next()) {
      u64 rows[kConfig.rows() / 32];
      FOVEATE_UNROLL
      for (int i = 0; i < kConfig.rows() / 32; ++i) {
        const Row row(work.item(), Side::kQuery, 32 * i + ptx::lane(),
                      params.common.schedule.tiling.pack);
        rows[i] = row.used ? reinterpret_cast<u64>(params.gathered.q.at(row.position)) : 0;
      }
      gather_next<2 * kVariant.head_dim>(shared.q_ring, shared.q, work.count(), rows);
    }
  }

  FOVEATE_DEVICE static void widen(Shared& shared, int group) {
    u32 step = 0;
    for (auto work = shared.work.first(); work; work = work.next()) {
      FOVEATE_NO_UNROLL
      for (int left = work.blocks(); left > 0; --left, ++step) {
        if (group == 0) widen_next(shared.keys, step);
        if (kOwnValues && group == kConfig.wideners - 1) widen_next(shared.values, step);
      }
    }
  }
};

}  // namespace foveate::hopper

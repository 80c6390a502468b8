// A CTA holds a tile of one query's heads, and gathers the keys of their list a block at a time.
#pragma once

#include "kernels/sparse/dots.cuh"

namespace foveate::sparse {

static_assert(portable::kStripes == 1);

constexpr int kWarps = kShape.threads() / 32;
// A warp finds the scores of this many of a block's keys, or of none.
constexpr int kShareColumns = greater(kColumns / kShape.slices, 16);
using Share = Fragment<kShareColumns>;

// The first of the warp's rows. The second warp of an AMD wave may have to repeat the first one's
// products, and then keeps its results to itself.
FOVEATE_DEVICE int first_row() { return warp_index() % kShape.warps * kStripeRows % kRows; }
FOVEATE_DEVICE bool repeats() { return warp_index() % kShape.warps * kStripeRows >= kRows; }

FOVEATE_DEVICE int share_column() { return warp_slice() * kShareColumns; }
FOVEATE_DEVICE bool has_share() { return share_column() < kColumns; }
// Whether the thread speaks for its two rows.
FOVEATE_DEVICE bool is_writer() { return kernels::thread_column() == 0 && warp_slice() == 0; }

FOVEATE_DEVICE int tiles_a_group(const Params& params) {
  return ceil_div(params.operands.members(), int{kRows});
}

struct Control {
  int ends[16];                         // a word for each warp
  rules::CacheSlot slots[3][kColumns];  // of the current block, and of the next two
};
static_assert(sizeof(Control) <= kConfig.control_bytes() && kWarps <= 16);

constexpr Tile<kRows, kHeadDim> kQ{kConfig.control_bytes()};
constexpr Tile<kRows, kValueDim> kDout{kConfig.held_values()};

struct Block {
  int first_slot;
  u32 count;  // of the blocks before it

  FOVEATE_DEVICE rules::CacheSlot& slot(int column) const {
    return shared_at<Control>(0).slots[count % 3][column];
  }
  FOVEATE_DEVICE Tile<kColumns, kHeadDim> keys() const {
    return {kConfig.first_stage() + count % kShape.stages * kConfig.stage_bytes()};
  }
  FOVEATE_DEVICE Tile<kColumns, kValueDim> values() const {
    return {keys().start + (kConfig.streams_values() ? kConfig.key_block_bytes() : 0)};
  }
  FOVEATE_DEVICE Block after(int blocks) const {
    return {first_slot + blocks * kColumns, count + blocks};
  }

  // These two are about the warp's share.
  FOVEATE_DEVICE bool hides(Cell cell) const {
    return slot(share_column() + kernels::thread_column() + cell.column()).row == rules::kNoKey;
  }
  template <int kDim>
  FOVEATE_DEVICE static Share dots(Tile<kRows, kDim> held, Tile<kColumns, kDim> streamed) {
    return dots_of<kShareColumns>(held, first_row(), streamed, share_column())[0];
  }
};

// An fp32 matrix in shared memory, with a row for each head and a column for each of a block's
// keys.
template <int kWhich>
struct Exchange {
  FOVEATE_DEVICE static float& at(int row, int column) {
    constexpr u32 kStart = kConfig.first_exchange() + kWhich * kConfig.exchange_bytes();
    return shared_at<float>(kStart + 4 * (row * kConfig.exchange_pitch() + column));
  }

  // These two are about the warp's rows of a share of the columns.
  FOVEATE_DEVICE static void write(const Share& share, int first_column = share_column()) {
    FOVEATE_UNROLL
    for (int i = 0; i < Share::kSize && !repeats(); i += 2) {
      pair_at(Cell{i}, first_column) = {share.value[i], share.value[i + 1]};
    }
  }
  FOVEATE_DEVICE static Share read_share() { return read_from<kShareColumns>(share_column()); }

  // All of the warp's rows.
  FOVEATE_DEVICE static Striped<Fragment<kColumns>> read() { return {{read_from<kColumns>(0)}}; }

  // The transpose of 16 columns, in kCount rows.
  template <int kCount = kRows>
  FOVEATE_DEVICE static Fragment<kCount> read_columns(int first, int first_row = 0) {
    Fragment<kCount> columns{};
    columns.each([&](float& x, Cell cell) {
      x = at(first_row + kernels::thread_column() + cell.column(),
             first + kernels::thread_row(cell.half()));
    });
    return columns;
  }

  // For each of the thread's rows, joins the numbers of all the threads that have a part in it. It
  // comes after a barrier, and ends with one.
  template <class Join>
  FOVEATE_DEVICE static Both<float> joined(const float (&own)[2], Join join) {
    const auto place = [](int half, int slice) -> float& {
      return at(first_row() + kernels::thread_row(half), slice);
    };
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float x = join(own[half], ptx::exchange(own[half], 1));
      x = join(x, ptx::exchange(x, 2));
      if (kernels::thread_column() == 0 && !repeats()) place(half, warp_slice()) = x;
    }
    __syncthreads();
    const Both<float> all = kernels::both([&](int half) {
      float x = place(half, 0);
      FOVEATE_UNROLL
      for (int slice = 1; slice < kShape.slices; ++slice) x = join(x, place(half, slice));
      return x;
    });
    __syncthreads();
    return all;
  }

  FOVEATE_DEVICE static Both<float> totals(const float (&own)[2]) {
    return joined(own, [](float a, float b) { return a + b; });
  }

 private:
  template <int kWidth>
  FOVEATE_DEVICE static Fragment<kWidth> read_from(int first_column) {
    Fragment<kWidth> rows;
    FOVEATE_UNROLL
    for (int i = 0; i < kWidth / 2; i += 2) {
      const ptx::Pair pair = pair_at(Cell{i}, first_column);
      rows.value[i] = pair.low;
      rows.value[i + 1] = pair.high;
    }
    return rows;
  }

  FOVEATE_DEVICE static ptx::Pair& pair_at(Cell cell, int first_column) {
    return reinterpret_cast<ptx::Pair&>(
        at(first_row() + kernels::thread_row(cell.half()),
           first_column + kernels::thread_column() + cell.column()));
  }
};

class HeadTile {
 public:
  // `index` counts the tiles of a group, then the groups of a query, then the queries.
  FOVEATE_DEVICE HeadTile(const Params& params, i64 index)
      : among_groups(index / tiles_a_group(params)),
        query(params, among_groups / params.operands.groups),
        group(static_cast<int>(among_groups % params.operands.groups)),
        first_member(static_cast<int>(index % tiles_a_group(params)) * kRows),
        kv_head(params.operands.kv_head_of(group)),
        operands_(params.operands),
        list_(operands_.lists.at(query.batch, query.row, operands_.list_of(group))) {}

  FOVEATE_DEVICE Both<Row> rows() const {
    return kernels::both([&](int half) {
      Row row = row_at(first_row() + kernels::thread_row(half));
      row.owned = row.owned && !repeats();
      return row;
    });
  }

  // Starts to fill a held matrix.
  template <int kDim>
  FOVEATE_DEVICE void hold(Tile<kRows, kDim> tile, const rules::View& view) const {
    fill_heads(tile, view, [&](int in_tile) -> const char* {
      const Row row = row_at(in_tile);
      return row.used ? view.row_at(query.batch, query.row, row.position.head) : nullptr;
    });
  }

  // The list's slots, up to the last that names a key. For all the threads.
  FOVEATE_DEVICE Range live_slots() const {
    int end = 0;
    for (int place = static_cast<int>(threadIdx.x); place < operands_.lists.keep && query.keys > 0;
         place += kShape.threads()) {
      const Range named = list_.named(place, query.keys);
      if (!named.empty()) end = place * list_.block + named.size();
    }
    for (int step = 1; step < 32; step *= 2) end = greater(end, ptx::exchange(end, step));
    int* ends = shared_at<Control>(0).ends;
    if (ptx::lane() == 0) ends[warp_index()] = end;
    __syncthreads();
    FOVEATE_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) end = greater(end, ends[warp]);
    return {0, end};
  }

  // For all the threads. The held matrices are there from the first visit, and a barrier comes
  // before each and after the last.
  template <class Visit>
  FOVEATE_DEVICE void each_block(Range slots, Visit visit) const {
    const auto column = static_cast<int>(threadIdx.x);
    // An entry is read a visit before it is looked at, or its warp would wait for it.
    const auto read = [&](const Block& block) {
      const int slot = block.first_slot + column;
      return column < kColumns && slot < slots.end ? list_.words(list_.place_of(slot))
                                                   : rules::KeyList::Words{-1, -1};
    };
    const auto post = [&](const Block& block, rules::KeyList::Words words) {
      if (column >= kColumns) return;
      const int key = list_.key_in(list_.entry_of(words), block.first_slot + column, query.keys);
      block.slot(column) =
          rules::locate(operands_.pages, query, block.first_slot + column < slots.end ? key : -1);
    };
    const auto load = [&](const Block& block) {
      if (block.first_slot >= slots.end) return;
      const auto slot_of = [&](int key) { return block.slot(key); };
      fill_keys(block.keys(), operands_.k, kv_head, slot_of);
      if constexpr (kConfig.streams_values())
        fill_keys(block.values(), operands_.v, kv_head, slot_of);
    };

    Block block{slots.begin, 0};
    const auto second = read(block.after(1));
    post(block, read(block));
    post(block.after(1), second);
    __syncthreads();
    if constexpr (kShape.stages == 2) load(block);
    FOVEATE_NO_UNROLL
    for (; block.first_slot < slots.end; block = block.after(1)) {
      if constexpr (kShape.stages == 1) load(block);
      await_tiles();
      if constexpr (kShape.stages == 2) load(block.after(1));
      const auto later = read(block.after(2));
      visit(block);
      post(block.after(2), later);
      if constexpr (kShape.stages == 1) __syncthreads();
    }
    await_tiles();
  }

  FOVEATE_DEVICE rules::CacheSlot locate(int slot, Range slots) const {
    return rules::locate(operands_.pages, query,
                         slot < slots.end ? list_.key(slot, query.keys) : -1);
  }

  const i64 among_groups;  // of all the queries
  const PlacedQuery query;
  const int group;
  const int first_member;
  const int kv_head;

 private:
  FOVEATE_DEVICE Row row_at(int in_tile) const {
    return query.head_row(group, operands_.members(), first_member + in_tile);
  }

  const rules::SparseOperands& operands_;
  rules::KeyList list_;
};

FOVEATE_DEVICE i64 all_tiles(const Params& params) {
  return params.operands.all_queries() * params.operands.groups * tiles_a_group(params);
}

}  // namespace foveate::sparse

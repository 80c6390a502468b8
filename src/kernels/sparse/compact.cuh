// Comes before the Hopper kernel, with a CTA for each group of each query. It looks up the keys
// that the list names, closes the gaps between them, and writes the group's work items.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/sparse/queries.cuh"

namespace foveate::sparse {

using Team = kernels::CtaTeam<kSmallThreads>;

// Returns the number of keys, or -1 if one of their pages doesn't exist.
FOVEATE_DEVICE int list_addresses(const rules::SparseOperands& operands, const PlacedQuery& query,
                                  int group, u64* addresses) {
  constexpr int kEach = 8;
  const rules::KeyList list = operands.lists.at(query.batch, query.row, operands.list_of(group));
  const int slots = query.keys > 0 ? operands.lists.keep * list.block : 0;
  int count = 0;
  u32 missing = 0;
  FOVEATE_NO_UNROLL
  for (int start = 0; start < slots; start += kEach * Team::size()) {
    rules::CacheSlot found[kEach];
    int own = 0;
    FOVEATE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int slot = start + kEach * Team::rank() + i;
      found[i] =
          rules::locate(operands.pages, query, slot < slots ? list.key(slot, query.keys) : -1);
      own += found[i].row == rules::kNoKey ? 0 : 1;
      missing |= found[i].entry < 0 ? 1 : 0;
    }
    const schedule::Sums<int> sums = Team::sums(own);
    u64* next = addresses + count + sums.before;
    FOVEATE_UNROLL
    for (const auto [entry, row] : found) {
      if (row == rules::kNoKey) continue;
      *next++ = reinterpret_cast<u64>(operands.k.row_at(entry, row, operands.kv_head_of(group)));
    }
    count += sums.total;
  }
  return Team::either(missing) != 0 ? -1 : count;
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_compact(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const CompactLists& compact = params.compact;
  const int parts = params.parts.count;
  const int items = ceil_div(operands.members(), int{CompactLists::kTileRows}) * parts;
  share_among_ctas(operands.all_queries() * operands.groups, [&](i64 index) {
    const PlacedQuery query(params, index / operands.groups);
    const auto group = static_cast<int>(index % operands.groups);
    const int keys =
        list_addresses(operands, query, group, compact.addresses + index * compact.pitch);
    for (int i = Team::rank(); i < items; i += Team::size()) {
      const auto at = static_cast<int>(index * items + i);
      schedule::WorkItem item = query.as_item(group);
      item.sequence.k = {0, keys, keys};
      item.sequence.kv_batch = static_cast<int>(index);
      if (keys < 0) item.sequence.spoil();
      item.row = i / parts * CompactLists::kTileRows;
      item.columns = {0, item.sequence.k.length};
      item.blocks = greater(ceil_div(item.columns.end, int{CompactLists::kBlockKeys}), 1);
      item.become_part(i % parts, parts, at, CompactLists::kBlockKeys);
      compact.items[at] = item;
    }
  });
}

}  // namespace foveate::sparse

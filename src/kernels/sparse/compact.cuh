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
  const rules::View& k = operands.k;
  const char* head = k.row_at(0, 0, operands.kv_head_of(group));
  int count = 0;
  u32 missing = 0;
  FOVEATE_NO_UNROLL
  for (int start = 0; start < slots; start += kEach * Team::size()) {
    // A warp takes neighbouring slots, a lane each at a time.
    const int first = start + kEach * (Team::rank() - ptx::lane()) + ptx::lane();
    int keys[kEach];
    list.keys_of(keys, first, 32, slots, query.keys);
    int of_warp = 0;
    FOVEATE_UNROLL
    for (const int key : keys) of_warp += kernels::WarpTeam::count(key >= 0);
    const schedule::Sums<int> sums = Team::sums_of_warps(of_warp);
    int place = count + sums.before;
    FOVEATE_UNROLL
    for (const int key : keys) {
      const auto [entry, row] = rules::locate(operands.pages, query, key);
      const u32 named = ptx::ballot(key >= 0);
      const char* address = head + 2 * (entry * k.batch_stride + row * k.row_stride);
      missing |= entry < 0 ? 1 : 0;
      if (key >= 0) {
        addresses[place + ptx::count_bits(named & ptx::low_bits(ptx::lane()))] =
            reinterpret_cast<u64>(address);
      }
      place += ptx::count_bits(named);
    }
    count += sums.total;
  }
  return Team::either(missing) != 0 ? -1 : count;
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_compact(const __grid_constant__ Params params) {
  ptx::let_next_kernel_start();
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

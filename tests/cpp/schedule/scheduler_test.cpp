#include "schedule/scheduler.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "schedule/stream_k.hpp"
#include "schedule/teams.hpp"

namespace foveate::schedule {
namespace {

template <TileShape... kShapes>
std::function<WorkItem()> scheduler_among(const Schedule& schedule, Table* table, u32 block,
                                          u32 blocks) {
  std::function<WorkItem()> next;
  const auto consider = [&]<TileShape kShape>() {
    if (kShape.side != schedule.tiling.side || kShape.columns != schedule.tiling.columns) return;
    next = [scheduler = Scheduler<Alone, kShape>(schedule, table, {block, blocks}, {})]() mutable {
      return scheduler.next();
    };
  };
  (consider.template operator()<kShapes>(), ...);
  return next;
}

// For each shape that these tests use.
constexpr auto scheduler_of =
    scheduler_among<TileShape{Side::kKey, 4, 3}, TileShape{Side::kQuery, 4, 3, true, true},
                    TileShape{Side::kQuery, 4, 300, true, true},
                    TileShape{Side::kQuery, 64, 128, true, true}>;

// A batch with the storage that it points to.
struct Scene {
  std::vector<int> offsets[2];
  std::vector<int> lengths[2];
  rules::Batch batch;
  Tiling tiling{{}, Side::kQuery, 4, 3, 2, 1, 20};
  Splitting splitting;
  int split_results = 0;  // the partial results of the latest run
  std::mt19937 random;

  explicit Scene(unsigned seed) : random(seed) {}
  int below(int limit) { return static_cast<int>(random() % limit); }

  void draw_axis(rules::Axis& axis, int side, bool packed, bool padded, int unit) {
    axis.rows = packed ? below(3) : below(20 * unit);
    offsets[side] = {axis.rows};
    for (int i = 0; i < batch.sequences; ++i) {
      const int span = packed ? below(3) * below(12 * unit) : axis.rows;
      offsets[side].push_back(offsets[side].back() + span);
      lengths[side].push_back(below(span + 1));
    }
    if (packed) axis = {offsets[side].back() + below(7), {offsets[side].data(), 1}, {}};
    if (padded) axis.lengths = {lengths[side].data(), 1};
  }

  void draw() {
    const bool packed = below(2) == 0;
    batch.sequences = below(9);
    tiling.side = below(2) == 0 ? Side::kQuery : Side::kKey;
    // Only long sequences are cut unasked.
    const int unit = tiling.side == Side::kQuery && below(2) == 0 ? 100 : 1;
    tiling.columns = 3 * unit;
    draw_axis(batch.q, 0, packed, below(3) == 0, 1);
    draw_axis(batch.k, 1, packed, below(3) == 0, unit);
    const auto bound = [&] { return below(2) == 0 ? rules::Band::kUnbounded : below(9); };
    tiling.band = {bound(), bound(), below(4) == 0 ? below(9) : 0};
    tiling.sharing_heads = 1 + below(3);
    tiling.heads = tiling.sharing_heads * (1 + below(4));
    tiling.cached_columns = below(80);
    if (tiling.side == Side::kQuery) {
      tiling.pack = 1 + below(3);
      splitting = {below(4), 1 + below(40)};
    }
  }

  // Every item, as blocks that advance in a random order receive them.
  std::vector<WorkItem> run(Policy policy, int threads = 1) {
    std::vector<u64> dirty(Table::bytes(batch.all_sequences()) / 8 + 1, ~0ULL);
    SmallTable small{};
    const Schedule schedule{tiling, batch, policy, splitting,
                            reinterpret_cast<Table*>(dirty.data())};
    Table* table = schedule.table;
    if (policy == Policy::kStaticPersistent && !batch.packed() && below(2) == 0) {
      table = &small.table;
      on_team(batch.sequences + 1, [&](ThreadTeam& team) {
        fill_table<true>(small.table, tiling, batch, splitting, team);
      });
    } else {
      on_team(threads, [&](ThreadTeam& team) { schedule.prepare(team); });
    }
    split_results = schedule.listed() ? table->split_units * tiling.heads : 0;
    const u32 blocks = policy == Policy::kSingleTile ? 6000 : 1 + below(7);
    return items_of(blocks, random,
                    [&](u32 block) { return scheduler_of(schedule, table, block, blocks); });
  }

  void expect_each_row_once(const std::vector<WorkItem>& items) const {
    std::map<std::tuple<int, int, int>, int> writes;
    const int rows = tiling.side == Side::kQuery ? batch.q.rows : batch.k.rows;
    const int entries = batch.packed() ? 1 : batch.sequences;
    for (const WorkItem& item : items) {
      const rules::Extent extent = item.sequence.extent(tiling.side);
      ASSERT_TRUE(Range({0, entries}).holds(item.sequence.batch));
      ASSERT_TRUE(Range({0, tiling.heads}).holds(item.head));
      ASSERT_TRUE(Range({0, rows}).covers({extent.start, extent.start + extent.span}));
      if (item.split > 0) continue;
      for (int row = item.row; row < lesser(item.row + tiling.rows, extent.span * tiling.pack);
           ++row) {
        ASSERT_EQ((++writes[{item.sequence.batch, item.head, extent.start * tiling.pack + row}]),
                  1);
      }
    }
    ASSERT_EQ(writes.size(), static_cast<std::size_t>(entries) * tiling.heads * rows * tiling.pack);
  }

  // A table's split results are all used.
  void expect_each_partner_once(const std::vector<WorkItem>& items) const {
    ASSERT_EQ(std::ranges::count_if(items, [](const WorkItem& item) { return item.splits > 1; }),
              split_results);
    if (splitting.forced == 0) {
      ASSERT_LE(split_results, splitting.most_balanced_results());
    }
    expect_parts_side_by_side(items, split_results);
  }

  // Between them, they stream each of the tile's rows' partners once.
  void expect_parts_side_by_side(const std::vector<WorkItem>& items, int room) const {
    std::map<int, WorkItem> by_result;
    for (const WorkItem& item : items) {
      if (item.splits > 1) {
        ASSERT_TRUE(Range({0, room}).holds(item.split_result) &&
                    by_result.emplace(item.split_result, item).second);
      }
    }
    for (const WorkItem& item : items) {
      if (item.split > 0) continue;
      std::vector<WorkItem> parts{item};
      for (int split = 1; split < item.splits; ++split)
        parts.push_back(by_result.at(item.split_result + split));
      expect_parts_cover_tile(parts);
    }
  }

  void expect_parts_cover_tile(const std::vector<WorkItem>& parts) const {
    const WorkItem& tile = parts.front();
    for (int row = tile.row; row < tile.row + tiling.rows; ++row) {
      const Range partners = tile.visibility(tiling.band).partners(tiling.side, row / tiling.pack);
      int streamed = 0;
      int end = 0;
      for (const WorkItem& part : parts) {
        ASSERT_EQ(std::tuple(part.sequence.index, part.head, part.row),
                  std::tuple(tile.sequence.index, tile.head, tile.row));
        if (part.columns.empty()) continue;
        ASSERT_EQ(part.columns.begin % tiling.columns, 0);
        ASSERT_EQ(part.blocks, ceil_div(part.columns.size(), tiling.columns));
        ASSERT_TRUE(
            Range({end, tile.sequence.extent(opposite(tiling.side)).length}).covers(part.columns));
        streamed += part.columns.meet(partners).size();
        end = part.columns.end;
      }
      ASSERT_EQ(streamed, partners.size());
    }
  }

  void pack(const std::vector<int>& both, int rows) {
    offsets[0] = both;
    batch.sequences = static_cast<int>(both.size()) - 1;
    batch.q = batch.k = {rows, {offsets[0].data(), 1}, {}};
  }
};

TEST(Scheduler, EveryPolicyCoversEveryTileExactlyOnce) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    Scene scene(seed);
    scene.draw();
    for (const Policy policy :
         {Policy::kSingleTile, Policy::kStaticPersistent, Policy::kDynamicPersistent}) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", policy " << int(policy));
      const std::vector<WorkItem> items = scene.run(policy, seed % 8 == 0 ? 3 : 1);
      scene.expect_each_row_once(items);
      scene.expect_each_partner_once(items);
    }
  }
}

TEST(Scheduler, EqualSharesCoverEveryKeyOnceAndEvenly) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Scene scene(seed);
    scene.batch.sequences = 1 + scene.below(8);
    scene.batch.q.rows = 2;
    scene.draw_axis(scene.batch.k, 1, false, true, 5);
    scene.tiling.band.left = seed % 2 == 0 ? rules::Band::kUnbounded : scene.below(30);
    const StreamKSchedule stream_k{scene.tiling, scene.batch, 1 + scene.below(12)};
    std::vector<WorkItem> items;
    std::vector<int> loads(stream_k.ctas());
    on_team(3, [&](ThreadTeam& team) {
      for (int block = 0; block < stream_k.ctas(); ++block) {
        StreamK<> shares(stream_k, block, team);
        if (team.rank() != 2) continue;
        for (WorkItem item = shares.next(); item.blocks > 0; item = shares.next()) {
          items.push_back(item);
          loads[block] += item.blocks;
        }
      }
    });
    scene.expect_each_row_once(items);
    scene.expect_parts_side_by_side(items, stream_k.split_results());
    EXPECT_EQ(std::ranges::max(loads),
              ceil_div(std::accumulate(loads.begin(), loads.end(), 0), stream_k.ctas()));
  }
}

TEST(Scheduler, CausalTilesOfAGroupGoLongestFirst) {
  for (const Side side : {Side::kQuery, Side::kKey}) {
    Scene scene(0);
    scene.batch = {1, {40, {}, {}}, {40, {}, {}}};
    scene.tiling = {{.right = 0}, side, 4, 3, 3, 1, 1000};
    const std::vector<WorkItem> items = scene.run(Policy::kSingleTile);
    ASSERT_EQ(items.size(), 30U);
    for (int i = 1; i < 30; ++i) EXPECT_EQ(items[i].blocks < items[i - 1].blocks, i % 3 == 0);
  }
}

TEST(Scheduler, TheFirstCausalTileIsTheOneThatIsNotFull) {
  const rules::Batch batch{1, {1000, {}, {}}, {1000, {}, {}}};
  Tiling tiling = Tiling{{.right = 0}, {}, 0, 0, 1, 1, 0}.with(
      {.side = Side::kQuery, .rows = 192, .columns = 128, .grain = 64});
  std::vector<std::pair<int, int>> tiles;
  for (int tile = 0; tile < tiling.tiles(batch.whole(0)); ++tile) {
    const WorkItem item = tiling.item(batch.whole(0), 0, tile);
    tiles.emplace_back(item.row, item.blocks);
  }
  EXPECT_EQ(tiles, (decltype(tiles){{-128, 1}, {64, 2}, {256, 4}, {448, 5}, {640, 7}, {832, 8}}));
  tiling.band = {};
  EXPECT_EQ(tiling.item(batch.whole(0), 0, 0).row, 0);
}

// What a Overlap needs: a block that hasn't started holds no item.
TEST(Scheduler, InOrderOneBlockOfManyCanTakeEveryItem) {
  Table table{};
  const Schedule schedule{.tiling = {{.right = 0}, Side::kKey, 4, 3, 5, 1, 2 * 12},
                          .batch = {2, {12, {}, {}}, {12, {}, {}}},
                          .policy = Policy::kDynamicPersistent,
                          .splitting = {},
                          .table = &table,
                          .in_order = true};
  const auto next = scheduler_of(schedule, &table, 5, 7);
  std::vector<int> started(10);
  for (WorkItem item = next(); item.blocks > 0; item = next()) {
    const int unit = item.sequence.batch * 5 + item.head;
    EXPECT_TRUE(unit < 2 || started[unit - 2] == 3) << "unit " << unit;
    ++started[unit];
  }
  EXPECT_EQ(started, std::vector<int>(10, 3));
}

TEST(Scheduler, LongSequencesGoFirst) {
  Scene scene(0);
  scene.pack({0, 2, 42, 52}, 52);
  const std::vector<WorkItem> items = scene.run(Policy::kSingleTile);
  EXPECT_EQ(items.front().sequence.k.length, 40);
  EXPECT_EQ(items.back().sequence.k.length, 2);
}

TEST(Scheduler, BalancingFillsOneWaveWhenItCan) {
  Scene scene(0);
  scene.batch = {1, {1, {}, {}}, {131072, {}, {}}};
  scene.tiling = {{}, Side::kQuery, 64, 128, 8, 1, 32768, 4};
  scene.splitting = {0, 132};
  const std::vector<WorkItem> items = scene.run(Policy::kStaticPersistent);
  ASSERT_EQ(items.size(), 128U);
  for (const WorkItem& item : items) EXPECT_EQ(item.blocks, 64);
}

TEST(Scheduler, BalancingCutsOnlyTheLongSequenceOfARaggedBatch) {
  Scene scene(0);
  std::vector<int> lengths(64, 1000);
  lengths[9] = 65536;
  scene.batch = {64, {1, {}, {}}, {65536, {}, {lengths.data(), 1}}};
  scene.tiling = {{}, Side::kQuery, 64, 128, 8, 1, 32768, 4};
  scene.splitting = {0, 132};
  for (const WorkItem& item : scene.run(Policy::kDynamicPersistent)) {
    EXPECT_EQ(item.splits > 1, item.sequence.index == 9);
    EXPECT_LE(item.blocks, (512 + 63 * 8) * 8 / 132 / 2);
  }
}

TEST(Scheduler, AWarpFindsEveryEntryOfALongTable) {
  constexpr int kEntries = 300;
  std::vector<u64> memory(Table::bytes(kEntries) / 8 + 1);
  Table& table = *reinterpret_cast<Table*>(memory.data());
  table.entry_count = kEntries;
  for (int i = 0; i < kEntries; ++i) table.entries()[i].first_unit = i / 2 * 3;  // half are empty
  on_team(3, [&](ThreadTeam& team) {
    for (int unit = 0; unit < kEntries / 2 * 3; unit += 7) {
      EXPECT_EQ(table.find(unit, unit % 5 == 0 ? 0 : unit / 3, team), unit / 3 * 2 + 1);
    }
  });
}

TEST(Scheduler, OffsetsOutOfOrderSpoilEveryRowAndReadNone) {
  for (const auto& offsets : std::vector<std::vector<int>>{{0, 9, 5, 12}, {-1, 12}, {0, 5, 13}}) {
    Scene scene(0);
    scene.pack(offsets, 12);
    const std::vector<WorkItem> items = scene.run(Policy::kDynamicPersistent);
    scene.expect_each_row_once(items);
    for (const WorkItem& item : items) EXPECT_TRUE(item.sequence.faulty && item.columns.empty());
  }
}

TEST(Scheduler, ABadLengthSpoilsOnlyItsSequence) {
  for (const int length : {-1, 8}) {
    Scene scene(0);
    scene.pack({0, 5, 12}, 12);
    const std::vector<int> lengths{5, length};
    scene.batch.k.lengths = {lengths.data(), 1};
    const std::vector<WorkItem> items = scene.run(Policy::kStaticPersistent);
    scene.expect_each_row_once(items);
    for (const WorkItem& item : items) {
      EXPECT_EQ(item.sequence.faulty != 0, item.sequence.q.start == 5);
      EXPECT_EQ(item.columns.empty(), item.sequence.q.start == 5);
    }
  }
}

}  // namespace
}  // namespace foveate::schedule

#include "schedule/scheduler.hpp"

#include <gtest/gtest.h>

#include <barrier>
#include <map>
#include <random>
#include <thread>
#include <tuple>
#include <vector>

namespace foveate::schedule {
namespace {

struct ThreadTeam {
  int index;
  int threads;
  std::barrier<>* meeting;

  int rank() const { return index; }
  int size() const { return threads; }
  void sync() const { meeting->arrive_and_wait(); }
};

// A batch with the storage that it points to.
struct Scene {
  std::vector<int> offsets[2];
  std::vector<int> lengths[2];
  rules::Batch batch;
  Tiling tiling{{}, Side::kQuery, 4, 3, 2, 1, 20};
  std::mt19937 random;

  explicit Scene(unsigned seed) : random(seed) {}
  int below(int limit) { return static_cast<int>(random() % limit); }

  void draw_axis(rules::Axis& axis, int side, bool packed, bool padded) {
    axis.rows = packed ? below(3) : below(20);
    offsets[side] = {axis.rows};
    for (int i = 0; i < batch.sequences; ++i) {
      const int span = packed ? below(3) * below(12) : axis.rows;
      offsets[side].push_back(offsets[side].back() + span);
      lengths[side].push_back(below(span + 1));
    }
    if (packed) axis = {offsets[side].back() + below(7), {offsets[side].data(), 1}, {}};
    if (padded) axis.lengths = {lengths[side].data(), 1};
  }

  void draw() {
    const bool packed = below(2) == 0;
    batch.sequences = below(9);
    draw_axis(batch.q, 0, packed, below(3) == 0);
    draw_axis(batch.k, 1, packed, below(3) == 0);
    const auto bound = [&] { return below(2) == 0 ? rules::Band::kUnbounded : below(9); };
    tiling.band = {bound(), bound(), below(2) * below(9)};
    tiling.side = below(2) == 0 ? Side::kQuery : Side::kKey;
    tiling.sharing_heads = 1 + below(3);
    tiling.heads = tiling.sharing_heads * (1 + below(4));
    tiling.cached_columns = below(80);
  }

  // Every item, as blocks that advance in a random order receive them.
  std::vector<WorkItem> run(Policy policy, int threads = 1) {
    std::vector<u64> dirty(Table::bytes(batch.slots()) / 8 + 1, ~0ULL);
    const Schedule schedule{tiling, batch, policy, reinterpret_cast<Table*>(dirty.data())};
    std::barrier meeting(threads);
    {
      std::vector<std::jthread> team;
      team.reserve(threads);
      for (int i = 0; i < threads; ++i) {
        team.emplace_back([&, i] {
          ThreadTeam member{i, threads, &meeting};
          fill_table(*schedule.table, tiling, batch, member);
        });
      }
    }
    const u32 blocks = policy == Policy::kSingleTile ? 1000 : 1 + below(7);
    std::vector<Scheduler> schedulers;
    std::vector<u32> running;
    std::vector<WorkItem> items;
    const auto keep = [&](const WorkItem& item) {
      if (item.blocks > 0) items.push_back(item);
      return item.blocks > 0;
    };
    for (u32 block = 0; block < blocks; ++block) {
      if (keep(schedulers.emplace_back(schedule, block, blocks).first())) running.push_back(block);
    }
    while (!running.empty()) {
      const auto pick = running.begin() + below(static_cast<int>(running.size()));
      if (!keep(schedulers[*pick].next())) running.erase(pick);
    }
    return items;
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
      for (int row = item.row; row < lesser(item.row + tiling.rows, extent.span); ++row) {
        ASSERT_EQ((++writes[{item.sequence.batch, item.head, extent.start + row}]), 1);
      }
    }
    ASSERT_EQ(writes.size(), static_cast<std::size_t>(entries) * tiling.heads * rows);
  }

  void expect_all_partners_streamed(const WorkItem& item) const {
    ASSERT_EQ(item.columns.begin % tiling.columns, 0);
    ASSERT_GE(item.blocks * tiling.columns, item.columns.size());
    ASSERT_LE(item.columns.end, item.sequence.extent(opposite(tiling.side)).length);
    for (int row = item.row; row < item.row + tiling.rows; ++row) {
      const Range partners = item.visibility(tiling.band).partners(tiling.side, row);
      ASSERT_TRUE(partners.empty() || item.columns.covers(partners));
    }
  }

  void pack(const std::vector<int>& both, int rows) {
    offsets[0] = both;
    batch.sequences = static_cast<int>(both.size()) - 1;
    batch.q = batch.k = {rows, {offsets[0].data(), 1}, {}};
  }
};

TEST(Scheduler, EveryPolicyCoversEveryRowExactlyOnce) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    Scene scene(seed);
    scene.draw();
    for (const Policy policy :
         {Policy::kSingleTile, Policy::kStaticPersistent, Policy::kDynamicPersistent}) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", policy " << int(policy));
      const std::vector<WorkItem> items = scene.run(policy, seed % 8 == 0 ? 3 : 1);
      scene.expect_each_row_once(items);
      for (const WorkItem& item : items) scene.expect_all_partners_streamed(item);
    }
  }
}

TEST(Scheduler, CausalTilesOfAGroupGoLongestFirst) {
  for (const Side side : {Side::kQuery, Side::kKey}) {
    Scene scene(0);
    scene.batch = {1, {40, {}, {}}, {40, {}, {}}};
    scene.tiling = {{.right = 0}, side, 4, 4, 3, 1, 1000};
    const std::vector<WorkItem> items = scene.run(Policy::kSingleTile);
    ASSERT_EQ(items.size(), 30U);
    for (int i = 0; i < 30; ++i) EXPECT_EQ(items[i].blocks, 10 - i / 3);
  }
}

TEST(Scheduler, LongSequencesGoFirst) {
  Scene scene(0);
  scene.pack({0, 2, 42, 52}, 52);
  const std::vector<WorkItem> items = scene.run(Policy::kSingleTile);
  EXPECT_EQ(items.front().sequence.k.length, 40);
  EXPECT_EQ(items.back().sequence.k.length, 2);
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

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "schedule/step_maker.hpp"
#include "schedule/stream_k.hpp"
#include "schedule/teams.hpp"

namespace foveate::schedule {
namespace {

constexpr TileShape kStepTile{Side::kQuery, 128, 128, true, true};
constexpr int kStepPage = 16;

// Requests over a paged cache, and what the kernels would make of their schedule.
class Requests {
 public:
  explicit Requests(unsigned seed) : random(seed) {}
  int below(int limit) { return static_cast<int>(random() % limit); }

  // Its first `shared` keys, rounded down to pages, are those of request `with`.
  void add(int queries, int keys, int with = 0, int shared = 0) {
    offsets.push_back(offsets.back() + queries);
    lengths_.push_back(keys);
    for (int column = 0; column < kColumns; ++column) {
      const int own = static_cast<int>(table_.size());
      table_.push_back(column < shared / kStepPage ? table_[with * kColumns + column] : own);
    }
  }

  void draw() {
    const int longest = 1 + below(kColumns * kStepPage - 700);
    offsets = {below(2) * below(20)};
    for (int count = 1 + below(24), i = 0; i < count; ++i) {
      const int queries = below(6) == 0 ? below(700) : below(5);
      const int keys = below(20) == 0 ? -below(3) : queries + below(longest);
      add(queries, keys, i > 0 ? below(i) : 0, i > 0 && below(2) == 0 ? below(longest) : 0);
    }
    padding = below(2) * below(40);
    heads = 1 + below(3);
    pack = 1 + below(4);
    ctas = 1 + below(below(2) == 0 ? 8 : 132);
    if (below(4) == 0) band = {below(900), below(2) * 30, 0};
  }

  rules::Batch batch() const {
    const int count = static_cast<int>(lengths_.size());
    return {count,
            {offsets.back() + padding, {offsets.data(), 1}, {}},
            {kColumns * kStepPage, {}, {lengths_.data(), 1}},
            {.given = true, .entries = count, .rows = {}, .leftpad = {}, .fresh = {}}};
  }
  rules::Pages pages() const {
    return {table_.data(), kColumns, 1, kStepPage, static_cast<int>(table_.size())};
  }
  Tiling tiling(int rows, int columns) const {
    return {band, Side::kQuery, rows, columns, heads, 1, 20000, pack};
  }

  void make(int shares, int forced_splits, Policy policy, int threads) {
    policy_ = policy;
    recipe_ = {.tiles = tiling(kStepTile.rows, kStepTile.columns),
               .decodes = tiling(Step::kMostShortRows, 64),
               .ctas = ctas,
               .forced_splits = forced_splits,
               .most_results = 3 * ctas,
               .finds_prefixes = shares > 0 && band.left == rules::Band::kUnbounded ? 1 : 0,
               .has_cta_for_each = policy == Policy::kSingleTile ? 1 : 0,
               .spare_ctas = ctas * 3 / 10,
               .decode_pace = 0.7F};
    const rules::Batch all = batch();
    const std::size_t count = all.all_sequences();
    step = {.signature = 7,
            .header = dirty<StepHeader>(1),
            .requests = dirty<Request>(count),
            .first_requests = dirty<int>(shares),
            .tokens = dirty<Token>(count * Step::kMostShortRows),
            .first_items = dirty<WorkItem>(ctas),
            .table = reinterpret_cast<Table*>(dirty<char>(Table::bytes(count))),
            .multiprocessors = static_cast<u32>(ctas),
            .shares = shares};
    step.table->tickets_drawn = 0;
    on_team(threads, [&](ThreadTeam& team) { StepMaker(recipe_, step, all).make(pages(), team); });
  }

  std::vector<WorkItem> tiles() {
    const Schedule schedule{recipe_.tiles, batch(), policy_, {}, step.table};
    const u32 grid = policy_ == Policy::kSingleTile ? 4000 : ctas;
    return items_of(grid, random, [&](u32 cta) {
      return [scheduler = Scheduler<Alone, kStepTile>(schedule, step.table, step.turns_of(cta),
                                                      {})]() mutable { return scheduler.next(); };
    });
  }

  std::vector<WorkItem> decodes() {
    return items_of(step.shares * heads, random, [&](u32 cta) {
      return [share = StepShare(step, recipe_.decodes, batch().all_sequences(), cta)]() mutable {
        return share.next();
      };
    });
  }

  void expect_each_key_once() {
    const std::vector<WorkItem> of_tiles = tiles();
    const int results = step.table->split_results(heads);
    ASSERT_EQ(std::ranges::count_if(of_tiles, &WorkItem::is_part), results);
    ASSERT_TRUE(recipe_.forced_splits > 0 || results <= recipe_.most_results);
    take(of_tiles, kStepTile.rows, kStepTile.columns, results);
    take(decodes(), recipe_.decodes.rows, recipe_.decodes.columns,
         (step.shares + batch().all_sequences()) * heads);
    expect_rows_complete();
  }

  // Notes what the items' rows meet, and checks that a tile's parts lie side by side in `room`.
  void take(const std::vector<WorkItem>& items, int rows, int columns, int room) {
    std::map<int, WorkItem> parts;
    for (const WorkItem& item : items) {
      const rules::Sequence& sequence = item.sequence;
      ASSERT_EQ(item.blocks, greater(ceil_div(item.columns.size(), columns), 1));
      if (item.is_part() || shared_keys(sequence) > 0) {
        ASSERT_TRUE(Range({0, room}).holds(item.split_result));
        ASSERT_TRUE(parts.emplace(item.split_result, item).second);
      }
      for (int row = item.row; row < lesser(item.row + rows, sequence.q.span * pack); ++row)
        take_row(item, row);
    }
    const auto tile_of = [](const WorkItem& item) {
      return std::tuple(item.sequence.batch, item.sequence.q.start, item.head, item.row,
                        item.split_result - item.split, item.splits);
    };
    for (const auto& [result, part] : parts) {
      for (int split = 0; split < part.splits; ++split)
        ASSERT_EQ(tile_of(parts.at(result - part.split + split)), tile_of(part));
    }
  }

  void expect_rows_complete() {
    const rules::Batch all = batch();
    ASSERT_EQ(rows_.size(), static_cast<std::size_t>(all.q.rows) * heads * pack);
    for (auto& [place, met] : rows_) {
      const rules::Sequence sequence = owner_of(place.first);
      const int token = place.first - sequence.q.start;
      const Range visible = rules::Visibility{band, sequence.q.length, sequence.k.length}.partners(
          Side::kQuery, token);
      ASSERT_EQ(met.writers, 1) << "row " << place.first;
      std::ranges::sort(met.keys, {}, &Range::begin);
      int next = visible.begin;
      for (const Range keys : met.keys) ASSERT_EQ(std::exchange(next, keys.end), keys.begin);
      ASSERT_EQ(next - visible.begin, visible.size()) << "row " << place.first;
    }
  }

  std::vector<int> shared() const {
    std::vector<int> keys(lengths_.size());
    for (std::size_t i = 0; i < keys.size(); ++i) keys[i] = step.requests[i].shared;
    return keys;
  }

  std::mt19937 random;
  std::vector<int> offsets{0};
  int padding = 0;
  int heads = 1;
  int pack = 1;
  int ctas = 8;
  rules::Band band{.right = 0};
  Step step;

 private:
  static constexpr int kColumns = 256;

  struct Met {
    std::vector<Range> keys;
    int writers = 0;
  };

  template <class T>
  T* dirty(std::size_t count) {
    std::vector<char>& bytes = memory_.emplace_back(count * sizeof(T));
    for (char& byte : bytes) byte = static_cast<char>(random());
    return reinterpret_cast<T*>(bytes.data());
  }

  int shared_keys(const rules::Sequence& sequence) const {
    return step.given() && sequence.q.length > 0 ? step.requests[sequence.index].shared : 0;
  }

  rules::Sequence owner_of(int row) const {
    const rules::Batch all = batch();
    if (!std::ranges::is_sorted(offsets)) return all.spoiled();
    const auto after = static_cast<int>(std::ranges::upper_bound(offsets, row) - offsets.begin());
    return all.at(after == 0 ? all.sequences + 1 : after - 1);
  }

  void take_row(const WorkItem& item, int row) {
    const rules::Sequence& sequence = item.sequence;
    int token = sequence.q.start + row / pack;
    if (sequence.is_listed()) {
      token = step.tokens[token].row;
      expect_member(item, row, owner_of(token), token);
    }
    Met& met = rows_[{token, item.head * pack + row % pack}];
    met.writers += item.split == 0 && !sequence.is_listed() ? 1 : 0;
    const Range keys = item.visibility(band).partners(Side::kQuery, row / pack).meet(item.columns);
    if (!keys.empty()) met.keys.push_back(keys);
  }

  // The last launch finds a group's results from its member's request.
  void expect_member(const WorkItem& item, int row, const rules::Sequence& member,
                     int token) const {
    const Request& request = step.requests[member.index];
    const Request& leader = step.requests[request.leader];
    ASSERT_EQ(request.token + token - member.q.start, row / pack);
    const int tile =
        item.head * ceil_div(leader.tokens * pack, kStepTile.rows) + row / kStepTile.rows;
    ASSERT_EQ(item.split_result,
              leader.first_split_unit * heads + tile * leader.splits + item.split);
    ASSERT_TRUE(has_pages(member, item.columns, item.sequence.kv_batch, pages(), 0, 1));
  }

  std::vector<int> lengths_;
  std::vector<int> table_;
  StepRecipe recipe_{};
  Policy policy_{};
  std::vector<std::vector<char>> memory_;
  std::map<std::pair<int, int>, Met> rows_;  // by q's row and head
};

TEST(Step, CoversEveryVisibleKeyOnce) {
  int groups = 0;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Requests requests(seed);
    requests.draw();
    const bool decodes = seed % 3 != 0;
    const auto policy = static_cast<Policy>(decodes ? 1 + requests.below(2) : requests.below(3));
    requests.make(decodes ? greater(2 * requests.ctas / requests.heads, 1) : 0,
                  seed % 9 == 0 ? 1 + requests.below(4) : 0, policy,
                  seed % 10 == 0 ? 2 + requests.below(4) : 1);
    requests.expect_each_key_once();
    groups += std::ranges::max(requests.shared()) > 0 ? 1 : 0;
  }
  EXPECT_GE(groups, 25);
}

TEST(Step, CoversEveryVisibleKeyOnceWithACutTail) {
  int tails = 0;
  for (unsigned seed = 0; seed < 45 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Requests requests(seed);
    requests.ctas = 4 + requests.below(20);
    requests.heads = 1 + requests.below(3);
    requests.pack = 8;
    if (seed % 4 == 0) requests.band.left = 700 + requests.below(2000);
    const int tokens =
        (2 + requests.below(2)) * requests.ctas * 16 / requests.heads + requests.below(50);
    requests.add(tokens, tokens + 600 + requests.below(2000));
    const auto policy = static_cast<Policy>(seed % 3);
    const int decodes = policy == Policy::kSingleTile ? 0 : requests.below(4);
    for (int i = 0; i < decodes; ++i) requests.add(1, requests.below(3000));
    requests.make(decodes > 0 ? 2 * requests.ctas / requests.heads : 0, 0, policy,
                  1 + requests.below(3));
    requests.expect_each_key_once();
    tails += requests.step.table->tail_items > 0 ? 1 : 0;
  }
  EXPECT_GE(tails, 15);
}

TEST(Step, FindsTheGroupsThatSaveTheMost) {
  for (const int threads : {1, 3, 20}) {
    Requests requests(0);
    requests.add(1, 2000);
    requests.add(1, 1500, 0, 1024);
    requests.add(2, 1500, 0, 1280);
    requests.add(1, 900, 0, 256);     // would shorten the others' share by more than it adds
    requests.add(1, 900, 0, 240);     // too few keys
    requests.add(40, 1500, 0, 1024);  // not short
    requests.add(1, 700);
    requests.add(4, 600, 6, 608);  // its last keys aren't seen by all of its queries
    requests.add(1, 3000);
    requests.make(4, 0, Policy::kStaticPersistent, threads);
    EXPECT_EQ(requests.shared(), (std::vector{1024, 1024, 1024, 0, 0, 0, 596, 596, 0}));
    requests.expect_each_key_once();
  }
}

TEST(Step, LeavesOutTheGroupsThatHaveNoRoomForResults) {
  Requests requests(0);
  requests.ctas = 1;
  requests.heads = 2;
  for (int first = 0; first < 4; first += 2) {
    requests.add(1, 600);
    requests.add(1, 600, first, 512);
  }
  requests.make(1, 0, Policy::kStaticPersistent, 2);
  EXPECT_EQ(requests.shared(), (std::vector{512, 512, 0, 0}));
  requests.expect_each_key_once();
}

// The sizes are those of test_only_a_last_wave_is_cut in test_steps.py.
TEST(Step, CutsTheOneTileOfALastWave) {
  for (const int ctas : {3, 114, 132}) {
    for (const int right : {0, rules::Band::kUnbounded}) {
      Requests requests(0);
      requests.ctas = ctas;
      requests.pack = 32;
      requests.band.right = right;
      const int tokens = (2 * ctas + 1) * 4;
      requests.add(tokens, tokens + 1500);
      requests.make(0, 0, Policy::kDynamicPersistent, 1);
      EXPECT_EQ(requests.step.table->split_units, 0) << ctas << " " << right;
      EXPECT_EQ(requests.step.table->tail_items, 1) << ctas << " " << right;
      requests.expect_each_key_once();
    }
  }
}

TEST(Step, GivesNoItemIfTheOffsetsFall) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    Requests requests(seed);
    requests.draw();
    requests.offsets.front() = requests.offsets.back() + 1;
    requests.make(static_cast<int>(seed % 2) * 3, 0, Policy::kDynamicPersistent, 2);
    EXPECT_FALSE(requests.step.fits());
    EXPECT_TRUE(requests.tiles().empty());
    EXPECT_TRUE(requests.decodes().empty());
  }
}

TEST(PackedStreamK, CoversEveryVisibleKeyOnceWhateverTheLengthsAndOffsets) {
  for (unsigned seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Requests requests(seed);
    requests.draw();
    if (seed % 5 == 0) requests.offsets.front() = requests.offsets.back() + 1;
    const StreamKSchedule stream_k{requests.tiling(8, 64), requests.batch(),
                                   1 + requests.below(20)};
    std::vector<WorkItem> items;
    on_team(seed % 4 == 0 ? 3 : 1, [&](ThreadTeam& team) {
      for (int cta = 0; cta < stream_k.ctas(); ++cta) {
        StreamK<true> share(stream_k, cta, team);
        if (team.rank() != team.size() - 1) continue;
        for (WorkItem item = share.next(); item.blocks > 0; item = share.next())
          items.push_back(item);
      }
    });
    for (const WorkItem& item : items) ASSERT_TRUE(seed % 5 != 0 || item.sequence.faulty != 0);
    requests.take(items, 8, 64, stream_k.split_results());
    requests.expect_rows_complete();
  }
}

}  // namespace
}  // namespace foveate::schedule

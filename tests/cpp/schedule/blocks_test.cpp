#include "schedule/blocks.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <exception>
#include <random>
#include <vector>

namespace foveate::schedule {
namespace {

// Runs a warp on one thread. Each lane runs from the start to the first ballot that has no result
// yet, and once all have voted there, they start again.
struct ReplayedWarp {
  static inline int lane = 0;
  static inline std::size_t turn = 0;
  static inline std::vector<u32> votes;

  static int rank() { return lane; }
  static int count_bits(u32 bits) { return std::popcount(bits); }
  static int lowest_bit(u32 bits) { return std::countr_zero(bits); }

  static u32 ballot(bool condition) {
    if (turn < votes.size()) return votes[turn++];
    throw Vote(condition);
  }

  struct Vote : std::exception {
    explicit Vote(bool given) : condition(given) {}
    bool condition;
  };

  template <class Body>
  static auto run(Body body) {
    for (votes.clear();;) {
      u32 bits = 0;
      for (lane = 0; lane < 32; ++lane) {
        try {
          turn = 0;
          return body();
        } catch (const Vote& vote) {
          bits |= u32{vote.condition} << lane;
        }
      }
      votes.push_back(bits);
    }
  }
};

constexpr int kColumns = 64;
constexpr int kRows = 128;
constexpr int kLength = 80 * kColumns - 7;  // more blocks than two ballots hold
using Visit = std::pair<int, bool>;         // a block's column, and whether it is masked

class Blocks : public testing::Test {
 protected:
  int below(int end) { return static_cast<int>(random_() % end); }

  WorkItem any_item() {
    const rules::Extent all{0, kLength, kLength};
    const int first = below(2) * below(40) * kColumns;
    return {.sequence = {0, all, all, 0, 0, 0},
            .head = 0,
            .row = below(40) * kRows,
            .columns = {first, kLength - below(2) * below(kLength - first)},
            .blocks = 1,
            .split = 0,
            .splits = 1,
            .split_result = 0};
  }

  // `expected(column)` is the block's Cover.
  template <Side kSide, class Source, class Expected>
  static void check(const WorkItem& item, const Source& source, Expected expected) {
    using Iterator = BlockIterator<TileShape{kSide, kRows, kColumns}, ReplayedWarp>;
    std::vector<Visit> wanted;
    for (int column = item.columns.begin; column < item.columns.end; column += kColumns) {
      const rules::Cover cover = expected(column);
      if (cover == rules::Cover::kEmpty) continue;
      wanted.insert(wanted.begin(), {column, cover == rules::Cover::kPartial});
    }
    const auto visits = [&](auto goes_on, auto get) {
      return ReplayedWarp::run([&] {
        std::vector<Visit> found;
        for (Iterator blocks(item); goes_on(blocks, found.size());) {
          const Block block = get(blocks);
          found.emplace_back(block.column, block.masked != 0);
        }
        return found;
      });
    };
    EXPECT_EQ(visits([&](Iterator& blocks, std::size_t) { return blocks.more(item, source); },
                     [&](Iterator& blocks) { return blocks.take(item, source); }),
              wanted);
    EXPECT_EQ(visits([&](Iterator&, std::size_t count) { return count < wanted.size(); },
                     [&](Iterator& blocks) { return blocks.next(item, source); }),
              wanted);
    if constexpr (Source::kSkips) {
      const auto [count, end] = ReplayedWarp::run([&] {
        const LiveBlocks live = Iterator::count(item, source);
        return std::pair(live.count, live.end);
      });
      EXPECT_EQ(count, wanted.size());
      EXPECT_EQ(end, wanted.empty() ? item.columns.begin
                                    : std::min(wanted.front().first + kColumns, item.columns.end));
    }
  }

  // Each head has a flag for every 64 x 64 scores.
  template <Side kSide>
  void check_mask() {
    constexpr int kAcross = 80;
    const int members = 1 + below(3);
    const int one_in = 1 + below(60);
    std::vector<unsigned char> flags(std::size_t{3} * kAcross * kAcross);
    for (unsigned char& x : flags) x = below(one_in) == 0 ? 1 + 2 * (below(4) / 3) : 2;
    const WorkItem item = any_item();
    const rules::BroadcastView view{flags.data(), 0, i64{kAcross} * kAcross, kAcross, 1};
    check<kSide>(item, MaskSource{view, 0, members}, [&](int column) {
      unsigned seen = 0;
      for (int head = 0; head < members; ++head) {
        for (const int row : {item.row / 64, item.row / 64 + 1}) {
          seen |= kSide == Side::kQuery ? *view.at<unsigned char>(0, head, row, column / 64)
                                        : *view.at<unsigned char>(0, head, column / 64, row);
        }
      }
      return seen == 2 ? rules::Cover::kEmpty
                       : (seen == 1 ? rules::Cover::kFull : rules::Cover::kPartial);
    });
  }

 private:
  std::mt19937 random_{3};
};

TEST_F(Blocks, TheBandGivesEveryBlockLastFirst) {
  for (int round = 0; round < 50; ++round) {
    const WorkItem item = any_item();
    check<Side::kQuery>(item, BandSource{}, [](int) { return rules::Cover::kFull; });

    BandBlocks<kColumns> blocks{item.columns.begin, ceil_div(item.columns.size(), kColumns)};
    std::vector<int> orders[4];
    blocks.each([&](int column) { orders[0].push_back(column); });
    blocks.each_of_some([&](int column) { orders[1].push_back(column); });
    blocks.each_rising(item.columns, [&](int column, int following) {
      EXPECT_EQ(following, column + kColumns);
      orders[2].insert(orders[2].begin(), column);
    });
    while (blocks.left > 0) orders[3].push_back(blocks.next());
    for (const std::vector<int>& order : orders) EXPECT_EQ(order, orders[2]);
  }
}

TEST_F(Blocks, AMaskLeavesOutWhatNoMemberSees) {
  for (int round = 0; round < 30; ++round) {
    check_mask<Side::kQuery>();
    check_mask<Side::kKey>();
  }
}

TEST_F(Blocks, KeyIntervalsLeaveOutWhatNoRowKeeps) {
  for (int round = 0; round < 30; ++round) {
    std::vector<rules::PackedKeyBlock> blocks(40);
    for (rules::PackedKeyBlock& block : blocks) {
      const int begin = below(kLength);
      const int end = begin + below(2000);
      block.reach = {{begin, end}, {begin + below(300), end - below(300)}};
    }
    const rules::KeyIntervals intervals{blocks.data(), 40, 1, 1};
    const WorkItem item = any_item();
    check<Side::kQuery>(item, KeyIntervalSource{intervals}, [&](int column) {
      const auto [any, all] = blocks[column / rules::PackedKeyBlock::kSize].reach;
      int some = 0;
      int every = 0;
      const int rows = std::min(kRows, kLength - item.row);
      for (int row = item.row; row < item.row + rows; ++row) {
        some += any.holds(row) ? 1 : 0;
        every += all.holds(row) ? 1 : 0;
      }
      return some == 0 ? rules::Cover::kEmpty
                       : (every == rows ? rules::Cover::kFull : rules::Cover::kPartial);
    });
  }
}

}  // namespace
}  // namespace foveate::schedule

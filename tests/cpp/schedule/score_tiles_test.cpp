#include "schedule/score_tiles.hpp"

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <random>
#include <vector>

namespace foveate::schedule {
namespace {

// Sequence, head, query and key.
using Cell = std::array<int, 4>;

struct Square {
  std::vector<WorkItem> terms;
  bool faulty = false;
};

// A batch and a result, with the storage that they point to.
struct Board {
  static constexpr int kLongest = 13;

  std::array<std::vector<int>, 2> offsets;
  std::array<std::vector<int>, 2> lengths;
  rules::Batch batch;
  Tiling tiling{{}, Side::kQuery, 4, 3, 1, 1, 20};
  ResultShape result{};
  Table table{};
  u32 blocks = 1;

  explicit Board(unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    const bool packed = below(2) == 0;
    batch.sequences = 1 + below(3);
    for (const int side : {0, 1}) {
      rules::Axis& axis = side == 0 ? batch.q : batch.k;
      offsets[side] = {below(3)};
      for (int i = 0; i < batch.sequences; ++i) {
        const int span = packed ? below(kLongest + 1) : kLongest;
        offsets[side].push_back(offsets[side].back() + span);
        lengths[side].push_back(below(2) == 0 ? span : below(span + 1));
      }
      axis = {packed ? offsets[side].back() : kLongest, {}, {lengths[side].data(), 1}};
      if (packed) axis.offsets = {offsets[side].data(), 1};
    }
    const auto bound = [&] { return below(2) == 0 ? rules::Band::kUnbounded : below(9); };
    tiling.band = {bound(), bound(), below(4) == 0 ? below(9) : 0};
    const int kv_heads = 1 + below(2);
    tiling.heads = kv_heads * (1 + below(3));
    const auto or_summed = [&](int size) { return below(3) == 0 ? 1 : size; };
    result = {or_summed(batch.sequences), or_summed(below(2) == 0 ? kv_heads : tiling.heads),
              or_summed(kLongest), or_summed(kLongest)};
    blocks = 1 + below(5);
    if (batch.sequences > 2 && below(3) == 0) result.batch = 2 + below(batch.sequences - 2);
  }

  // The first cell of the square to which a score adds.
  Cell corner(Cell score) const {
    const auto [sequence, head, query, key] = score;
    const int members = tiling.heads / result.heads;
    return {sequence / ceil_div(batch.sequences, result.batch), head - head % members,
            result.queries == 1 ? 0 : query - query % tiling.rows,
            result.keys == 1 ? 0 : key - key % tiling.columns};
  }

  std::map<Cell, Square> run() {
    const Schedule schedule{tiling, batch, Policy::kStaticPersistent, {}, &table};
    std::map<Cell, Square> tiles;
    for (u32 block = 0; block < blocks; ++block) {
      ScoreTileScheduler scheduler(schedule, result, block, blocks);
      Square square;
      for (WorkItem item = scheduler.next(); item.blocks > 0; item = scheduler.next()) {
        if (item.task != schedule::Task::kCloseTile) {
          square.terms.push_back(item);
          continue;
        }
        square.faulty = item.sequence.faulty != 0;
        const Cell name{item.sequence.index, item.head, item.row, item.columns.begin};
        EXPECT_EQ(corner({0, item.head, item.row, item.columns.begin}),
                  (Cell{0, item.head, item.row, item.columns.begin}));
        EXPECT_TRUE(tiles.emplace(name, square).second);
        square = {};
      }
      EXPECT_TRUE(square.terms.empty());
    }
    EXPECT_EQ(std::ssize(tiles), result.tiles(tiling));
    return tiles;
  }

  // Calls `visit` for each visible score of an item.
  template <class Visit>
  void each_score(const WorkItem& item, int rows, Visit visit) const {
    for (int query = item.row; query < item.row + rows; ++query) {
      const Range keys =
          item.visibility(tiling.band).partners(Side::kQuery, query).meet(item.columns);
      for (int key = keys.begin; key < keys.end; ++key) {
        visit(Cell{item.sequence.index, item.head, query, key});
      }
    }
  }
};

TEST(ScoreTiles, EachVisibleScoreAddsOnceToItsOwnTile) {
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Board board(seed);
    std::multimap<Cell, Cell> added;
    for (const auto& [name, square] : board.run()) {
      EXPECT_FALSE(square.faulty);
      for (const WorkItem& term : square.terms) {
        EXPECT_EQ(term.columns.begin % board.tiling.columns, 0);
        EXPECT_EQ(term.blocks, ceil_div(term.columns.size(), board.tiling.columns));
        board.each_score(term, board.tiling.rows, [&](Cell score) { added.emplace(score, name); });
      }
    }
    std::multimap<Cell, Cell> expected;
    for (int seq = 0; seq < board.batch.sequences; ++seq) {
      for (int head = 0; head < board.tiling.heads; ++head) {
        const WorkItem whole{board.batch.at(seq), head, 0, {0, Board::kLongest}, 1, 0, 1, {}};
        board.each_score(whole, Board::kLongest,
                         [&](Cell score) { expected.emplace(score, board.corner(score)); });
      }
    }
    EXPECT_EQ(added, expected);
  }
}

TEST(ScoreTiles, ABadLengthSpoilsOnlyTheTilesOfItsSequence) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    Board board(seed);
    board.lengths[1][0] = -1;
    for (const auto& [name, square] : board.run()) EXPECT_EQ(square.faulty, name[0] == 0) << seed;
  }
}

TEST(ScoreTiles, OffsetsOutOfOrderSpoilEveryTileAndReadNothing) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    Board board(seed);
    if (!board.batch.packed()) continue;
    board.table.out_of_order = 1;
    for (const auto& [name, square] : board.run()) {
      EXPECT_TRUE(square.faulty && square.terms.empty()) << seed;
    }
  }
}

}  // namespace
}  // namespace foveate::schedule

#include "rules/visibility.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace foveate::rules {
namespace {

bool sees(const Visibility& v, int query, int key) {
  if (query >= v.len_q || key >= v.len_k) return false;
  const double p = query + v.len_k - v.len_q;
  const Band& band = v.band;
  if (key < p - band.left || key > p + band.right) return false;
  return band.chunk == 0 || std::floor(p / band.chunk) == std::floor(1.0 * key / band.chunk);
}

bool sees(const Visibility& v, Side side, int row, int column) {
  return side == Side::kQuery ? sees(v, row, column) : sees(v, column, row);
}

Visibility random_visibility(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto bound = [&] { return below(3) == 0 ? Band::kUnbounded : below(12); };
  return {{bound(), bound(), below(2) * below(14)}, below(30), below(30)};
}

TEST(Visibility, PartnersMatchTheDefinitionFromBothSides) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Visibility v = random_visibility(random);
    for (const Side side : {Side::kQuery, Side::kKey}) {
      for (int cell = 0; cell < 32 * 32; ++cell) {
        ASSERT_EQ(v.partners(side, cell / 32).holds(cell % 32), sees(v, side, cell / 32, cell % 32))
            << "trial " << trial << ", cell " << cell;
      }
    }
  }
}

TEST(Visibility, EmptyTilesHideAllAndFullTilesNothing) {
  std::mt19937 random(2);
  int full = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const Visibility v = random_visibility(random);
    const Side side = trial % 2 == 0 ? Side::kQuery : Side::kKey;
    const int row = static_cast<int>(random() % 30);
    const int column = static_cast<int>(random() % 30);
    int visible = 0;
    for (int cell = 0; cell < 12; ++cell) {
      visible += sees(v, side, row + cell / 3, column + cell % 3) ? 1 : 0;
    }
    const Cover cover = v.reach(side, {row, row + 4}).cover({column, column + 3});
    const int used_cells = 3 * clamped(v.length(side) - row, 0, 4);
    ASSERT_EQ(cover == Cover::kEmpty, visible == 0) << "trial " << trial;
    ASSERT_EQ(cover == Cover::kFull, visible > 0 && visible == used_cells) << "trial " << trial;
    full += cover == Cover::kFull ? 1 : 0;
  }
  EXPECT_GT(full, 100);
}

// Constant evaluation refuses signed overflow.
TEST(Visibility, TheLongestSequencesDoNotOverflow) {
  constexpr Band kChunked{Band::kUnbounded, Band::kUnbounded, kMaxRows};
  constexpr Range kLast =
      Visibility{kChunked, kMaxRows, kMaxRows}.partners(Side::kQuery, kMaxRows - 1);
  constexpr Range kFirst = Visibility{{}, kMaxRows, 1}.partners(Side::kQuery, 0);
  constexpr Range kQueries = Visibility{{}, 1, kMaxRows}.partners(Side::kKey, kMaxRows - 1);
  EXPECT_EQ(kLast.size(), kMaxRows);
  EXPECT_EQ(kFirst.size(), 1);
  EXPECT_EQ(kQueries.size(), 1);
}

}  // namespace
}  // namespace foveate::rules

#include "rules/dropout.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

namespace foveate::rules {
namespace {

constexpr int kSide = 512;
// In standard deviations. The tests make some thousands of comparisons.
constexpr double kLimit = 5;

struct Source {
  i64 seed = 0;
  i64 offset = 0;
  int sequence = 0;
  int head = 0;
};

RandomBits stream_of(const Source& source) {
  const std::array state{source.seed, source.offset};
  return Dropout{1, state.data()}.stream(source.sequence, source.head);
}

// Whether each weight of a square is kept, less the chance of that, in standard deviations.
std::vector<float> square(const Source& source, u32 dropped_steps = Dropout::kSteps / 2) {
  const double rate = 1.0 * dropped_steps / Dropout::kSteps;
  const double deviation = std::sqrt(rate * (1 - rate));
  const RandomBits stream = stream_of(source);
  std::vector<float> kept(std::size_t{kSide} * kSide);
  for (int i = 0; i < kSide * kSide; ++i) {
    const int query = i / kSide;
    const int key = i % kSide;
    const bool keeps = Dropout{dropped_steps}.keeps(Dropout::draw(stream, query, key), query, key);
    kept[i] = static_cast<float>((keeps ? rate : rate - 1) / deviation);
  }
  return kept;
}

// The sum of terms with unit variance, in standard deviations.
template <class Term>
double score(int count, Term term) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += term(i);
  return std::abs(sum) / std::sqrt(count);
}

std::pair<u32, u32> words(RandomBits bits) { return {bits.first, bits.second}; }

TEST(Dropout, PhiloxGivesThePublishedAnswers) {
  using Words = std::pair<u32, u32>;
  EXPECT_EQ(words(philox<10>({0, 0}, 0)), Words(0xff1dae59, 0x6cd10df2));
  EXPECT_EQ(words(philox<10>({~0U, ~0U}, ~0U)), Words(0x2c3f628b, 0xab4fd7ad));
  EXPECT_EQ(words(philox<10>({0x243f6a88, 0x85a308d3}, 0x13198a2e)), Words(0xdd7ce038, 0xf62a4c12));
}

// Users' seeded runs depend on these.
TEST(Dropout, DrawsNeverChange) {
  using Words = std::pair<u32, u32>;
  const RandomBits stream = stream_of({0x123456789abcdef, -2, 3, 5});
  EXPECT_EQ(words(stream), Words(0x919793dc, 0x21cd23e3));
  EXPECT_EQ(words(Dropout::draw(stream, 1000, 77)), Words(0xed9e6858, 0xdc7bf96));
}

TEST(Dropout, DropsAtItsRateInEveryRowAndColumn) {
  for (const u32 steps : {66U, 6554U, 32768U, 58982U}) {
    const std::vector<float> kept = square({steps}, steps);
    EXPECT_LT(score(kSide * kSide, [&](int i) { return kept[i]; }), kLimit) << steps;
  }
  const std::vector<float> kept = square({});
  for (int line = 0; line < kSide; ++line) {
    EXPECT_LT(score(kSide, [&](int i) { return kept[line * kSide + i]; }), kLimit);
    EXPECT_LT(score(kSide, [&](int i) { return kept[i * kSide + line]; }), kLimit);
  }
  EXPECT_EQ(Dropout{Dropout::kSteps / 4 * 3}.survivor_scale(), 4);
}

TEST(Dropout, NeighboursAreIndependent) {
  for (const u32 steps : {6554U, 32768U}) {
    const std::vector<float> kept = square({1, steps}, steps);
    for (const int down : {0, 1, 2, 4, 8, 16, 64, 256}) {
      for (const int across : {0, 1, 2, 4, 8, 16, 64, 256}) {
        const int gap = down * kSide + across;
        if (gap == 0) continue;
        const auto product = [&](int i) { return kept[i] * kept[i + gap]; };
        EXPECT_LT(score(kSide * kSide - gap, product), kLimit) << down << ", " << across;
      }
    }
  }
}

// Flipping any bit of a query or key flips each bit that decides a weight half of the time.
TEST(Dropout, EachBitOfAPositionReachesTheWholeDraw) {
  constexpr int kSamples = 1 << 14;
  const RandomBits stream = stream_of({9});
  for (int bit = 0; bit < 40; ++bit) {
    if (bit % 20 == 3) continue;  // those weights share a draw
    std::vector<u64> changes(kSamples);
    for (int i = 0; i < kSamples; ++i) {
      const int flip = 1 << bit % 20;
      // Counts without using the flipped bit or bit 3, so that no pair comes twice.
      const auto spread = [flip](int x) {
        for (const int gap : {lesser(flip, 8), greater(flip, 8)}) x += x / gap * gap;
        return x;
      };
      const int query = spread(i / 128);
      const int key = spread(i % 128);
      const RandomBits a = Dropout::draw(stream, query, key);
      const RandomBits b =
          Dropout::draw(stream, query ^ (bit < 20 ? flip : 0), key ^ (bit < 20 ? 0 : flip));
      changes[i] = u64{a.first ^ b.first} << 32U | (a.second ^ b.second);
    }
    for (int output = 0; output < 64; ++output) {
      const auto sign = [&](int i) { return (changes[i] >> output & 1U) != 0 ? 1 : -1; };
      EXPECT_LT(score(kSamples, sign), kLimit) << "bit " << bit << " to bit " << output;
    }
  }
}

TEST(Dropout, HeadsSequencesSeedsAndOffsetsAreIndependent) {
  std::vector<std::vector<float>> squares;
  for (const Source& source : std::initializer_list<Source>{{},
                                                            {1},
                                                            {2},
                                                            {i64{1} << 32},
                                                            {-1},
                                                            {0, 1},
                                                            {0, 4},
                                                            {0, i64{1} << 32},
                                                            {1, 1},
                                                            {0, 0, 1},
                                                            {0, 0, 2},
                                                            {0, 0, 0, 1},
                                                            {0, 0, 0, 2},
                                                            {0, 0, 1, 1},
                                                            {1, 0, 0, 1}}) {
    std::vector<float> kept = square(source);
    for (const std::vector<float>& other : squares) {
      EXPECT_LT(score(kSide * kSide, [&](int i) { return kept[i] * other[i]; }), kLimit);
    }
    squares.push_back(std::move(kept));
  }
}

// Two streams that differed only in the bits that positions flip would share draws.
TEST(Dropout, StreamsLieFarApart) {
  std::set<std::pair<u32, u32>> regions;
  for (int i = 0; i < 1 << 14; ++i) {
    const RandomBits stream = stream_of({i % 8, i / 8 % 8, i / 64 % 16, i / 1024});
    regions.emplace(stream.first >> 13U, stream.second >> 13U);
  }
  EXPECT_EQ(regions.size(), 1U << 14U);
}

}  // namespace
}  // namespace foveate::rules

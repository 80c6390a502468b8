// Forward over KV caches on every set of kernels. A case's keys move into a cache whose other slots
// are NaN and whose dead pages don't exist, and the results must stay what they were.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/fixture.hpp"

namespace foveate::cpu::test {
namespace {

using CpuCaches = OnEachVariant;
using enum Operand;

struct CacheSpec {
  int page_size = 0;  // 0: no pages
  int leftpad = 0;
  bool fp8 = false;
  bool values_in_keys = false;
  int appended = 0;  // at most the shortest sequence's keys
  int rotated = 0;   // columns, which turn by half a circle
};

class Mover {
 public:
  Mover(Case& given, CacheSpec cache)
      : given_(&given), spec_(given.spec()), cache_(cache), batch_(given.problem().sequences) {
    for (const Lengths& lengths : spec_.sequences) {
      capacity_ = std::max(capacity_, cache.leftpad + lengths.k + 2);
    }
    page_size_ = cache.page_size == 0 ? capacity_ : cache.page_size;
    pages_a_row_ = ceil_div(capacity_, page_size_);
  }

  void move() {
    Problem& problem = given_->problem();
    problem.rows_k = pages_a_row_ * page_size_;
    problem.rows_new = cache_.appended;
    problem.rotary_dim = cache_.rotated;
    problem.layouts[kCuSeqlensK] = problem.layouts[kSeqlensK] = {};
    add_vector(kCacheSeqlens,
               [&](int i) { return cache_.leftpad + spec_.sequences[i].k - cache_.appended; });
    add_vector(kCacheRows, [&](int i) { return row_of(i); });
    add_vector(kLeftpad, [&](int) { return cache_.leftpad; });
    if (cache_.page_size != 0) add_page_table();
    if (cache_.rotated != 0) add_rotary();
    move(kK, kKNew, kKScale, spec_.head_dim);
    if (cache_.values_in_keys) {
      given_->each(kV, [&](Index at) { given_->set(kV, at, given_->get(kK, at)); });
      given_->withhold(kV);
    } else {
      move(kV, kVNew, kVScale, spec_.value_dim);
    }
  }

 private:
  int row_of(int sequence) const { return batch_ - 1 - sequence; }
  int page_of(int sequence, int slot) const {
    return (pages_a_row_ - 1 - slot / page_size_) * batch_ + row_of(sequence);
  }
  double turned(Index at, double value) const {
    return at.column < cache_.rotated ? -value : value;
  }

  template <class Entry>
  void add_vector(Operand operand, Entry entry) {
    given_->problem().layouts[operand] = {.present = true, .row = 1};
    for (int i = 0; i < batch_; ++i) given_->index_data(operand).push_back(entry(i));
  }

  void add_page_table() {
    given_->problem().layouts[kPageTable] = {
        .present = true, .sizes = {batch_, pages_a_row_, 1, 1}, .batch = pages_a_row_, .row = 1};
    std::vector<int>& table = given_->index_data(kPageTable);
    table.assign(std::size_t{1} * batch_ * pages_a_row_, -(1 << 20));
    for (int i = 0; i < batch_; ++i) {
      Sequence sequence{};
      sequence.q.length = spec_.sequences[i].q;
      sequence.k.length = spec_.sequences[i].k;
      const Range live = rules::live_keys(sequence, spec_.band, cache_.appended);
      for (int slot = cache_.leftpad + live.begin; slot < cache_.leftpad + live.end; ++slot) {
        table[row_of(i) * pages_a_row_ + slot / page_size_] = page_of(i, slot);
      }
    }
  }

  // The case's own q is what the turn gives, so the plan gets one that is turned back.
  void add_rotary() {
    const std::array sizes{1, capacity_ + given_->problem().rows_q, 1, cache_.rotated / 2};
    given_->attach(kRotaryCos, {FOVEATE_FLOAT32, sizes}).fill([](Index) { return -1; });
    given_->attach(kRotarySin, {FOVEATE_FLOAT32, sizes}).fill([](Index) { return 0; });
    const Problem& problem = given_->problem();
    Grid& q = given_->attach(
        kQ, {spec_.dtype, {problem.batch_entries(), problem.rows_q, spec_.heads, spec_.head_dim}});
    given_->each(kQ, [&](Index at) {
      const int start = spec_.packed ? given_->index_data(kCuSeqlensQ)[at.sequence] : 0;
      q.set({at.sequence, start + at.position, at.head, at.column},
            turned(at, given_->get(kQ, at)));
    });
  }

  double scale_of(Operand operand, Index at) const {
    const int exponent = at.sequence - at.head + (operand == kK || cache_.values_in_keys ? 0 : 1);
    return cache_.fp8 ? std::ldexp(1, exponent) : 1;
  }

  void move(Operand operand, Operand fresh, Operand scale, int width) {
    Grid cache(cache_.fp8 ? FOVEATE_FLOAT8_E4M3 : spec_.dtype,
               {batch_ * pages_a_row_, page_size_, spec_.kv_heads, width},
               spec_.strides == Strides::kScattered ? 2 : 1);
    Grid appended(spec_.dtype, {batch_, cache_.appended, spec_.kv_heads, width});
    given_->each(operand, [&](Index at) {
      const int slot = cache_.leftpad + at.position;
      const Index place{page_of(at.sequence, slot), slot % page_size_, at.head, at.column};
      cache.set(place, given_->get(operand, at) / scale_of(operand, at));
      const double value = cache.get(place) * scale_of(operand, at);
      given_->set(operand, at, value);
      at.position -= spec_.sequences[at.sequence].k - cache_.appended;
      if (at.position < 0) return;
      appended.set(at, operand == kK ? turned(at, value) : value);
      cache.set(place, std::nan(""));
    });
    given_->attach(operand, std::move(cache));
    if (cache_.appended != 0) given_->attach(fresh, std::move(appended));
    if (!cache_.fp8) return;
    const auto add_scale = [&](Operand name) {
      given_->attach(name, {FOVEATE_FLOAT32, {batch_, 1, spec_.kv_heads, 1}}).fill([&](Index at) {
        return scale_of(operand, at);
      });
    };
    add_scale(scale);
    if (cache_.values_in_keys) add_scale(kVScale);
  }

  Case* given_;
  Spec spec_;
  CacheSpec cache_;
  int batch_;
  int capacity_ = 0;
  int page_size_;
  int pages_a_row_;
};

CacheSpec random_cache(const Spec& spec, Dice& dice) {
  CacheSpec cache{.page_size = dice.pick({0, 1, 7, 16, 256}),
                  .leftpad = dice.pick({0, 0, 5}),
                  .fp8 = dice.one_in(2),
                  .values_in_keys = spec.value_dim <= spec.head_dim && dice.one_in(3),
                  .appended = dice.pick({0, 1, 4})};
  for (const Lengths& lengths : spec.sequences) {
    cache.appended = std::min(cache.appended, lengths.k);
  }
  if (cache.appended > 0 && dice.one_in(2)) cache.rotated = spec.head_dim / 4 * 2;
  return cache;
}

TEST_P(CpuCaches, RandomProblems) {
  Dice dice(GetParam().dtype);
  for (int i = 0; i < kRandomProblems && !HasFailure(); ++i) {
    SCOPED_TRACE(i);
    Case given = make(dice.spec());
    given.problem().splits = dice.pick({0, 1, 2, 7});
    Mover(given, random_cache(given.spec(), dice)).move();
    given.check_forward(kernels());
  }
}

TEST_P(CpuCaches, LatentAttention) {
  for (const bool fp8 : {false, true}) {
    Case given = make({.sequences = {{1, 70}, {5, 40}},
                       .heads = 4,
                       .head_dim = 576,
                       .value_dim = 512,
                       .band = kCausal,
                       .scale = 0.04F});
    Mover(given, {.page_size = 16, .fp8 = fp8, .values_in_keys = true, .appended = 1}).move();
    given.check_forward(kernels());
  }
}

TEST_P(CpuCaches, BitsDoNotDependOnThePages) {
  const Spec spec{.sequences = {{1, 2100}, {20, 150}}, .head_dim = 8, .value_dim = 8};
  Case plain = make(spec);
  plain.run(kernels(), FOVEATE_FORWARD);
  Case paged = make(spec);
  Mover(paged, {.page_size = 3, .leftpad = 5}).move();
  paged.run(kernels(), FOVEATE_FORWARD);
  EXPECT_EQ(plain.bytes(kOut), paged.bytes(kOut));
}

TEST_P(CpuCaches, ThePlanReportsForcedSplits) {
  Case given = make({.sequences = {{1, 5000}}, .head_dim = 1, .value_dim = 1});
  for (const int splits : {1, 2, 7}) {
    given.problem().splits = splits;
    EXPECT_EQ(given.plan(kernels(), FOVEATE_FORWARD)->splits(), splits);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, CpuCaches, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace foveate::cpu::test

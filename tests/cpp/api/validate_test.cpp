#include "problem/validate.hpp"

#include <cmath>
#include <limits>
#include <random>
#include <set>
#include <utility>

#include "api/support.hpp"

namespace foveate::support {
namespace {

using enum Operand;

constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

struct Refusal {
  const char* message;
  void (*spoil)(Sample& s);
};

void expect_refused(foveate_status status, std::initializer_list<Refusal> refusals) {
  for (const Refusal& refusal : refusals) {
    Sample sample;
    refusal.spoil(sample);
    EXPECT_TRUE(fails([&] { validate(sample.description()); }, status, refusal.message))
        << refusal.message;
  }
}

TEST(Validate, RefusesBadOptions) {
  expect_refused(FOVEATE_INVALID_ARGUMENT,
                 {{"direction is 3", [](Sample& s) { s.problem.direction = 3; }},
                  {"device_type is -1", [](Sample& s) { s.problem.device_type = -1; }},
                  {"device_index is -1", [](Sample& s) { s.problem.device_index = -1; }},
                  {"must be 0 on the CPU", [](Sample& s) { s.problem.device_index = 1; }},
                  {"threads is -1", [](Sample& s) { s.problem.threads = -1; }},
                  {"threads is 1000000", [](Sample& s) { s.problem.threads = 1000000; }},
                  {"schedule is 4", [](Sample& s) { s.problem.schedule = 4; }},
                  {"automatic on the CPU", [](Sample& s) { s.problem.schedule = 1; }},
                  {"window_left is -2", [](Sample& s) { s.problem.window_left = -2; }},
                  {"window_right is -7", [](Sample& s) { s.problem.window_right = -7; }},
                  {"chunk is -1", [](Sample& s) { s.problem.chunk = -1; }},
                  {"scale is -inf", [](Sample& s) { s.problem.scale = -HUGE_VAL; }},
                  {"scale is 1e+39", [](Sample& s) { s.problem.scale = 1e39; }}});
}

TEST(Validate, RefusesMissingAndUnusedOperands) {
  expect_refused(FOVEATE_INVALID_ARGUMENT,
                 {{"v is missing", [](Sample& s) { s.problem.v = nullptr; }},
                  {"lse is missing", [](Sample& s) { s.problem.direction = FOVEATE_BACKWARD; }},
                  {"dlse is given, but the forward", [](Sample& s) { s.set(kDlse, {2, 4, 3}); }},
                  {"cu_seqlens_k is missing", [](Sample& s) { s.set(kCuSeqlensQ, {3}); }},
                  {"cu_seqlens_q is missing", [](Sample& s) { s.set(kCuSeqlensK, {3}); }}});
}

TEST(Validate, RefusesWrongDtypes) {
  expect_refused(
      FOVEATE_INVALID_DTYPE,
      {{"q has dtype int32", [](Sample& s) { s.tensors[kQ].dtype = FOVEATE_INT32; }},
       {"q has dtype unknown (99)", [](Sample& s) { s.tensors[kQ].dtype = 99; }},
       {"k has dtype float16, but it must be float32 to match q",
        [](Sample& s) { s.tensors[kK].dtype = FOVEATE_FLOAT16; }},
       {"lse has dtype bfloat16",
        [](Sample& s) { s.set(kLse, {2, 4, 3}).dtype = FOVEATE_BFLOAT16; }},
       {"must be int32", [](Sample& s) { s.set(kSeqlensK, {2}).dtype = FOVEATE_FLOAT32; }}});
}

TEST(Validate, RefusesBadShapesAndStrides) {
  expect_refused(
      FOVEATE_INVALID_ARGUMENT,
      {{"q has 3 dimensions, but it must have 4: (batch, len_q, heads, dim), unless cu_seqlens_q",
        [](Sample& s) { s.set(kQ, {6, 4, 8}); }},
       {"k has 900 dimensions", [](Sample& s) { s.tensors[kK].rank = 900; }},
       {"k has -1 dimensions", [](Sample& s) { s.tensors[kK].rank = -1; }},
       {"k has shape (2, 5, 2, 7) as (batch, len_k, kv_heads, dim), but dim must be 8 to match q",
        [](Sample& s) { s.set(kK, {2, 5, 2, 7}); }},
       {"len_q must be at least 0", [](Sample& s) { s.tensors[kQ].shape[1] = -3; }},
       {"heads must be at least 1", [](Sample& s) { s.tensors[kQ].shape[2] = 0; }},
       {"dim_v must be at least 1", [](Sample& s) { s.tensors[kV].shape[3] = 0; }},
       {"len_k must be at most 1000000000", [](Sample& s) { s.tensors[kK].shape[1] = kHuge; }},
       {"q has 4 heads, but that must be a multiple of the 3",
        [](Sample& s) { s.tensors[kK].shape[2] = s.tensors[kV].shape[2] = 3; }},
       {"batch + 1 must be at least 1",
        [](Sample& s) {
          s.make_packed();
          s.set(kCuSeqlensQ, {0});
        }},
       {"none may be negative", [](Sample& s) { s.tensors[kV].strides[1] = -12; }},
       {"span at most", [](Sample& s) { s.tensors[kK].strides[1] = kHuge; }},
       {"span at most",
        [](Sample& s) {
          std::fill_n(s.tensors[kQ].shape, 4, kMaxRows);
          std::fill_n(s.tensors[kQ].strides, 4, 0);
        }},
       {"must not overlap", [](Sample& s) { s.tensors[kOut].strides[0] = 0; }},
       {"must not overlap", [](Sample& s) { s.tensors[kOut].strides[2] = 5; }}});
}

TEST(Validate, TiesEveryAxisOfEveryOperandToTheOthers) {
  for (const bool packed : {false, true}) {
    Sample sample;
    packed ? sample.make_packed() : sample.make_backward();
    packed ? sample.set(kLse, {4, 6}) : sample.set(kDlse, {2, 4, 3});
    sample.set(kSeqlensQ, {2});
    sample.set(kSeqlensK, {2});
    EXPECT_EQ(validate(sample.description()).sequences, 2);
    for (foveate_tensor& tensor : sample.tensors.values) {
      for (int axis = 0; axis < tensor.rank; ++axis) {
        --tensor.shape[axis];
        EXPECT_TRUE(
            fails([&] { validate(sample.description()); }, FOVEATE_INVALID_ARGUMENT, "to match"));
        ++tensor.shape[axis];
      }
    }
  }
}

TEST(Validate, AcceptsNoOutputWhoseElementsCollide) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat
  int accepted = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    Sample sample;
    std::int64_t* strides = sample.set(kLse, {2, 4, 3}).strides;
    for (int axis = 0; axis < 3; ++axis) strides[axis] = static_cast<int>(random() % 20);
    if (fails([&] { validate(sample.description()); }, FOVEATE_INVALID_ARGUMENT, "overlap"))
      continue;
    std::set<std::int64_t> offsets;
    for (int i = 0; i < 24; ++i) {
      offsets.insert(i / 12 * strides[0] + i / 3 % 4 * strides[1] + i % 3 * strides[2]);
    }
    ASSERT_EQ(offsets.size(), 24U);
    ++accepted;
  }
  EXPECT_GT(accepted, 10);
}

TEST(Validate, AcceptsEmptyAndLargeProblems) {
  using Sizes = std::array<std::int64_t, 4>;
  for (const auto& [batch, len_q, len_k, heads] :
       {Sizes{0, 3, 5, 2}, Sizes{2, 0, 5, 2}, Sizes{2, 3, 0, 2}, Sizes{1, 1, 1, 65536},
        Sizes{3, kMaxRows, kMaxRows, 2}}) {
    Sample sample;
    for (const Operand operand : {kQ, kOut}) sample.set(operand, {batch, len_q, heads, 8});
    for (const Operand operand : {kK, kV}) sample.set(operand, {batch, len_k, 1, 8});
    sample.tensors[kK].strides[0] = 0;
    const Problem problem = validate(sample.description());
    EXPECT_EQ((Sizes{problem.sequences, problem.rows_q, problem.rows_k, problem.heads}),
              (Sizes{batch, len_q, len_k, heads}));
  }
}

TEST(Validate, NamesStridesByTheirMeaning) {
  using Strides = std::array<i64, 4>;
  Sample sample;
  const auto strides = [&](Operand operand) {
    const Layout layout = validate(sample.description()).layouts[operand];
    return Strides{layout.batch, layout.row, layout.head, layout.dim};
  };
  sample.set(kLse, {2, 4, 3});
  sample.set(kSeqlensK, {2}).strides[0] = 7;
  EXPECT_EQ(strides(kV), (Strides{60, 12, 6, 1}));
  EXPECT_EQ(strides(kLse), (Strides{12, 1, 3, 0}));
  EXPECT_EQ(strides(kSeqlensK), (Strides{0, 7, 0, 0}));
  sample.make_packed();
  sample.set(kLse, {4, 6});
  EXPECT_EQ(strides(kV), (Strides{0, 12, 6, 1}));
  EXPECT_EQ(strides(kLse), (Strides{0, 1, 6, 0}));
}

TEST(Validate, NormalisesTheRules) {
  using Band = std::array<int, 3>;
  Sample sample;
  const auto band = [&] {
    const rules::Band band = validate(sample.description()).band;
    return Band{band.left, band.right, band.chunk};
  };
  EXPECT_EQ(band(), (Band{kMaxRows, kMaxRows, 0}));
  sample.problem.window_left = sample.problem.chunk = kHuge;
  sample.problem.window_right = 5;
  EXPECT_EQ(band(), (Band{kMaxRows, 5, kMaxRows}));
  sample.problem.window_left = 0;
  sample.problem.causal = 1;
  EXPECT_EQ(band(), (Band{0, 0, kMaxRows}));

  EXPECT_FLOAT_EQ(validate(sample.description()).scores.scale, 0.35355339F);
  for (const float scale : {0.0F, -2.5F}) {
    sample.problem.scale = scale;
    EXPECT_EQ(validate(sample.description()).scores.scale, scale);
  }
}

TEST(IndexData, NamesTheFirstBadEntry) {
  std::array offsets{1, 4, 4, 9};
  std::array lengths{3, -1, 0, -1, 5};  // every other one
  Problem problem;
  problem.packed = true;
  problem.sequences = 3;
  problem.rows_q = problem.rows_k = 9;
  Buffers buffers;
  for (const Operand operand : {Operand::kCuSeqlensQ, Operand::kCuSeqlensK}) {
    problem.layouts[operand] = {.present = true, .row = 1};
    buffers.data[operand] = offsets.data();
  }
  problem.layouts[Operand::kSeqlensK] = {.present = true, .row = 2};
  buffers.data[Operand::kSeqlensK] = lengths.data();
  const auto check = [&] { check_index_data(problem, buffers); };
  const auto refused = [&](int& entry, int value, const char* message) {
    const int before = std::exchange(entry, value);
    EXPECT_TRUE(fails(check, FOVEATE_INVALID_INDEX_DATA, message));
    entry = before;
  };
  EXPECT_NO_THROW(check());
  refused(offsets[0], -1, "cu_seqlens_q[0] is -1");
  refused(offsets[2], 3, "cu_seqlens_q[2] is 3, but offsets must not fall");
  refused(offsets[3], 10, "cu_seqlens_q[3] is 10, but it must be from 0 to 9");
  refused(lengths[2], 1, "seqlens_k[1] is 1, but it must be from 0 to 0");
  refused(lengths[4], -2, "seqlens_k[2] is -2");
}

}  // namespace
}  // namespace foveate::support

// Expression graphs through the C API.
#include "problem/flex.hpp"

#include <cmath>
#include <memory>
#include <random>
#include <utility>

#include "api/support.hpp"

namespace foveate {
namespace {

using support::contains, support::fails;

std::string repeated(const std::string& statement, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += statement + ";";
  return text;
}

TEST(GraphTexts, ThatDifferInWhiteSpaceAreOneGraph) {
  const graph::Graph& graph = graph::graph_of("query; key;\n le(1, 0); keep(2);");
  EXPECT_EQ(graph.text, "query;key;le(1,0);keep(2)");
  EXPECT_EQ(&graph::graph_of(graph.text), &graph);
  EXPECT_EQ(&graph::graph_numbered(graph.number), &graph);
}

TEST(GraphTexts, WithAFlawAreExplained) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"", "no operation has that name"},
      {"score;sin(0);logit(1)", "statement 1 of graph is \"sin(0)\", but no operation"},
      {"score;chain(0,0);logit(1)", "no operation"},
      {"score", "neither logit nor keep"},
      {"score;add(0,1);logit(1)", "node 1 doesn't come before it"},
      {"score;add(0);logit(1)", "must have 2 inputs"},
      {"score;key;add(0,1);logit(2)", "node 1 has type int, and must have float"},
      {"key;logit(0)", "must have float"},
      {"key;divisor.0;add(0,1)", "type divisor"},
      {"score;lt(0,0);keep(1)", "must not depend on the score"},
      {"score;logit(0);logit(0)", "has that result already"},
      {"score;logit(0);key", "before the results"},
      {"real;logit(0)", "needs a slot"},
      {"score.1;logit(0)", "takes no slot"},
      {"int.0;long.0", "reads that integer as int"},
      {"key;load_int8.0(0);load_int8.0", "as int8 of rank 1"},
      {"key;load_int8.0(0,0,0,0,0)", "at most 4 axes"},
      {"score;load_float32.0(0)", "must have int or long"},
      {"score;load_int32.0;logit(0);learn.0", "loads floats"},
      {"score;neg(0;logit(1)", "parenthesis"},
      {"score;neg(-1)", "a number of at most 4 digits"},
      {"score;neg(0)}#include<x>", "must be of the form"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_TRUE(
        fails([given = text] { graph::graph_of(given); }, FOVEATE_INVALID_ARGUMENT, message));
  }
}

TEST(GraphTexts, PastALimitAreRefused) {
  const auto refused = [](const std::string& text, const char* message) {
    return fails([&] { graph::graph_of(text); }, FOVEATE_UNSUPPORTED, message);
  };
  EXPECT_EQ(graph::graph_of(repeated("score", 256) + "logit(255)").nodes.size(), 256U);
  EXPECT_TRUE(refused(repeated("score", 257) + "logit(0)", "more than 256 nodes"));
  EXPECT_TRUE(refused(std::string(FOVEATE_MAX_GRAPH_BYTES + 1, ' '), "longer than 16384 bytes"));
  EXPECT_TRUE(refused("load_float32.10;logit(0)", "more than 10 tensors"));
  EXPECT_TRUE(refused("real.112;logit(0)", "more than 112 numbers"));

  std::string learned = repeated("load_float32.0", 9) + "add(0,1);";
  for (int load = 2; load < 9; ++load) learned += concat("add(", load, ",", load + 7, ");");
  EXPECT_TRUE(refused(learned + "logit(16);learn.0", "more than 8 places"));
  std::string powers = "score;";
  for (int node = 0; node < 200; ++node) powers += concat("pow(", node, ",", node, ");");
  EXPECT_TRUE(refused(powers + "logit(200)", "with its derivatives"));
}

TEST(GraphTexts, WithRandomEditsAreReadOrRefused) {
  const std::string valid =
      "score;query;key;sub(1,2);divisor.0;mod(3,4);load_float32.0(5);mul(0,6);le(2,1);"
      "where(8,7,6);logit(9);keep(8);learn.0";
  std::mt19937 random(3);
  int read = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = valid;
    text[random() % text.size()] = "0123456789;,.()x"[random() % 16];
    try {
      EXPECT_TRUE(contains(graph::graph_of(text).source, "struct Generated"));
      ++read;
    } catch (const Failure& failure) {
      EXPECT_TRUE(contains(failure.what(), "graph"));
    }
  }
  EXPECT_GT(read, 30);
  EXPECT_LT(read, 1500);
}

// Adds `factor` times a table's entry for the key, and keeps the keys up to query + `shift`.
class FlexProblems : public testing::Test {
 protected:
  static constexpr const char* kGraph =
      "score; query; key; load_float32.0(2); real.0; mul(3, 4); add(0, 5);"
      "int.0; add(1, 7); le(2, 8); logit(6); keep(9)";

  FlexProblems() {
    init_flex(&flex, sizeof flex);
    flex.graph = kGraph;
    flex.tensor_count = flex.integer_count = flex.real_count = 1;
    flex.tensors = &captured;
    flex.integers = &shift;
    flex.reals = &factor;
    flex.block_counts = &counts;
    flex.block_indices = &indices;
    sample.problem.flex = &flex;
    sample.set(Operand::kLse, {2, 4, 3});
  }

  static foveate_tensor tensor(void* data, foveate_dtype dtype, std::vector<std::int64_t> shape) {
    foveate_tensor made;
    init_tensor(&made, sizeof made, data, dtype, static_cast<int>(shape.size()), shape.data());
    return made;
  }

  // Plans first, unless there is a plan. Gives the error's message, or nothing.
  std::string run() {
    foveate_plan* made = nullptr;
    if (!plan && foveate_plan_create(&sample.problem, &made) != FOVEATE_OK) {
      return foveate_last_error();
    }
    if (!plan) plan.reset(made);
    struct alignas(FOVEATE_WORKSPACE_ALIGNMENT) Line {
      std::array<char, FOVEATE_WORKSPACE_ALIGNMENT> bytes;
    };
    const std::size_t bytes = foveate_plan_workspace_size(plan.get());
    std::vector<Line> workspace(bytes / sizeof(Line) + 1);
    const foveate_status status =
        foveate_plan_run(plan.get(), &sample.problem, workspace.data(), bytes, nullptr);
    return status == FOVEATE_OK ? "" : foveate_last_error();
  }

  // Of the first query, whose scores are all 0.
  float lse() { return sample.memory[Operand::kLse][0]; }

  std::array<float, 5> entries{1, 2, 3, 4, 5};
  std::array<int, 2> listed{1, 0};
  foveate_tensor table = tensor(entries.data(), FOVEATE_FLOAT32, {5});
  foveate_tensor counts = tensor(listed.data(), FOVEATE_INT32, {1, 1, 1});
  foveate_tensor indices = tensor(&listed[1], FOVEATE_INT32, {1, 1, 1, 1});
  const foveate_tensor* captured = &table;
  std::int64_t shift = 0;
  double factor = 1;
  foveate_flex flex{};
  support::Sample sample;
  std::unique_ptr<foveate_plan, decltype(&foveate_plan_destroy)> plan{nullptr,
                                                                      foveate_plan_destroy};
};

TEST_F(FlexProblems, OnePlanServesOtherNumbersAndTensors) {
  ASSERT_EQ(run(), "");
  EXPECT_FLOAT_EQ(lse(), 1);
  shift = 2;
  factor = 0.5;
  table = tensor(&entries[2], FOVEATE_FLOAT32, {2});
  ASSERT_EQ(run(), "");
  EXPECT_FLOAT_EQ(lse(), std::log(std::exp(1.5F) + 2 * std::exp(2.0F)));

  flex.graph = "true; keep(0)";
  flex.tensor_count = 0;
  EXPECT_TRUE(contains(run(), "flex is \"true;keep(0)\""));
}

TEST_F(FlexProblems, GoWithTheBandAndSinks) {
  shift = 4;
  sample.problem.causal = 1;
  sample.set(Operand::kSinks, {4});
  ASSERT_EQ(run(), "");
  EXPECT_FLOAT_EQ(lse(), std::log(1 + std::exp(1.0F) + std::exp(2.0F) + std::exp(3.0F)));
}

TEST_F(FlexProblems, LearnATensor) {
  const std::string learning = concat(kGraph, "; learn.0");
  std::array<float, 5> sums{9, 9, 9, 9, 9};
  const foveate_tensor gradient = tensor(sums.data(), FOVEATE_FLOAT32, {5});
  const foveate_tensor* const gradients = &gradient;
  factor = 3;
  ASSERT_EQ(run(), "");

  plan.reset();
  flex.graph = learning.c_str();
  EXPECT_TRUE(contains(run(), "gradients must not be NULL"));
  flex.gradients = &gradients;
  EXPECT_TRUE(contains(run(), "the forward pass has no use for it"));
  sample.make_backward();
  sample.set(Operand::kDlse, {2, 4, 3});
  sample.memory[Operand::kDlse][0] = 1;
  ASSERT_EQ(run(), "");
  EXPECT_EQ(sums, (std::array<float, 5>{3, 0, 0, 0, 0}));
}

TEST_F(FlexProblems, WithAWrongArgumentWriteNothing) {
  const auto refused = [&](auto& field, auto value, const char* message) {
    plan.reset();
    const auto before = std::exchange(field, value);
    sample.memory[Operand::kLse][0] = 7;
    EXPECT_TRUE(contains(run(), message));
    EXPECT_EQ(lse(), 7);
    field = before;
  };
  refused(flex.struct_size, 8U, "flex has struct_size 8");
  refused(flex.graph, nullptr, "graph must not be NULL");
  refused(flex.tensor_count, 2, "flex has 2 tensors, but its graph reads 1");
  refused(flex.real_count, 0, "flex has 0 reals");
  refused(flex.integers, nullptr, "integers must not be NULL");
  refused(shift, i64{1} << 31U, "integers[0] is 2147483648");
  refused(captured, nullptr, "tensors[0] must not be NULL");
  refused(table.dtype, FOVEATE_FLOAT16, "tensors[0] has dtype float16");
  refused(table.rank, 2, "tensors[0] has 2 dimensions");
  refused(table.data, nullptr, "tensors[0] must not be NULL");
  refused(table.strides[0], -1, "none may be negative");
  refused(flex.gradients, &captured, "the graph has no learn.0");
  refused(flex.block_size_k, 0, "block_size_k is 0");
  refused(flex.block_size_q, 2, "at least 2 rows of blocks");
  refused(flex.block_counts, nullptr, "block_counts must not be NULL");
  refused(flex.full_block_counts, &counts, "full_block_indices must not be NULL");
  refused(counts.shape[1], 3, "each must match or be 1");
  refused(sample.problem.softcap, 30.0, "softcap is given, but it can't be used with flex");
}

TEST_F(FlexProblems, HaveTheirBlocksClassified) {
  std::array<std::int8_t, 9> found{};
  foveate_tensor states = tensor(found.data(), FOVEATE_INT8, {1, 1, 3, 3});
  const auto classify = [&](i64 len_q) {
    return foveate_classify_blocks(&flex, len_q, 6, &states, FOVEATE_DEVICE_CPU, 0, 1, nullptr);
  };
  flex.block_size_q = flex.block_size_k = 2;
  ASSERT_EQ(classify(5), FOVEATE_OK);
  EXPECT_EQ(found, (std::array<std::int8_t, 9>{1, 0, 0, 2, 1, 0, 1, 1, 1}));
  EXPECT_EQ(classify(7), FOVEATE_INVALID_ARGUMENT);
  EXPECT_TRUE(contains(foveate_last_error(), "4 rows and 3 columns"));
}

}  // namespace
}  // namespace foveate

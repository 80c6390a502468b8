// Compiles the kernels of expression graphs with the real compilers, and reads their reports.
#include <regex>

#include "api/planner.hpp"
#include "gpu/support.hpp"

namespace foveate {
namespace {

struct GraphCase {
  const char* name;
  const char* architecture;
  std::string variant;
  const char* kernels;  // matches the sources of those to compile
  int most_spills;      // in bytes
};

std::vector<GraphCase> graph_cases() {
  const std::string documents =
      " graph=query;key;le(1,0);load_int64.0(0);load_int64.0(1);eq(3,4);bit_and(2,5);keep(6)";
  const std::string table =
      " graph=score;head;query;key;sub(3,2);int.0;max(4,5);load_float32.0(1,6);add(0,7);logit(8)";
  // Every operation that needs more than an instruction, with a gradient by key and one by score.
  const std::string costly =
      " graph=score;query;key;to_long(1);to_long(2);floor_div(3,4);mod(1,2);load_bfloat16.0(2);"
      "load_float16.1(5,6);div(7,8);sqrt(9);log(10);log2(7);pow(11,12);floor(13);erf(0);exp(15);"
      "mul(13,16);add(14,17);to_long(9);lt(5,19);logit(18);keep(20)";
  const std::string forward = "forward dtype=bf16 head_dim=128 value_dim=128";
  const std::string backward = "backward dtype=bf16 head_dim=128 value_dim=128";
  const std::string small = "backward dtype=fp16 head_dim=64 value_dim=64";
  constexpr const char* kUnsplit = R"(GradientConfig\{.*, false, \};|QueryGradientConfig)";
  constexpr const char* kLearning = "query_gradient|graph_gradients|map_blocks";
  constexpr int kAny = 1 << 20;
  return {
      {"mask_forward", "sm_90a", forward + documents, "Load::kTma, Load::kTma", 16},
      {"mask_backward", "sm_90a", backward + documents, kUnsplit, 96},
      {"learned_table", "sm_90a", small + table + ";learn.0", kLearning, 0},
      {"costly_forward", "sm_90a", forward + costly, "Load::kTma, Load::kTma", kAny},
      {"turing", "sm_75", small + table + ";learn.0", kLearning, 64},
      {"amd", "gfx942", small + costly + ";learn.0", kLearning, kAny},
      {"classify", "sm_90a", "block_mask" + documents, "", 0},
      {"classify_amd", "gfx90a", "block_mask" + costly, "", 0},
  };
}

using GraphKernels = testing::TestWithParam<GraphCase>;

TEST_P(GraphKernels, CompileCleanly) {
  const GraphCase& test = GetParam();
  int compiled = 0;
  for (const gpu::KernelSpec& spec :
       aot::list_kernels(aot::parse_entry(test.variant), test.architecture, built_backends())) {
    if (!std::regex_search(spec.source, std::regex(test.kernels))) continue;
    try {
      gpu::compilation_key(spec);
    } catch (const Failure& failure) {
      GTEST_SKIP() << failure.what();
    }
    const std::string log = gpu::compile(spec).log;
    SCOPED_TRACE(spec.source + log);
    // C75xx: ptxas serialised the matrix products, or ignored setmaxnreg.
    EXPECT_EQ(log.find("(C75"), std::string::npos);
    EXPECT_EQ(log.find("warning"), std::string::npos);
    if (std::smatch bytes; std::regex_search(log, bytes, std::regex(R"((\d+) bytes spill)"))) {
      EXPECT_LE(std::stoi(bytes[1]), test.most_spills);
    }
    ++compiled;
  }
  EXPECT_GT(compiled, 0);
}

INSTANTIATE_TEST_SUITE_P(, GraphKernels, testing::ValuesIn(graph_cases()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace foveate

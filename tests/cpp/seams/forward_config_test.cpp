// Each way of loading with each way of computing, in Hopper's forward kernel, though the planner
// chooses only some.
#include "api/edition.hpp"
#include "gpu/hopper/plans.hpp"
#include "gpu/runtime/loader.hpp"
#include "seams/call.hpp"

namespace foveate::support {
namespace {

using hopper::Access;
using hopper::ForwardConfig;
using hopper::Load;

constexpr std::array kChoices{"copied_q", "copied_kv", "packed", "split",
                              "lazy",     "staged",    "mask",   "paged_kv"};

// Bit n of `choices` is for kChoices[n].
ForwardConfig config_of(unsigned choices) {
  const auto has = [&](unsigned bit) { return (choices >> bit & 1U) != 0; };
  return {.variant = {.element = Element::kFloat16,
                      .head_dim = 64,
                      .value_dim = 64,
                      .folded = kernels::Folded::kScale,
                      .mask = has(6) ? Access::kStaged : Access::kNone},
          .shape = {2, 64, 1, 2, 2},
          .q = has(0) ? Load::kCpAsync : Load::kTma,
          .kv = has(1)   ? Load::kCpAsync
                : has(7) ? Load::kPagedTma
                         : Load::kTma,
          .pack_gqa = has(2),
          .split_kv = has(3),
          .lazy = has(4),
          .stage_output = has(5)};
}

std::vector<unsigned> valid_choices() {
  std::vector<unsigned> valid;
  for (unsigned choices = 0; choices < 1U << kChoices.size(); ++choices) {
    const bool two_kv_loads = (choices & 130U) == 130U;
    if (!two_kv_loads && config_of(choices).valid()) valid.push_back(choices);
  }
  return valid;
}

TEST(ForwardConfigs, EachLoadGoesWithTheLazyLoopWithSplitsAndWithSkipping) {
  for (const unsigned loads : {0U, 1U, 2U, 3U}) {
    for (const unsigned others : {0U, 8U, 16U, 24U, 64U, 72U}) {
      EXPECT_TRUE(config_of(loads | others).valid()) << (loads | others);
    }
  }
  for (const unsigned others : {0U, 1U, 8U, 16U, 29U}) {
    EXPECT_TRUE(config_of(128U | others).valid()) << others;
  }
  EXPECT_FALSE(config_of(192).valid()) << "pages by TMA can't skip blocks";
  EXPECT_FALSE(config_of(4).valid()) << "TMA can't pack heads";
  EXPECT_FALSE(config_of(35).valid()) << "no warp is left to store";
}

class ForwardChoices : public InScratchFolder, public testing::WithParamInterface<unsigned> {};

TEST_P(ForwardChoices, GiveTheRightResult) {
  if (!has_gpu() || gpu::device_info(0).major != 9) GTEST_SKIP() << "needs Hopper, or the emulator";
  const ForwardConfig config = config_of(GetParam());
  const auto plan = [&](const Problem& problem, Mirror&) {
    std::unique_ptr<Plan> made = hopper::plan_forward(problem, gpu::device_info(0), config);
    gpu::load_kernels(0, made->kernels, fetch_kernel);
    return made;
  };
  Call({.backend = FOVEATE_BACKEND_HOPPER,
        .form = config.kv == Load::kTma ? Form::kPacked : Form::kPaged,
        .queries = 150,
        .keys = 300,
        .causal = true,
        .masked = config.variant.skips(),
        .splits = config.split_kv ? 3 : 0},
       plan)
      .check_forward();
}

INSTANTIATE_TEST_SUITE_P(, ForwardChoices, testing::ValuesIn(valid_choices()),
                         [](const auto& each) {
                           std::string name = "with";
                           for (unsigned bit = 0; bit < kChoices.size(); ++bit) {
                             if ((each.param >> bit & 1U) != 0)
                               name += concat("_", kChoices.at(bit));
                           }
                           return name;
                         });

}  // namespace
}  // namespace foveate::support

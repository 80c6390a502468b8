// A step's schedule and the query hint, from the C API to a back end's plan.
#include <cstring>

#include "api/plan_cache.hpp"
#include "api/support.hpp"
#include "foveate/foveate.hpp"
#include "problem/validate.hpp"

namespace foveate::support {
namespace {

using enum Operand;
using BackendPlan = ScriptedPlan::Plan;  // the wrapper has a Plan too

constexpr std::size_t kScheduleBytes = 512;

// Two sequences of three packed queries, over three and five cached keys.
class Step : public Sample {
 public:
  Step() {
    set(kQ, {6, 4, 8});
    set(kOut, {6, 4, 6});
    set_integers(kCuSeqlensQ, {0, 3, 6});
    set_integers(kCacheSeqlens, {3, 5});
    problem.scheduled = 1;
  }

  void set_integers(Operand operand, const std::vector<int>& values) {
    std::memcpy(set(operand, {std::ssize(values)}).data, values.data(),
                values.size() * sizeof(int));
  }
};

// Its schedule is the first length, which a run copies to the output.
class SchedulingPlan : public BackendPlan {
 public:
  std::size_t workspace_bytes() const override { return 0; }
  std::string summary() const override { return "scheduling"; }
  std::size_t step_schedule_bytes() const override { return kScheduleBytes; }
  void fill_step_schedule(const Buffers& buffers) const override {
    std::memcpy(buffers.step_schedule, buffers.data[kCacheSeqlens], sizeof(int));
  }
  void run(const Buffers& buffers) const override {
    std::memcpy(buffers.data[kOut], buffers.step_schedule, sizeof(int));
  }

  static std::unique_ptr<BackendPlan> make(const Problem& /*problem*/,
                                           const gpu::DeviceInfo& /*device*/) {
    return std::make_unique<SchedulingPlan>();
  }
};

constexpr Backend kScheduling{
    "scheduling", 1, FOVEATE_DEVICE_CPU, always_supports, SchedulingPlan::make, {Feature::kCache}};
constexpr std::array kBackends{&kScheduling};

class StepSchedule : public testing::Test {
 protected:
  StepSchedule() {
    step.problem.step_schedule = room.data();
    step.problem.step_schedule_size = kScheduleBytes;
  }

  // Of both filling and running.
  void expect_refusal(const char* message) const {
    EXPECT_TRUE(fails([&] { plan->fill_step_schedule(&step.problem, nullptr); },
                      FOVEATE_INVALID_ARGUMENT, message));
    EXPECT_TRUE(fails([&] { plan->run(&step.problem, nullptr, 0, nullptr); },
                      FOVEATE_INVALID_ARGUMENT, message));
  }

  alignas(FOVEATE_WORKSPACE_ALIGNMENT) std::array<char, 2 * kScheduleBytes> room{};
  Step step;
  PlanCache cache{4, kBackends};
  PlanCache::Entry plan = cache.get(step.description());  // before there is a buffer
};

TEST_F(StepSchedule, OnePlanSizesFillsAndRuns) {
  EXPECT_EQ(plan->step_schedule_bytes(), kScheduleBytes);
  EXPECT_EQ(cache.get(step.description()), plan);
  plan->fill_step_schedule(&step.problem, nullptr);
  plan->run(&step.problem, nullptr, 0, nullptr);
  EXPECT_EQ(std::bit_cast<int>(step.memory[kOut][0]), 3);
}

TEST_F(StepSchedule, FillingNeedsOnlyTheIndexData) {
  for (const Operand operand : {kQ, kK, kV, kOut}) step.tensors[operand].data = nullptr;
  plan->fill_step_schedule(&step.problem, nullptr);
  EXPECT_EQ(room[0], 3);
  step.tensors[kCuSeqlensQ].data = nullptr;
  EXPECT_TRUE(fails([&] { plan->fill_step_schedule(&step.problem, nullptr); },
                    FOVEATE_INVALID_ARGUMENT, "cu_seqlens_q has elements"));
}

TEST_F(StepSchedule, RefusesABadBufferOrAnotherProblem) {
  step.problem.step_schedule_size = kScheduleBytes - 1;
  expect_refusal("step_schedule_size is 511, but the plan needs 512 bytes");
  step.problem.step_schedule_size = kScheduleBytes;
  step.problem.step_schedule = room.data() + 16;
  expect_refusal("must be aligned to 256 bytes");
  step.problem.step_schedule = nullptr;
  expect_refusal("step_schedule must not be NULL");
  step.problem.max_seqlen_q = 3;
  expect_refusal("max_seqlen_q, rounded, is 3, but in the plan it is 0");
  step.problem.scheduled = 0;
  expect_refusal("scheduled is 0, but in the plan it is 1");
}

TEST_F(StepSchedule, NeedsTheFlagAndACache) {
  step.problem.scheduled = 0;
  plan = cache.get(step.description());
  expect_refusal("step_schedule is given, but scheduled is 0");

  Sample uncached;
  uncached.problem.scheduled = 1;
  EXPECT_TRUE(fails([&] { validate(uncached.description()); }, FOVEATE_INVALID_ARGUMENT,
                    "scheduled is 1, but it must be 0 without cache_seqlens"));
}

TEST(StepScheduleOnTheCpu, TakesNoMemoryButChecksTheIndexData) {
  Step step;
  const v1::Plan wrapped(step.problem);
  EXPECT_EQ(wrapped.step_schedule_size(), 0U);
  wrapped.fill_step_schedule(step.problem);
  step.set_integers(kCacheSeqlens, {3, 6});
  try {
    wrapped.fill_step_schedule(step.problem);
    ADD_FAILURE() << "a length past the capacity was accepted";
  } catch (const v1::Error& error) {
    EXPECT_EQ(error.status(), FOVEATE_INVALID_INDEX_DATA);
  }

  step.problem.scheduled = 0;
  EXPECT_THROW(v1::Plan(step.problem).fill_step_schedule(step.problem), v1::Error);
  EXPECT_TRUE(contains(foveate_last_error(), "only a scheduled problem has a schedule"));
  EXPECT_EQ(foveate_plan_step_schedule_size(nullptr), 0U);
  EXPECT_EQ(foveate_plan_fill_step_schedule(nullptr, &step.problem, nullptr),
            FOVEATE_INVALID_ARGUMENT);
}

TEST(QueryHint, IsExactWhenShortAndRoundedUpWhenLong) {
  const auto seen = [](Sample&& sample, std::int64_t hint) {
    sample.problem.max_seqlen_q = hint;
    return validate(sample.description()).max_seqlen_q;
  };
  EXPECT_EQ(seen(Step(), -5), 0);
  EXPECT_EQ(seen(Step(), 127), 127);
  EXPECT_EQ(seen(Step(), 129), 256);
  EXPECT_EQ(seen(Step(), 256), 256);
  EXPECT_EQ(seen(Step(), INT64_MAX), 1 << 30);
  EXPECT_EQ(seen(Sample(), 3), 0);
}

}  // namespace
}  // namespace foveate::support

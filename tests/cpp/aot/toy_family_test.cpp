// A family that exists only here plans, and lists its kernels for a build, without a driver.
#include <dlfcn.h>

#include "aot/list_kernels.hpp"
#include "api/support.hpp"
#include "gpu/runtime/target.hpp"
#include "gpu/steps/family.hpp"
#include "gpu/steps/forward.hpp"
#include "gpu/support.hpp"

namespace foveate::toy {
namespace {

// The size class is the tile's height.
int classify(const Problem& problem, const gpu::DeviceInfo& /*device*/) {
  return problem.rows_q > 1000 ? 256 : 16;
}

std::vector<int> classes(const gpu::Unsized& /*problem*/) { return {16, 256}; }

gpu::KernelSpec configure(const gpu::Unsized& problem, int rows, const std::string& target) {
  const std::string entry = concat("toy_", problem.variant({}, {}).head_dim, "x", rows);
  return {entry, concat("extern \"C\" __global__ void ", entry, "() {}"), target};
}

class ToyPlan final : public gpu::ForwardPlan {
 public:
  ToyPlan(const Problem& posed, const gpu::DeviceInfo& info, int rows)
      : ForwardPlan(posed, info, gpu::plain_target(info)),
        kernel_(*list({configure(problem, rows, target), {32}})) {
    schedule_ = {*this, {Side::kQuery, rows, 64}, problem.schedule};
    add_first_steps(gpu::variant_of(problem, {}, {}), needs_audit());
  }

  std::string summary() const override { return "toy (" + schedule_.summary() + ")"; }

 private:
  void attend(const gpu::Operands& /*operands*/, const gpu::ForwardArguments& arguments,
              gpu::Launches& launches) const override {
    launches.add(kernel_, schedule_.ctas(), &arguments.schedule);
  }

  const gpu::Kernel& kernel_;
};

std::unique_ptr<Plan> plan(const Problem& problem, const gpu::DeviceInfo& device, const int& rows) {
  return std::make_unique<ToyPlan>(problem, device, rows);
}

constexpr gpu::Family<int> kFamily{gpu::plain_target, classify, classes, plan};
constexpr Backend kBackend{"toy",
                           9,
                           FOVEATE_DEVICE_CUDA,
                           support::always_supports,
                           gpu::plan_with<kFamily>,
                           {},
                           gpu::list_kernels_of<kFamily>};
constexpr std::array kBackends{&kBackend};
constexpr const char* kEntry = "forward dtype=fp16 head_dim=40 value_dim=40 packed=true";

bool has_driver() { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

TEST(ToyFamily, PlansForADescribedGpu) {
  const bool had_driver = has_driver();
  Problem problem = aot::problem_of(aot::parse_entry(kEntry), FOVEATE_DEVICE_CUDA);
  problem.rows_q = 100 * 256;
  const gpu::DeviceInfo device{"imagined", 8, 6, 5, 48 << 10, 1 << 20};
  const std::unique_ptr<Plan> made = backend_for(problem, device, kBackends).plan(problem, device);
  EXPECT_EQ(made->summary(), "toy (256x64, dynamic persistent, 5 blocks)");
  EXPECT_GT(made->workspace_bytes(), 0U);
  std::vector<std::string> listed;
  for (const auto& [spec, kernel] : made->kernels) {
    listed.push_back(spec.entry + " " + spec.target);
    EXPECT_EQ(kernel.function, nullptr);
  }
  EXPECT_EQ(joined(listed), "toy_40x256 sm_86, foveate_prepare sm_86");
  EXPECT_EQ(has_driver(), had_driver);
}

using ToyBuild = support::WithNvrtc;

TEST_F(ToyBuild, ListsAKernelForEachClassAndCompilesIt) {
  std::vector<std::string> listed;
  for (const gpu::KernelSpec& spec :
       aot::list_kernels(aot::parse_entry(kEntry), "sm_80", kBackends)) {
    listed.push_back(spec.entry);
    if (!spec.entry.starts_with("toy")) continue;
    const std::vector<char> image = gpu::compile(spec).image;
    EXPECT_TRUE(support::contains({image.begin(), image.end()}, spec.entry));
  }
  EXPECT_EQ(joined(listed), "foveate_combine_splits, foveate_prepare, toy_40x16, toy_40x256");
}

}  // namespace
}  // namespace foveate::toy

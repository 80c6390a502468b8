// foveate/sparse.h as a C program uses it, on the CPU.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <memory>

#include "api/support.hpp"
#include "sparse/sparse_support.hpp"

namespace foveate {
namespace {

using OwnedSparsePlan =
    std::unique_ptr<foveate_sparse_plan, decltype(&foveate_sparse_plan_destroy)>;

// One query and four keys of two columns, whose second is the value. The dot products are 3, 0,
// 2, 1.
class SparseApi : public testing::Test {
 protected:
  SparseApi() {
    foveate_sparse_problem_init(&attention, sizeof attention);
    foveate_top_keys_problem_init(&indexer, sizeof indexer);
    attention.q = indexer.q = tensors.add(FOVEATE_FLOAT32, {1, 1, 1, 2}, q.data());
    attention.k = indexer.k = tensors.add(FOVEATE_FLOAT32, {1, 4, 1, 2}, k.data());
    attention.indices = indexer.indices = tensors.add(FOVEATE_INT32, {1, 1, 1, 2}, indices.data());
    attention.out = tensors.add(FOVEATE_FLOAT32, {1, 1, 1, 2}, out.data());
    attention.scale = 1;
  }

  template <class Problem>
  static OwnedSparsePlan planned(foveate_status (*create)(const Problem*, foveate_sparse_plan**),
                                 const Problem& problem) {
    foveate_sparse_plan* plan = nullptr;
    create(&problem, &plan);
    return {plan, &foveate_sparse_plan_destroy};
  }

  foveate_status run(const OwnedSparsePlan& plan) {
    return foveate_sparse_plan_run(plan.get(), workspace->bytes.data(), workspace->bytes.size(),
                                   nullptr);
  }

  testing::AssertionResult is_refused(const std::string& text) const {
    if (planned(foveate_sparse_plan_create, attention))
      return testing::AssertionFailure() << "planned";
    return support::contains(foveate_last_error(), text);
  }

  struct alignas(FOVEATE_WORKSPACE_ALIGNMENT) Workspace {
    std::array<char, 1 << 17> bytes;
  };

  std::array<float, 2> q{1, 0};
  std::array<float, 8> k{3, 10, 0, 20, 2, 30, 1, 40};
  std::array<int, 2> indices{};
  std::array<float, 2> out{};
  support::Tensors tensors;
  foveate_sparse_problem attention{};
  foveate_top_keys_problem indexer{};
  std::unique_ptr<Workspace> workspace = std::make_unique<Workspace>();
};

TEST_F(SparseApi, PlansRunAgainOnNewDataAtTheirAddresses) {
  const OwnedSparsePlan select = planned(foveate_top_keys_plan_create, indexer);
  const OwnedSparsePlan attend = planned(foveate_sparse_plan_create, attention);
  ASSERT_TRUE(select && attend) << foveate_last_error();
  EXPECT_TRUE(support::contains(foveate_sparse_plan_summary(attend.get()), "cpu"));
  const float first = 1 / (1 + std::exp(-1.0F));

  ASSERT_EQ(run(select), FOVEATE_OK);
  ASSERT_EQ(run(attend), FOVEATE_OK);
  EXPECT_EQ(indices, (std::array{0, 2}));
  EXPECT_FLOAT_EQ(out[1], 10 * first + 30 * (1 - first));

  q[0] = -1;
  ASSERT_EQ(run(select), FOVEATE_OK);
  ASSERT_EQ(run(attend), FOVEATE_OK);
  EXPECT_EQ(indices, (std::array{1, 3}));
  EXPECT_FLOAT_EQ(out[1], 20 * first + 40 * (1 - first));
}

TEST_F(SparseApi, ARunChecksItsWorkspaceAndStream) {
  const OwnedSparsePlan plan = planned(foveate_sparse_plan_create, attention);
  const std::size_t size = foveate_sparse_plan_workspace_size(plan.get());
  char* room = workspace->bytes.data();
  EXPECT_EQ(foveate_sparse_plan_run(plan.get(), room, size, nullptr), FOVEATE_OK);
  EXPECT_EQ(foveate_sparse_plan_run(plan.get(), room, size - 1, nullptr), FOVEATE_INVALID_ARGUMENT);
  EXPECT_EQ(foveate_sparse_plan_run(plan.get(), room + 8, size, nullptr), FOVEATE_INVALID_ARGUMENT);
  EXPECT_EQ(foveate_sparse_plan_run(plan.get(), room, size, room), FOVEATE_INVALID_ARGUMENT);
  EXPECT_EQ(foveate_sparse_plan_run(nullptr, room, size, nullptr), FOVEATE_INVALID_ARGUMENT);
}

TEST_F(SparseApi, AProblemsFaultIsNamed) {
  const foveate_sparse_problem sound = attention;
  attention.struct_size = 0;
  EXPECT_TRUE(is_refused("struct_size 0"));
  attention = sound;
  attention.indices = nullptr;
  EXPECT_TRUE(is_refused("indices is missing"));
  attention = sound;
  attention.dq = sound.q;
  EXPECT_TRUE(is_refused("dq is given, but the forward pass"));
  attention = sound;
  attention.out = sound.q;
  EXPECT_TRUE(is_refused("out is at the same address as q"));
  attention = sound;
  attention.splits = 2;
  EXPECT_TRUE(is_refused("splits is set, but it needs cache_seqlens"));
  attention = sound;
  attention.backend = FOVEATE_BACKEND_HOPPER;
  EXPECT_TRUE(is_refused("doesn't run on the CPU"));
  attention = sound;
  attention.mass = tensors.add(FOVEATE_FLOAT32, {1, 1, 1, 3});
  EXPECT_TRUE(is_refused("must be (1, 1, 1, 2) to match indices"));
}

}  // namespace
}  // namespace foveate

// The sparse passes on a GPU: what their plans share, and how each is made.
#pragma once

#include <memory>
#include <optional>

#include "gpu/runtime/runtime.hpp"
#include "gpu/sparse/configs.hpp"
#include "kernels/sparse/params.hpp"
#include "problem/sparse_workspace.hpp"

namespace foveate::sparse {

// The launches of one run.
class Launches {
 public:
  Launches(void* workspace, void* stream) : workspace_(workspace), stream_(stream) {}

  template <class T>
  T* at(SparseWorkspace::Piece<T> piece) const {
    return piece.in(workspace_);
  }

  // A kernel takes all of its work with however many CTAs it gets.
  void add(const gpu::Kernel& kernel, i64 ctas, const void* params,
           gpu::Start start = gpu::Start::kAfterPrevious) const;

 private:
  void* workspace_;
  void* stream_;
};

class Plan : public SparsePlan {
 public:
  std::size_t workspace_bytes() const final { return room_.bytes(); }
  std::string summary() const final;
  void run(void* workspace, void* stream) const final;

  gpu::KernelList kernels;  // to be loaded before a run

 protected:
  Plan(const SparseProblem& problem, gpu::DeviceInfo device);

  // `params` has the operands, and the table of queries, which prepare() fills.
  virtual void launch(Params params, const Launches& launches) const = 0;

  const gpu::Kernel* list(gpu::ListedKernel listed) {
    return &kernels.emplace_back(std::move(listed)).kernel;
  }
  const gpu::Kernel* list(const Config& config) { return list(kernel_of(config, target_)); }
  const gpu::Kernel* list(Small kernel) {
    return list(kernel_of(kernel, element_of(problem_.dense.dtype), target_));
  }

  // Also clears params.sums.
  void prepare(const Params& params, const Launches& launches) const;

  // Of that many heads, over all the groups of all the queries.
  i64 count_tiles(int rows) const;
  // Of a small kernel that gives each of these a warp.
  static i64 ctas_for_warps(i64 count) { return ceil_div<i64>(count, kSmallThreads / 32); }
  kernels::Strided<u16> halfwords(Operand operand) const;

  const SparseProblem problem_;
  const rules::SparseOperands& operands_ = problem_.operands;
  const gpu::DeviceInfo device_;
  const std::string target_;
  SparseWorkspace room_;

 private:
  const gpu::Kernel* prepare_ = nullptr;
  SparseWorkspace::Piece<rules::Query> queries_;
  SparseWorkspace::Piece<int> disordered_;
};

// A pure function, which needs no driver.
std::unique_ptr<Plan> plan(const SparseProblem& problem, const gpu::DeviceInfo& device);

std::unique_ptr<Plan> plan_forward(const SparseProblem& problem, const gpu::DeviceInfo& device);
std::unique_ptr<Plan> plan_gradients(const SparseProblem& problem, const gpu::DeviceInfo& device);
std::unique_ptr<Plan> plan_top_keys(const SparseProblem& problem, const gpu::DeviceInfo& device);

}  // namespace foveate::sparse

// Foveate for C++17 and later: the C API with exceptions, and a plan that frees itself.
#ifndef FOVEATE_FOVEATE_HPP
#define FOVEATE_FOVEATE_HPP

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <stdexcept>

#include "foveate/foveate.h"

// The inline namespace keeps these names apart from those inside the library.
namespace foveate {  // NOLINT(modernize-concat-nested-namespaces): that needs C++20
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(foveate_status status, const char* message)
      : std::runtime_error(message), status_(status) {}

  foveate_status status() const noexcept { return status_; }

 private:
  foveate_status status_;
};

// Throws unless a call of the C API succeeded.
inline void check(foveate_status status) {
  if (status != FOVEATE_OK) throw Error(status, foveate_last_error());
}

// A contiguous tensor; change `strides` afterwards for any other layout.
inline foveate_tensor make_tensor(void* data, foveate_dtype dtype,
                                  std::initializer_list<std::int64_t> shape) {
  foveate_tensor tensor;
  check(foveate_tensor_init(&tensor, sizeof tensor, data, dtype,
                            static_cast<std::int32_t>(shape.size()), shape.begin()));
  return tensor;
}

// A problem with every default and no tensors.
inline foveate_problem make_problem() {
  foveate_problem problem;
  check(foveate_problem_init(&problem, sizeof problem));
  return problem;
}

class Plan {
 public:
  explicit Plan(const foveate_problem& problem) {
    foveate_plan* plan = nullptr;
    check(foveate_plan_create(&problem, &plan));
    plan_.reset(plan);
  }

  std::size_t workspace_size() const { return foveate_plan_workspace_size(plan_.get()); }
  std::int32_t splits() const { return foveate_plan_splits(plan_.get()); }
  const char* summary() const { return foveate_plan_summary(plan_.get()); }
  std::size_t step_schedule_size() const { return foveate_plan_step_schedule_size(plan_.get()); }

  void fill_step_schedule(const foveate_problem& problem, void* stream = nullptr) const {
    check(foveate_plan_fill_step_schedule(plan_.get(), &problem, stream));
  }

  void run(const foveate_problem& problem, void* workspace, std::size_t workspace_size,
           void* stream = nullptr) const {
    check(foveate_plan_run(plan_.get(), &problem, workspace, workspace_size, stream));
  }

 private:
  struct Destroy {
    void operator()(foveate_plan* plan) const { foveate_plan_destroy(plan); }
  };

  std::unique_ptr<foveate_plan, Destroy> plan_;
};

}  // namespace v1
}  // namespace foveate

#endif

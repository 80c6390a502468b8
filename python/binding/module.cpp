// The extension module foveate._native. _native.pyi documents its functions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "foveate/foveate.h"
#include "operands.hpp"
#include "outline.hpp"
#include "sparse.hpp"
#include "status.hpp"
#include "tensors.hpp"

namespace foveate::python {
namespace {

// `gpu` is a device's index, or -1 for the CPU.
foveate_device_type device_type_of(int gpu) {
  return gpu >= 0 ? FOVEATE_DEVICE_CUDA : FOVEATE_DEVICE_CPU;
}

// What both kinds of problem have. Their tensors must be set.
template <class AnyProblem>
void set_direction_and_device(AnyProblem& problem, int gpu, int threads) {
  problem.direction = problem.dout != nullptr ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
  problem.device_type = device_type_of(gpu);
  problem.device_index = greater(gpu, 0);
  problem.threads = threads;
}

using Plan = std::unique_ptr<foveate_plan, decltype(&foveate_plan_destroy)>;

Plan make_plan(const foveate_problem& problem, bool warms_up) {
  if (warms_up) check_without_gil([&] { return foveate_warm_up(&problem); });
  foveate_plan* plan = nullptr;
  check_without_gil([&] { return foveate_plan_create(&problem, &plan); });
  return {plan, &foveate_plan_destroy};
}

// `options` is a foveate._call._options.Options.
void set_options(const nb::tuple& options, foveate_problem& problem) {
  problem.scale = nb::cast<std::optional<double>>(options[0]).value_or(problem.scale);
  problem.window_left = nb::cast<std::int64_t>(options[1]);
  problem.window_right = nb::cast<std::int64_t>(options[2]);
  problem.chunk = nb::cast<std::int64_t>(options[3]);
  problem.causal = nb::cast<bool>(options[4]) ? 1 : 0;
  problem.deterministic = nb::cast<bool>(options[5]) ? 1 : 0;
  problem.softcap = nb::cast<double>(options[6]);
  problem.dropout = nb::cast<double>(options[7]);
  problem.splits = nb::cast<std::int32_t>(options[8]);
  problem.batch_invariant = nb::cast<bool>(options[9]) ? 1 : 0;
  problem.rotary_interleaved = nb::cast<bool>(options[10]) ? 1 : 0;
  problem.keep = nb::cast<std::int64_t>(options[11]);
  nb::try_cast(options[12], problem.max_seqlen_q);  // a hint past 64 bits says nothing
  problem.key_stride = nb::cast<std::int64_t>(options[13]);
  problem.key_offset = nb::cast<std::int64_t>(options[14]);
}

// It points into `descriptions`.
foveate_problem problem_of(const nb::dict& tensors, const nb::tuple& options, int gpu, int threads,
                           foveate_backend backend, foveate_schedule schedule,
                           PerOperand<foveate_tensor>& descriptions) {
  foveate_problem problem;
  check(foveate_problem_init(&problem, sizeof problem));
  set_operands(tensors, descriptions, problem);
  set_options(options, problem);
  set_direction_and_device(problem, gpu, threads);
  if (nb::cast<bool>(options[16])) problem.direction = FOVEATE_TANGENT;
  problem.backend = backend;
  problem.schedule = schedule;
  return problem;
}

nb::str run(const nb::dict& tensors, const nb::tuple& options, int gpu, const nb::int_& stream,
            int threads, foveate_backend backend, foveate_schedule schedule, bool warms_up,
            nb::handle allocate, bool heads_first) {
  PerOperand<foveate_tensor> descriptions;
  const foveate_problem problem =
      problem_of(tensors, options, gpu, threads, backend, schedule, descriptions);
  if (heads_first) put_lengths_first(descriptions);
  void* const queue = PyLong_AsVoidPtr(stream.ptr());

  const Plan plan = make_plan(problem, warms_up);
  const std::size_t bytes = foveate_plan_workspace_size(plan.get());
  // On the CPU, PyTorch's allocator aligns less than the library needs.
  std::size_t space = bytes + FOVEATE_WORKSPACE_ALIGNMENT;
  const nb::object owner = bytes == 0 ? nb::object() : allocate(tensors["q"], space);
  void* workspace = bytes == 0 ? nullptr : address_of(owner);
  std::align(FOVEATE_WORKSPACE_ALIGNMENT, bytes, workspace, space);
  check_without_gil(
      [&] { return foveate_plan_run(plan.get(), &problem, workspace, bytes, queue); });
  return nb::str(foveate_plan_summary(plan.get()));
}

nb::object fill_schedule(const nb::dict& tensors, const nb::tuple& options, int gpu,
                         const nb::int_& stream, int threads, foveate_backend backend,
                         foveate_schedule schedule, bool warms_up, nb::handle allocate) {
  PerOperand<foveate_tensor> descriptions;
  foveate_problem problem =
      problem_of(tensors, options, gpu, threads, backend, schedule, descriptions);
  const bool refills = problem.scheduled != 0;
  problem.scheduled = 1;
  void* const queue = PyLong_AsVoidPtr(stream.ptr());

  const Plan plan = make_plan(problem, warms_up);
  const std::size_t bytes = foveate_plan_step_schedule_size(plan.get());
  const std::size_t space = bytes == 0 ? 0 : bytes + FOVEATE_WORKSPACE_ALIGNMENT;
  nb::object buffer = refills ? tensors["step_schedule"] : allocate(tensors["q"], space);
  set_step_schedule(Describer()("schedule", buffer), problem);
  if (problem.step_schedule_size < bytes) {
    throw value_error("schedule is too small: it has ", problem.step_schedule_size,
                      " bytes, but this call needs ", bytes,
                      "; expected one first made for this kind of layer");
  }
  check_without_gil([&] { return foveate_plan_fill_step_schedule(plan.get(), &problem, queue); });
  return buffer;
}

std::size_t mask_summary_words(const std::vector<std::int64_t>& shape) {
  foveate_tensor mask;
  check(foveate_tensor_init(&mask, sizeof mask, nullptr, FOVEATE_BOOL,
                            static_cast<std::int32_t>(shape.size()), shape.data()));
  return summary_words(&mask);
}

void summarize_mask(nb::handle mask, nb::handle summary, int gpu, const nb::int_& stream,
                    int threads) {
  const foveate_tensor description = Describer()("mask", mask);
  const auto bytes = nb::cast<std::size_t>(summary.attr("nbytes"));
  void* const data = address_of(summary);
  void* const queue = PyLong_AsVoidPtr(stream.ptr());
  check_without_gil([&] {
    return foveate_mask_summarize(&description, device_type_of(gpu), greater(gpu, 0), threads, data,
                                  bytes, queue);
  });
}

// Owns the descriptions that a merge points to.
class MergeOperands {
 public:
  explicit MergeOperands(const nb::dict& tensors) : tensors_(tensors) {}

  const foveate_tensor* one(const char* name) {
    return tensors_.contains(name) ? add(name, tensors_[name]) : nullptr;
  }

  const foveate_tensor* const* each(const char* name, std::size_t parts) {
    if (!tensors_.contains(name)) return nullptr;
    std::vector<const foveate_tensor*>& list = lists_.emplace_back();
    for (std::size_t i = 0; i < parts; ++i) {
      list.push_back(add(std::string(name) + "[" + std::to_string(i) + "]", tensors_[name][i]));
    }
    return list.data();
  }

 private:
  const foveate_tensor* add(const std::string& name, const nb::object& tensor) {
    return &descriptions_.emplace_back(describe_(names_.emplace_back(name).c_str(), tensor));
  }

  nb::dict tensors_;
  Describer describe_;
  std::deque<std::string> names_;
  std::deque<foveate_tensor> descriptions_;
  std::deque<std::vector<const foveate_tensor*>> lists_;
};

void merge(const nb::dict& tensors, int gpu, const nb::int_& stream, int threads) {
  foveate_merge_problem problem;
  check(foveate_merge_problem_init(&problem, sizeof problem));
  MergeOperands operands(tensors);
  const std::size_t parts = nb::len(nb::handle(tensors["outs"]));
  problem.parts = static_cast<std::int64_t>(parts);
  problem.outs = operands.each("outs", parts);
  problem.lses = operands.each("lses", parts);
  problem.out = operands.one("out");
  problem.lse = operands.one("lse");
  problem.out_residuals = operands.each("out_residuals", parts);
  problem.out_residual = operands.one("out_residual");
  problem.dout = operands.one("dout");
  problem.dlse = operands.one("dlse");
  problem.douts = operands.each("douts", parts);
  problem.dlses = operands.each("dlses", parts);
  set_direction_and_device(problem, gpu, threads);
  void* const queue = PyLong_AsVoidPtr(stream.ptr());
  check_without_gil([&] { return foveate_merge(&problem, queue); });
}

nb::str system_report() {
  const char* json = nullptr;
  check_without_gil([&] { return foveate_system_report(&json); });
  return nb::str(json);
}

nb::tuple cpu_limits(nb::handle tensor, int threads) {
  const foveate_tensor memory = Describer()("memory", tensor);
  if (!nb::cast<bool>(tensor.attr("is_cpu")) || !nb::cast<bool>(tensor.attr("is_contiguous")())) {
    throw nb::value_error("expected a contiguous tensor on the CPU");
  }
  const auto bytes = nb::cast<std::size_t>(tensor.attr("nbytes"));
  double flop_rate = 0;
  double read_rate = 0;
  check_without_gil([&] {
    return foveate_measure_cpu(memory.dtype, threads, memory.data, bytes, &flop_rate, &read_rate);
  });
  return nb::make_tuple(flop_rate, read_rate);
}

void add_library_folder(const nb::bytes& folder) {
  check(foveate_add_library_folder(folder.c_str()));
}

void define(nb::module_& module) {
  import_torch();
  const nb::exception<LayoutError> layout_error(module, "LayoutError", PyExc_NotImplementedError);
  module.def("run", &run);
  module.def("are_plain", &are_plain);
  module.def("lie_apart", &lie_apart);
  module.def("outline", &outline, nb::arg(), nb::arg().none(), nb::arg());
  module.def("fill_schedule", &fill_schedule);
  module.def("mask_summary_words", &mask_summary_words);
  module.def("summarize_mask", &summarize_mask);
  module.def("merge", &merge);
  define_sparse(module);
  module.def("system_report", &system_report);
  module.def("cpu_limits", &cpu_limits);
  module.def("add_library_folder", &add_library_folder);
  module.def("clear_plans", &foveate_plan_cache_clear);
  define_flex(module);
  module.def("version", &foveate_version);
}

}  // namespace
}  // namespace foveate::python

NB_MODULE(_native, module) { foveate::python::define(module); }

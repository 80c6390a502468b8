// The extension module foveate._native. _native.pyi documents its functions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>

#include "foveate/foveate.h"
#include "operands.hpp"

namespace foveate::python {
namespace {

class LayoutError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

PyObject* exception_for(foveate_status status) {
  switch (status) {
    case FOVEATE_INVALID_ARGUMENT:
    case FOVEATE_INVALID_INDEX_DATA:
      return PyExc_ValueError;
    case FOVEATE_INVALID_DTYPE:
      return PyExc_TypeError;
    case FOVEATE_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case FOVEATE_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

void check(foveate_status status) {
  if (status == FOVEATE_OK) return;
  if (status == FOVEATE_UNSUPPORTED_LAYOUT) throw LayoutError(foveate_last_error());
  // Unlike PyErr_SetString, this survives a path or a compiler log that isn't UTF-8.
  PyErr_Format(exception_for(status), "%s", foveate_last_error());
  throw nb::python_error();
}

// For calls that may take long: compiling, computing on the CPU, or waiting on a full GPU queue.
template <class Call>
void check_without_gil(const Call& call) {
  foveate_status status = FOVEATE_OK;
  {
    const nb::gil_scoped_release released;
    status = call();
  }
  check(status);
}

using Plan = std::unique_ptr<foveate_plan, decltype(&foveate_plan_destroy)>;

Plan make_plan(const foveate_problem& problem) {
  foveate_plan* plan = nullptr;
  check_without_gil([&] { return foveate_plan_create(&problem, &plan); });
  return {plan, &foveate_plan_destroy};
}

// Scratch memory from PyTorch's allocator, which on the CPU aligns less than the library needs.
struct Workspace {
  nb::object owner;
  void* data = nullptr;
  std::size_t bytes = 0;
};

Workspace make_workspace(std::size_t bytes, nb::handle allocate, const nb::dict& tensors) {
  if (bytes == 0) return {};
  std::size_t space = bytes + FOVEATE_WORKSPACE_ALIGNMENT;
  const nb::object owner = allocate(tensors["q"], space);
  void* data = address_of(owner);
  return {owner, std::align(FOVEATE_WORKSPACE_ALIGNMENT, bytes, data, space), bytes};
}

// `options` is a foveate._options.Options.
void set_options(const nb::tuple& options, foveate_problem& problem) {
  problem.scale = nb::cast<std::optional<double>>(options[0]).value_or(problem.scale);
  problem.window_left = nb::cast<std::int64_t>(options[1]);
  problem.window_right = nb::cast<std::int64_t>(options[2]);
  problem.chunk = nb::cast<std::int64_t>(options[3]);
  problem.causal = nb::cast<bool>(options[4]) ? 1 : 0;
  problem.deterministic = nb::cast<bool>(options[5]) ? 1 : 0;
}

nb::str run(const nb::dict& tensors, const nb::tuple& options, int gpu, const nb::int_& stream,
            int threads, foveate_backend backend, foveate_schedule schedule, nb::handle allocate) {
  foveate_problem problem;
  check(foveate_problem_init(&problem, sizeof problem));
  const Operands operands(tensors, problem);
  set_options(options, problem);
  problem.direction = problem.dout != nullptr ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
  if (gpu >= 0) {
    problem.device_type = FOVEATE_DEVICE_CUDA;
    problem.device_index = gpu;
  }
  problem.threads = threads;
  problem.backend = backend;
  problem.schedule = schedule;

  const Plan plan = make_plan(problem);
  const Workspace workspace =
      make_workspace(foveate_plan_workspace_size(plan.get()), allocate, tensors);
  void* const queue = PyLong_AsVoidPtr(stream.ptr());
  check_without_gil([&] {
    return foveate_plan_run(plan.get(), &problem, workspace.data, workspace.bytes, queue);
  });
  return nb::str(foveate_plan_summary(plan.get()));
}

nb::str system_report() {
  const char* json = nullptr;
  check_without_gil([&] { return foveate_system_report(&json); });
  return nb::str(json);
}

nb::tuple cpu_limits(nb::handle tensor, int threads) {
  foveate_problem problem;
  nb::dict tensors;
  tensors["k"] = tensor;
  const Operands operands(tensors, problem);
  if (!nb::cast<bool>(tensor.attr("is_cpu")) || !nb::cast<bool>(tensor.attr("is_contiguous")())) {
    throw nb::value_error("expected a contiguous tensor on the CPU");
  }
  const auto bytes = nb::cast<std::size_t>(tensor.attr("nbytes"));
  double flop_rate = 0;
  double read_rate = 0;
  check_without_gil([&] {
    return foveate_measure_cpu(problem.k->dtype, threads, problem.k->data, bytes, &flop_rate,
                               &read_rate);
  });
  return nb::make_tuple(flop_rate, read_rate);
}

void add_library_folder(const nb::bytes& folder) {
  check(foveate_add_library_folder(folder.c_str()));
}

void define(nb::module_& module) {
  Operands::import_torch();
  const nb::exception<LayoutError> layout_error(module, "LayoutError", PyExc_NotImplementedError);
  module.def("run", &run);
  module.def("system_report", &system_report);
  module.def("cpu_limits", &cpu_limits);
  module.def("add_library_folder", &add_library_folder);
  module.def("clear_plans", &foveate_plan_cache_clear);
  module.def("version", &foveate_version);
}

}  // namespace
}  // namespace foveate::python

NB_MODULE(_native, module) { foveate::python::define(module); }

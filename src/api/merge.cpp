// Checks the tensors of a merge.
#include <string>

#include "api/edition.hpp"
#include "api/planless.hpp"
#include "cpu/small_kernels.hpp"
#include "gpu/steps/merge.hpp"
#include "problem/pointers.hpp"
#include "problem/shapes.hpp"
#include "problem/validate.hpp"

namespace foveate {
namespace {

void check_presence(const foveate_merge_problem& problem) {
  const bool forward = problem.direction == FOVEATE_FORWARD;
  const auto check = [&](const char* name, const void* given, bool used, bool required) {
    const Use use = required ? Use::kReads : Use::kReadsIfGiven;
    check_use(name, given != nullptr, used ? use : Use::kUnused, problem.direction);
  };
  check("outs", problem.outs, true, true);
  check("lses", problem.lses, true, true);
  check("out", problem.out, forward, true);
  check("lse", problem.lse, forward, false);
  check("dout", problem.dout, !forward, true);
  check("dlse", problem.dlse, !forward, false);
  check("douts", problem.douts, !forward, true);
  check("dlses", problem.dlses, !forward, true);
  check("out_residuals", problem.out_residuals, forward, false);
  check("out_residual", problem.out_residual, forward, false);
  if (problem.parts < 1 || problem.parts > FOVEATE_MAX_MERGE_PARTS) {
    fail(FOVEATE_INVALID_ARGUMENT, "parts is ", problem.parts, ", but it must be from 1 to ",
         int{FOVEATE_MAX_MERGE_PARTS});
  }
}

// Checks the tensors of a merge against each other, and turns them into views.
class Reader {
 public:
  explicit Reader(const TensorDescription& first_out)
      : packed_(first_out.rank == 3), dtype_of_parts_(first_out.dtype) {}

  std::vector<rules::Part> parts(const std::string& prefix, const foveate_tensor* const* outs,
                                 const foveate_tensor* const* lses, int count, bool written) {
    std::vector<rules::Part> parts;
    for (int i = 0; i < count; ++i) {
      const std::string index = std::string("[").append(std::to_string(i)).append("]");
      const std::string name = std::string(prefix).append("outs").append(index);
      parts.push_back(
          {read(name, outs[i], value_axes_, written),
           statistics(std::string(prefix).append("lses").append(index), lses[i], written)});
      check_dtype(name.c_str(), outs[i]->dtype, dtype_of_parts_, "outs[0]");
    }
    return parts;
  }

  rules::Part result(const std::string& prefix, const foveate_tensor* out,
                     const foveate_tensor* lse, bool written) {
    return {read(prefix + "out", out, value_axes_, written),
            lse == nullptr ? rules::View{} : statistics(prefix + "lse", lse, written)};
  }

  char* residual(const std::string& name, const foveate_tensor* given, const foveate_tensor& out,
                 bool written) {
    require_pointer(given, name.c_str());
    const TensorDescription tensor = describe(name.c_str(), *given);
    check_dtype(name.c_str(), tensor.dtype, FOVEATE_INT8);
    if (out.dtype == FOVEATE_FLOAT32) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but a float32 out has none");
    }
    const rules::View view = locate(name, given, tensor, value_axes_, written);
    for (int axis = 0; axis < out.rank && !tensor.empty(); ++axis) {
      if (out.shape[axis] > 1 && given->strides[axis] != out.strides[axis]) {
        fail(FOVEATE_UNSUPPORTED_LAYOUT, name, " has strides ", strides_text(tensor),
             ", but it must have those of its out");
      }
    }
    return view.data;
  }

  rules::MergeShape shape() const {
    return {packed_ ? 1 : shapes_.size(Dimension::kSequences), shapes_.size(Dimension::kRowsQ),
            shapes_.size(Dimension::kHeads), shapes_.size(Dimension::kValueDim)};
  }

 private:
  struct Access {
    std::string name;
    const void* address;
  };

  rules::View statistics(const std::string& name, const foveate_tensor* tensor, bool written) {
    const rules::View view = read(name, tensor, statistic_axes_, written);
    check_dtype(name.c_str(), tensor->dtype, FOVEATE_FLOAT32);
    return view;
  }

  rules::View read(const std::string& name, const foveate_tensor* given, const Axes& axes,
                   bool written) {
    require_pointer(given, name.c_str());
    const TensorDescription tensor = describe(name.c_str(), *given);
    check_floating(name.c_str(), tensor.dtype);
    return locate(name, given, tensor, axes, written);
  }

  rules::View locate(const std::string& name, const foveate_tensor* given,
                     const TensorDescription& tensor, const Axes& axes, bool written) {
    const Layout layout = shapes_.match(name.c_str(), axes, tensor);
    check_strides(name.c_str(), tensor, written);
    if (!tensor.empty()) {
      check_address(name.c_str(), given->data, bytes_of(tensor.dtype));
      // Inputs are read first, so every pair with an output in it is seen.
      for (const Access& other : accesses_) {
        if (written && other.address == given->data)
          fail_for_shared_address(name.c_str(), other.name.c_str());
      }
      accesses_.push_back({name, given->data});
    }
    return view_of(layout, given->data);
  }

  bool packed_;
  foveate_dtype dtype_of_parts_;
  Dimension batch_ = packed_ ? Dimension::kNone : Dimension::kBatch;
  Axes value_axes_{batch_, Dimension::kRowsQ, Dimension::kHeads, Dimension::kValueDim};
  Axes statistic_axes_{batch_, Dimension::kHeads, Dimension::kRowsQ};
  ShapeMatcher shapes_{packed_ ? OperandSet{Operand::kCuSeqlensQ} : OperandSet{}};
  std::vector<Access> accesses_;
};

Merge read_merge(const foveate_merge_problem& problem) {
  const auto count = static_cast<int>(problem.parts);
  require_pointer(problem.outs[0], "outs[0]");
  Reader reader(describe("outs[0]", *problem.outs[0]));
  Merge job;
  job.parts = reader.parts("", problem.outs, problem.lses, count, false);
  for (int i = 0; i < count && problem.out_residuals != nullptr; ++i) {
    job.parts[i].residual = reader.residual(concat("out_residuals[", i, "]"),
                                            problem.out_residuals[i], *problem.outs[i], false);
  }
  if (problem.direction == FOVEATE_FORWARD) {
    job.result = reader.result("", problem.out, problem.lse, true);
    if (problem.out_residual != nullptr) {
      job.result.residual =
          reader.residual("out_residual", problem.out_residual, *problem.out, true);
    }
  } else {
    job.result = reader.result("d", problem.dout, problem.dlse, false);
    job.gradients = reader.parts("d", problem.douts, problem.dlses, count, true);
  }
  job.shape = reader.shape();
  return job;
}

}  // namespace

void merge(const foveate_merge_problem* given, void* stream) {
  const foveate_merge_problem problem = completed(given);
  check_direction(problem.direction);
  check_device(problem.device_type, problem.device_index, problem.threads);
  check_stream(problem.device_type, stream);
  check_presence(problem);
  const Merge job = read_merge(problem);
  const auto entry = [] { return aot::ManifestEntry{"merge"}; };
  serve({problem.device_type, problem.device_index}, entry, [&] {
    if (problem.device_type == FOVEATE_DEVICE_CPU) {
      cpu::merge(job, problem.threads);
    } else {
      gpu::merge(job, problem.device_index, stream, fetch_kernel);
    }
  });
}

}  // namespace foveate

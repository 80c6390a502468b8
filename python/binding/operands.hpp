// Describes PyTorch tensors to the C API. They are read through their Python attributes, so that
// one build serves every PyTorch release.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>

#include "foveate/foveate.h"

namespace foveate::python {

namespace nb = nanobind;

// The address of a tensor's first element.
void* address_of(nb::handle tensor);

// Owns the tensor descriptions that a problem points to.
class Operands {
 public:
  static constexpr std::size_t kCount = 14;

  // Finds PyTorch's dtypes. Call it once, before anything else here.
  static void import_torch();

  // `tensors` maps the names of the problem's fields to tensors on one device, or to None.
  Operands(const nb::dict& tensors, foveate_problem& problem);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

 private:
  std::array<foveate_tensor, kCount> descriptions_{};
};

}  // namespace foveate::python

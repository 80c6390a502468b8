// Describes PyTorch tensors to the C API. They are read through their Python attributes, so that
// one build serves every PyTorch release.
#pragma once

#include <nanobind/nanobind.h>

#include "foveate/foveate.h"

namespace foveate::python {

namespace nb = nanobind;

// Finds PyTorch's dtypes. Call it once, before anything else here.
void import_torch();

// The address of a tensor's first element.
void* address_of(nb::handle tensor);

// Describes the tensors of one call, which must share a device. Each name must outlive it.
class Describer {
 public:
  foveate_tensor operator()(const char* name, nb::handle tensor);

 private:
  void check_device(const char* name, nb::handle tensor);

  const char* first_name_ = nullptr;
  nb::object first_device_;
};

}  // namespace foveate::python

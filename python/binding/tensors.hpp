// Describes PyTorch tensors to the C API. They are read through DLPack or their Python
// attributes, so that one build serves every PyTorch release.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "dlpack.hpp"
#include "status.hpp"

namespace foveate::python {

struct Dtype {
  const char* name;
  foveate_dtype code;
  dlpack::DataType viewed;
};

constexpr std::array<Dtype, 9> kDtypes{{
    {"bfloat16", FOVEATE_BFLOAT16, {dlpack::kBfloat, 16}},
    {"float16", FOVEATE_FLOAT16, {dlpack::kFloat, 16}},
    {"float32", FOVEATE_FLOAT32, {dlpack::kFloat, 32}},
    {"int32", FOVEATE_INT32, {dlpack::kInt, 32}},
    {"float8_e4m3fn", FOVEATE_FLOAT8_E4M3, {dlpack::kFloat8E4M3, 8}},
    {"bool", FOVEATE_BOOL, {dlpack::kBool, 8}},
    {"int64", FOVEATE_INT64, {dlpack::kInt, 64}},
    {"int8", FOVEATE_INT8, {dlpack::kInt, 8}},
    {"float8_e4m3fnuz", FOVEATE_FLOAT8_E4M3_FNUZ, {dlpack::kFloat8E4M3Fnuz, 8}},
}};

// Objects that every call needs. They are never released, since the interpreter may be gone by
// the time static destructors run.
struct Constants {
  std::array<nb::handle, kDtypes.size()> dtypes;
  nb::handle data_ptr;
  nb::handle device;
  nb::handle dtype;
  nb::handle is_neg;
  nb::handle requires_grad;
  nb::handle shape;
  nb::handle stride;
  dlpack::Viewer view;
};
inline Constants constants;

// Call it once, before anything else here.
inline void import_torch() {
  const nb::module_ torch = nb::module_::import_("torch");
  for (std::size_t i = 0; i < kDtypes.size(); ++i) {
    constants.dtypes[i] = nb::getattr(torch, kDtypes[i].name).release();
  }
  constants.data_ptr = PyUnicode_InternFromString("data_ptr");
  constants.device = PyUnicode_InternFromString("device");
  constants.dtype = PyUnicode_InternFromString("dtype");
  constants.is_neg = PyUnicode_InternFromString("is_neg");
  constants.requires_grad = PyUnicode_InternFromString("requires_grad");
  constants.view = dlpack::Viewer(torch);
  constants.shape = PyUnicode_InternFromString("shape");
  constants.stride = PyUnicode_InternFromString("stride");
}

inline std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

inline foveate_dtype dtype_of(const char* name, nb::handle tensor) {
  const nb::object dtype = tensor.attr(constants.dtype);
  for (std::size_t i = 0; i < kDtypes.size(); ++i) {
    if (dtype.is(constants.dtypes[i])) return kDtypes[i].code;
  }
  throw nb::type_error((std::string(name) + " has dtype " + text_of(dtype) +
                        "; expected bfloat16, float16 or float32 for values, also float8_e4m3fn or "
                        "float8_e4m3fnuz, bool for a mask, and int32 for offsets and lengths")
                           .c_str());
}

// The address of a tensor's first element.
inline void* address_of(nb::handle tensor) {
  void* address = PyLong_AsVoidPtr(tensor.attr(constants.data_ptr)().ptr());
  if (address == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return address;
}

// Whether each is surely a plain strided tensor whose memory holds its values.
inline bool are_plain(nb::handle tensors) {
  for (const nb::handle tensor : tensors) {  // NOLINT(readability-use-anyofallof): not a range
    if (!constants.view(tensor) || tensor.attr(constants.is_neg)().is(Py_True)) return false;
  }
  return true;
}

// Whether each of the others surely ends before `out`, or starts after it.
inline bool lie_apart(nb::handle out, nb::handle others) {
  const std::optional<dlpack::View> own = constants.view(out);
  if (!own) return false;
  for (const nb::handle tensor : others) {  // NOLINT(readability-use-anyofallof): not a range
    const std::optional<dlpack::View> other = constants.view(tensor);
    if (!other || other->meets(*own)) return false;
  }
  return true;
}

// Describes the tensors of one call, which must share a device. Each name must outlive it.
class Describer {
 public:
  foveate_tensor operator()(const char* name, nb::handle tensor) {
    const std::optional<dlpack::View> view = constants.view(tensor);
    check_device(name, tensor, view);
    if (const auto viewed = view ? from_view(*view) : std::nullopt) return *viewed;

    const auto shape = nb::cast<nb::tuple>(tensor.attr(constants.shape));
    const auto strides = nb::cast<nb::tuple>(tensor.attr(constants.stride)());
    const std::size_t rank = shape.size();
    if (rank > FOVEATE_MAX_RANK) {
      throw value_error(name, " has ", rank, " dimensions; expected at most ",
                        int{FOVEATE_MAX_RANK});
    }

    foveate_tensor description{};
    description.struct_size = sizeof description;
    description.data = address_of(tensor);
    description.dtype = dtype_of(name, tensor);
    description.rank = static_cast<std::int32_t>(rank);
    for (std::size_t axis = 0; axis < rank; ++axis) {
      description.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
      description.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
    }
    return description;
  }

 private:
  // Nothing for a tensor at fault, which the slower way explains.
  static std::optional<foveate_tensor> from_view(const dlpack::View& view) {
    const auto* const dtype = std::ranges::find(kDtypes, view.dtype, &Dtype::viewed);
    if (dtype == kDtypes.end() || view.rank > FOVEATE_MAX_RANK) return std::nullopt;
    foveate_tensor description{sizeof description, nullptr, dtype->code, view.rank, {}, {}};
    bool empty = view.data == nullptr;
    for (int axis = 0; axis < view.rank; ++axis) {
      description.shape[axis] = view.shape[axis];
      description.strides[axis] = view.strides[axis];
      empty = empty || view.shape[axis] == 0;
    }
    if (!empty) description.data = static_cast<char*>(view.data) + view.byte_offset;
    return description;
  }

  void check_device(const char* name, nb::handle tensor, const std::optional<dlpack::View>& view) {
    if (first_name_ == nullptr) {
      first_name_ = name;
      first_ = nb::borrow(tensor);
      if (view) first_device_ = view->device;
      return;
    }
    if (view && view->device == first_device_) return;
    const nb::object device = tensor.attr(constants.device);
    const nb::object expected = first_.attr(constants.device);
    if (!device.equal(expected)) {
      throw value_error(name, " is on ", text_of(device), ", but ", first_name_, " is on ",
                        text_of(expected), "; expected all tensors on one device");
    }
  }

  const char* first_name_ = nullptr;
  nb::object first_;
  std::optional<dlpack::Device> first_device_;
};

}  // namespace foveate::python

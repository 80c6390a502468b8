#include "operands.hpp"

#include <cstdint>
#include <string>
#include <string_view>

namespace foveate::python {
namespace {

struct Field {
  std::string_view name;
  const foveate_tensor* foveate_problem::* member;
};

constexpr std::array<Field, Operands::kCount> kFields{{
    {"q", &foveate_problem::q},
    {"k", &foveate_problem::k},
    {"v", &foveate_problem::v},
    {"out", &foveate_problem::out},
    {"lse", &foveate_problem::lse},
    {"dout", &foveate_problem::dout},
    {"dlse", &foveate_problem::dlse},
    {"dq", &foveate_problem::dq},
    {"dk", &foveate_problem::dk},
    {"dv", &foveate_problem::dv},
    {"cu_seqlens_q", &foveate_problem::cu_seqlens_q},
    {"cu_seqlens_k", &foveate_problem::cu_seqlens_k},
    {"seqlens_q", &foveate_problem::seqlens_q},
    {"seqlens_k", &foveate_problem::seqlens_k},
}};

struct Dtype {
  const char* name;
  foveate_dtype code;
};

constexpr std::array<Dtype, 4> kDtypes{{
    {"bfloat16", FOVEATE_BFLOAT16},
    {"float16", FOVEATE_FLOAT16},
    {"float32", FOVEATE_FLOAT32},
    {"int32", FOVEATE_INT32},
}};

// Objects that every call needs. They are never released, since the interpreter may be gone by
// the time static destructors run.
struct Constants {
  std::array<nb::handle, kDtypes.size()> dtypes;
  nb::handle data_ptr;
  nb::handle device;
  nb::handle dtype;
  nb::handle shape;
  nb::handle stride;
};

Constants& constants() {
  static Constants instance;
  return instance;
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

std::size_t index_of(std::string_view name) {
  for (std::size_t i = 0; i < kFields.size(); ++i) {
    if (kFields[i].name == name) return i;
  }
  throw nb::value_error(("no operand is named " + std::string(name)).c_str());
}

foveate_dtype dtype_of(nb::handle name, nb::handle tensor) {
  const nb::object dtype = tensor.attr(constants().dtype);
  for (std::size_t i = 0; i < kDtypes.size(); ++i) {
    if (dtype.is(constants().dtypes[i])) return kDtypes[i].code;
  }
  throw nb::type_error((text_of(name) + " has dtype " + text_of(dtype) +
                        "; expected bfloat16, float16 or float32 for values, and int32 for "
                        "offsets and lengths")
                           .c_str());
}

foveate_tensor describe(nb::handle name, nb::handle tensor) {
  const auto shape = nb::cast<nb::tuple>(tensor.attr(constants().shape));
  const auto strides = nb::cast<nb::tuple>(tensor.attr(constants().stride)());
  const std::size_t rank = shape.size();
  if (rank > FOVEATE_MAX_RANK) {
    throw nb::value_error((text_of(name) + " has " + std::to_string(rank) +
                           " dimensions; expected at most " + std::to_string(FOVEATE_MAX_RANK))
                              .c_str());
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

}  // namespace

void* address_of(nb::handle tensor) {
  void* address = PyLong_AsVoidPtr(tensor.attr(constants().data_ptr)().ptr());
  if (address == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return address;
}

void Operands::import_torch() {
  const nb::module_ torch = nb::module_::import_("torch");
  Constants& found = constants();
  for (std::size_t i = 0; i < kDtypes.size(); ++i) {
    found.dtypes[i] = nb::getattr(torch, kDtypes[i].name).release();
  }
  found.data_ptr = PyUnicode_InternFromString("data_ptr");
  found.device = PyUnicode_InternFromString("device");
  found.dtype = PyUnicode_InternFromString("dtype");
  found.shape = PyUnicode_InternFromString("shape");
  found.stride = PyUnicode_InternFromString("stride");
}

Operands::Operands(const nb::dict& tensors, foveate_problem& problem) {
  nb::handle first_name;
  nb::object first_device;
  for (const auto [name, tensor] : tensors) {
    if (tensor.is_none()) continue;

    const nb::object device = tensor.attr(constants().device);
    if (!first_device.is_valid()) {
      first_name = name;
      first_device = device;
    } else if (!device.equal(first_device)) {
      throw nb::value_error((text_of(name) + " is on " + text_of(device) + ", but " +
                             text_of(first_name) + " is on " + text_of(first_device) +
                             "; expected all tensors on one device")
                                .c_str());
    }

    const std::size_t index = index_of(nb::cast<const char*>(name));
    descriptions_[index] = describe(name, tensor);
    problem.*kFields[index].member = &descriptions_[index];
  }
}

}  // namespace foveate::python

// The part of DLPack 1's C interface by which newer releases of PyTorch show a tensor, in a tenth
// of the time that its Python attributes take.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "status.hpp"

namespace foveate::python::dlpack {

enum class DeviceType : std::int32_t { kCpu = 1, kCuda = 2, kRocm = 10 };  // NOLINT(*-enum-size)

enum Code : std::uint8_t {
  kInt = 0,
  kFloat = 2,
  kBfloat = 4,
  kBool = 6,
  kFloat8E4M3 = 10,
  kFloat8E4M3Fnuz = 11,
};

struct Device {
  DeviceType type;
  std::int32_t index;

  bool operator==(const Device&) const = default;
};

struct DataType {
  Code code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  bool operator==(const DataType&) const = default;
};

// DLTensor. Its arrays are the tensor's own.
struct View {
  void* data;
  Device device;
  std::int32_t rank;
  DataType dtype;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;

  // The addresses from its first byte to just past its last.
  std::pair<std::uintptr_t, std::uintptr_t> extent() const {
    std::int64_t elements = 1;
    for (int axis = 0; axis < rank; ++axis) elements += (shape[axis] - 1) * strides[axis];
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(data) + byte_offset;
    return {first, first + elements * ((dtype.bits * dtype.lanes + 7) / 8)};
  }

  bool meets(const View& other) const {
    return other.extent().first < extent().second && extent().first < other.extent().second;
  }
};

// DLPackExchangeAPI, up to the one function that is used here.
struct Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  int (*view)(void* tensor, View* view);
};

// Like `Constants`, it never releases what it holds.
class Viewer {
 public:
  Viewer() = default;
  explicit Viewer(const nb::module_& torch)
      : tensor_(nb::getattr(torch, "Tensor").release()),
        parameter_(nb::getattr(torch.attr("nn"), "Parameter").release()) {
    constexpr const char* kName = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(tensor_, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
    const auto* exchange = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (exchange->major == 1) view_ = exchange->view;
  }

  // Nothing on an older PyTorch, and for all but plain strided tensors on the CPU or a GPU.
  std::optional<View> operator()(nb::handle tensor) const {
    const nb::handle type = tensor.type();
    if (view_ == nullptr || !(type.is(tensor_) || type.is(parameter_))) return std::nullopt;
    View view{};  // NOLINT(*-enum-default-initialization): the call fills it
    if (view_(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return std::nullopt;
    }
    using enum DeviceType;
    const DeviceType place = view.device.type;
    if (place != kCpu && place != kCuda && place != kRocm) return std::nullopt;
    return view;
  }

 private:
  nb::handle tensor_;
  nb::handle parameter_;
  decltype(Exchange::view) view_ = nullptr;
};

}  // namespace foveate::python::dlpack

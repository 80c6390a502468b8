// A caller's problem, copied flat and without its data pointers: the key of the plan cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "core/problem.hpp"

namespace foveate {

// All zero for an absent tensor, and past the rank.
struct TensorDescription {
  std::int32_t present = 0;
  foveate_dtype dtype = 0;
  std::int64_t rank = 0;
  std::array<std::int64_t, FOVEATE_MAX_RANK> shape{};
  std::array<std::int64_t, FOVEATE_MAX_RANK> strides{};

  // Whether it has no elements. Requires a valid rank.
  bool empty() const;
  bool operator==(const TensorDescription&) const = default;
};

// Nothing in it has been validated. It has no padding, so it is compared as bytes.
struct Description {
  foveate_direction direction = 0;
  foveate_device_type device_type = 0;
  std::int32_t device_index = 0;
  std::int32_t threads = 0;
  std::uint64_t scale_bits = 0;  // as bits, so that the default, NaN, equals itself
  std::int64_t window_left = 0;
  std::int64_t window_right = 0;
  std::int64_t chunk = 0;
  std::int32_t causal = 0;
  std::int32_t deterministic = 0;
  foveate_backend backend = 0;
  foveate_schedule schedule = 0;
  PerOperand<TensorDescription> tensors;

  double scale() const;
  bool has(Operand operand) const { return tensors[operand].present != 0; }
  bool operator==(const Description& other) const;
  std::size_t hash() const;
};

void init_problem(foveate_problem* problem, std::size_t struct_size);
void init_tensor(foveate_tensor* tensor, std::size_t struct_size, void* data, foveate_dtype dtype,
                 std::int32_t rank, const std::int64_t* shape);

// Checks only that the structs can be read. Leaves the tensors' data pointers in `data`.
Description describe(const foveate_problem* problem, PerOperand<void*>& data);

// Names the first field in which two unequal descriptions differ, with both values.
std::string first_difference(const Description& given, const Description& planned);

// 0 for a value that is no dtype.
int bytes_of(foveate_dtype dtype);
std::string dtype_text(foveate_dtype dtype);
std::string shape_text(const TensorDescription& tensor);
std::string strides_text(const TensorDescription& tensor);

}  // namespace foveate

// A caller's problem, copied flat and without its data pointers: the key of the plan cache.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "problem/operands.hpp"

namespace foveate {

// Zero past the rank.
struct TensorDescription {
  foveate_dtype dtype;
  std::int32_t rank;
  std::array<std::int64_t, FOVEATE_MAX_RANK> shape;
  std::array<std::int64_t, FOVEATE_MAX_RANK> strides;

  // Whether it has no elements. Requires a valid rank.
  bool empty() const { return std::count(shape.begin(), shape.begin() + rank, 0) != 0; }
  bool operator==(const TensorDescription&) const = default;
};

// All of a description but its tensors. It has no padding, so it is compared as bytes.
struct Options {
  foveate_direction direction = 0;
  foveate_device_type device_type = 0;
  std::int32_t device_index = 0;
  std::int32_t threads = 0;
  std::uint64_t scale_bits = 0;  // as bits, so that the default, NaN, equals itself
  std::int64_t window_left = 0;
  std::int64_t window_right = 0;
  std::int64_t chunk = 0;
  std::int64_t keep = 0;
  std::int64_t key_stride = 0;
  std::int64_t key_offset = 0;
  std::int32_t causal = 0;
  std::int32_t deterministic = 0;
  foveate_backend backend = 0;
  foveate_schedule schedule = 0;
  std::int32_t splits = 0;
  std::int32_t batch_invariant = 0;
  std::int32_t rotary_interleaved = 0;
  std::int32_t mask_summarized = 0;
  std::int64_t cache_starts_unaligned = 0;
  std::int32_t max_seqlen_q = 0;  // rounded, so that few plans serve all hints
  std::int32_t scheduled = 0;
  std::uint64_t softcap_bits = 0;
  std::uint64_t dropout_bits = 0;
  FlexShape flex;
  OperandSet present;

  double scale() const { return std::bit_cast<double>(scale_bits); }
  double softcap() const { return std::bit_cast<double>(softcap_bits); }
  double dropout() const { return std::bit_cast<double>(dropout_bits); }
  bool has(Operand operand) const { return present.has(operand); }
};

// Nothing in it has been validated.
class Description : public Options {
 public:
  // Every run makes a description, so the room for absent tensors is never written or read.
  Description() {}  // NOLINT(*-member-init, *-use-equals-default)

  void add(Operand operand, const TensorDescription& tensor) {
    present.add(operand);
    tensors_[static_cast<std::size_t>(operand)] = tensor;
  }
  // Requires that the operand is present.
  const TensorDescription& tensor(Operand operand) const {
    return tensors_[static_cast<std::size_t>(operand)];
  }

  bool operator==(const Description& other) const;
  std::size_t hash() const;

 private:
  std::array<TensorDescription, kOperands> tensors_;
};

void init_problem(foveate_problem* problem, std::size_t struct_size);
void init_problem(foveate_merge_problem* problem, std::size_t struct_size);
void init_flex(foveate_flex* flex, std::size_t struct_size);
void init_tensor(foveate_tensor* tensor, std::size_t struct_size, void* data, foveate_dtype dtype,
                 std::int32_t rank, const std::int64_t* shape);

// These check only that the structs can be read. The problem's pointers are left in `buffers`.
Description describe(const foveate_problem* problem, Buffers& buffers);
TensorDescription describe(const char* name, const foveate_tensor& tensor);
void check_struct(const foveate_flex& flex);
// With the defaults for fields that an earlier release's struct lacks.
foveate_merge_problem completed(const foveate_merge_problem* problem);

// For the structs of foveate/sparse.h, which have yet to grow.
template <class Struct>
void init_struct(Struct* problem, std::size_t struct_size, const Struct& defaults);
template <class Struct>
Struct read_struct(const Struct* problem);

// Names the first field in which two unequal descriptions differ, with both values.
std::string first_difference(const Description& given, const Description& planned);

// 0 for a value that is no dtype.
int bytes_of(foveate_dtype dtype);
std::string dtype_text(foveate_dtype dtype);
std::string shape_text(const TensorDescription& tensor);
std::string strides_text(const TensorDescription& tensor);

}  // namespace foveate

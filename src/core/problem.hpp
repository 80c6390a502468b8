// A validated problem, in the one form that every back end reads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "foveate/foveate.h"
#include "rules/batch.hpp"
#include "rules/scores.hpp"
#include "rules/visibility.hpp"

namespace foveate {

enum class Operand : std::uint8_t {
  kQ,
  kK,
  kV,
  kOut,
  kLse,
  kDout,
  kDlse,
  kDq,
  kDk,
  kDv,
  kCuSeqlensQ,
  kCuSeqlensK,
  kSeqlensQ,
  kSeqlensK,
};
constexpr std::size_t kOperands = 14;

// The operand's name in the C API.
const char* name_of(Operand operand);

template <class T>
struct PerOperand {
  std::array<T, kOperands> values{};

  T& operator[](Operand operand) { return values[static_cast<std::size_t>(operand)]; }
  const T& operator[](Operand operand) const { return values[static_cast<std::size_t>(operand)]; }
};

// Strides in elements, by the meaning of the axis. An axis that the tensor lacks has stride 0:
// `batch` when packed, `dim` of the LSE, and all but `row` of an index vector.
struct Layout {
  bool present = false;
  i64 batch = 0;
  i64 row = 0;
  i64 head = 0;
  i64 dim = 0;
};

struct Problem {
  foveate_direction direction = FOVEATE_FORWARD;
  foveate_device_type device_type = FOVEATE_DEVICE_CPU;
  int device_index = 0;
  int threads = 0;  // as given: 0 is OpenMP's own count

  foveate_dtype dtype = FOVEATE_FLOAT32;
  bool packed = false;
  int sequences = 0;
  int rows_q = 0;  // of each batch entry, or of the whole tensor when packed; at most kMaxRows
  int rows_k = 0;
  int heads = 0;  // a multiple of kv_heads; both are at least 1
  int kv_heads = 0;
  int head_dim = 0;  // at least 1
  int value_dim = 0;
  PerOperand<Layout> layouts;

  rules::Band band;
  rules::Scores scores{};
  bool deterministic = false;

  foveate_backend backend = FOVEATE_BACKEND_AUTO;
  foveate_schedule schedule = FOVEATE_SCHEDULE_AUTO;

  // The size of the tensors' batch axis.
  int batch_entries() const { return packed ? 1 : sequences; }
  int group_size() const { return heads / kv_heads; }
  bool has(Operand operand) const { return layouts[operand].present; }
  // Whether the lengths of the sequences are held in tensors.
  bool ragged() const { return packed || has(Operand::kSeqlensQ) || has(Operand::kSeqlensK); }
};

// What changes from one run of a plan to the next.
struct Buffers {
  PerOperand<void*> data;
  void* workspace = nullptr;
  void* stream = nullptr;
};

// The batch, reading its index vectors wherever `buffers` has them.
rules::Batch batch_of(const Problem& problem, const Buffers& buffers);

// Throws FOVEATE_INVALID_INDEX_DATA, naming the first bad offset or length. The batch's index
// vectors must be in host memory.
void check_index_data(const rules::Batch& batch);

}  // namespace foveate

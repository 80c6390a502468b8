#include "gpu/hopper/operands.hpp"

#include <array>
#include <cstdint>

#include "core/error.hpp"
#include "gpu/device.hpp"
#include "kernels/hopper/config.hpp"

namespace foveate::hopper {
namespace {

constexpr i64 kElementBytes = 2;
constexpr i64 kAlignment = 16;
// A map's address lies up to 256 rows before its data, and must not wrap around.
constexpr i64 kMostRowBytes = i64{1} << 24;
constexpr i64 kMostStrideBytes = i64{1} << 39;

constexpr std::array kMatrices{Operand::kQ,    Operand::kK,  Operand::kV,  Operand::kOut,
                               Operand::kDout, Operand::kDq, Operand::kDk, Operand::kDv};

struct Axis {
  const char* name;
  i64 size;
  i64 stride;
  i64 most_bytes;
};

struct Matrix {
  int dim;
  Axis rows;
  Axis heads;
  Axis batch;

  bool empty() const { return dim == 0 || rows.size == 0 || batch.size == 0; }
  // An axis of one element never steps, and the copy engine wants a sound stride all the same.
  std::uint64_t bytes(const Axis& axis) const {
    return empty() || axis.size == 1 ? kAlignment : axis.stride * kElementBytes;
  }
};

Matrix matrix_of(const Problem& problem, Operand operand) {
  using enum Operand;
  const bool keys = operand == kK || operand == kV || operand == kDk || operand == kDv;
  const bool values = operand == kV || operand == kDv || operand == kOut || operand == kDout;
  const Layout& layout = problem.layouts[operand];
  return {values ? problem.value_dim : problem.head_dim,
          {"length", keys ? problem.rows_k : problem.rows_q, layout.row, kMostRowBytes},
          {"head", keys ? problem.kv_heads : problem.heads, layout.head, kMostStrideBytes},
          {"batch", problem.batch_entries(), layout.batch, kMostStrideBytes}};
}

}  // namespace

void check_strides(const Problem& problem) {
  for (const Operand operand : kMatrices) {
    const Matrix matrix = matrix_of(problem, operand);
    if (!problem.has(operand) || matrix.empty()) continue;
    if (matrix.dim > 1 && problem.layouts[operand].dim != 1) {
      fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " has a last stride of ",
           problem.layouts[operand].dim, "; the hopper back end needs 1");
    }
    for (const Axis& axis : {matrix.rows, matrix.heads, matrix.batch}) {
      const auto bytes = static_cast<i64>(matrix.bytes(axis));
      if (bytes == 0 || bytes % kAlignment != 0 || bytes > axis.most_bytes) {
        fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " has a ", axis.name, " stride of ",
             bytes, " bytes; the hopper back end needs a multiple of ", kAlignment, " from ",
             kAlignment, " to ", axis.most_bytes);
      }
    }
  }
}

void check_alignment(const Problem& problem, const Buffers& buffers) {
  for (const Operand operand : kMatrices) {
    const auto address = reinterpret_cast<std::uintptr_t>(buffers.data[operand]);
    if (address % kAlignment != 0 && !matrix_of(problem, operand).empty()) {
      fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " starts at ", buffers.data[operand],
           "; the hopper back end needs a multiple of ", kAlignment);
    }
  }
}

TensorMap tensor_map(const Problem& problem, const Buffers& buffers, Operand operand,
                     int box_rows) {
  // No box of an empty tensor has a row, so nothing is read there.
  constexpr std::uintptr_t kNowhere = 1U << 20U;
  const Matrix matrix = matrix_of(problem, operand);
  const std::uintptr_t data =
      matrix.empty() ? kNowhere : reinterpret_cast<std::uintptr_t>(buffers.data[operand]);
  const std::uint64_t row_bytes = matrix.bytes(matrix.rows);
  const auto size = [](i64 count) { return static_cast<std::uint64_t>(greater<i64>(count, 1)); };
  TensorMap map;
  gpu::encode_tensor_map(
      &map, {.address = data - box_rows * row_bytes,
             .sizes = {size(matrix.dim), size(box_rows), size(matrix.rows.size + 1),
                       size(matrix.heads.size), size(matrix.batch.size)},
             .byte_strides = {row_bytes, row_bytes, matrix.bytes(matrix.heads),
                              matrix.bytes(matrix.batch)},
             .box = {kPanelColumns, static_cast<std::uint32_t>(box_rows), 1, 1, 1}});
  return map;
}

}  // namespace foveate::hopper

#include "gpu/hopper/operands.hpp"

#include <numeric>

#include "gpu/runtime/driver.hpp"
#include "problem/error.hpp"

namespace foveate::hopper {
namespace {

using gpu::axes_of, gpu::element_bytes, gpu::is_empty, gpu::kAlignment;

constexpr i64 kMostRowBytes = i64{1} << 39;

TensorMap tensor_map(const Layout& layout, const void* data, int box_rows) {
  const auto [rows, heads, batch] = axes_of(layout);
  // An fp32 element passes as two of 16 bits.
  const auto columns =
      static_cast<std::uint64_t>(greater<i64>(layout.sizes[3] * element_bytes(layout) / 2, 1));
  TensorMap map{{}, batch.bytes, heads.bytes, rows.bytes, 0, 0, 0};
  constexpr u64 kHighUnit = TensorMap::kLowUnit * TensorMap::kDigits;
  gpu::encode_tensor_map(
      &map, {.address = reinterpret_cast<std::uintptr_t>(data),
             .sizes = {columns, static_cast<std::uint64_t>(box_rows), TensorMap::kDigits,
                       TensorMap::kDigits, 1},
             .byte_strides = {static_cast<std::uint64_t>(rows.bytes), TensorMap::kLowUnit,
                              kHighUnit, kHighUnit},
             .box = {kPanelColumns, static_cast<std::uint32_t>(box_rows), 1, 1, 1}});
  return map;
}

}  // namespace

bool suits_tma(const Problem& problem, Operand operand) {
  const Layout& layout = problem.layouts[operand];
  const i64 row_bytes = axes_of(layout)[0].bytes;
  return !gpu::stride_fault(layout) && row_bytes != 0 && row_bytes <= kMostRowBytes;
}

bool suits_paged_tma(const Problem& problem) {
  const bool whole_boxes =
      !problem.has(Operand::kPageTable) ||
      (problem.layouts[Operand::kK].sizes[1] % kWarpRows == 0 && !problem.has(Operand::kLeftpad));
  return whole_boxes && suits_tma(problem, Operand::kK) &&
         (!problem.has(Operand::kV) || suits_tma(problem, Operand::kV));
}

TensorMap paged_map_of(const Operands& operands, Operand operand, int keys) {
  const Problem& problem = operands.problem;
  const int page = problem.has(Operand::kPageTable) ? problem.layouts[operand].sizes[1] : 0;
  const int rows = std::gcd(page, keys);
  TensorMap map = map_of(operands, operand, rows);
  map.box_rows = rows;
  map.boxes_a_block = keys / rows;
  map.blocks_a_warp = 32 / map.boxes_a_block;
  return map;
}

void check_strides(const Problem& problem) {
  for (const Operand operand : gpu::kMatrices) {
    gpu::check_strides(problem, operand);
    // A cache can take cp.async, which asks only for aligned rows.
    const bool cache = problem.cached() && (operand == Operand::kK || operand == Operand::kV);
    if (cache || suits_tma(problem, operand)) continue;
    fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " has a length stride of ",
         axes_of(problem.layouts[operand])[0].bytes, " bytes; the hopper back end needs from ",
         kAlignment, " to ", kMostRowBytes);
  }
}

TensorMap map_of(const Operands& operands, const Layout& layout, const void* data, int box_rows) {
  // No box of an empty tensor has a row, but its map still needs an address that exists. A kernel
  // runs only if one of these does.
  for (const Operand other : {Operand::kOut, Operand::kDk, Operand::kDbias, Operand::kWeights}) {
    if (!is_empty(layout)) break;
    if (operands.problem.has(other) && !is_empty(operands.problem.layouts[other])) {
      const auto* start = static_cast<const char*>(operands.buffers.data[other]);
      return tensor_map(layout, start - reinterpret_cast<std::uintptr_t>(start) % kAlignment,
                        box_rows);
    }
  }
  return is_empty(layout) ? TensorMap{} : tensor_map(layout, data, box_rows);
}

}  // namespace foveate::hopper

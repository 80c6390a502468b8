#include "gpu/hopper/operands.hpp"

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/error.hpp"
#include "gpu/device.hpp"

namespace foveate::hopper {
namespace {

constexpr i64 kAlignment = 16;
constexpr i64 kMostRowBytes = i64{1} << 39;

constexpr std::array kMatrices{Operand::kQ,    Operand::kK,  Operand::kV,  Operand::kOut,
                               Operand::kDout, Operand::kDq, Operand::kDk, Operand::kDv};

i64 element_bytes(const Layout& layout) {
  return layout.dtype == FOVEATE_FLOAT8_E4M3 ? 1 : layout.dtype == FOVEATE_FLOAT32 ? 4 : 2;
}

bool is_empty(const Layout& layout) {
  return layout.sizes[0] == 0 || layout.sizes[1] == 0 || layout.sizes[3] == 0;
}

struct Axis {
  const char* name;
  i64 bytes;
};

// Rows, heads, batch. An axis that never steps gets a stride that the copy engine accepts.
std::array<Axis, 3> axes_of(const Layout& layout) {
  const auto axis = [&](const char* name, int size, i64 stride) {
    const bool steps = size > 1 && !is_empty(layout);
    return Axis{name, steps ? stride * element_bytes(layout) : kAlignment};
  };
  return {axis("length", layout.sizes[1], layout.row), axis("head", layout.sizes[2], layout.head),
          axis("batch", layout.sizes[0], layout.batch)};
}

// Gathering asks only for aligned rows; the copy engine also limits their distance.
std::optional<std::string> stride_fault(const Layout& layout, bool boxed) {
  if (!layout.present || is_empty(layout)) return std::nullopt;
  if (layout.sizes[3] > 1 && layout.dim != 1) {
    return concat("a last stride of ", layout.dim, "; the hopper back end needs 1");
  }
  const std::array<Axis, 3> axes = axes_of(layout);
  for (const Axis& axis : axes) {
    if (axis.bytes % kAlignment != 0) {
      return concat("a ", axis.name, " stride of ", axis.bytes,
                    " bytes; the hopper back end needs a multiple of ", kAlignment);
    }
  }
  if (boxed && (axes[0].bytes == 0 || axes[0].bytes > kMostRowBytes)) {
    return concat("a length stride of ", axes[0].bytes, " bytes; the hopper back end needs from ",
                  kAlignment, " to ", kMostRowBytes);
  }
  return std::nullopt;
}

void check_aligned(const Problem& problem, const Buffers& buffers, Operand operand) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffers.data[operand]);
  if (address % kAlignment != 0 && !is_empty(problem.layouts[operand])) {
    fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " starts at ", buffers.data[operand],
         "; the hopper back end needs a multiple of ", kAlignment);
  }
}

TensorMap tensor_map(const Layout& layout, const void* data, int box_rows) {
  const auto [rows, heads, batch] = axes_of(layout);
  // An fp32 element passes as two of 16 bits.
  const auto columns =
      static_cast<std::uint64_t>(greater<i64>(layout.sizes[3] * element_bytes(layout) / 2, 1));
  TensorMap map{{}, batch.bytes, heads.bytes, rows.bytes};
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

bool boxable(const Problem& problem, Operand operand) {
  return !stride_fault(problem.layouts[operand], true);
}

bool boxable_bias(const Problem& problem) {
  const Layout& layout = problem.layouts[Operand::kBias];
  return layout.sizes[1] > 1 && layout.sizes[3] > 1 && boxable(problem, Operand::kBias);
}

void check_strides(const Problem& problem) {
  for (const Operand operand : kMatrices) {
    const bool cache = problem.cached() && (operand == Operand::kK || operand == Operand::kV);
    if (const auto fault = stride_fault(problem.layouts[operand], !cache)) {
      fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " has ", *fault);
    }
  }
}

void check_alignment(const Problem& problem, const Buffers& buffers, const Variant& variant) {
  for (const Operand operand : kMatrices) check_aligned(problem, buffers, operand);
  if (variant.bias == Access::kStaged) check_aligned(problem, buffers, Operand::kBias);
}

TensorMap Operands::map(const Layout& layout, const void* data, int box_rows) const {
  // No box of an empty tensor has a row, but its map still needs an address that exists. A kernel
  // runs only if one of these does.
  for (const Operand other : {Operand::kOut, Operand::kDk, Operand::kDbias, Operand::kWeights}) {
    if (!is_empty(layout)) break;
    if (problem.has(other) && !is_empty(problem.layouts[other])) {
      const auto address = reinterpret_cast<std::uintptr_t>(buffers.data[other]);
      return tensor_map(
          layout, static_cast<const char*>(buffers.data[other]) - address % kAlignment, box_rows);
    }
  }
  return is_empty(layout) ? TensorMap{} : tensor_map(layout, data, box_rows);
}

Strided<const char> in_bytes(const Layout& layout, const void* data) {
  const i64 bytes = element_bytes(layout);
  return {static_cast<const char*>(data), layout.batch * bytes, layout.head * bytes,
          layout.row * bytes};
}

CommonParams Operands::common(const Variant& variant, const schedule::Schedule& schedule,
                              const rules::MaskSummary& mask, int queries) const {
  const rules::Dropout dropout{problem.dropped_steps, buffers.dropout_state};
  return {
      .schedule = schedule,
      .group_size = problem.group_size(),
      .scores = {.scores = problem.scores,
                 .tangent_factor = variant.softcap ? problem.scores.cap_factor() : 0,
                 .dropout = dropout,
                 .survivor_scale = dropout.survivor_scale(),
                 .key_scale = plane(Operand::kKScale),
                 .alibi = plane(Operand::kAlibiSlopes),
                 .bias = plane(Operand::kBias),
                 .mask = plane(Operand::kMask)},
      .mask_flags = mask.data != nullptr ? mask.flag_plane() : rules::Plane{},
      .mask_words = mask.data != nullptr ? mask.word_plane(schedule.tiling.side) : rules::Plane{},
      .bias = variant.bias == Access::kStaged ? map(Operand::kBias, queries) : TensorMap{}};
}

}  // namespace foveate::hopper

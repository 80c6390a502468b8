// The layout that kernels need of q, k, v, the output and their gradients: contiguous rows that
// start on 16-byte lines.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "kernels/common/tensors.hpp"
#include "problem/description.hpp"
#include "problem/error.hpp"
#include "problem/problem.hpp"

namespace foveate::gpu {

constexpr i64 kAlignment = 16;

inline constexpr std::array kMatrices{
    Operand::kQ,  Operand::kK,  Operand::kV,  Operand::kOut,         Operand::kDout,
    Operand::kDq, Operand::kDk, Operand::kDv, Operand::kOutResidual, Operand::kQRope};

inline i64 element_bytes(const Layout& layout) { return greater(bytes_of(layout.dtype), 1); }

// Residuals move in eights, like the elements of the output.
inline i64 alignment_of(const Layout& layout) {
  return layout.dtype == FOVEATE_INT8 ? kAlignment / 2 : kAlignment;
}

inline bool is_empty(const Layout& layout) {
  return layout.sizes[0] == 0 || layout.sizes[1] == 0 || layout.sizes[3] == 0;
}

struct Axis {
  const char* name;
  i64 bytes;
};

// Rows, heads, batch. An axis that never steps gets a stride that every kernel accepts.
inline std::array<Axis, 3> axes_of(const Layout& layout) {
  const auto axis = [&](const char* name, int size, i64 stride) {
    const bool steps = size > 1 && !is_empty(layout);
    return Axis{name, steps ? stride * element_bytes(layout) : kAlignment};
  };
  return {axis("length", layout.sizes[1], layout.row), axis("head", layout.sizes[2], layout.head),
          axis("batch", layout.sizes[0], layout.batch)};
}

inline std::optional<std::string> stride_fault(const Layout& layout) {
  if (!layout.present || is_empty(layout)) return std::nullopt;
  if (layout.sizes[3] > 1 && layout.dim != 1) {
    return concat("a last stride of ", layout.dim, "; a GPU back end needs 1");
  }
  for (const Axis& axis : axes_of(layout)) {
    if (axis.bytes % alignment_of(layout) != 0) {
      return concat("a ", axis.name, " stride of ", axis.bytes,
                    " bytes; a GPU back end needs a multiple of ", alignment_of(layout));
    }
  }
  return std::nullopt;
}

// These three throw FOVEATE_UNSUPPORTED_LAYOUT.
inline void check_strides(const Problem& problem, Operand operand) {
  if (const auto fault = stride_fault(problem.layouts[operand])) {
    fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " has ", *fault);
  }
}

// No kernel's load takes columns of both q and q_rope.
inline void check_rope_start(const Problem& problem) {
  const int columns = problem.layouts[Operand::kQ].sizes[3];
  if (problem.has(Operand::kQRope) && columns % 8 != 0) {
    fail(FOVEATE_UNSUPPORTED_LAYOUT, "q has ", columns,
         " columns; beside q_rope, a GPU back end needs a multiple of 8");
  }
}

inline void check_aligned(const Problem& problem, const Buffers& buffers, Operand operand) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffers.data[operand]);
  const Layout& layout = problem.layouts[operand];
  if (address % alignment_of(layout) != 0 && !is_empty(layout)) {
    fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(operand), " starts at ", buffers.data[operand],
         "; a GPU back end needs a multiple of ", alignment_of(layout));
  }
}

// A cache is never copied, so one with any other layout is read element by element.
inline bool has_unaligned_cache(const Problem& problem) {
  return problem.cached() &&
         (problem.cache_starts_unaligned || stride_fault(problem.layouts[Operand::kK]) ||
          stride_fault(problem.layouts[Operand::kV]));
}

inline bool is_read_apart(const Problem& problem, Operand operand) {
  return (operand == Operand::kK || operand == Operand::kV) && has_unaligned_cache(problem);
}

// Null for an absent operand.
template <class T>
kernels::Strided<T> strided(const Layout& layout, void* data) {
  return {static_cast<T*>(data), layout.batch, layout.head, layout.row};
}

inline kernels::Strided<const char> in_bytes(const Layout& layout, const void* data) {
  const i64 bytes = element_bytes(layout);
  return {static_cast<const char*>(data), layout.batch * bytes, layout.head * bytes,
          layout.row * bytes};
}

}  // namespace foveate::gpu

#include "core/problem.hpp"

#include "core/error.hpp"
#include "core/operands.hpp"

namespace foveate {
namespace {

constexpr bool specs_are_in_order() {
  for (std::size_t i = 0; i < kOperands; ++i) {
    if (kOperandSpecs[i].operand != static_cast<Operand>(i)) return false;
  }
  return true;
}
static_assert(specs_are_in_order());

void check_offsets(const rules::Axis& axis, int sequences, const char* name, const char* tensor) {
  if (!axis.offsets.given()) return;
  for (int i = 0; i <= sequences; ++i) {
    const int offset = axis.offsets[i];
    if (offset < 0 || offset > axis.rows) {
      fail(FOVEATE_INVALID_INDEX_DATA, name, "[", i, "] is ", offset, ", but it must be from 0 to ",
           axis.rows, ", the number of tokens in ", tensor);
    }
    if (i > 0 && offset < axis.offsets[i - 1]) {
      fail(FOVEATE_INVALID_INDEX_DATA, name, "[", i, "] is ", offset,
           ", but offsets must not fall, and the one before it is ", axis.offsets[i - 1]);
    }
  }
}

void check_lengths(const rules::Axis& axis, int sequences, const char* name) {
  if (!axis.lengths.given()) return;
  for (int i = 0; i < sequences; ++i) {
    const int span = axis.offsets.given() ? axis.offsets[i + 1] - axis.offsets[i] : axis.rows;
    if (axis.lengths[i] < 0 || axis.lengths[i] > span) {
      fail(FOVEATE_INVALID_INDEX_DATA, name, "[", i, "] is ", axis.lengths[i],
           ", but it must be from 0 to ", span, ", the number of rows that the sequence has");
    }
  }
}

}  // namespace

const char* name_of(Operand operand) {
  return kOperandSpecs[static_cast<std::size_t>(operand)].name;
}

rules::Batch batch_of(const Problem& problem, const Buffers& buffers) {
  const auto indices = [&](Operand operand) -> rules::Indices {
    if (!problem.has(operand)) return {};
    return {static_cast<const int*>(buffers.data[operand]), problem.layouts[operand].row};
  };
  return {problem.sequences,
          {problem.rows_q, indices(Operand::kCuSeqlensQ), indices(Operand::kSeqlensQ)},
          {problem.rows_k, indices(Operand::kCuSeqlensK), indices(Operand::kSeqlensK)}};
}

void check_index_data(const rules::Batch& batch) {
  check_offsets(batch.q, batch.sequences, name_of(Operand::kCuSeqlensQ), "q");
  check_offsets(batch.k, batch.sequences, name_of(Operand::kCuSeqlensK), "k");
  check_lengths(batch.q, batch.sequences, name_of(Operand::kSeqlensQ));
  check_lengths(batch.k, batch.sequences, name_of(Operand::kSeqlensK));
}

}  // namespace foveate

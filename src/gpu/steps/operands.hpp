// The tensors of one run, in the forms that kernels take.
#pragma once

#include "gpu/steps/matrices.hpp"
#include "gpu/steps/variant.hpp"
#include "kernels/common/params.hpp"

namespace foveate::gpu {

// An absent operand gives a null view.
struct Operands {
  const Problem& problem;
  const Buffers& buffers;
  rules::MaskSummary mask{};                     // once there is one
  const rules::GraphArguments* graph = nullptr;  // likewise

  template <class T>
  kernels::Strided<T> direct(Operand operand) const {
    return strided<T>(problem.layouts[operand], buffers.data[operand]);
  }

  kernels::Strided<const char> bytes(Operand operand) const {
    return in_bytes(problem.layouts[operand], buffers.data[operand]);
  }

  // An fp32 element passes as two.
  kernels::Strided<u16> halfwords(Operand operand) const {
    const auto [_, batch, head, row] = bytes(operand);
    return {static_cast<u16*>(buffers.data[operand]), batch / 2, head / 2, row / 2};
  }

  rules::BroadcastView broadcast(Operand operand) const {
    return broadcast_view_of(problem, buffers, operand);
  }

  // From what forward left. `unit` is ScoreParams::unit_of.
  kernels::Normalizers normalizers(float unit) const {
    const bool has_states = problem.has(Operand::kSoftmaxState);
    return {direct<const float>(has_states ? Operand::kSoftmaxState : Operand::kLse),
            problem.layouts[Operand::kSoftmaxState].dim, has_states, unit};
  }

  // A family's CommonParams, which all start alike and go on with fields of their `own`.
  template <class Common, class... Own>
  Common common(const schedule::Schedule& schedule, const Own&... own) const {
    const bool summarized = mask.data != nullptr;
    return {schedule,
            problem.group_size(),
            score_params(problem, buffers),
            summarized ? mask.flag_view() : rules::BroadcastView{},
            summarized ? mask.word_view(schedule.tiling.side) : rules::BroadcastView{},
            own...};
  }
};

}  // namespace foveate::gpu

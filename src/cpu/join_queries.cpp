// Puts q and q_rope side by side, which costs the CPU little beside attention itself.
#include <cstring>

#include "cpu/pass.hpp"
#include "cpu/small_kernels.hpp"
#include "problem/description.hpp"

namespace foveate::cpu {
namespace {

// Returns the end of what it wrote.
std::byte* copy_row(const Tensor& tensor, const std::byte* row, i64 bytes, std::byte* to) {
  if (tensor.element == bytes) {
    std::memcpy(to, row, tensor.width * bytes);
  } else {
    for (int i = 0; i < tensor.width; ++i)
      std::memcpy(to + i * bytes, row + i * tensor.element, bytes);
  }
  return to + tensor.width * bytes;
}

}  // namespace

Layout joined_q_layout(const Problem& problem) {
  Layout layout = problem.layouts[Operand::kQ];
  layout.sizes[3] = problem.head_dim;
  layout.dim = 1;
  layout.head = problem.head_dim;
  layout.row = layout.head * problem.heads;
  layout.batch = layout.row * problem.rows_q;
  return layout;
}

void join_queries(const Problem& problem, const Buffers& buffers, void* joined, int threads) {
  const auto part = [&](Operand operand) {
    const Layout& layout = problem.layouts[operand];
    return tensor_of(layout, buffers.data[operand], layout.sizes[3]);
  };
  const Tensor parts[] = {part(Operand::kQ), part(Operand::kQRope)};
  const Tensor whole = tensor_of(joined_q_layout(problem), joined, problem.head_dim);
  const i64 bytes = bytes_of(whole.dtype);
  const i64 tokens = i64{problem.batch_entries()} * problem.rows_q;
  const double elements = static_cast<double>(tokens) * problem.heads * problem.head_dim;
  run_team(threads_for(threads, elements, kElementsWorthWaking), [&](Worker& worker) {
    worker.share(tokens, [&](i64 token) {
      const i64 entry = token / problem.rows_q;
      const i64 row = token % problem.rows_q;
      std::byte* to = whole.at(entry, row, 0);
      for (int head = 0; head < problem.heads; ++head) {
        for (const Tensor& from : parts) to = copy_row(from, from.at(entry, row, head), bytes, to);
      }
    });
  });
}

}  // namespace foveate::cpu

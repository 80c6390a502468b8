// The opt-in check of offsets and lengths that lie in device memory.
#include <vector>

#include "gpu/steps/plan.hpp"
#include "problem/append.hpp"
#include "problem/environment.hpp"
#include "problem/operands.hpp"

namespace foveate::gpu {
namespace {

// From a tensor's first element to its last, so that a copy keeps the strides.
i64 span_of(const Layout& layout) {
  if (layout.sizes[0] == 0 || layout.sizes[1] == 0) return 0;
  return (layout.sizes[0] - 1) * layout.batch + (layout.sizes[1] - 1) * layout.row + 1;
}

}  // namespace

void check_index_data_if_asked(const Problem& problem, const Buffers& buffers,
                               const std::function<void(const Buffers&)>& use) {
  if (!problem.ragged() || !switched_on("FOVEATE_CHECK")) return;
  if (runtime().capturing(buffers.stream)) return;
  const RelaxedCapture relaxed;  // another thread may be capturing
  PerOperand<std::vector<int>> copies;
  Buffers on_host;
  for (const OperandSpec& spec : kOperandSpecs) {
    if (spec.typing != Typing::kInt32 || !problem.has(spec.operand)) continue;
    std::vector<int>& copy = copies[spec.operand];
    copy.resize(span_of(problem.layouts[spec.operand]));
    if (copy.empty()) continue;
    on_host.data[spec.operand] = copy.data();
    runtime().copy_to_host(copy.data(), buffers.data[spec.operand], copy.size() * sizeof(int),
                           buffers.stream);
  }
  runtime().synchronize(buffers.stream);
  check_index_data(problem, on_host);
  std::vector<int> table(claims_of(problem).buckets());
  check_claims(problem, on_host, table.data());
  use(on_host);
}

}  // namespace foveate::gpu

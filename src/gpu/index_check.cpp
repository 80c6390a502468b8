// The opt-in check of offsets and lengths that lie in device memory.
#include <vector>

#include "core/environment.hpp"
#include "core/operands.hpp"
#include "gpu/device.hpp"
#include "gpu/driver.hpp"

namespace foveate::gpu {
namespace {

bool capturing(void* stream) {
  int status = cu::kCaptureStatusNone;
  driver().call(driver().capture_status, stream, &status);
  return status != cu::kCaptureStatusNone;
}

// From a tensor's first element to its last, so that a copy keeps the strides.
i64 span_of(const Layout& layout) {
  if (layout.sizes[0] == 0 || layout.sizes[1] == 0) return 0;
  return (layout.sizes[0] - 1) * layout.batch + (layout.sizes[1] - 1) * layout.row + 1;
}

}  // namespace

void check_index_data_if_asked(const Problem& problem, const Buffers& buffers) {
  if (!problem.ragged() || !switched_on("FOVEATE_CHECK") || capturing(buffers.stream)) return;
  const RelaxedCapture relaxed;  // another thread may be capturing
  const Driver& cuda = driver();
  PerOperand<std::vector<int>> copies;
  Buffers on_host;
  for (const OperandSpec& spec : kOperandSpecs) {
    if (spec.typing != Typing::kInt32 || !problem.has(spec.operand)) continue;
    std::vector<int>& copy = copies[spec.operand];
    copy.resize(span_of(problem.layouts[spec.operand]));
    if (copy.empty()) continue;
    on_host.data[spec.operand] = copy.data();
    const auto source = reinterpret_cast<cu::Address>(buffers.data[spec.operand]);
    cuda.call(cuda.copy_to_host, copy.data(), source, copy.size() * sizeof(int), buffers.stream);
  }
  cuda.call(cuda.synchronize, buffers.stream);
  check_index_data(problem, on_host);
}

}  // namespace foveate::gpu

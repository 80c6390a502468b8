// The opt-in check of offsets and lengths that lie in device memory.
#include <vector>

#include "core/environment.hpp"
#include "gpu/device.hpp"
#include "gpu/driver.hpp"

namespace foveate::gpu {
namespace {

bool capturing(void* stream) {
  int status = cu::kCaptureStatusNone;
  driver().call(driver().capture_status, stream, &status);
  return status != cu::kCaptureStatusNone;
}

// Copies `count` indices into `host`, and points `indices` at the copy.
void bring_to_host(rules::Indices& indices, int count, std::vector<int>& host, void* stream) {
  if (!indices.given()) return;
  const Driver& cuda = driver();
  host.resize(count);
  const int run = indices.stride == 1 ? count : 1;
  for (int i = 0; i < count; i += run) {
    const auto source = reinterpret_cast<cu::Address>(indices.data + i * indices.stride);
    cuda.call(cuda.copy_to_host, &host[i], source, run * sizeof(int), stream);
  }
  cuda.call(cuda.synchronize, stream);
  indices = {host.data(), 1};
}

}  // namespace

void check_index_data_if_asked(const Problem& problem, const Buffers& buffers) {
  if (!problem.ragged() || !switched_on("FOVEATE_CHECK") || capturing(buffers.stream)) return;
  const RelaxedCapture relaxed;  // another thread may be capturing
  rules::Batch batch = batch_of(problem, buffers);
  std::array<std::vector<int>, 4> host;
  bring_to_host(batch.q.offsets, batch.sequences + 1, host[0], buffers.stream);
  bring_to_host(batch.k.offsets, batch.sequences + 1, host[1], buffers.stream);
  bring_to_host(batch.q.lengths, batch.sequences, host[2], buffers.stream);
  bring_to_host(batch.k.lengths, batch.sequences, host[3], buffers.stream);
  check_index_data(batch);
}

}  // namespace foveate::gpu

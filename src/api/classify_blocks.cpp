// Sends a call of foveate_classify_blocks to its device.
#include "api/edition.hpp"
#include "api/planless.hpp"
#include "cpu/small_kernels.hpp"
#include "gpu/steps/graph_steps.hpp"
#include "problem/pointers.hpp"
#include "problem/validate.hpp"

namespace foveate {

void classify_blocks(const Classification& job, foveate_device_type device_type, int device_index,
                     int threads, void* stream) {
  check_device(device_type, device_index, threads);
  check_stream(device_type, stream);
  const auto entry = [&] {
    return aot::ManifestEntry{"block_mask", {{"graph", job.graph->number}}};
  };
  serve({device_type, device_index}, entry, [&] {
    if (device_type == FOVEATE_DEVICE_CPU) {
      cpu::classify_blocks(job, threads);
    } else {
      gpu::classify_blocks(job, device_index, stream, fetch_kernel);
    }
  });
}

}  // namespace foveate

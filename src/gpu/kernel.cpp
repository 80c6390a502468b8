// Loading and launching kernels.
#include <tuple>

#include "core/error.hpp"
#include "gpu/device.hpp"
#include "gpu/driver.hpp"
#include "gpu/kernel_cache.hpp"
#include "gpu/once_map.hpp"

namespace foveate::gpu {
namespace {

cu::Handle load_function(int device, const KernelSpec& spec, int shared_bytes) {
  const Driver& cuda = driver();
  const DeviceScope scope(device);
  const std::vector<char>& image = kernel_image(spec);

  // Loading allocates device memory, which would end a capture in the default mode.
  const RelaxedCapture relaxed;
  const auto check = [&](const char* step, cu::Result result) {
    if (result == cu::kSuccess) return;
    cuda.fail_in(concat(step, " of kernel ", spec.entry, " (", spec.target, ", ", shared_bytes,
                        " bytes of shared memory) on ", device_info(device).name),
                 result);
  };
  cu::Handle module = nullptr;
  cu::Handle function = nullptr;
  check("loading", cuda.load_module(&module, image.data()));
  check("lookup", cuda.get_function(&function, module, spec.entry.c_str()));
  check("set-up", cuda.set_function_attribute(function, cu::kMaxDynamicSharedBytes, shared_bytes));
  return function;
}

}  // namespace

Kernel load_kernel(int device, const KernelSpec& spec, int threads, int shared_bytes) {
  // The shared-memory limit belongs to the loaded function, so it is part of the key: a later
  // plan must not lower it under an earlier one.
  static auto* const functions = new OnceMap<std::tuple<int, int, KernelSpec>, cu::Handle>;
  const auto load = [&] { return load_function(device, spec, shared_bytes); };
  return {functions->get({device, shared_bytes, spec}, load), threads, shared_bytes};
}

void launch(const Kernel& kernel, unsigned blocks, const void* params, void* stream, Start start) {
  if (blocks == 0) return;  // the driver calls an empty grid an error
  cu::LaunchAttribute overlap{cu::kProgrammaticStreamSerialization, {1}};
  const cu::LaunchConfig config{.grid = {blocks, 1, 1},
                                .block = {static_cast<unsigned>(kernel.threads), 1, 1},
                                .shared_bytes = static_cast<unsigned>(kernel.shared_bytes),
                                .stream = stream,
                                .attributes = &overlap,
                                .attribute_count = start == Start::kOverlapPrevious ? 1U : 0U};
  void* argument = const_cast<void*>(params);  // the driver only copies it
  const Driver& cuda = driver();
  cuda.call(cuda.launch, &config, kernel.function, &argument, nullptr);
}

}  // namespace foveate::gpu

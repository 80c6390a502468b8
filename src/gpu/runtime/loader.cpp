#include "gpu/runtime/loader.hpp"

#include <future>
#include <tuple>

#include "gpu/runtime/once_map.hpp"
#include "gpu/runtime/target.hpp"

namespace foveate::gpu {
namespace {

// The shared-memory limit belongs to the loaded kernel, so it is part of the key: a later plan
// must not lower it under an earlier one.
auto& functions() {
  static Once<OnceMap<std::tuple<int, int, KernelSpec>, void*>> loaded;
  return loaded.get();
}

void set_function(ListedKernel& listed, void* function) {
  listed.kernel.function = function;
  listed.kernel.awaits_previous = parse_target(listed.spec.target).has_dependent_launch();
}

}  // namespace

const std::vector<char>& kernel_image(const KernelSpec& spec, KernelSource source) {
  static Once<OnceMap<KernelSpec, std::vector<char>>> images;
  return images.get().get(spec, [&] { return source(spec); });
}

void load_kernel(int device, ListedKernel& listed, KernelSource source) {
  void* const function = functions().get({device, listed.kernel.shared_bytes, listed.spec}, [&] {
    const DeviceScope scope(device);
    const std::vector<char>& image = kernel_image(listed.spec, source);
    // Loading allocates device memory, which would end a capture in the default mode.
    const RelaxedCapture relaxed;
    return runtime().load(device, listed, image.data());
  });
  set_function(listed, function);
}

void load_kernels(int device, KernelList& kernels, KernelSource source) {
  // This thread fetches the first that is missing, and makes every call of the driver.
  std::vector<ListedKernel*> missing;
  std::vector<std::future<void>> others;
  for (ListedKernel& listed : kernels) {
    // A server plans for each new token count, and finds every kernel loaded.
    const auto key = std::tie(device, listed.kernel.shared_bytes, listed.spec);
    if (void* const* loaded = functions().find(key)) {
      set_function(listed, *loaded);
      continue;
    }
    missing.push_back(&listed);
    if (missing.size() > 1) {
      others.push_back(std::async([&listed, source] { kernel_image(listed.spec, source); }));
    }
  }
  if (!missing.empty()) kernel_image(missing.front()->spec, source);
  for (std::future<void>& other : others) other.get();
  for (ListedKernel* listed : missing) load_kernel(device, *listed, source);
}

}  // namespace foveate::gpu

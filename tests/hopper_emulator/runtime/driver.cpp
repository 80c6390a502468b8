// The stand-in driver: one H100 whose memory is the host's, and whose launches are synchronous.
#include "gpu/runtime/driver.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>
#include <utility>

#include "problem/environment.hpp"
#include "runtime/machine.hpp"

namespace foveate::emulator {
namespace {

namespace cu = gpu::cu;

constexpr cu::Result kInvalidValue = 1;
constexpr cu::Result kLaunchFailed = 719;
constexpr int kMostSharedBytes = 227 * 1024;

struct Function {
  std::string name;
  void (*entry)(const void* params);
  unsigned blocks_a_cluster;
  unsigned shared_limit = 48 * 1024;
};

thread_local std::string last_error;
thread_local std::vector<cu::Handle> contexts;

template <class Call>
cu::Result attempt(Call call, cu::Result failure = kInvalidValue) {
  try {
    call();
    return cu::kSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    return failure;
  }
}

template <class T, class Value>
cu::Result answer(T* result, Value value) {
  *result = value;
  return cu::kSuccess;
}

int number_setting(const char* name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(std::string(setting(name)));
}

int multiprocessors() {
  static const int count = number_setting("FOVEATE_EMULATOR_MULTIPROCESSORS", 3);
  require(count > 0, "FOVEATE_EMULATOR_MULTIPROCESSORS is ", count, ", but it must be positive");
  return count;
}

int attribute(int id) {
  switch (id) {
    case cu::kMultiprocessorCount:
      return multiprocessors();
    case cu::kL2CacheSize:
      return multiprocessors() * (50 * 1024 * 1024 / 132);  // a real one's share
    case cu::kCapabilityMajor:
      return 9;
    case cu::kCapabilityMinor:
      return 0;
    case cu::kMaxSharedMemoryOptIn:
      return kMostSharedBytes;
    default:
      throw std::runtime_error(concat("device attribute ", id, " isn't emulated"));
  }
}

void require_context() { require(!contexts.empty(), "no context is current"); }

// An image is its own size, then a shared object.
void* load_image(const void* image) {
  u64 bytes = 0;
  std::memcpy(&bytes, image, sizeof bytes);
  // Stays open, since the loader tells libraries apart by their paths.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  require(std::cmp_equal(write(file, static_cast<const char*>(image) + sizeof bytes, bytes), bytes),
          "a kernel couldn't be written to memory");
  void* library = dlopen(concat("/proc/self/fd/", file).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fault(dlerror());
  return library;
}

// Holds it to the limits that the real driver documents.
void check_map(const TensorMap& map) {
  require(reinterpret_cast<std::uintptr_t>(map.data) % 16 == 0, "the address is misaligned");
  for (int axis = 0; axis < TensorMap::kRank; ++axis) {
    require(map.sizes[axis] > 0 && map.sizes[axis] <= u64{1} << 32U, "bad size on axis ", axis);
    require(map.box[axis] > 0 && map.box[axis] <= 256, "bad box size on axis ", axis);
    const u64 stride = map.byte_strides[axis];
    require(axis == 0 || (stride % 16 == 0 && stride < u64{1} << 40U), "bad stride on axis ", axis);
  }
  require(map.box[0] * map.byte_strides[0] == 128, "only boxes 128 bytes wide are emulated");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

cu::Result cuInit(unsigned /*flags*/) { return cu::kSuccess; }
cu::Result cuDriverGetVersion(int* version) { return answer(version, 13000); }
cu::Result cuDeviceGetCount(int* count) { return answer(count, 1); }
cu::Result cuDeviceGet(cu::Device* device, int index) { return answer(device, index); }

cu::Result cuGetErrorName(cu::Result result, const char** name) {
  return answer(name,
                result == kLaunchFailed ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_INVALID_VALUE");
}

cu::Result cuGetErrorString(cu::Result /*result*/, const char** text) {
  return answer(text, last_error.c_str());
}

cu::Result cuDeviceGetName(char* name, int size, cu::Device /*device*/) {
  return std::snprintf(name, size, "Emulated H100") > 0 ? cu::kSuccess : kInvalidValue;
}

cu::Result cuDeviceGetAttribute(int* value, int id, cu::Device /*device*/) {
  return attempt([&] { *value = attribute(id); });
}

cu::Result cuDevicePrimaryCtxRetain(cu::Handle* context, cu::Device /*device*/) {
  static char primary;
  return answer(context, &primary);
}

cu::Result cuCtxGetCurrent(cu::Handle* context) {
  return answer(context, contexts.empty() ? nullptr : contexts.back());
}

cu::Result cuCtxPushCurrent_v2(cu::Handle context) {
  return attempt([&] { contexts.push_back(context); });
}

cu::Result cuCtxPopCurrent_v2(cu::Handle* context) {
  return attempt([&] {
    require_context();
    *context = contexts.back();
    contexts.pop_back();
  });
}

cu::Result cuCtxGetDevice(cu::Device* device) {
  *device = 0;
  return attempt(require_context);
}

cu::Result cuLibraryLoadData(cu::Handle* library, const void* image, int* /*jit_options*/,
                             void** /*jit_values*/, unsigned /*jit_count*/, int* /*options*/,
                             void** /*values*/, unsigned /*count*/) {
  return attempt([&] { *library = load_image(image); });
}

cu::Result cuKernelGetFunction(cu::Handle* function, cu::Handle kernel) {
  *function = kernel;
  return attempt(require_context);
}

cu::Result cuLibraryGetKernel(cu::Handle* kernel, cu::Handle library, const char* name) {
  return attempt([&] {
    void* entry = dlsym(library, name);
    require(entry != nullptr, "the library has no kernel ", name);
    const auto* cluster = static_cast<const unsigned*>(dlsym(library, "blocks_a_cluster"));
    *kernel = new Function{name, reinterpret_cast<void (*)(const void*)>(entry),
                           cluster == nullptr ? 1 : *cluster};
  });
}

cu::Result cuKernelSetAttribute(int id, int value, cu::Handle kernel, cu::Device /*device*/) {
  return attempt([&] {
    require(id == cu::kMaxDynamicSharedBytes, "function attribute ", id, " isn't emulated");
    require(value >= 0 && value <= kMostSharedBytes, "no block has ", value, " shared bytes");
    static_cast<Function*>(kernel)->shared_limit = value;
  });
}

cu::Result cuLaunchKernelEx(const cu::LaunchConfig* config, cu::Handle handle, void** arguments,
                            void** /*extra*/) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const Function& function = *static_cast<Function*>(handle);
  const auto launch = [&] {
    require_context();
    require(config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1,
            "only one-dimensional launches are emulated");
    require(config->shared_bytes <= function.shared_limit, "shared memory exceeds its set limit");
    run({.entry = function.entry,
         .params = arguments[0],
         .blocks = config->grid[0],
         .blocks_a_cluster = function.blocks_a_cluster,
         .threads = config->block[0],
         .shared_bytes = config->shared_bytes,
         .resident_blocks =
             static_cast<unsigned>(number_setting("FOVEATE_EMULATOR_RESIDENT", multiprocessors())),
         .seed = static_cast<unsigned>(number_setting("FOVEATE_EMULATOR_SEED", 0))});
  };
  const cu::Result result = attempt(launch, kLaunchFailed);
  if (result != cu::kSuccess) last_error = concat(function.name, ": ", last_error);
  return result;
}

cu::Result cuThreadExchangeStreamCaptureMode(int* /*mode*/) { return cu::kSuccess; }
cu::Result cuStreamSynchronize(cu::Handle /*stream*/) { return cu::kSuccess; }

cu::Result cuStreamIsCapturing(cu::Handle /*stream*/, int* status) {
  return answer(status, cu::kCaptureStatusNone);
}

cu::Result cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes,
                                cu::Handle /*stream*/) {
  std::memcpy(to, from, bytes);
  return cu::kSuccess;
}

cu::Result cuTensorMapEncodeTiled(cu::TensorMap* result, int type, u32 rank, void* data,
                                  const u64* sizes, const u64* byte_strides, const u32* box,
                                  const u32* steps, int interleave, int swizzle, int /*promotion*/,
                                  int fill) {
  return attempt([&] {
    require(type == cu::kTensorMapUint16 && rank == TensorMap::kRank &&
                interleave == cu::kTensorMapNoInterleave && swizzle == cu::kTensorMapSwizzle128 &&
                fill == cu::kTensorMapZeroFill,
            "this kind of tensor map isn't emulated");
    TensorMap map{TensorMap::kSignature, static_cast<char*>(data), {}, {}, {}};
    for (int axis = 0; axis < TensorMap::kRank; ++axis) {
      require(steps[axis] == 1, "element strides aren't emulated");
      map.sizes[axis] = sizes[axis];
      map.byte_strides[axis] = axis == 0 ? sizeof(u16) : byte_strides[axis - 1];
      map.box[axis] = box[axis];
    }
    check_map(map);
    static_assert(sizeof map <= sizeof *result);
    std::memcpy(result, &map, sizeof map);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace foveate::emulator

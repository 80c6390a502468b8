#include "gpu/device.hpp"

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "gpu/hip.hpp"
#include "gpu/rehearsal.hpp"

namespace foveate::gpu {
namespace {

// Filled on demand, so that one faulty GPU doesn't take the others with it.
struct DeviceState {
  std::mutex mutex;
  std::optional<DeviceInfo> info;
  std::atomic<cu::Handle> context{nullptr};
};

std::vector<DeviceState>& devices() {
  // Never destroyed: other threads may still be launching while the process exits.
  static auto* const states = [] {
    if (hip() != nullptr) return new std::vector<DeviceState>(hip()->count_devices());
    int count = 0;
    driver().call(driver().device_count, &count);
    return new std::vector<DeviceState>(count);
  }();
  return *states;
}

DeviceState& state_of(int device) {
  if (device < 0 || device >= device_count()) {
    fail(FOVEATE_UNAVAILABLE, "device_index is ", device, ", but the number of visible GPUs is ",
         device_count());
  }
  return devices()[device];
}

cu::Device handle_of(int device) {
  cu::Device handle = 0;
  driver().call(driver().get_device, &handle, device);
  return handle;
}

DeviceInfo query(int device) {
  if (hip() != nullptr) return hip()->describe(device);
  const Driver& cuda = driver();
  const cu::Device handle = handle_of(device);
  const auto attribute = [&](int id) {
    int value = 0;
    cuda.call(cuda.device_attribute, &value, id, handle);
    return value;
  };
  std::array<char, 256> name{};
  cuda.call(cuda.device_name, name.data(), static_cast<int>(name.size()) - 1, handle);
  return {.name = name.data(),
          .major = attribute(cu::kCapabilityMajor),
          .minor = attribute(cu::kCapabilityMinor),
          .multiprocessors = attribute(cu::kMultiprocessorCount),
          .shared_bytes = attribute(cu::kMaxSharedMemoryOptIn),
          .l2_bytes = attribute(cu::kL2CacheSize)};
}

// Retained once and never released, since the loaded kernels live in it.
cu::Handle primary_context(int device) {
  DeviceState& state = state_of(device);
  if (cu::Handle context = state.context.load()) return context;
  const std::scoped_lock lock(state.mutex);
  if (state.context.load() == nullptr) {
    cu::Handle context = nullptr;
    driver().call(driver().retain_primary_context, &context, handle_of(device));
    state.context.store(context);
  }
  return state.context.load();
}

}  // namespace

int device_count() { return static_cast<int>(devices().size()); }

const DeviceInfo& device_info(int device) {
  if (const Rehearsal* rehearsal = Rehearsal::current()) return rehearsal->device;
  DeviceState& state = state_of(device);
  const std::scoped_lock lock(state.mutex);
  if (!state.info) state.info = query(device);
  return *state.info;
}

DeviceScope::DeviceScope(int device) {
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass): no handler of failures may catch it
  if (Rehearsal::current() != nullptr) throw Rehearsal::Ended{};
  if (const Hip* amd = hip()) {
    int current = 0;
    amd->call(amd->get_device, &current);
    if (current == device) return;
    amd->call(amd->set_device, device);
    amd_ = amd;
    previous_device_ = current;
    return;
  }
  const Driver& cuda = driver();
  cu::Handle wanted = primary_context(device);
  cu::Handle current = nullptr;
  cuda.call(cuda.current_context, &current);
  if (current == wanted) return;
  cuda.call(cuda.push_context, wanted);
  cuda_ = &cuda;
}

DeviceScope::~DeviceScope() {
  cu::Handle popped = nullptr;
  if (cuda_ != nullptr) cuda_->pop_context(&popped);
  if (amd_ != nullptr) amd_->set_device(previous_device_);
}

}  // namespace foveate::gpu

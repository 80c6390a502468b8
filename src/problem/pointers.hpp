// Checks of the pointers that a caller hands to a run.
#pragma once

#include <cstdint>

#include "problem/error.hpp"

namespace foveate {

// `alignment` is a power of two.
inline bool aligned(const void* pointer, unsigned alignment) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & (alignment - 1)) == 0;
}

inline void require_alignment(const void* pointer, const char* name, unsigned alignment) {
  if (aligned(pointer, alignment)) return;
  fail(FOVEATE_INVALID_ARGUMENT, name, " is at address ", pointer, ", but it must be aligned to ",
       alignment, " bytes");
}

// Of memory that the caller gives, with its size in `name`_size.
inline void check_room(const char* name, const void* address, std::size_t size,
                       std::size_t needed) {
  if (needed == 0) return;
  if (size < needed) {
    fail(FOVEATE_INVALID_ARGUMENT, name, "_size is ", size, ", but the plan needs ", needed,
         " bytes");
  }
  require_pointer(address, name);
  require_alignment(address, name, FOVEATE_WORKSPACE_ALIGNMENT);
}

// Of a tensor that has elements.
inline void check_address(const char* name, const void* address, unsigned element_bytes) {
  if (address == nullptr) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has elements, so its data must not be NULL");
  }
  if (!aligned(address, element_bytes)) {
    fail(FOVEATE_UNSUPPORTED_LAYOUT, name, " is at address ", address,
         ", but it must be aligned to its elements' ", element_bytes, " bytes");
  }
}

// Tensors may interleave, as slices of a packed gradient do, so only a shared first element is a
// sure sign of overlap.
[[noreturn]] inline void fail_for_shared_address(const char* written, const char* other) {
  fail(FOVEATE_INVALID_ARGUMENT, written, " is at the same address as ", other,
       ", but it is written, so it needs memory of its own");
}

inline void check_stream(foveate_device_type device_type, const void* stream) {
  if (stream != nullptr && device_type == FOVEATE_DEVICE_CPU) {
    fail(FOVEATE_INVALID_ARGUMENT, "stream is ", stream, ", but it must be NULL on the CPU");
  }
}

}  // namespace foveate

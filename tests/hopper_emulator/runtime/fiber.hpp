// Stacks, and switching between them without a system call.
#pragma once

#include <cstddef>

namespace foveate::emulator {

// Memory between two pages that fault. It ends exactly where the second begins.
class GuardedMemory {
 public:
  explicit GuardedMemory(std::size_t bytes);
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;
  ~GuardedMemory();

  char* begin() const { return end_ - bytes_; }
  char* end() const { return end_; }
  std::size_t size() const { return bytes_; }

 private:
  std::size_t bytes_;
  std::size_t mapped_bytes_;
  char* mapping_;
  char* end_;
};

// A suspended fiber's stack pointer.
using Context = void*;

// A fiber that will call `start`, which must not return. `stack_end` is aligned to 16.
Context new_context(char* stack_end, void (*start)());

extern "C" void switch_context(Context* save, Context resume);

}  // namespace foveate::emulator

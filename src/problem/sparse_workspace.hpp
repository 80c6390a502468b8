// Divides a sparse plan's workspace into pieces.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "base/math.hpp"
#include "problem/error.hpp"

namespace foveate {

class SparseWorkspace {
 public:
  template <class T>
  struct Piece {
    std::size_t offset = 0;
    std::size_t bytes = 0;

    // Null if it is empty.
    T* in(void* workspace) const {
      return bytes == 0 ? nullptr : reinterpret_cast<T*>(static_cast<char*>(workspace) + offset);
    }
  };

  // Room for as many elements as the product of `sizes`.
  template <class T>
  Piece<T> reserve(std::initializer_list<i64> sizes) {
    constexpr std::size_t kMostBytes = std::size_t{1} << 56U;
    std::size_t bytes = sizeof(T);
    for (const i64 size : sizes) {
      if (__builtin_mul_overflow(bytes, size, &bytes) || bytes > kMostBytes) {
        fail(FOVEATE_OUT_OF_MEMORY, "the workspace would take more than ", kMostBytes, " bytes");
      }
    }
    const Piece<T> piece{bytes_, bytes};
    bytes_ += round_up<std::size_t>(bytes, FOVEATE_WORKSPACE_ALIGNMENT);
    return piece;
  }

  std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

}  // namespace foveate

// What the tests of sparse attention share.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "foveate/sparse.h"

namespace foveate::support {

// Owns contiguous tensors. Those without data get addresses of their own, which serve for planning.
class Tensors {
 public:
  const foveate_tensor* add(foveate_dtype dtype, const std::vector<std::int64_t>& shape,
                            void* data = nullptr) {
    Held& held = held_.emplace_back();
    foveate_tensor_init(&held.tensor, sizeof held.tensor, data != nullptr ? data : &held, dtype,
                        static_cast<std::int32_t>(shape.size()), shape.data());
    return &held.tensor;
  }

 private:
  struct alignas(16) Held {
    foveate_tensor tensor;
  };

  std::deque<Held> held_;
};

}  // namespace foveate::support

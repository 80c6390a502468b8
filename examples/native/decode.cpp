// Decoding against a KV cache, in C++: one plan, run once for each token.
//
// Token t appends the value 2t, and all keys are alike. So its result, the mean so far, is t.
#include <foveate/foveate.hpp>
#include <iostream>
#include <vector>

#include "support.h"

namespace {

constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kDim = 128;
constexpr std::int64_t kCapacity = 1024;

class Buffer {
 public:
  Buffer(foveate_device_type device, std::size_t bytes)
      : device_(device), bytes_(bytes), data_(allocate(device, bytes)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(device_, data_); }

  void* data() const { return data_; }

  template <class T>
  void fill(T value) {
    const std::vector<T> host(bytes_ / sizeof(T), value);
    copy(device_, data_, host.data(), bytes_);
  }

 private:
  foveate_device_type device_;
  std::size_t bytes_;
  void* data_;
};

// (1, rows, heads, dim) in bfloat16.
struct Rows : Buffer {
  Rows(foveate_device_type device, std::int64_t rows, std::int64_t heads)
      : Buffer(device, rows * heads * kDim * sizeof(std::uint16_t)),
        tensor(foveate::make_tensor(data(), FOVEATE_BFLOAT16, {1, rows, heads, kDim})) {}

  foveate_tensor tensor;
};

void decode(foveate_device_type device) {
  Rows q(device, 1, kHeads);
  Rows k_new(device, 1, kKvHeads);
  Rows v_new(device, 1, kKvHeads);
  const Rows k_cache(device, kCapacity, kKvHeads);
  const Rows v_cache(device, kCapacity, kKvHeads);
  const Rows out(device, 1, kHeads);
  Buffer length(device, sizeof(std::int32_t));
  const foveate_tensor cache_seqlens = foveate::make_tensor(length.data(), FOVEATE_INT32, {1});

  foveate_problem problem = foveate::make_problem();
  problem.device_type = device;
  problem.q = &q.tensor;
  problem.k = &k_cache.tensor;
  problem.v = &v_cache.tensor;
  problem.k_new = &k_new.tensor;
  problem.v_new = &v_new.tensor;
  problem.cache_seqlens = &cache_seqlens;
  problem.out = &out.tensor;
  problem.causal = 1;

  const foveate::Plan plan(problem);
  const Buffer workspace(device, plan.workspace_size());
  std::cout << plan.summary() << '\n';

  q.fill(to_bf16(1));
  k_new.fill(to_bf16(1));
  for (std::int32_t token = 0; token <= 100; ++token) {
    length.fill(token);
    v_new.fill(to_bf16(static_cast<float>(2 * token)));
    plan.run(problem, workspace.data(), plan.workspace_size());
    if (token % 50 != 0) continue;
    std::uint16_t result = 0;
    copy(device, &result, out.data(), sizeof result);
    std::cout << "token " << token << ": " << from_bf16(result) << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    decode(device_from(count, arguments));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

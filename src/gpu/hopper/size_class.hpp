// All that a problem's lengths, strides and schedule decide about its Hopper kernels.
#pragma once

#include <vector>

#include "gpu/steps/unsized.hpp"
#include "kernels/hopper/config.hpp"
#include "problem/gpu.hpp"

namespace foveate::hopper {

// Limits of the cp.async kernel.
constexpr int kMostForwardHeadDim = 576;
constexpr int kMostForwardValueDim = 512;

constexpr bool suits_fp8_products(int head_dim, int value_dim) {
  return head_dim == value_dim && (head_dim == 64 || head_dim == 128 || head_dim == 256);
}

struct LazyShape {
  int warpgroups = 2;
  int columns = 128;
  bool siblings = false;
};

// What the sizes would gain from. A variant that can't have it takes the nearest that it can.
struct SizeClass {
  // The forward kernel. The last is for at most 64 rows of a sequence for one KV head.
  enum Route : std::uint8_t { kTma, kPagedTma, kLatent, kCpAsync, kCpAsync64 };
  // What the decoding kernel takes: all the requests, all but their shared keys, or the short ones.
  enum Requests : std::uint8_t { kAll, kSharing, kShort };

  Route route = kTma;
  LazyShape lazy{};     // with kTma or kPagedTma
  int decode_rows = 0;  // 8, 16 or 32; 0 without the decoding kernel
  Requests requests = kAll;
  bool bias_by_tma = false;
  bool paired = false;  // with kLatent
  // In backward. A tall tile has a third warpgroup.
  bool fuses = false;
  bool tall_queries = false;
  bool tall_keys = false;
  int group_parts = 1;  // the key tiles that share a query group; any above 1 take the same kernels
};

SizeClass classify(const Problem& problem, const gpu::DeviceInfo& device);
std::vector<SizeClass> classes(const gpu::Unsized& problem);

}  // namespace foveate::hopper

// Classifies a problem's sizes, configures each portable kernel, and spells that as source.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpu/steps/unsized.hpp"
#include "kernels/portable/config.hpp"
#include "problem/gpu.hpp"

namespace foveate::portable {

constexpr int kMostHeadDim = 576;
constexpr int kMostValueDim = 512;
constexpr int kMostBackwardDim = 512;

// All that a problem's lengths and schedule decide about its kernels.
struct SizeClass {
  // For the forward kernel of inference, the most rows that a sequence has for one KV head, in the
  // few steps that get tiles of their own. Otherwise 0.
  int packed_rows = 0;
  bool stream_k = false;
  bool fuses = false;  // the sizes would repay it
  int short_rows = 0;  // 32 or 64 if a tile and a block of that many hold a whole sequence
};

SizeClass classify(const Problem& problem, const gpu::DeviceInfo& device);
std::vector<SizeClass> classes(const gpu::Unsized& problem);

// The part of those two that concerns short sequences.
int short_rows_of(const Problem& problem, const gpu::DeviceInfo& device);
std::vector<SizeClass> short_classes(const gpu::Unsized& problem);

// Nothing if even the smallest tile outgrows the chip's shared memory.
std::optional<Config> configure(const gpu::Unsized& problem, Pass pass, const SizeClass& size,
                                const gpu::DeviceInfo& device);

// The floats in which a fused backward pass sums one head's dQ.
i64 sums_a_head(const Problem& problem);

gpu::KernelSpec spec_of(const Config& config, const std::string& target);

}  // namespace foveate::portable

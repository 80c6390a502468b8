// Lists the kernels that a manifest's entry can need on an architecture, without a GPU.
// list_sparse_kernels.hpp does so for the sparse modules.
#pragma once

#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "aot/manifest_entry.hpp"
#include "problem/backend.hpp"
#include "problem/description.hpp"

namespace foveate::aot {

// A typical GPU of each architecture that a manifest may name, under that name.
std::span<const gpu::DeviceInfo> gpu_architectures();
// Throws FOVEATE_UNSUPPORTED for any other name.
const gpu::DeviceInfo& gpu_architecture(std::string_view name);

// Rows are padded, as a kernel needs them at any width.
TensorDescription padded_tensor(foveate_dtype dtype, const std::vector<i64>& shape);

// The key unusual_scale stands for an unusual softcap too, which takes other kernels. Gives the
// problem one if the entry covers that, and returns whether it does.
bool set_unusual_softcap(const ManifestEntry& entry, Problem& problem);

// A small problem that has this entry. Throws what validation would, if there is none.
Problem problem_of(const ManifestEntry& entry, foveate_device_type device);

// With repeats. Not for merging.
gpu::KernelList list_kernels(const ManifestEntry& entry, const gpu::DeviceInfo& device,
                             Backends backends);

// `architecture` may be "cpu", which needs no kernel. Throws the planner's own failure if nothing
// there serves the entry.
std::set<gpu::KernelSpec> list_kernels(const ManifestEntry& entry, std::string_view architecture,
                                       Backends backends);

}  // namespace foveate::aot

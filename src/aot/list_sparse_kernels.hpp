// Lists the kernels that an entry of a sparse module can need, without a GPU. Apart from
// list_kernels.hpp, which every library links, as this draws in the sparse planners.
#pragma once

#include <set>
#include <string_view>

#include "aot/manifest_entry.hpp"

namespace foveate::aot {

// `architecture` may be "cpu", which needs no kernel. Throws the failure of validation or of the
// planner if nothing there serves the entry.
std::set<gpu::KernelSpec> list_sparse_kernels(const ManifestEntry& entry,
                                              std::string_view architecture);

}  // namespace foveate::aot

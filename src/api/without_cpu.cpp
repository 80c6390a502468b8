// Linked ahead of the archive of host code, it keeps the CPU's kernels and OpenMP out of a library
// whose manifest doesn't name the CPU. Its definitions are weak, so they give way if another use
// draws in the real ones.
#include "cpu/backend.hpp"
#include "cpu/small_kernels.hpp"
#include "cpu/sparse_plan.hpp"
#include "problem/error.hpp"

namespace foveate::cpu {
namespace {

template <class Result, class... Arguments>
Result absent(const Arguments&... /*arguments*/) {
  fail(FOVEATE_UNSUPPORTED,
       "this library was built without the CPU. Add \"cpu\" to its manifest's architectures");
}

}  // namespace

[[gnu::weak]] extern const Backend kBackend{"cpu", FOVEATE_BACKEND_CPU, FOVEATE_DEVICE_CPU, absent,
                                            absent};

[[gnu::weak]] void merge(const Merge& /*job*/, int /*threads*/) { absent<void>(); }

[[gnu::weak]] rules::MaskSummary summarize_mask(const Problem& /*problem*/,
                                                const Buffers& /*buffers*/, void* /*summary*/,
                                                int /*threads*/) {
  return absent<rules::MaskSummary>();
}

[[gnu::weak]] void classify_blocks(const Classification& /*job*/, int /*threads*/) {
  absent<void>();
}

[[gnu::weak]] std::unique_ptr<SparsePlan> plan_sparse(const SparseProblem& /*problem*/) {
  return absent<std::unique_ptr<SparsePlan>>();
}

[[gnu::weak]] Limits measure_limits(foveate_dtype /*dtype*/, int /*threads*/,
                                    const void* /*memory*/, std::size_t /*bytes*/) {
  return absent<Limits>();
}

}  // namespace foveate::cpu

// Linked ahead of the archive of host code, in a library whose manifest has no sparse module.
#include "api/sparse_planner.hpp"
#include "problem/error.hpp"

namespace foveate {
namespace {

[[noreturn]] void refuse_module(const char* module) {
  fail(FOVEATE_UNSUPPORTED,
       "this library was built without sparse attention and top_keys. Add the module \"", module,
       "\" to its manifest; `foveate record` finds the variants that a program uses");
}

}  // namespace

PlacedSparsePlan plan_sparse(const foveate_sparse_problem& given) {
  if (given.direction != FOVEATE_FORWARD) refuse_module("sparse_backward");
  refuse_module(given.cache_seqlens != nullptr ? "sparse_cache" : "sparse_forward");
}

PlacedSparsePlan plan_sparse(const foveate_top_keys_problem& given) {
  refuse_module(given.direction == FOVEATE_FORWARD ? "top_keys" : "top_keys_backward");
}

}  // namespace foveate

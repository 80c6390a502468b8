#include "gpu/hopper/latent.hpp"

#include "gpu/steps/planned_schedule.hpp"

namespace foveate::hopper {

bool suits_latent_kernel(const gpu::Unsized& problem) {
  return problem.cached() && !problem.has(Operand::kV) && !problem.has(Operand::kOutResidual) &&
         latent_config(problem, false).valid();
}

// A pair is a little quicker than two CTAs, but one of its CTAs idles through a sequence's last
// tile if that is half empty.
bool repays_pairs(const Problem& problem) {
  const i64 longest = gpu::most_packed_rows(problem);
  if (longest <= kWarpgroupRows) return false;
  if (problem.group_size() % (2 * kWarpgroupRows) == 0) return true;
  const i64 rows = i64{problem.batch_entries()} * problem.rows_q * problem.group_size();
  const bool equal = !problem.packed || rows == longest * problem.sequences;
  if (equal && ceil_div<i64>(longest, kWarpgroupRows) % 2 == 0) return true;
  return rows >= i64{6} * kWarpgroupRows * problem.sequences;
}

ForwardConfig latent_config(const gpu::Unsized& problem, bool paired) {
  return {.variant = problem.variant(Access::kDirect, Access::kDirect),
          .shape = {2, 64, 1, 3, 0},
          .q = Load::kCpAsync,
          .kv = Load::kPagedTma,
          .pack_gqa = true,
          .split_kv = true,
          .values_in_keys = true,
          .latent = true,
          .paired = paired};
}

}  // namespace foveate::hopper

#include "gpu/steps/step_schedule.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <string_view>
#include <vector>

#include "problem/score_rules.hpp"

namespace foveate::gpu {
namespace {

using enum Operand;
using schedule::Step;

// Where each array starts, after the header.
struct Offsets {
  std::size_t first_requests;
  std::size_t requests;
  std::size_t tokens;
  std::size_t first_items;
  std::size_t table;
  std::size_t end;

  Offsets(const Problem& problem, const DeviceInfo& device) {
    const std::size_t count = problem.sequences + std::size_t{2};
    const std::size_t shares =
        std::size_t{StepSchedule::kMostSharesAMultiprocessor} * device.multiprocessors;
    first_requests = sizeof(schedule::StepHeader);
    requests = first_requests + shares * sizeof(int);
    tokens = requests + count * sizeof(schedule::Request);
    first_items = tokens + std::min<std::size_t>(count, schedule::Prefixes::kMostRequests) *
                               Step::kMostShortRows * sizeof(schedule::Token);
    table = first_items + device.multiprocessors * sizeof(schedule::WorkItem);
    end = table + schedule::Table::bytes(count);
  }
};

// Of the recipe, and of every size that the listed sequences were found to fit.
u64 signature_of(const Problem& problem, const schedule::StepRecipe& recipe, int shares) {
  const rules::Batch batch = batch_of(problem, {});
  struct {
    schedule::StepRecipe recipe;
    std::array<int, 9> sizes;
  } const all{recipe,
              {shares, batch.sequences, problem.packed ? 1 : 0, batch.q.rows, batch.k.rows,
               batch.q.longest, batch.k.longest, batch.cache.entries, pages_of(problem, {}).size}};
  const auto bytes = std::bit_cast<std::array<char, sizeof all>>(all);
  return std::hash<std::string_view>{}({bytes.data(), bytes.size()}) | 1U;
}

}  // namespace

std::size_t step_bytes(const Problem& problem, const DeviceInfo& device) {
  return Offsets(problem, device).end;
}

bool may_share_prefixes(const Problem& problem) {
  const auto by_request = [&](Operand scale) {
    return problem.layouts[scale].sizes[0] > 1 && problem.layouts[scale].batch != 0;
  };
  const ScoreRules rules = score_rules_of(problem);
  const int alike = (problem.scores.softcap != 0 ? 1 : 0) + (problem.has(kTailMask) ? 1 : 0);
  return problem.has(kPageTable) && !problem.has(kLeftpad) &&
         problem.sequences <= schedule::Prefixes::kMostRequests &&
         problem.band.left == rules::Band::kUnbounded && problem.band.right >= 0 &&
         problem.band.chunk == 0 && rules.count == alike && !problem.has(kBias) &&
         !problem.has(kMask) &&
         std::ranges::none_of(std::array{kQScale, kKScale, kVScale}, by_request);
}

StepSchedule::StepSchedule(GpuPlan& plan, const schedule::StepRecipe& recipe, int shares)
    : plan_(plan),
      recipe_(recipe),
      shares_(shares),
      signature_(signature_of(plan.problem, recipe, shares)),
      own_(plan.reserve<char>(plan.problem.scheduled ? 0 : step_bytes(plan.problem, plan.device))),
      make_(*plan.list(Small::kMakeStep)),
      finish_(*plan.list(Small::kFinishStep)) {}

Step StepSchedule::view(void* memory) const {
  const Offsets at(plan_.problem, plan_.device);
  char* start = static_cast<char*>(memory);
  return {signature_,
          static_cast<schedule::StepHeader*>(memory),
          reinterpret_cast<schedule::Request*>(start + at.requests),
          reinterpret_cast<int*>(start + at.first_requests),
          reinterpret_cast<schedule::Token*>(start + at.tokens),
          reinterpret_cast<schedule::WorkItem*>(start + at.first_items),
          reinterpret_cast<schedule::Table*>(start + at.table),
          static_cast<u32>(recipe_.ctas),
          shares_};
}

kernels::StepParams StepSchedule::bind(const rules::Batch& batch, const Buffers& buffers) const {
  const Problem& problem = plan_.problem;
  return {recipe_, view(problem.scheduled ? buffers.step_schedule : own_.in(buffers)), batch,
          pages_of(problem, buffers)};
}

void StepSchedule::make(const kernels::StepParams& params, Launches& launches) const {
  launches.add(make_, 1, &params);
}

void StepSchedule::finish(const kernels::FinishStepParams& params, int most_tile_results,
                          Launches& launches) const {
  const i64 requests = plan_.problem.sequences + i64{2};
  const i64 jobs = (shares_ > 0 ? (requests + shares_) * recipe_.tiles.heads : requests) +
                   i64{most_tile_results} * params.slices;
  const int wave = kernels::FinishStepParams::kResident * plan_.device.multiprocessors;
  launches.add(finish_, static_cast<unsigned>(std::min<i64>(jobs, wave)), &params);
}

void StepSchedule::check(const Buffers& buffers, const Buffers& on_host) const {
  const Problem& problem = plan_.problem;
  if (!problem.scheduled) return;
  const std::size_t bytes = step_bytes(problem, plan_.device);
  std::vector<u64> copy(ceil_div(bytes, sizeof(u64)));
  runtime().copy_to_host(copy.data(), buffers.step_schedule, bytes, buffers.stream);
  runtime().synchronize(buffers.stream);
  const Step step = view(copy.data());
  if (!step.fits()) {
    fail(FOVEATE_INVALID_INDEX_DATA,
         "the schedule was made for other shapes or options, or from offsets that fall; fill it "
         "again");
  }
  const rules::Batch batch = batch_of(problem, on_host);
  for (int index = 0; index < batch.all_sequences(); ++index) {
    const schedule::Request& request = step.requests[index];
    if (schedule::is_unchanged(request.sequence, batch.at(index)) &&
        has_its_pages(step, request, pages_of(problem, on_host), problem.band, 0, 1)) {
      continue;
    }
    fail(FOVEATE_INVALID_INDEX_DATA,
         "the schedule is stale: the offsets, lengths or shared pages of sequence ",
         std::min(index, problem.sequences - 1), " have changed since it was made; fill it again");
  }
}

}  // namespace foveate::gpu

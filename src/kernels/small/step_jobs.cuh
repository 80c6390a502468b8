// How a step's last launch shares out the joining of parts and the audits.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/fragment/combine_parts.cuh"
#include "kernels/small/step_params.hpp"

namespace foveate::kernels {

// One CTA's share of joining a tile's parts, or only the audit of a request.
struct Job {
  int request = -1;  // negative: there is nothing to do
  rules::Sequence sequence{};
  int head = 0;
  int row = 0;
  Range places{};  // each is four columns of a row
  int spread = 0;  // 2^spread lanes share a place
  int first_part = 0;
  int parts = 0;
  // Those of its group's keys.
  int first_group_part = 0;
  int group_parts = 0;
  int group_row = 0;
  bool of_tile = false;  // its own parts are the forward kernel's
  bool spoils = false;   // it answers for all of the request's rows
  bool bad = false;
};

// A CTA's jobs. It takes neighbouring ones of each kind, as they are mostly of one request.
class Jobs {
 public:
  // Trusts the schedule, but at() alone reads by what it finds there.
  FOVEATE_DEVICE explicit Jobs(const FinishStepParams& params)
      : params_(params), step_(params.of.step), tiles_(params.of.recipe.tiles) {
    const u32 counts[] = {
        static_cast<u32>(all_requests()) * heads(), static_cast<u32>(step_.shares) * heads(),
        static_cast<u32>(step_.table->split_results(tiles_.heads)) * params_.slices};
    u32 cta = blockIdx.x;
    FOVEATE_UNROLL
    for (int kind = 0; kind < 3; ++kind) {
      const u32 each = greater(ceil_div(counts[kind], gridDim.x), 1U);
      mine_[kind] = {static_cast<int>(cta * each),
                     static_cast<int>(lesser((cta + 1) * each, counts[kind]))};
      cta = (cta + gridDim.x - ceil_div(counts[kind], each)) % gridDim.x;
    }
  }

  // Of the requests and the shares.
  FOVEATE_DEVICE int count() const { return mine_[0].size() + mine_[1].size(); }
  FOVEATE_DEVICE Range tile_jobs() const { return mine_[2]; }

  FOVEATE_DEVICE Job at(int number) const {
    const int of_shares = number - mine_[0].size();
    Job job;
    const Share share = find_request(
        job, of_shares >= 0, of_shares >= 0 ? mine_[1].begin + of_shares : mine_[0].begin + number);
    if (job.request < 0) return job;
    const schedule::Request& request = step_.requests[job.request];
    job.sequence = request.sequence;
    job.bad = !schedule::is_unchanged(request.sequence, params_.of.batch.at(job.request));
    if (share.parts == 0) return job;
    if (request.shared > 0) {
      const schedule::Request& leader = step_.requests[request.leader];
      job.group_parts = leader.splits;
      job.group_row = request.token * tiles_.pack;
      job.first_group_part =
          leader.first_split_unit * tiles_.heads +
          job.head * ceil_div(leader.tokens * tiles_.pack, tiles_.rows) * leader.splits;
    }
    take_share(job, share);
    return job;
  }

  // Once the forward kernel has ended. A group's parts are joined by its members' jobs.
  FOVEATE_DEVICE Job of_tile(int number) const {
    const schedule::WorkItem part = params_.tile_parts.items[number / params_.slices];
    if (part.sequence.is_listed()) return {};
    // Padding has no keys, so it is never cut, and the index is a request's.
    Job job{.request = part.sequence.index,
            .sequence = part.sequence,
            .head = part.head,
            .row = part.row,
            .of_tile = true};
    take_share(
        job, {part.split_result - part.split, part.splits,
              part.split * params_.slices + number % params_.slices, part.splits * params_.slices});
    return job;
  }

 private:
  FOVEATE_DEVICE void take_share(Job& job, const Share& share) const {
    job.first_part = share.first_index;
    job.parts = share.parts;
    const int rows = lesser(job.sequence.q.span * tiles_.pack - job.row, tiles_.rows);
    const int places = rows * ceil_div(params_.value_dim, 4);
    // Lanes share a place only if they would otherwise be idle.
    const int spare = greater(
        lesser(share.ctas, kMaxRows / kSmallKernelThreads) * kSmallKernelThreads / places, 1);
    job.spread = lesser(spread_for(job.parts + job.group_parts), schedule::top_bit(spare));
    const int each = round_up(ceil_div(places, share.ctas), 32 >> job.spread);
    job.places = {share.cta * each, lesser((share.cta + 1) * each, places)};
  }

  FOVEATE_DEVICE int all_requests() const { return params_.of.batch.all_sequences(); }
  FOVEATE_DEVICE int heads() const { return step_.shares > 0 ? tiles_.heads : 1; }

  // A request's own job goes with its first part, and a share's with any later part that it starts
  // with.
  FOVEATE_DEVICE Share find_request(Job& job, bool by_share, int number) const {
    const int which = number / heads();
    const int index = by_share ? step_.first_requests[which] : which;
    job.head = number % heads();
    job.spoils = !by_share && job.head == 0;
    if (index >= all_requests() || step_.requests[index].sequence.q.span == 0) return {};
    const schedule::Request& request = step_.requests[index];
    if (job.spoils) job.request = index;
    if (request.units.empty()) return {};
    const int share =
        by_share ? which : static_cast<int>(request.units.begin / step_.header->share_units);
    const schedule::WorkItem part =
        step_.part(params_.of.recipe.decodes, all_requests(), index, share, job.head);
    if ((by_share && part.split == 0) || (part.splits == 1 && request.shared == 0)) return {};
    job.request = index;
    return Share::of(part);
  }

  const FinishStepParams& params_;
  const schedule::Step& step_;
  const schedule::Tiling& tiles_;
  Range mine_[3];  // of the requests', the shares' and the tiles' jobs
};

}  // namespace foveate::kernels

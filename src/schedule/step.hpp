// The schedule of an engine's step: which kernel takes each request, and how each kernel's work is
// shared out. It is made once from the lengths and the page table, and then only read.
//
// Short requests go to the decoding kernel by stream-K. The others go to the forward kernel by a
// Table, which also lists the keys that groups of short requests have in common.
#pragma once

#include "rules/append.hpp"
#include "schedule/scheduler.hpp"

namespace foveate::schedule {

// One for each of Batch::all_sequences().
struct Request {
  rules::Sequence sequence;  // as it was when the schedule was made
  Range units;               // its blocks in stream-K's line; empty unless it is short
  int shared;                // this many of its first keys are read with its group's; or 0
  int leader;                // then the group's first request
  int token;                 // and where its queries start among the group's
  // A leader's, for its group.
  int first_token;
  int tokens;
  int splits;
  int first_split_unit;
  // While groups are sought.
  int mark;
  int common;
};

// A query's place on the first two axes of q.
struct Token {
  int batch;
  int row;
};

struct StepHeader {
  u64 signature;
  u32 share_units;
  // The forward kernel's other CTAs leave at once, and their multiprocessors decode meanwhile.
  u32 ctas;
};

// A view of the schedule's memory. Only if it `fits()` is any of that to be trusted, and even then
// the lengths and pages may have changed since: so it keeps reads and writes inside the tensors,
// and the last launch spoils every request that is no longer as listed.
struct Step {
  static constexpr int kMostShortRows = 32;

  u64 signature = 0;  // of all that the host decides; never 0
  StepHeader* header = nullptr;
  Request* requests = nullptr;
  int* first_requests = nullptr;    // of each share
  Token* tokens = nullptr;          // the groups' queries
  WorkItem* first_items = nullptr;  // of the forward kernel's CTAs, one for each multiprocessor
  Table* table = nullptr;
  u32 multiprocessors = 0;
  int shares = 0;  // 0: there is no decoding kernel

  FOVEATE_SHARED constexpr bool given() const { return header != nullptr; }
  FOVEATE_SHARED constexpr bool fits() const { return header->signature == signature; }

  FOVEATE_SHARED constexpr Turns turns_of(u32 cta) const {
    const StepHeader found = *header;
    if (found.signature != signature || cta >= found.ctas) return {Turns::kNone, 0};
    return {cta, found.ctas, cta < multiprocessors ? first_items + cta : nullptr};
  }

  // What a share has of a short request. A group's members keep even a lone part, as a split
  // result.
  FOVEATE_SHARED constexpr WorkItem part(const Tiling& tiling, int all_requests, int index,
                                         int share, int head) const {
    const Request& request = requests[index];
    const u32 size = header->share_units;
    const Range whole = request.units;
    const Range mine =
        whole.meet({static_cast<int>(share * size), static_cast<int>((share + 1) * size)});
    if (mine.empty()) return {};
    const Range keys = own_keys(tiling, request);
    const int first_share = static_cast<int>(whole.begin / size);
    return {.sequence = request.sequence,
            .head = head,
            .row = 0,
            .columns = keys.meet({keys.begin + (mine.begin - whole.begin) * tiling.columns,
                                  keys.begin + (mine.end - whole.begin) * tiling.columns}),
            .blocks = mine.size(),
            .split = share - first_share,
            .splits = static_cast<int>((whole.end - 1) / size) - first_share + 1,
            .split_result = head * (shares + all_requests) + index + share};
  }

  FOVEATE_SHARED static constexpr Range own_keys(const Tiling& tiling, const Request& request) {
    const Range live = rules::live_keys(request.sequence, tiling.band, 0);
    return {greater(live.begin, request.shared), live.end};
  }
};

// Hands a CTA of the decoding kernel its share of a step.
class StepShare {
 public:
  FOVEATE_SHARED StepShare(const Step& step, const Tiling& tiling, int all_requests, u32 cta)
      : step_(step),
        tiling_(tiling),
        all_requests_(all_requests),
        head_(static_cast<int>(cta % tiling.heads)),
        share_(static_cast<int>(cta / tiling.heads)),
        index_(step.first_requests[share_]) {
    if (!step.fits()) index_ = all_requests;
  }

  FOVEATE_SHARED WorkItem next() {
    FOVEATE_SHORT_LOOP
    while (index_ < all_requests_ && static_cast<u32>(step_.requests[index_].units.begin) <
                                         (share_ + 1) * step_.header->share_units) {
      const WorkItem item = step_.part(tiling_, all_requests_, index_++, share_, head_);
      if (item.blocks > 0) return item;
    }
    return {};
  }

  // Of the last item.
  FOVEATE_SHARED bool has_group() const { return step_.requests[index_ - 1].shared > 0; }

 private:
  const Step& step_;
  const Tiling& tiling_;
  int all_requests_;
  int head_;
  int share_;
  int index_;
};

// Whether a request's offsets and lengths are still as listed.
FOVEATE_SHARED constexpr bool is_unchanged(const rules::Sequence& listed,
                                           const rules::Sequence& now) {
  const auto same = [](rules::Extent a, rules::Extent b) {
    return a.start == b.start && a.span == b.span && a.length == b.length;
  };
  return same(listed.q, now.q) && same(listed.k, now.k) && listed.faulty == now.faulty &&
         listed.kv_batch == now.kv_batch;
}

// Whether the pages of a sequence's `keys` exist, and are those of row `read_row` too. Workers can
// share this, as in rules::Append.
FOVEATE_SHARED constexpr bool has_pages(const rules::Sequence& sequence, Range keys, int read_row,
                                        const rules::Pages& pages, int rank, int workers) {
  if (!pages.paged() || keys.empty()) return true;
  const int last = pages.place_of(sequence.k.start + keys.end - 1).column;
  bool good = true;
  for (int column = pages.place_of(sequence.k.start + keys.begin).column + rank; column <= last;
       column += workers) {
    const int page = pages.page(sequence.kv_batch, column);
    good &= (static_cast<u32>(page) < static_cast<u32>(pages.count)) &
            (page == pages.page(read_row, column));
  }
  return good;
}

// The same for all that the forward kernel reads for a request. The decoding kernel finds missing
// pages by itself.
FOVEATE_SHARED constexpr bool has_its_pages(const Step& step, const Request& request,
                                            const rules::Pages& pages, rules::Band band, int rank,
                                            int workers) {
  const rules::Sequence& sequence = request.sequence;
  const Range keys =
      request.units.empty() ? rules::live_keys(sequence, band, 0) : Range{0, request.shared};
  const int read_row =
      request.shared > 0 ? step.requests[request.leader].sequence.kv_batch : sequence.kv_batch;
  return has_pages(sequence, keys, read_row, pages, rank, workers);
}

}  // namespace foveate::schedule

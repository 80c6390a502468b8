// Names what is wrong with the offsets, lengths, rows and pages that tensors hold.
#include "problem/error.hpp"
#include "problem/problem.hpp"

namespace foveate {
namespace {

template <class... Reason>
void check_entry(Operand operand, int index, int value, int most, const Reason&... reason) {
  if (value >= 0 && value <= most) return;
  fail(FOVEATE_INVALID_INDEX_DATA, name_of(operand), "[", index, "] is ", value,
       ", but it must be from 0 to ", most, ", ", reason...);
}

void check_offsets(const rules::Axis& axis, int sequences, Operand operand, const char* tensor) {
  if (!axis.offsets.given()) return;
  for (int i = 0; i <= sequences; ++i) {
    check_entry(operand, i, axis.offsets[i], axis.rows, "the number of tokens in ", tensor);
    if (i > 0 && axis.offsets[i] < axis.offsets[i - 1]) {
      fail(FOVEATE_INVALID_INDEX_DATA, name_of(operand), "[", i, "] is ", axis.offsets[i],
           ", but offsets must not fall, and the one before it is ", axis.offsets[i - 1]);
    }
  }
}

void check_lengths(const rules::Axis& axis, int sequences, Operand operand) {
  if (!axis.lengths.given()) return;
  for (int i = 0; i < sequences; ++i) {
    const int span = axis.offsets.given() ? axis.offsets[i + 1] - axis.offsets[i] : axis.rows;
    check_entry(operand, i, axis.lengths[i], span, "the number of rows that the sequence has");
  }
}

void check_place_in_cache(const rules::Batch& batch, int seq) {
  const rules::Cache& cache = batch.cache;
  const int used = batch.k.lengths[seq];
  if (used == rules::Cache::kSkipped) return;
  if (cache.rows.given()) {
    check_entry(Operand::kCacheRows, seq, cache.rows[seq], cache.entries - 1, "the last row");
  }
  check_entry(Operand::kCacheSeqlens, seq, used, batch.k.rows,
              "the cache's capacity, or -1 to skip the sequence");
  const int appended = batch.appended(seq).length;
  if (used + appended > batch.k.rows) {
    fail(FOVEATE_INVALID_INDEX_DATA, "cache_seqlens[", seq, "] is ", used, ", but appending ",
         appended, " more would pass the cache's capacity of ", batch.k.rows);
  }
  if (cache.leftpad.given()) {
    check_entry(Operand::kLeftpad, seq, cache.leftpad[seq], used, "the sequence's cache_seqlens");
  }
}

void check_room(const Problem& problem, const rules::Sequence& sequence) {
  for (const Operand operand : kScoreOperands) {
    for (const Side side : {Side::kQuery, Side::kKey}) {
      const int length = sequence.extent(side).length;
      const int room = room_in(problem, operand, side);
      if (length <= room) continue;
      fail(FOVEATE_INVALID_INDEX_DATA, "sequence ", sequence.index, " has ", length,
           side == Side::kQuery ? " queries" : " keys", ", but ", name_of(operand),
           " has room for only ", room);
    }
  }
}

void check_pages(const rules::Sequence& sequence, const rules::Pages& pages, Range columns) {
  for (int column = columns.begin; column < columns.end; ++column) {
    const int page = pages.page(sequence.kv_batch, column);
    if (page >= 0 && page < pages.count) continue;
    fail(FOVEATE_INVALID_INDEX_DATA, "page_table[", sequence.kv_batch, ", ", column, "] is ", page,
         ", but sequence ", sequence.index, " uses it, so it must be one of the ", pages.count,
         " pages of k");
  }
}

void check_positions(const Problem& problem, const rules::Rotary& rotary,
                     const rules::Sequence& sequence, int appended) {
  if (rotary.serves(sequence.index, sequence.q.length, appended)) return;
  const bool own = problem.has(Operand::kRotaryPositions);
  fail(FOVEATE_INVALID_INDEX_DATA,
       name_of(own ? Operand::kRotaryPositions : Operand::kCacheSeqlens), "[", sequence.index,
       "] is ", rotary.starts[sequence.index], ", but the ",
       rotary.reach(sequence.q.length, appended), " positions from there must be among the ",
       rotary.positions, " rows of rotary_cos");
}

void check_total(const Problem& problem, const Buffers& buffers, const rules::Sequence& sequence) {
  const rules::Indices totals{static_cast<const int*>(buffers.data[Operand::kTotalSeqlens]),
                              problem.layouts[Operand::kTotalSeqlens].row};
  const int keys = sequence.k.length;
  const int total = totals[sequence.index];
  if (sequence.q.length == 0 || problem.shard.lies_within(keys, total)) return;
  fail(FOVEATE_INVALID_INDEX_DATA, "total_seqlens[", sequence.index, "] is ", total,
       ", but the last of the sequence's ", keys, " keys in this cache stands at position ",
       problem.shard.position(keys - 1), ", so it must be more");
}

void check_axes(const rules::Batch& batch) {
  check_offsets(batch.q, batch.sequences, Operand::kCuSeqlensQ, "q");
  check_offsets(batch.k, batch.sequences, Operand::kCuSeqlensK, "k");
  check_offsets(batch.cache.fresh, batch.sequences, Operand::kCuSeqlensNew, "k_new");
  check_lengths(batch.q, batch.sequences, Operand::kSeqlensQ);
  if (!batch.cache.given) check_lengths(batch.k, batch.sequences, Operand::kSeqlensK);
}

}  // namespace

void check_index_data(const Problem& problem, const Buffers& buffers) {
  if (!problem.ragged()) return;
  rules::Batch batch = batch_of(problem, buffers);
  check_axes(batch);
  const bool limited = lesser(batch.q.longest, batch.k.longest) < kMaxRows;
  batch.q.longest = batch.k.longest = kMaxRows;  // so that a sequence keeps its lengths
  const rules::Pages pages = pages_of(problem, buffers);
  const rules::Rotary rotary = rotary_of(problem, buffers);
  for (int seq = 0; seq < batch.sequences; ++seq) {
    if (batch.cache.given) check_place_in_cache(batch, seq);
    const rules::Sequence sequence = batch.at(seq);
    const int appended = batch.appended(seq).length;
    if (limited) check_room(problem, sequence);
    check_pages(sequence, pages, rules::live_pages(sequence, pages, problem.band, appended));
    check_positions(problem, rotary, sequence, appended);
    if (problem.causal_shard) check_total(problem, buffers, sequence);
  }
}

}  // namespace foveate

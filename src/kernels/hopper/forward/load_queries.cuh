// The forward kernel's loads of Q row by row, for a warp of their own.
#pragma once

#include "kernels/hopper/forward/load_cp_async.cuh"
#include "kernels/hopper/forward/widen.cuh"
#include "kernels/ptx/mma.cuh"

namespace foveate::hopper::cp_async {

constexpr int kQueryBytes = kConfig.widens_queries ? kVariant.head_dim : 2 * kConfig.q_tile_dim();

FOVEATE_DEVICE Position place_in_q(const ForwardParams& params, const Row& row) {
  const bool listed =
      kConfig.split_kv && row.used && row.position.batch == rules::Sequence::kListed;
  if (!listed) return row.position;
  const schedule::Token token = params.step.tokens[row.position.row];
  return {token.batch, row.position.head, token.row};
}

// For a row that has two sources, or is to be widened. A lane takes all of it.
template <class Target>
FOVEATE_DEVICE void load_row(Target& tile, int in_tile, const ForwardParams& params,
                             const Row& row) {
  constexpr int kPieces =
      kConfig.widens_queries ? kQueryBytes / 16 : padded(kConfig.q_tile_dim()) / 8;
  constexpr int kAtOnce = kPieces % 4 == 0 ? 4 : 1;
  const Position place = place_in_q(params, row);
  const char* main = params.cp_async.q.at(place);
  const char* rope = kConfig.q_rope ? params.q_rope.at(place) - params.q_bytes : main;
  const auto source = [&](int piece) {
    return (16 * piece < params.q_bytes ? main : rope) + i64{16} * piece;
  };
  FOVEATE_NO_UNROLL
  for (int first = 0; first < kPieces; first += kAtOnce) {
    ptx::Words narrow[kAtOnce] = {};
    FOVEATE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int piece = first + i;
      if constexpr (!kConfig.widens_queries) {
        ptx::copy_async<16>(tile.address() + Target::offset(in_tile, piece), source(piece),
                            row.used ? clamped(kQueryBytes - 16 * piece, 0, 16) : 0);
      } else if (row.used) {
        narrow[i] = ptx::load_global(source(piece));
      }
    }
    FOVEATE_UNROLL
    for (int i = 0; i < (kConfig.widens_queries ? 2 * kAtOnce : 0); ++i) {
      *reinterpret_cast<ptx::Words*>(&tile.bytes[0] + Target::offset(in_tile, 2 * first + i)) =
          widened<kElement>(narrow[i / 2], i % 2);
    }
  }
}

template <class Memory>
FOVEATE_DEVICE void load_part(Memory& shared, const ForwardParams& params, const Work& work,
                              int part) {
  constexpr int kRows = kConfig.rows() / kQueryParts;
  const u32 use = work.count() * kQueryParts + part;
  auto& tile = shared.q[shared.q_pipe.stage(use)];
  const auto row_at = [&](int i) {
    return Row(work.item(), Side::kQuery, part * kRows + 32 * i + ptx::lane(), pack_of(params));
  };
  if constexpr (kConfig.widens_queries || kConfig.q_rope) {
    shared.q_pipe.claim(use);
    FOVEATE_NO_UNROLL
    for (int i = 0; i < kRows / 32; ++i) load_row(tile, 32 * i + ptx::lane(), params, row_at(i));
  } else {
    u64 rows[kRows / 32];
    FOVEATE_UNROLL
    for (int i = 0; i < kRows / 32; ++i) {
      const Row row = row_at(i);
      rows[i] = row.used ? reinterpret_cast<u64>(params.cp_async.q.at(place_in_q(params, row))) : 0;
    }
    shared.q_pipe.claim(use);
    copy_rows<kQueryBytes, 4>(tile, rows);
  }
  ptx::commit_copies();
}

// This warp waits and fences, as a consumer's fence would wait for its last results too.
template <class Memory>
FOVEATE_DEVICE void load_queries(Memory& shared, const ForwardParams& params) {
  u32 ready = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    FOVEATE_NO_UNROLL
    for (int part = 0; part < kQueryParts; ++part) {
      load_part(shared, params, work, part);
      // Where the next part's buffer is free, it needn't wait for this one.
      if ((work.count() == 0 || kShape.tile_stages > 1) && part + 1 < kQueryParts) continue;
      ptx::wait_for_copies<0>();
      ptx::fence_async_reads();
      FOVEATE_NO_UNROLL
      for (; ready <= work.count() * kQueryParts + part; ++ready)
        shared.q_pipe.full(ready).arrive();
    }
  }
}

}  // namespace foveate::hopper::cp_async

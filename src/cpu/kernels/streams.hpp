// The order in which decode reads a tile of keys or values.
//
// A core reaches its bandwidth only on several long runs of ascending addresses at once, which the
// hardware fetches ahead of. Consecutive keys of one head are no such run where heads are adjacent,
// and explicit prefetches can't make up for that. So the tile is cut into kStreams equal parts, and
// each step takes one key from every part, through all of the heads.
#pragma once

#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/scratch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kStreams = 4;

// A tile's rows in some consecutive KV heads.
struct StreamedTile {
  const Tensor* tensor;
  // The first head's rows, of which only those at the ends may be null. Then as many again, none of
  // them null unless one of the first is: those that will be read next.
  RowList list;
  int keys;  // a multiple of kStreams
  int heads;
  Matrix copies;  // room for a row of each stream
};

// Keeps the compiler from deriving many addresses from a value, for which it lacks the registers.
template <class Value>
FOVEATE_INLINE Value opaque(Value value) {
  asm("" : "+r"(value));
  return value;
}

// A row of each stream, readable as whole lines.
struct StreamRows {
  const std::byte* rows[kStreams];
  const std::byte* later[kStreams];  // to prefetch meanwhile
  i64 bytes;

  // Calls visit(offset in bytes) for each line, on behalf of kCount streams from `first` on.
  template <class Type, int kCount, class Visit>
  FOVEATE_INLINE void each_line(int first, Visit visit) const {
    constexpr i64 kLine = kPanel * Type::kBytes;
    constexpr i64 kStep = lesser(greater(kLine, kCacheLine), 2 * kLine);
    i64 at = 0;
    do {
      FOVEATE_UNROLL
      for (int stream = first; stream < first + kCount; ++stream) {
        FOVEATE_UNROLL
        for (i64 byte = 0; byte < kStep; byte += kCacheLine) {
          prefetch(later[stream] + at + byte);
        }
      }
      visit(at);
      if constexpr (kStep > kLine) {
        if (at + kLine >= bytes) [[unlikely]]
          break;
        visit(at + kLine);
      }
      at = opaque(at + kStep);
    } while (at < bytes);
  }
};

// The rows of one step and head: themselves if they can be read as whole lines, or padded copies.
template <class Type>
[[gnu::noinline]] StreamRows readable_rows(const StreamedTile& tile, i64 key, int head) {
  const Tensor& tensor = *tile.tensor;
  StreamRows streams{{}, {}, tensor.width * Type::kBytes};
  for (i64 stream = 0; stream < kStreams; ++stream) {
    const std::byte* row = tile.list[stream * (tile.keys / kStreams) + key];
    if (row != nullptr) row += head * tensor.head;
    if (row == nullptr || !RowFormat<Type>(tensor).whole_lines()) {
      fill(tile.copies.row(stream), padded(tensor.width), 0);
      auto* copy = reinterpret_cast<std::byte*>(tile.copies.row(stream));
      if (row != nullptr)
        copy_elements<Type>(row, tensor.element, copy, Type::kBytes, tensor.width);
      row = copy;
    }
    streams.rows[stream] = streams.later[stream] = row;
  }
  return streams;
}

// Calls visit(rows, head, key) for each step and head. `key` is the first stream's, and those of
// the others follow at intervals of keys / kStreams.
template <class Type, class Visit>
FOVEATE_INLINE void walk_streams(const StreamedTile& given, Visit visit) {
  constexpr i64 kBytesAhead = 2048;
  const StreamedTile tile = given;
  const Tensor& tensor = *tile.tensor;
  const i64 head_stride = tensor.head;
  const i64 steps = tile.keys / kStreams;
  const bool in_place = RowFormat<Type>(tensor).whole_lines() && tile.list[0] != nullptr &&
                        tile.list[tile.keys - 1] != nullptr;
  const i64 bytes = tensor.width * Type::kBytes;
  const i64 lead = lesser(ceil_div(kBytesAhead, bytes), steps * tile.heads);
  i64 later_key = lead / tile.heads;
  i64 later_head = lead % tile.heads;
  for (i64 key = 0; key < steps; ++key) {
    for (int head = 0; head < tile.heads; ++head) {
      StreamRows rows{{}, {}, bytes};
      if (in_place) [[likely]] {
        RowList later = tile.list + later_key + (later_key < steps ? 0 : tile.keys - steps);
        FOVEATE_UNROLL
        for (int stream = 0; stream < kStreams; ++stream) {
          rows.rows[stream] = tile.list[stream * steps + key] + head * head_stride;
          rows.later[stream] = later[stream * steps] + later_head * head_stride;
        }
        if (++later_head == tile.heads) {
          later_head = 0;
          ++later_key;
        }
      } else {
        rows = readable_rows<Type>(given, key, head);
      }
      visit(rows, head, key);
    }
  }
}

}  // namespace foveate::cpu::FOVEATE_TARGET

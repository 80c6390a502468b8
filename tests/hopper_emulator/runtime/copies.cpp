// cp.async and the tensor memory accelerator. A load poisons its destination at once and lands at
// some later time; a store happens as late as its wait allows.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include "runtime/machine.hpp"

namespace foveate::emulator {
namespace {

constexpr u32 kRowBytes = 128;  // of a box: the width of the swizzle
constexpr u32 kChunkBytes = 16;

const TensorMap& checked_map(const void* pointer) {
  const auto* map = static_cast<const TensorMap*>(pointer);
  require(reinterpret_cast<std::uintptr_t>(pointer) % 64 == 0, "a tensor map is misaligned");
  require(map->signature == TensorMap::kSignature, "a tensor map wasn't encoded by the driver");
  return *map;
}

class Box {
 public:
  Box(const void* map, const int* corner, u32 address) : map_(checked_map(map)), address_(address) {
    std::copy_n(corner, TensorMap::kRank, corner_.begin());
    require(corner[0] * map_.byte_strides[0] % kChunkBytes == 0, "a box starts at column ",
            corner[0], ", which isn't aligned to 16 bytes");
    for (int axis = 1; axis < TensorMap::kRank; ++axis) rows_ *= map_.box[axis];
    shared_ = shared_memory(address, bytes(), kRowBytes);
  }

  u32 bytes() const { return rows_ * kRowBytes; }
  char* shared() const { return shared_; }

  // Calls visit(shared, global, bytes) for the part of each 16-byte chunk that is in the tensor.
  template <class Visit>
  void each_chunk(Visit visit) const {
    const auto element = static_cast<i64>(map_.byte_strides[0]);
    const i64 width = static_cast<i64>(map_.sizes[0]) * element;
    for (u32 row = 0; row < rows_; ++row) {
      char* global = find_row(row);
      if (global == nullptr) continue;
      for (u32 byte = 0; byte < kRowBytes; byte += kChunkBytes) {
        const i64 column = corner_[0] * element + byte;
        if (column < 0 || column >= width) continue;
        visit(shared_ + (swizzled(address_ + row * kRowBytes + byte) - address_), global + column,
              std::min<i64>(kChunkBytes, width - column));
      }
    }
  }

 private:
  // Null if the row is outside the tensor.
  char* find_row(u32 row) const {
    char* global = map_.data;
    for (int axis = 1; axis < TensorMap::kRank; ++axis) {
      const i64 index = i64{corner_[axis]} + row % map_.box[axis];
      if (index < 0 || std::cmp_greater_equal(index, map_.sizes[axis])) return nullptr;
      global += index * map_.byte_strides[axis];
      row /= map_.box[axis];
    }
    return global;
  }

  TensorMap map_;
  u32 address_;
  std::array<int, TensorMap::kRank> corner_{};
  u32 rows_ = 1;
  char* shared_;
};

void open_store(const char* source, u32 bytes, Action store) {
  running.thread->open_stores.emplace_back(
      [source, at_issue = std::vector(source, source + bytes), store = std::move(store)] {
        require(std::equal(at_issue.begin(), at_issue.end(), source),
                "shared memory changed between a store's issue and its wait");
        store();
      });
}

}  // namespace

Copy later(Action action) {
  return running.block->in_flight.emplace_back(std::make_shared<Action>(std::move(action)));
}

void copy_async(u32 to, const void* from, u32 bytes, u32 read) {
  char* shared = shared_memory(to, bytes, bytes);
  require(reinterpret_cast<std::uintptr_t>(from) % bytes == 0, "cp.async's source is misaligned");
  std::memset(shared, kPoison, bytes);
  running.thread->copies.push_back(later([=] {
    std::memset(shared, 0, bytes);
    std::copy_n(static_cast<const char*>(from), read, shared);
  }));
}

void arrive_after_copies(u32 barrier) {
  auto& copies = running.thread->copies;
  std::erase_if(copies, [](const auto& copy) { return !*copy; });
  later([copies, barrier] {
    std::ranges::for_each(copies, land);
    count_arrival(barrier, 0);
  });
}

void commit_copies() {
  running.thread->committed_copies.push_back(std::exchange(running.thread->copies, {}));
}

void wait_for_copies(int still_running) {
  auto& groups = running.thread->committed_copies;
  for (; std::cmp_greater(groups.size(), still_running); groups.pop_front()) {
    std::ranges::for_each(groups.front(), land);
  }
}

void prefetch_map(const void* map) { checked_map(map); }

void load_box(u32 to, const void* map, const int* corner, u32 barrier) {
  const Box box(map, corner, to);
  std::memset(box.shared(), kPoison, box.bytes());
  later([box, barrier] {
    std::memset(box.shared(), 0, box.bytes());
    box.each_chunk([](char* shared, char* global, i64 size) { std::memcpy(shared, global, size); });
    count_bytes(barrier, box.bytes());
  });
}

void store_box(const void* map, const int* corner, u32 from) {
  require(*std::min_element(corner, corner + TensorMap::kRank) >= 0,
          "a stored box starts at a negative coordinate");
  const Box box(map, corner, from);
  open_store(box.shared(), box.bytes(), [box] {
    box.each_chunk([](char* shared, char* global, i64 size) { std::memcpy(global, shared, size); });
  });
}

void add_floats(float* to, u32 from, u32 bytes) {
  require(reinterpret_cast<std::uintptr_t>(to) % kChunkBytes == 0 && bytes % kChunkBytes == 0,
          "a bulk addition is misaligned");
  const char* shared = shared_memory(from, bytes, kChunkBytes);
  open_store(shared, bytes, [=] {
    const auto* terms = reinterpret_cast<const float*>(shared);
    const std::size_t count = bytes / sizeof *terms;
    std::transform(terms, terms + count, to, to, std::plus{});
  });
}

void commit_stores() {
  running.thread->committed_stores.push_back(std::exchange(running.thread->open_stores, {}));
}

void wait_for_stores(int still_running) {
  auto& groups = running.thread->committed_stores;
  for (; std::cmp_greater(groups.size(), still_running); groups.pop_front()) {
    for (const Action& store : groups.front()) store();
  }
}

}  // namespace foveate::emulator

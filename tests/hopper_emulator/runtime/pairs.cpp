// Clusters of two blocks. What one sends to the other lands at some later time, as a copy does.
#include <cstring>
#include <utility>

#include "runtime/machine.hpp"

namespace foveate::emulator {
namespace {

Block& partner() {
  require(running.block->partner != nullptr, "the kernel has no clusters");
  return *running.block->partner;
}

template <class Act>
void in_partner(Act act) {
  Block& other = partner();
  require(other.pair_arrivals >= place->threads.x,
          "a block reached into a partner that may not have started");
  require(other.live_threads > 0, "a block reached into a partner that has ended");
  Block* const own = std::exchange(running.block, &other);
  act();
  running.block = own;
}

}  // namespace

void sync_pair() {
  const u64 threads = place->threads.x;
  const u64 wanted = (running.block->pair_arrivals++ / threads + 1) * threads;
  const Ready all_came = [](const void* subject, u64 count) {
    const auto* block = static_cast<const Block*>(subject);
    return block->pair_arrivals >= count && block->partner->pair_arrivals >= count;
  };
  wait_until("the cluster's threads:", all_came, &partner(), wanted);
}

void arrive_at_partner(u32 barrier) {
  in_partner([=] { later([=] { count_arrival(barrier, 0); }); });
  wait_until("its turn", nullptr, nullptr, 0);
}

void send_to_partner(u32 to, u32 word, u32 barrier) {
  in_partner([=] {
    char* shared = shared_memory(to, sizeof word, sizeof word);
    std::memset(shared, kPoison, sizeof word);
    later([=] {
      std::memcpy(shared, &word, sizeof word);
      count_bytes(barrier, sizeof word);
    });
  });
}

void load_box_for_pair(u32 to, const void* map, const int* corner, u32 barrier) {
  load_box(to, map, corner, barrier);
  in_partner([=] { load_box(to, map, corner, barrier); });
}

}  // namespace foveate::emulator

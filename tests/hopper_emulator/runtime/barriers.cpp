// Barriers in shared memory (mbarrier), and named barriers.
#include <bit>

#include "runtime/machine.hpp"

namespace foveate::emulator {
namespace {

// Lives in the barrier's own eight bytes, so that overwriting them shows.
struct Barrier {
  static constexpr int kSignature = 0x5a5;
  static constexpr int kMostArrivals = (1U << 14U) - 1;
  static constexpr u32 kMostBytes = (1U << 20U) - 1;

  u64 signature : 11;
  u64 parity : 1;  // of the phase in progress
  u64 arrivals : 14;
  u64 pending : 14;
  i64 bytes : 24;

  void end_phase_if_complete() {
    if (pending != 0 || bytes != 0) return;
    parity ^= 1U;
    pending = arrivals;
  }
};
static_assert(sizeof(Barrier) == 8);

Barrier& storage(u32 address) { return *reinterpret_cast<Barrier*>(shared_memory(address, 8, 8)); }

Barrier& barrier_at(u32 address) {
  Barrier& barrier = storage(address);
  require(barrier.signature == Barrier::kSignature, "an mbarrier is uninitialised or overwritten");
  return barrier;
}

void arrive_as_warp(NamedBarrier& barrier, int id, int threads) {
  const u32 bit = 1U << place->thread.x / kLanes;
  require((barrier.warps_arrived & bit) == 0, "a warp came to named barrier ", id,
          " twice in one phase");
  require(barrier.warps_arrived == 0 || barrier.threads == threads,
          "warps disagree on the thread count of named barrier ", id);
  barrier.threads = threads;
  barrier.warps_arrived |= bit;
  if (std::popcount(barrier.warps_arrived) * kLanes == threads) barrier.warps_arrived = 0;
}

}  // namespace

void barrier_init(u32 barrier, int arrivals) {
  require(arrivals > 0 && arrivals <= Barrier::kMostArrivals, "an mbarrier expects ", arrivals,
          " arrivals");
  const auto count = static_cast<u64>(arrivals);
  storage(barrier) = {Barrier::kSignature, 0, count, count, 0};
}

void count_arrival(u32 barrier, u32 expected_bytes) {
  Barrier& state = barrier_at(barrier);
  require(state.pending > 0, "an mbarrier got more arrivals than its phase expects");
  require(expected_bytes <= Barrier::kMostBytes, "an mbarrier expects ", expected_bytes, " bytes");
  state.bytes += expected_bytes;
  --state.pending;
  state.end_phase_if_complete();
}

void count_bytes(u32 barrier, u32 bytes) {
  Barrier& state = barrier_at(barrier);
  state.bytes -= bytes;
  state.end_phase_if_complete();
}

void barrier_arrive(u32 barrier, u32 expected_bytes) {
  count_arrival(barrier, expected_bytes);
  // Others may now act on the arrival, which shows up a buffer that was handed over too early.
  wait_until("its turn", nullptr, nullptr, 0);
}

void barrier_wait(u32 barrier, u32 parity) {
  require(parity < 2, "a wait for parity ", parity);
  const Ready ended = [](const void* state, u64 wanted) {
    return static_cast<const Barrier*>(state)->parity != wanted;
  };
  wait_until("mbarrier parity", ended, &barrier_at(barrier), parity);
}

void named_barrier(int id, int threads, bool wait) {
  require(id >= 0 && id < 16 && threads > 0 && threads % kLanes == 0, "named barrier ", id, " for ",
          threads, " threads");
  meet(wait ? "bar.sync" : "bar.arrive");
  if (acts_for_warp()) {
    NamedBarrier& barrier = running.block->named_barriers[id];
    struct Ticket {
      const NamedBarrier& barrier;
      u64 phase;
    } const ticket{barrier, barrier.phase};
    arrive_as_warp(barrier, id, threads);
    if (barrier.warps_arrived == 0) ++barrier.phase;
    const Ready ended = [](const void* subject, u64 /*id*/) {
      const auto* held = static_cast<const Ticket*>(subject);
      return held->barrier.phase != held->phase;
    };
    if (wait) wait_until("named barrier", ended, &ticket, id);
  }
  meet("the named barrier's end");
}

}  // namespace foveate::emulator

// The state of a launch, as the parts of the runtime share it.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "device/emulator.hpp"
#include "problem/error.hpp"
#include "runtime/fiber.hpp"

namespace foveate::emulator {

constexpr int kGroupWarps = 4;
constexpr int kPoison = 0xff;  // in every byte, NaN of every type

template <class... Parts>
void require(bool condition, const Parts&... complaint) {
  if (!condition) [[unlikely]] {
    throw std::runtime_error(concat(complaint...));
  }
}

// Where the 128-byte swizzle puts a byte of shared memory.
constexpr u32 swizzled(u32 address) { return address ^ (address >> 7U & 7U) << 4U; }

using Action = std::function<void()>;

// Emptied when it lands, since both TMA and a wait may make it land.
using Copy = std::shared_ptr<Action>;

inline void land(const Copy& copy) {
  if (*copy) std::exchange(*copy, nullptr)();
}

struct Thread {
  enum class State { kWaiting, kMeeting, kDone };

  Place place{};
  Context context = nullptr;
  State state = State::kWaiting;
  const char* what = "";
  Ready ready = nullptr;  // null if it waits only for its turn
  const void* subject = nullptr;
  u64 value = 0;

  std::vector<Copy> copies;
  std::deque<std::vector<Copy>> committed_copies;
  std::vector<Action> open_stores;
  std::deque<std::vector<Action>> committed_stores;
};

struct RunningProduct;

struct Warp {
  int index = 0;
  std::array<Thread, kLanes> lanes;
  int registers = 0;

  // Two, because a lane may reach the next meeting while others still read the last.
  alignas(kMostMeetingBytes) std::array<std::array<char, kLanes * kMostMeetingBytes>, 2> tables{};
  u64 meetings = 0;
  bool meeting_unclaimed = false;

  const Mfma* waiting_mfma = nullptr;

  bool fenced = false;
  u64 products_issued = 0;
  std::deque<std::shared_ptr<RunningProduct>> products;
  std::deque<u64> product_groups;  // products_issued at each commit
};

struct NamedBarrier {
  u64 phase = 0;
  int threads = 0;
  u32 warps_arrived = 0;  // a bit each
};

struct Block {
  explicit Block(std::size_t shared_bytes) : shared(shared_bytes) {}

  GuardedMemory shared;
  std::vector<Warp> warps;
  std::vector<Copy> in_flight;  // land in any order
  std::array<NamedBarrier, 16> named_barriers;
  std::vector<std::vector<Product::Form>> products_of_group;
  int free_registers = 0;
  int live_threads = 0;
  Block* partner = nullptr;  // in a cluster
  u64 pair_arrivals = 0;     // of its threads at the cluster's barrier, ever
};

struct Running {
  Block* block;
  Warp* warp;
  Thread* thread;
};
extern Running running;

// After a meeting, true in the first lane that asks, which then acts for its warp.
bool acts_for_warp();

// Puts it in flight in the running block.
Copy later(Action action);

// What TMA does to a barrier.
void count_arrival(u32 barrier, u32 expected_bytes);
void count_bytes(u32 barrier, u32 bytes);

// What the stand-in driver writes into a tensor map.
struct TensorMap {
  static constexpr u64 kSignature = 0x70616d726f736e65;
  static constexpr int kRank = 5;

  u64 signature;
  char* data;
  std::array<u64, kRank> sizes;
  std::array<u64, kRank> byte_strides;  // the first is the size of an element
  std::array<u32, kRank> box;
};

struct Launch {
  void (*entry)(const void* params);
  const void* params;
  unsigned blocks;
  unsigned blocks_a_cluster;
  unsigned threads;
  unsigned shared_bytes;
  unsigned resident_blocks;
  unsigned seed;
};

// Throws if the kernel faults. One at a time.
void run(const Launch& launch);

}  // namespace foveate::emulator

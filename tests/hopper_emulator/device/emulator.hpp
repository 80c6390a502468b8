// What the runtime offers to an emulated kernel. Includes no standard header, so that kernels
// compile quickly.
#pragma once

#include "base/element.hpp"
#include "base/math.hpp"

#pragma GCC visibility push(default)
namespace foveate::emulator {

constexpr int kLanes = 32;

struct Index {
  unsigned x;
};

struct Place {
  Index thread;
  Index block;
  Index threads;
  Index blocks;
};

// Of the thread that is running.
extern const Place* place;

// Ends the launch with an error.
[[noreturn]] void fault(const char* what);

// Lets other warps run until `ready(subject, value)` holds. `what` names the wait in a deadlock.
using Ready = bool (*)(const void* subject, u64 value);
void wait_until(const char* what, Ready ready, const void* subject, u64 value);

// Waits for the whole warp to come to the instruction `name`. Returns what each lane brought, as
// an array that lasts until the warp's next meeting.
constexpr int kMostMeetingBytes = 64;
const void* meet(const char* name, const void* mine = nullptr, int bytes = 0);

template <class T>
const T* gather(const char* name, const T& mine) {
  static_assert(sizeof(T) <= kMostMeetingBytes);
  return static_cast<const T*>(meet(name, &mine, sizeof(T)));
}

void set_registers(int count, bool grow);

// These check the block's bounds, and the alignment.
void* dynamic_shared();
u32 shared_address(const void* pointer);
char* shared_memory(u32 address, u32 bytes, u32 alignment);

void barrier_init(u32 barrier, int arrivals);
void barrier_arrive(u32 barrier, u32 expected_bytes);
void barrier_wait(u32 barrier, u32 parity);
void named_barrier(int id, int threads, bool wait);

// cp.async: reads `read` of the `bytes`, and writes zeros for the rest.
void copy_async(u32 to, const void* from, u32 bytes, u32 read);
void arrive_after_copies(u32 barrier);
void commit_copies();
void wait_for_copies(int still_running);

void prefetch_map(const void* map);
void load_box(u32 to, const void* map, const int* corner, u32 barrier);
void store_box(const void* map, const int* corner, u32 from);
void add_floats(float* to, u32 from, u32 bytes);
void commit_stores();
void wait_for_stores(int still_running);

// In a cluster of two blocks.
void sync_pair();
void arrive_at_partner(u32 barrier);
void send_to_partner(u32 to, u32 word, u32 barrier);
void load_box_for_pair(u32 to, const void* map, const int* corner, u32 barrier);

// A lane's part of mma.sync.m16n8k16.
struct Mma {
  float* d;
  u32 a[4];
  u32 b[2];
};
void mma(const Mma& mine, bool bfloat);

// A lane's part of AMD's 16 x 16 x 16 MFMA. Its wave is two neighbouring warps, which share out
// the 64 lanes in any way.
struct Mfma {
  float* d;
  u32 a[2];
  u32 b[2];
  int lane;
};
void mfma(const Mfma& mine, bool bfloat);

// One wgmma instruction.
struct Product {
  struct Form {
    u64 a;  // if A is in registers, which ones: a warpgroup must agree on that too
    u64 b;
    int n;
    Element element;
    bool transpose_a;
    bool transpose_b;
    bool add;

    bool operator==(const Form&) const = default;
  };

  Form form;
  float* d;
  const u32* a;  // null if A is in shared memory
};

void wgmma_fence();
void wgmma(const Product& product);
void wgmma_commit();
void wgmma_wait(int still_running);

}  // namespace foveate::emulator
#pragma GCC visibility pop

// The host's twin of src/kernels/ptx/barrier.cuh.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

class Barrier {
 public:
  u32 address() const { return shared_address(&state_); }
  void init(int arrivals) { emulator::barrier_init(address(), arrivals); }
  void arrive() { emulator::barrier_arrive(address(), 0); }
  void arrive_as_warp(bool wanted = true) {
    if (wanted && lane() == 0) arrive();
  }
  void arrive_expecting(u32 bytes) { emulator::barrier_arrive(address(), bytes); }
  void arrive_after_copies() { emulator::arrive_after_copies(address()); }
  void wait(u32 parity) { emulator::barrier_wait(address(), parity); }

 private:
  u64 state_;
};

inline void publish_barriers() {}
inline void named_sync(int id, int threads) { emulator::named_barrier(id, threads, true); }
inline void named_arrive(int id, int threads) { emulator::named_barrier(id, threads, false); }

}  // namespace foveate::ptx

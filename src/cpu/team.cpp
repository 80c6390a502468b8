#include <atomic>
#include <thread>

#include "cpu/work.hpp"

namespace foveate::cpu {

void await_turn(int& current, int turn) {
  // Most waits are over in microseconds. A longer one means that the other thread has no core.
  constexpr int kSpins = 4096;
  const std::atomic_ref<int> shared(current);
  for (int spins = 0; shared.load(std::memory_order_acquire) < turn;) {
    if (spins < kSpins) {
      ++spins;
    } else {
      std::this_thread::yield();
    }
  }
}

void pass_turn(int& current, int turn) {
  std::atomic_ref<int>(current).store(turn, std::memory_order_release);
}

}  // namespace foveate::cpu

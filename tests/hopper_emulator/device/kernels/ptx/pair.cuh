// The host's twin of src/kernels/ptx/pair.cuh.
#pragma once

#include "kernels/ptx/copy.cuh"

namespace foveate::ptx {

using emulator::sync_pair;

inline int rank_in_pair() { return static_cast<int>(blockIdx.x % 2); }

inline void arrive_at_partner(Barrier& barrier, bool wanted = true) {
  if (wanted && lane() == 0) emulator::arrive_at_partner(barrier.address());
}

inline void send_to_partner(u32& place, u32 word, Barrier& done) {
  emulator::send_to_partner(shared_address(&place), word, done.address());
}

inline void send_to_partner(Words& place, const float* four, Barrier& done) {
  for (int i = 0; i < 4; ++i) send_to_partner(place.word[i], __float_as_uint(four[i]), done);
}

inline void load_box_for_pair(u32 to, const void* map, const Corner& c, Barrier& done,
                              bool /*once*/) {
  emulator::load_box_for_pair(to, map, c.at, done.address());
}

}  // namespace foveate::ptx

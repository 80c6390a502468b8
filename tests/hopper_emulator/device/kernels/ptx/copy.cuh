// The host's twin of src/kernels/ptx/copy.cuh.
#pragma once

#include "kernels/ptx/barrier.cuh"

namespace foveate::ptx {

struct Corner {
  int at[5];
};

using emulator::add_floats;
using emulator::commit_stores;
using emulator::prefetch_map;

inline void load_box(u32 to, const void* map, const Corner& c, Barrier& done, bool /*once*/) {
  emulator::load_box(to, map, c.at, done.address());
}

inline void prefetch_box(const void* map, const Corner&) { prefetch_map(map); }
inline void prefetch_line(const void*) {}

inline void store_box(const void* map, const Corner& c, u32 from) {
  emulator::store_box(map, c.at, from);
}

inline void wait_for_store_reads() { emulator::wait_for_stores(0); }
inline void fence_async_reads() {}

template <int kBytes>
void copy_async(u32 to, const void* from, int read) {
  emulator::copy_async(to, from, kBytes, read);
}

inline void copy_async_once(u32 to, const void* from, int read) { copy_async<16>(to, from, read); }

}  // namespace foveate::ptx

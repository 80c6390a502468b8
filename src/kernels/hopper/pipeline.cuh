// Buffers that one role of a CTA fills and others read.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

// Shared memory starts with a kernel's `Shared` struct, of at most kControlBytes. The buffers
// follow one another from there, and the struct's members only name them, so that one with no
// elements takes no room. [[no_unique_address]] won't do: NVRTC 13.0 misplaces what follows it.
struct Control {
  static constexpr u32 kEnd = kControlBytes;
};

template <class Previous, class T, int kCount>
struct BuffersAfter {
  static constexpr u32 kBegin =
      kCount == 0 ? Previous::kEnd : round_up<u32>(Previous::kEnd, alignof(T));
  static constexpr u32 kEnd = kBegin + kCount * sizeof(T);

  FOVEATE_DEVICE T& operator[](int i) const {
    return reinterpret_cast<T*>(&ptx::dynamic_shared<char>() + kBegin)[i];
  }
};

// Whether a `Shared` struct, whose last buffers are `Last`, fits in `bytes`.
template <class Shared, class Last>
FOVEATE_SHARED constexpr bool fits_in(int bytes) {
  return sizeof(Shared) <= kControlBytes && Last::kEnd <= static_cast<u32>(bytes);
}

// The barriers of kStages buffers that are used in turn. Both ends count their uses from 0.
template <int kStages>
class Pipeline {
 public:
  FOVEATE_DEVICE static int stage(u32 use) { return static_cast<int>(use % kStages); }

  FOVEATE_DEVICE void init(int writer_arrivals, int reader_warps) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(writer_arrivals);
      free_[i].init(reader_warps);
    }
  }

  // Waits for the buffer to be free; returns the barrier at which to say that it is full.
  FOVEATE_DEVICE ptx::Barrier& claim(u32 use) {
    free_[stage(use)].wait(parity(use) ^ 1U);
    return full_[stage(use)];
  }

  FOVEATE_DEVICE ptx::Barrier& full(u32 use) { return full_[stage(use)]; }
  FOVEATE_DEVICE ptx::Barrier& free(u32 use) { return free_[stage(use)]; }
  FOVEATE_DEVICE void await(u32 use) { full_[stage(use)].wait(parity(use)); }

  // Called by a whole warp, all of whose lanes are done reading.
  FOVEATE_DEVICE void release(u32 use, bool wanted = true) {
    free_[stage(use)].arrive_as_warp(wanted);
  }

  // Releasing without the wait could count towards the buffer's previous use.
  FOVEATE_DEVICE void skip(u32 use) {
    await(use);
    release(use);
  }

 private:
  FOVEATE_DEVICE static u32 parity(u32 use) { return use / kStages % 2; }

  ptx::Barrier full_[kStages];
  ptx::Barrier free_[kStages];
};

// Called by a whole warp.
template <class AnyTile>
FOVEATE_DEVICE void load_tile(AnyTile& tile, const TensorMap& map, const Window& window,
                              ptx::Barrier& full, int first_column = 0) {
  if (ptx::elect()) {
    full.arrive_expecting(AnyTile::kBytes);
    tile.load(map, window, full, first_column);
  }
}

// Claims the pipeline's next buffer and fills it from a tensor.
template <int kStages, class Tiles>
FOVEATE_DEVICE void load_next(Pipeline<kStages>& pipe, Tiles tiles, u32 use, const TensorMap& map,
                              const Window& window, int first_column = 0) {
  load_tile(tiles[pipe.stage(use)], map, window, pipe.claim(use), first_column);
}

}  // namespace foveate::hopper

// How the score warps tell the value warps about each row: a note for each block, and one more for
// an item's end.
#pragma once

#include "kernels/hopper/pipeline.cuh"

namespace foveate::hopper {

// Notes are about a thread's two rows.
struct alignas(16) BlockNote {
  float shrink[2];
  float top[2];
};

struct alignas(16) EndNote {
  float factor[2];
  int blank[2];
};

// A member of the kernel's `Shared`, with room for one note after `Previous`. Both ends count the
// notes from 0.
template <class Previous>
class Handover {
  using Quads = BuffersAfter<Previous, kernels::Four, kWarpgroupThreads / 4>;

 public:
  static constexpr u32 kEnd = Quads::kEnd;

  FOVEATE_DEVICE void init(int writer_warps, int reader_warps) {
    pipe_.init(writer_warps, reader_warps);
  }

  // Whatever else the warp has written to shared memory goes with the note.
  template <class Note>
  FOVEATE_DEVICE void post(u32 count, const Note& note) {
    ptx::Barrier& full = pipe_.claim(count);
    if (kernels::thread_column() == 0) place<Note>() = note;
    __syncwarp();
    full.arrive_as_warp();
  }

  template <class Note>
  FOVEATE_DEVICE Note await(u32 count) {
    pipe_.await(count);
    return place<Note>();
  }

  FOVEATE_DEVICE void release(u32 count) {
    __syncwarp();
    pipe_.release(count);
  }

 private:
  template <class Note>
  FOVEATE_DEVICE static Note& place() {
    static_assert(sizeof(Note) == sizeof(kernels::Four));
    return *reinterpret_cast<Note*>(&Quads{}[threadIdx.x % kWarpgroupThreads / 4]);
  }

  Pipeline<1> pipe_;
};

}  // namespace foveate::hopper

// How the warps of a block hand buffers and work to each other.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

// The barriers of kStages buffers that are used in turn. Both ends count their uses from 0.
template <int kStages>
class Ring {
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

  FOVEATE_DEVICE void await(u32 use) { full_[stage(use)].wait(parity(use)); }

  // Called by a whole warp, all of whose lanes are done reading.
  FOVEATE_DEVICE void release(u32 use) {
    if (ptx::lane() == 0) free_[stage(use)].arrive();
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

// Claims the ring's next buffer and fills it from a tensor. Called by a whole warp.
template <int kStages, class TileType>
FOVEATE_DEVICE ptx::Barrier& load_next(Ring<kStages>& ring, TileType (&tiles)[kStages], u32 use,
                                       const TensorMap& map, const Window& window) {
  ptx::Barrier& full = ring.claim(use);
  if (ptx::elect()) {
    full.arrive_expecting(TileType::kBytes);
    tiles[ring.stage(use)].load(map, window, full);
  }
  return full;
}

// One thread runs the scheduler and posts its items here; every other role reads them in order.
class WorkQueue {
 public:
  // The loader asks for the next item when this few blocks are left to load. That hides the
  // scheduler's latency, yet claims work late enough to keep the blocks balanced.
  static constexpr int kNotice = 3;

  FOVEATE_DEVICE void init(int consumer_warps) {
    ring_.init(1, consumer_warps);
    wanted_.init(1);
  }

  FOVEATE_DEVICE void serve(const schedule::Schedule& schedule) {
    // Every access to global memory follows from an item, so this one wait covers the block.
    ptx::wait_for_previous_kernel();
    schedule::Scheduler scheduler(schedule, blockIdx.x, gridDim.x);
    for (u32 use = 0;; ++use) {
      ptx::Barrier& full = ring_.claim(use);
      schedule::WorkItem& item = items_[ring_.stage(use)];
      item = use == 0 ? scheduler.first() : scheduler.next();
      const bool last = item.blocks == 0;
      full.arrive();
      if (last) return;
      wanted_.wait(use % 2);
    }
  }

  // The loader's warp calls this before each block, counting down to 1 from `total`.
  FOVEATE_DEVICE void report_blocks_left(int left, int total) {
    if (left == lesser(total, kNotice) && ptx::lane() == 0) wanted_.arrive();
  }

  // A role's place in the queue. The item stays in shared memory, which spares registers, until
  // every consumer warp has released it. The loader is done with it before they can be.
  class Cursor {
   public:
    FOVEATE_DEVICE Cursor(WorkQueue& queue, u32 use) : queue_(&queue), use_(use) {
      queue.ring_.await(use);
      blocks_ = ptx::uniform(item().blocks);
    }

    FOVEATE_DEVICE explicit operator bool() const { return blocks_ > 0; }
    FOVEATE_DEVICE Cursor next() const { return {*queue_, use_ + 1}; }
    FOVEATE_DEVICE u32 count() const { return use_; }
    FOVEATE_DEVICE int blocks() const { return blocks_; }
    FOVEATE_DEVICE const schedule::WorkItem& item() const {
      return queue_->items_[queue_->ring_.stage(use_)];
    }
    FOVEATE_DEVICE void release() const {
      __syncwarp();
      queue_->ring_.release(use_);
    }

   private:
    WorkQueue* queue_;
    u32 use_;
    int blocks_;
  };

  FOVEATE_DEVICE Cursor first() { return {*this, 0}; }

 private:
  static constexpr int kDepth = 4;

  Ring<kDepth> ring_;
  ptx::Barrier wanted_;
  schedule::WorkItem items_[kDepth];
};

// Consumer groups start their products in a fixed rotation, so that one group's softmax runs under
// another's products.
template <int kGroups>
class Turns {
 public:
  FOVEATE_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  FOVEATE_DEVICE void take() const { if (!(EXP & 8)) ptx::named_sync(1 + group_, 2 * kGroupThreads); }
  FOVEATE_DEVICE void pass() const {
    if (EXP & 8) return;
    ptx::named_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kGroupThreads);
  }

 private:
  int group_;
};

// Splits a block into its roles. `shared` has init() and a WorkQueue named `work`; `load` runs on
// one warp, and `consume(warp)` on every consumer warp, counted from 0.
template <int kGroups, class Shared, class Load, class Consume>
FOVEATE_DEVICE void run_roles(Shared& shared, const schedule::Schedule& schedule, Load load,
                              Consume consume) {
  constexpr int kProducerRegisters = kGroups == 2 ? (EXP & 2 ? 24 : 40) : 32;
  constexpr int kConsumerRegisters = kGroups == 2 ? (EXP & 2 ? 240 : 232) : 160;
  if (threadIdx.x == 0) {
    shared.init();
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::let_next_kernel_start();
  const int warp = ptx::warp();
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      load();
    } else if (warp == 1 && ptx::lane() == 0) {
      shared.work.serve(schedule);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(warp - 4);
  }
}

}  // namespace foveate::hopper

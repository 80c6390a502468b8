// The roles of a CTA's warps, and how work reaches them.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/hopper/pipeline.cuh"

namespace foveate::hopper {

// The producer warpgroup's warps.
constexpr int kLoaderWarp = 0;
constexpr int kSchedulerWarp = 1;

// One warp runs the scheduler and posts its items here; every other role reads them in order.
class WorkQueue {
 public:
  // The loader asks for the next item when this few blocks are left to load. That hides the
  // scheduler's latency, yet claims work late enough to keep the CTAs balanced.
  static constexpr int kNotice = 3;
  static constexpr int kDepth = 4;

  // Where the item of that count is held, and anything that goes with it.
  FOVEATE_DEVICE static int stage(u32 count) { return Pipeline<kDepth>::stage(count); }

  FOVEATE_DEVICE void init(int consumer_warps) {
    pipe_.init(1, consumer_warps);
    wanted_.init(1);
  }

  // `review(item)` may change a posted item before anyone else sees it.
  template <schedule::AnyScheduler Scheduler, class Review>
  FOVEATE_DEVICE void serve(Scheduler scheduler, Review review) {
    FOVEATE_NO_UNROLL
    for (u32 use = 0;; ++use) {
      ptx::Barrier& full = pipe_.claim(use);
      schedule::WorkItem& posted = items_[pipe_.stage(use)];
      const schedule::WorkItem item = scheduler.next();
      if (ptx::lane() == 0) posted = item;
      __syncwarp();
      if (item.blocks > 0) review(posted);
      if (ptx::lane() == 0) full.arrive();
      if (item.blocks == 0) return;
      wanted_.wait(use % 2);
    }
  }

  // The loader's warp calls this before each block, counting down to 1 from `total`.
  FOVEATE_DEVICE void report_blocks_left(int left, int total, int notice = kNotice) {
    if (left == lesser(total, notice) && ptx::lane() == 0) wanted_.arrive();
  }

  // A role's place in the queue. The item stays in shared memory, which spares registers, until
  // every consumer warp has released it. The producers are done with it before they can be.
  class Cursor {
   public:
    FOVEATE_DEVICE Cursor(WorkQueue& queue, u32 use) : queue_(&queue), use_(use) {
      queue.pipe_.await(use);
      blocks_ = ptx::uniform(item().blocks);
    }

    FOVEATE_DEVICE explicit operator bool() const { return blocks_ > 0; }
    FOVEATE_DEVICE Cursor next() const { return {*queue_, use_ + 1}; }
    FOVEATE_DEVICE u32 count() const { return use_; }
    FOVEATE_DEVICE int blocks() const { return blocks_; }
    FOVEATE_DEVICE const schedule::WorkItem& item() const {
      return queue_->items_[queue_->pipe_.stage(use_)];
    }
    FOVEATE_DEVICE void release() const {
      __syncwarp();
      queue_->pipe_.release(use_);
    }

   private:
    WorkQueue* queue_;
    u32 use_;
    int blocks_;
  };

  FOVEATE_DEVICE Cursor first() { return {*this, 0}; }

 private:
  Pipeline<kDepth> pipe_;
  ptx::Barrier wanted_;
  schedule::WorkItem items_[kDepth];
};

// Consumer warpgroups start their products in a fixed rotation, so that one warpgroup's softmax
// runs under another's products.
template <int kWarpgroups>
class PingPong {
 public:
  FOVEATE_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  FOVEATE_DEVICE void take() const {
    if constexpr (kWarpgroups > 1) ptx::named_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
  }

  FOVEATE_DEVICE void pass() const {
    if constexpr (kWarpgroups > 1) {
      ptx::named_arrive(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, 2 * kWarpgroupThreads);
    }
  }

 private:
  int warpgroup_;
};

// Splits a CTA into its roles. `schedule()` runs on the scheduler's warp, `produce(warp)` on the
// other producer warps, and `consume(warp)` on the consumer warps, counted from 0.
// With kVouches, the next launch starts only once the one before this has ended, so that it can run
// beside this one without a wait.
template <Warps kWarps, bool kVouches = false, class Shared, class Schedule, class Produce,
          class Consume>
FOVEATE_DEVICE void run_roles(Shared& shared, Schedule schedule, Produce produce, Consume consume) {
  constexpr int kProducerWarpgroups = kWarps.producer_warpgroups;
  constexpr int kWarpgroups = kWarps.warpgroups();
  if (threadIdx.x == 0) {
    shared.init();
    ptx::publish_barriers();
  }
  __syncthreads();
  if constexpr (!kVouches) ptx::let_next_kernel_start();
  const int warp = ptx::warp();
  if (warp < 4 * kProducerWarpgroups) {
    if constexpr (kWarpgroups > 2) ptx::shrink_registers<kWarps.producer_registers()>();
    if (warp == kSchedulerWarp) {
      // Every access to global memory follows from an item, so this one wait covers the CTA.
      ptx::wait_for_previous_kernel();
      if constexpr (kVouches) ptx::let_next_kernel_start();
      schedule();
    } else {
      produce(warp);
    }
  } else {
    if constexpr (kWarpgroups > 2) ptx::grow_registers<kWarps.consumer_registers()>();
    consume(warp - 4 * kProducerWarpgroups);
  }
}

}  // namespace foveate::hopper

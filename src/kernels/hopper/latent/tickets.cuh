// How both CTAs of a pair come to take the same items.
#pragma once

#include "kernels/ptx/pair.cuh"
#include "schedule/table.hpp"

namespace foveate::hopper {

// The first CTA draws each ticket, and sends it to the second. For a whole warp of each, which
// counts the tickets from 0.
class PairTickets {
 public:
  FOVEATE_DEVICE void init() { turn_.init(1); }

  FOVEATE_DEVICE u32 draw(schedule::Table& table, u32 count) {
    if (ptx::rank_in_pair() == 1) return receive(count);
    u32 ticket = 0;
    if (ptx::lane() == 0) ticket = schedule::fetch_add(&table.tickets_drawn, 1U);
    await_receipts(count);
    if (ptx::lane() == 0) ptx::send_to_partner(ticket_, ticket, turn_);
    return ptx::from_lane(ticket, 0);
  }

  // The first CTA must not end without them all.
  FOVEATE_DEVICE void await_receipts(u32 count) {
    if (ptx::rank_in_pair() == 0) turn_.wait((count + 1) % 2);
    __syncwarp();
  }

 private:
  FOVEATE_DEVICE u32 receive(u32 count) {
    if (ptx::elect()) turn_.arrive_expecting(sizeof ticket_);
    turn_.wait(count % 2);
    const u32 ticket = ptx::from_lane(ticket_, 0);
    ptx::arrive_at_partner(turn_);
    return ticket;
  }

  ptx::Barrier turn_;  // a phase ends with each ticket in the second CTA, and receipt in the first
  u32 ticket_;
};

}  // namespace foveate::hopper

// The loops of a throughput combine. The kernel and the host model in tests/protocol both run them,
// each with its own waits and copies.
//
// A rank folds its rows of a peer's item into a partial sum, and writes that to the peer's ring
// under the item's ticket. The peer sums its items in the order of their tickets. A `Channel` is as
// in transport/channel.cuh. A `Warp` takes rows in batches, one in each lane, and provides:
//
//   hand_over(batch)   waits for the batch's loads, and gives it to the adders
//   await_sums()       returns once the adders are done with that batch, and so with all earlier
//   await_stores()     returns once its stores have landed
#pragma once

#include <climits>

#include "csrc/protocol/ring.h"
#include "csrc/protocol/schedule.h"
#include "csrc/wire/fault.h"

namespace jax_ep::throughput {

// The slots and signals that belong to a ticket. `owner` is the rank that will sum it.
template <typename Channel>
struct CombineRings {
  const Channel& channel;
  const Ring& ring;

  JAX_EP_DEVICE std::byte* slot(int owner, int ticket) const {
    return channel.ring(owner) + ring.offset(ticket);
  }

  // The slot is free once this word has reached credit_needed(), or if that is not positive.
  JAX_EP_DEVICE uint64_t& credit_from(int owner) const { return channel.from(owner).consumed; }
  JAX_EP_DEVICE int credit_needed(int ticket) const { return Ring::done(ring.predecessor(ticket)); }

  JAX_EP_DEVICE void announce(int owner, int ticket) const {
    channel.signal(channel.to(owner).ready[ring.slot(ticket)], Ring::done(ticket));
  }

  JAX_EP_DEVICE void await_partial_sum(int folder, int ticket) const {
    channel.wait(channel.from(folder).ready[ring.slot(ticket)], Ring::done(ticket), folder,
                 WaitKind::kRow);
  }
};

// Folds the team member's share of the `incoming` rows. A folding `Warp` also provides:
//
//   look_up(first)             reads the routes of the batch that begins there
//   load(entries, rows_left)   starts to load its rows, and returns the batch
//   has_unsent(batch)          says whether any of the batch's sums has yet to be stored
//   await_room(batch)          waits until the first of those has room, and finds others that do
//   store_sums(batch, room)    starts to store the sums that have room
//   has_stored()               says whether any sum is stored but not yet announced
//   announce_stored()          announces those
//   ok()                       is false for the whole warp after a fault
//   stop(is_next)              ends its work, given whether the next batch would have been its own
template <typename Channel, typename Warp>
JAX_EP_DEVICE void fold_rows(const Channel& channel, Range incoming, int batch_size, Team team,
                             Warp& warp) {
  const auto announce = [&] {
    if (!warp.has_stored()) return;
    warp.await_stores();
    warp.announce_stored();
  };
  // Returns whether more are to follow.
  const auto store_some = [&](auto& batch) {
    const auto room = warp.await_room(batch);
    // After a fault the slots are left alone, since a late peer may yet read them.
    if (!warp.ok()) return false;
    warp.store_sums(batch, room);
    return warp.has_unsent(batch);
  };

  // A load after a wait has to go to L2, so the routes are looked up a batch ahead.
  using Entries = decltype(warp.look_up(0));
  int first = incoming.begin + team.member * batch_size;
  for (Entries next = first < incoming.end ? warp.look_up(first) : Entries{};
       first < incoming.end;) {
    auto batch = warp.load(next, incoming.end - first);
    next = warp.look_up(first += team.size * batch_size);
    channel.await_handshake();
    warp.hand_over(batch);
    // The previous batch is announced while this one is added, since the fence takes microseconds.
    // Stored sums are also announced before every wait, since its credit may depend on them.
    do announce();
    while (warp.has_unsent(batch) && store_some(batch));
    warp.await_sums();
  }
  announce();
  warp.stop(first - incoming.end < batch_size);
}

// Sums the terms of this rank's items. Here a batch is some `terms` of one step, and the `lanes`
// that hold them. A summing `Warp` also provides:
//
//   for_each_batch(team, visit)   visits the team member's share of the batches
//   step_of(), last_ticket()      describe a batch, with -1 for no ticket
//   load_own_rows()               starts to load the rows that need no wait, and returns weights
//   load_partial_sums()           waits for the other terms, and starts to load them
//   report_consumed(count)        raises the count that give_credit() passes on
//   store_sums()                  starts to store finished sums, in the result or in messages
//   begin(time)                   tells the pipes' warps that all earlier steps are done
template <typename Channel, typename Warp>
JAX_EP_DEVICE void sum_items(const Channel& channel, Team team, Warp& warp) {
  int step = 0;
  const auto begin_step = [&](int next) {
    warp.await_stores();
    warp.begin(step = next);
  };

  warp.for_each_batch(team, [&](const auto& terms, auto lanes) {
    if (const int now = warp.step_of(terms); now != step) begin_step(now);
    const auto weights = warp.load_own_rows(terms, lanes);
    channel.await_handshake();
    warp.load_partial_sums(terms, lanes, step);
    warp.hand_over(terms, lanes, weights);
    const int ticket = warp.last_ticket(terms, lanes);
    // The adders take the batches in the order of tickets, so all earlier ones have been read too.
    warp.await_sums();
    warp.report_consumed(Ring::done(ticket));
    warp.store_sums(terms, lanes, step);
  });
  begin_step(kEndOfTime);
}

// What the count of consumed tickets becomes when the adders end.
inline constexpr int kAllConsumed = INT_MAX;

// Tells every peer how many tickets have been consumed. Only one warp does, so that the stamps only
// rise. It ends with the adders, whose stages' waits have deadlines. This `Warp` provides:
//
//   consumed()   reads the count, alike in all lanes
//   pause()      gives the count some time to change
//   lanes()      is the team of the warp's lanes
template <typename Channel, typename Warp>
JAX_EP_DEVICE void give_credit(const Channel& channel, const Warp& warp) {
  for (int told = 0;;) {
    const int now = warp.consumed();
    if (now == kAllConsumed) return;
    if (now == told) {
      warp.pause();
      continue;
    }
    const Team lanes = warp.lanes();
    for (int peer = lanes.member; peer < channel.peers(); peer += lanes.size)
      channel.credit(channel.to(peer).consumed, now);
    told = now;
  }
}

}  // namespace jax_ep::throughput

// The loops of a throughput dispatch. The kernel and the host model in tests/protocol both run
// them, each with its own waits and copies.
//
// A rank writes each item once into a ring of its own, and every peer that wants the item reads it
// from there. A `Channel` is as in transport/channel.cuh. A `Warp` has a buffer for one item, and
// provides:
//
//   load_slot(slot), store_slot(slot)   start a copy between the buffer and a ring
//   await_loads(), await_stores()       return once those copies have completed
//   write_rows(...)                     writes the buffer to the item's rows on this rank
//   ring()                              is the ring that every rank has
//   ok()                                is false for the whole warp after a fault
#pragma once

#include "csrc/protocol/ring.h"
#include "csrc/protocol/schedule.h"
#include "csrc/protocol/teams.h"

namespace jax_ep::throughput {

// Items go from the last to the first. schedule.h says why.
inline constexpr Order kDispatchOrder = Order::kBackwards;

// Holds -i for each i of the range, and so meets them from the last to the first.
constexpr Range reversed(Range range) { return {1 - range.end, 1 - range.begin}; }

// An item's turn is its number in the ring. Turns count down from the most items that a channel
// can have, so a receiver need not know how many its sender has.
struct RingTurns {
  int last;

  constexpr RingTurns(int channel_tokens, int nodes) : last(channel_tokens * nodes - 1) {}

  // `item` is counted from the channel's first.
  constexpr int of(int item) const { return last - item; }
};

// Offers the team member's share of the items to the node. A sending `Warp` also provides:
//
//   items(), first_item()            give the numbers of the channel's items
//   item(index), step_of(index)      describe one of them
//   assignments(index)               has for_each_peer(own, visit), and is empty for index -1
//   load_item(item)                  starts to load a token, or a row that another node sent
//   export_item(item, assignments)   starts to store it in messages, and says if it is in any
//   begin(time)                      tells the pipes' warps that all earlier steps are done
template <bool kNetwork, bool kScales, typename Channel, typename Warp>
JAX_EP_DEVICE void send_items(const Channel& channel, const RingTurns& turns, Team team,
                              const Warp& warp) {
  const Ring ring = warp.ring();
  const Range items = warp.items();
  const int own = channel.local_rank();
  const auto time_at = [&](int index) {
    return index < items.begin ? kEndOfTime : time_of(warp.step_of(index), kDispatchOrder);
  };

  if (kNetwork) warp.begin(time_at(items.end - 1 - team.member));
  for_each_in_team(reversed(items), team, [&](int negated) {
    const int index = -negated, turn = turns.of(index - warp.first_item());
    const int slot = ring.slot(turn), previous_turn = ring.predecessor(turn);
    const auto current = warp.assignments(index);
    const auto previous =
        warp.assignments(index + ring.num_slots < items.end ? index + ring.num_slots : -1);
    const auto item = warp.item(index);
    const int next_time = kNetwork ? time_at(index - team.size) : 0;
    warp.load_item(item);
    // Messages to other nodes are filled before any wait for this node, so the link starts sooner.
    if (kNetwork) {
      if (warp.export_item(item, current)) warp.await_stores();
      warp.await_loads();
      warp.begin(next_time);
    }
    channel.await_handshake();

    // Wait even if no peer wants this item, since the slot's next user looks back only one lap.
    previous.for_each_peer(own, [&](int peer) {
      channel.wait(channel.from(peer).freed[slot], Ring::done(previous_turn), peer,
                   WaitKind::kFreeSlot);
    });
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (current.for_each_peer(own, [](int) {}) && warp.ok()) {
      warp.store_slot(channel.ring(own) + ring.offset(turn));
      warp.await_stores();
    }
    warp.await_loads();
    // Plain stores are only queued, so they can run beside the signal's fence. Scaling takes long,
    // and would hold the signal up.
    if (!kScales) warp.write_rows(current, own);
    current.for_each_peer(
        own, [&](int peer) { channel.signal(channel.to(peer).ready[slot], Ring::done(turn)); });
    if (kScales) warp.write_rows(current, own);
  });
}

// Takes items from the peers' rings. A receiving `Warp` also provides:
//
//   for_each_incoming(visit)   calls visit(entry, index) for its share of the items, last first
//   lane()                     is the calling thread's index in the warp
template <bool kScales, typename Channel, typename Warp>
JAX_EP_DEVICE void receive_items(const Channel& channel, const RingTurns& turns, const Warp& warp) {
  const Ring ring = warp.ring();
  warp.for_each_incoming([&](const auto& entry, int index) {
    const int peer = entry.sender, turn = turns.of(entry.item), slot = ring.slot(turn);
    channel.await_handshake();
    if (warp.lane() == 0)
      channel.wait(channel.from(peer).ready[slot], Ring::done(turn), peer, WaitKind::kRow);
    // After a fault the peer may be gone, and its window with it.
    if (!warp.ok()) return;
    warp.load_slot(channel.ring(peer) + ring.offset(turn));
    if (!kScales) warp.write_rows(entry, index);
    warp.await_loads();
    if (warp.lane() == 0) channel.credit(channel.to(peer).freed[slot], Ring::done(turn));
    if (kScales) warp.write_rows(entry, index);
  });
}

}  // namespace jax_ep::throughput

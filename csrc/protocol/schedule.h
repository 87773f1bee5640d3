// Throughput mode across nodes: the order in which a channel handles its own tokens, and those that
// it relays for other nodes.
//
// A round is as many consecutive tokens as a message has rows. A message opens in the round of its
// first token, so a round opens at most one for each node.
#pragma once

#include <climits>

#include "csrc/wire/shape.h"

namespace jax_ep {

// Combine follows the schedule forwards, and dispatch backwards. So a message is written in full
// before its relay needs any of it, and returns in full before its tokens' own rank does.
enum class Order { kForwards, kBackwards };

// What a warp reports when it has no steps left.
inline constexpr int kEndOfTime = INT_MAX;

// A number that rises as a call goes through its steps in either order, from 0 to below kEndOfTime.
constexpr int time_of(int step, Order order) {
  return order == Order::kForwards ? step : kEndOfTime - 1 - step;
}

// The order of a channel's items, which is the same on all ranks of a node. A step holds one other
// node's message, in the round that opens it. The rank's own round r joins the last step of round
// r + lag: by then, in combine, its sums are back.
class Schedule {
 public:
  // A place in the schedule, which may or may not hold an item.
  struct Entry {
    int node;
    int round;  // The round on the token's own rank. It may lie outside the call.
    int row;    // The row in the message, or in the rank's own round.
    int step;
  };

  constexpr Schedule(const Shape& shape, int tokens)
      : tokens_(tokens),
        nodes_(shape.num_nodes()),
        round_tokens_(shape.round_tokens),
        lag_(lag_for(shape.pipe_slots)) {}

  // In combine, a message is released in round r + lag if the next opens in round r. The message
  // that takes its slot opens in round r + slots - 1 or later. So with a lag of up to slots - 2,
  // every wait is for an earlier step, and none deadlocks. Dispatch has the same waits, reversed.
  static constexpr int lag_for(int pipe_slots) { return pipe_slots * 5 / 8; }

  constexpr int rounds() const { return nodes_ > 1 ? ceil_div(tokens_, round_tokens_) : 0; }
  constexpr int size() const {
    return nodes_ > 1 ? (rounds() + lag_) * nodes_ * round_tokens_ : tokens_;
  }

  // The step of the `turn`th other node in a round.
  constexpr int relay_step(int round, int turn) const { return round * (nodes_ - 1) + turn; }
  constexpr int own_step(int round) const { return relay_step(round + lag_, nodes_ - 2); }

  // Each node starts a round with its next neighbour, so that they do not all send to the same one.
  constexpr int relayed_node(int own_node, int turn) const { return wrap(own_node + 1 + turn); }
  // The node that relays for this one in that turn.
  constexpr int relaying_node(int own_node, int turn) const {
    return wrap(own_node + nodes_ - 1 - turn);
  }

  // This needs a network. On one node, the entries are simply the tokens.
  constexpr Entry entry(int index, int own_node) const {
    const int row = index % round_tokens_, turn = index / round_tokens_ % nodes_;
    const int round = index / round_tokens_ / nodes_;
    if (turn == nodes_ - 1) return {own_node, round - lag_, row, own_step(round - lag_)};
    return {relayed_node(own_node, turn), round, row, relay_step(round, turn)};
  }

 private:
  constexpr int wrap(int node) const { return node < nodes_ ? node : node - nodes_; }

  int tokens_;
  int nodes_;
  int round_tokens_;
  int lag_;
};

static_assert([] {
  for (int slots = kMinPipeSlots; slots <= kMaxPipeSlots; ++slots) {
    if (Schedule::lag_for(slots) < 1 || Schedule::lag_for(slots) > slots - 2) return false;
  }
  return true;
}());

}  // namespace jax_ep

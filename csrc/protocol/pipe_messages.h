// Throughput mode across nodes: which rows share a message, and when a rank turns to each message.
//
// The tokens that cross a pipe are its visits, and both ends know them from plan. They are cut, in
// order, into messages of `round_tokens` rows. So only a call's last message is short, however few
// of the tokens a node gets. The first is sent even if no token crosses, so that every call hears
// from every node. It opens in round 0.
#pragma once

#include "csrc/protocol/schedule.h"
#include "csrc/wire/bits.h"
#include "csrc/wire/messages.h"

namespace jax_ep {

// Where a visit lies in its pipe, packed into 15 bits. Messages take slots in the order in which
// they are sent, so the slot differs between the forward and the backward order.
struct PipeRow {
  struct Place {
    int slot;  // Counted from the call's first.
    int row;
  };

  static constexpr int16_t of(int forward_slot, int backward_slot, int row) {
    return (backward_slot * kMaxPipeSlots + forward_slot) * kMaxRoundTokens + row;
  }
  static constexpr Place place(unsigned bits, Order order) {
    const unsigned slots = bits / kMaxRoundTokens;
    return {int(order == Order::kForwards ? slots % kMaxPipeSlots : slots / kMaxPipeSlots),
            int(bits % kMaxRoundTokens)};
  }
};
static_assert(kMaxPipeSlots * kMaxPipeSlots * kMaxRoundTokens - 1 <= INT16_MAX);

// The visits of a channel's pipes in one direction: of its own tokens, or of those that it relays.
class Visits {
 public:
  static constexpr int kNone = -1;

  // `by_round` is [round][node].
  constexpr Visits(const Shape& shape, int rounds, const RoundTokens* by_round)
      : shape_(shape), rounds_(rounds), by_round_(by_round) {}

  constexpr int total(int node) const { return rounds_ > 0 ? through(at(rounds_ - 1, node)) : 0; }
  constexpr int messages(int node) const { return rounds_ > 0 ? messages_for(total(node)) : 0; }

  // How many tokens crossed before this one, or kNone if it does not.
  constexpr int of_token(int token, int node) const {
    const RoundTokens sent = at(token / shape_.round_tokens, node);
    const uint32_t bit = 1u << token % shape_.round_tokens;
    return sent.tokens & bit ? sent.before + count_bits(sent.tokens & (bit - 1)) : kNone;
  }

  // The number of the message that opens in the round, or kNone.
  constexpr int opened_in(int round, int node) const {
    if (round >= rounds_) return kNone;
    const RoundTokens sent = at(round, node);
    const int earlier = round > 0 ? messages_for(sent.before) : 0;
    return messages_for(through(sent)) > earlier ? earlier : kNone;
  }

  // The visit at an entry of the schedule that is not the rank's own, or kNone.
  constexpr int of_entry(const Schedule::Entry& entry) const {
    const int message = opened_in(entry.round, entry.node);
    const int visit = message * shape_.round_tokens + entry.row;
    return total(entry.node) > visit && message != kNone ? visit : kNone;
  }

  constexpr int16_t pipe_row(int visit, int node) const {
    const int message = visit / shape_.round_tokens, later = messages(node) - 1 - message;
    return PipeRow::of(message % shape_.pipe_slots, later % shape_.pipe_slots,
                       visit % shape_.round_tokens);
  }

 private:
  static constexpr int through(RoundTokens sent) { return sent.before + count_bits(sent.tokens); }

  constexpr int messages_for(int visits) const {
    return std::max(ceil_div(visits, shape_.round_tokens), 1);
  }
  constexpr RoundTokens at(int round, int node) const {
    return by_round_[round * shape_.num_nodes() + node];
  }

  const Shape& shape_;
  int rounds_;
  const RoundTokens* by_round_;
};

// A message, as the warps that serve its pipe see it. It is packed to save registers.
struct PipeMessage {
  int time;
  int lap;  // How many of the call's messages take its slot before it.
  uint32_t node : 18;
  uint32_t slot : 6;  // Counted from the call's first.
  uint32_t rows : 6;
  uint32_t is_last_in_slot : 1;
  uint32_t exists : 1;

  // A call's only message to a node, or from it.
  static constexpr PipeMessage alone(int node) { return {0, 0, uint32_t(node), 0, 0, true, true}; }
};

// Whose tokens a rank's messages hold.
enum class Tokens { kOwn, kRelayed };

// A rank takes up a message in one step, and is done with it in another. For a message that it
// relays, those are the same step. A message of its own tokens stays open until the next one opens.
enum class Moment { kTakenUp, kDone };

// A call's messages in all pipes, in the order in which they reach the `moment`. The list has gaps,
// whose `exists` is false.
struct MessageList {
  const Shape& shape;
  Schedule schedule;
  Visits visits;
  int own_node;
  Tokens tokens;
  Order order;
  Moment moment;

  // One more round ends each pipe's last message.
  constexpr int size() const { return (schedule.rounds() + 1) * (shape.num_nodes() - 1); }

  constexpr PipeMessage operator[](int index) const {
    const bool forwards = order == Order::kForwards, is_own = tokens == Tokens::kOwn;
    if (!forwards) index = size() - 1 - index;
    const int round = index / (shape.num_nodes() - 1), turn = index % (shape.num_nodes() - 1);
    const int node =
        is_own ? schedule.relaying_node(own_node, turn) : schedule.relayed_node(own_node, turn);

    const int count = visits.messages(node);
    int number = visits.opened_in(round, node);
    if (is_own && forwards == (moment == Moment::kDone))
      number = (round == schedule.rounds() ? count : number) - 1;
    if (number < 0) return {};

    const int earlier = forwards ? number : count - 1 - number;
    const int rows = std::min(visits.total(node) - number * shape.round_tokens, shape.round_tokens);
    const int step = is_own ? schedule.own_step(round) : schedule.relay_step(round, turn);
    return {time_of(step, order),
            earlier / shape.pipe_slots,
            uint32_t(node),
            uint32_t(earlier % shape.pipe_slots),
            uint32_t(rows),
            earlier + shape.pipe_slots >= count,
            true};
  }
};

}  // namespace jax_ep

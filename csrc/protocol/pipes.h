// Throughput mode across nodes. A channel has a pipe to the same channel of the rank at its own
// place in each other node. A pipe is a ring of mailboxes. A round is a few consecutive tokens, and
// sends one message down every pipe, if only an empty one, so the sequence never depends on data.
#pragma once

#include "csrc/protocol/mailbox.h"

namespace jax_ep {

inline constexpr int kRowPipeSlots = 8;
inline constexpr int kNotePipeSlots = 2;  // A note is all that plan or the weights send in a call.

// The order in which a channel handles its own tokens and those that it relays for other nodes.
// Step s holds their round s and its own round s - kLag: by then, in combine, their sums are back.
class Timetable {
 public:
  // A step then waits only for messages and credits that earlier steps cause, so none deadlocks.
  static constexpr int kLag = 5;
  static_assert(0 < kLag && kLag < kRowPipeSlots);

  // A token of some node. Not all entries hold one, and not all tokens come to this node.
  struct Entry {
    int node;
    int token;  // Counted from the channel's first.
    int step;
    bool exists;
  };

  constexpr Timetable(const Shape& shape, int tokens)
      : tokens_(tokens),
        nodes_(shape.num_nodes()),
        round_tokens_(shape.round_tokens),
        lag_(shape.has_network() ? kLag * shape.round_tokens : 0) {}

  constexpr int rounds() const { return nodes_ > 1 ? ceil_div(tokens_, round_tokens_) : 0; }
  constexpr int size() const { return (tokens_ + lag_) * nodes_; }

  constexpr Entry entry(int index, int own_node) const {
    const int node = index % nodes_, time = index / nodes_;
    const int token = node == own_node ? time - lag_ : time;
    return {node, token, time / round_tokens_, 0 <= token && token < tokens_};
  }

 private:
  int tokens_;
  int nodes_;
  int round_tokens_;
  int lag_;
};

// One channel's pipes of one kind. Arrays are [other node][slot].
struct PipeMemory {
  Flags* flags;
  std::byte* staging;
  std::byte* landing;
  int slots;
  size_t slot_bytes;
  uint64_t rounds_done;  // In earlier calls.
};

template <typename Wire>
class Pipes {
 public:
  JAX_EP_DEVICE Pipes(const Wire& wire, const Shape& shape, int rank, const PipeMemory& memory)
      : wire_(wire), shape_(shape), rank_(rank), memory_(memory) {}

  JAX_EP_DEVICE int own_node() const { return rank_ / shape_.ranks_per_node; }

  JAX_EP_DEVICE Mailbox<Wire> mailbox(int round, int node) const {
    return {wire_, node * shape_.ranks_per_node + rank_ % shape_.ranks_per_node,
            memory_.flags[index(round, own_node(), node)],
            memory_.flags[index(round, node, own_node())],
            (memory_.rounds_done + round) / memory_.slots};
  }

  JAX_EP_DEVICE std::byte* staging(int round, int node) const {
    return memory_.staging + index(round, own_node(), node) * memory_.slot_bytes;
  }

  JAX_EP_DEVICE std::byte* landing(int round, int node) const {
    return memory_.landing + index(round, own_node(), node) * memory_.slot_bytes;
  }

  JAX_EP_DEVICE void post(int round, int node, size_t bytes, bool is_rows) const {
    std::byte* to = memory_.landing + index(round, node, own_node()) * memory_.slot_bytes;
    mailbox(round, node).post({to, staging(round, node), bytes, is_rows});
  }

  // Calls `visit(round, node)` for the member's share of the messages. Each node starts a round
  // with its next neighbour, so that they do not all send to the same one at once.
  template <typename Visit>
  JAX_EP_DEVICE void for_each_message(int rounds, Team team, Visit visit) const {
    const int others = shape_.num_nodes() - 1;
    for (int i = team.member; i < rounds * others; i += team.size) {
      visit(i / others, (own_node() + 1 + i % others) % shape_.num_nodes());
    }
  }

  // A sender's whole job. `await_written(round, node)` returns the size of the message.
  template <typename AwaitWritten>
  JAX_EP_DEVICE void send_rows(int rounds, Team team, AwaitWritten await_written) const {
    for_each_message(rounds, team, [&](int round, int node) {
      if (mailbox(round, node).await_room()) post(round, node, await_written(round, node), true);
    });
  }

  // Gives the credit for each message once `await_read(round)` has returned.
  template <typename AwaitRead>
  JAX_EP_DEVICE void acknowledge_rows(int rounds, Team team, AwaitRead await_read) const {
    for_each_message(rounds, team, [&](int round, int node) {
      if (!mailbox(round, node).await_message()) return;
      await_read(round);
      mailbox(round, node).release();
    });
  }

 private:
  // The slot that a rank of node `owner` uses for `node`.
  JAX_EP_DEVICE size_t index(int round, int owner, int node) const {
    return size_t(node - (node > owner)) * memory_.slots +
           (memory_.rounds_done + round) % memory_.slots;
  }

  const Wire wire_;
  const Shape& shape_;
  const int rank_;
  const PipeMemory memory_;
};

}  // namespace jax_ep

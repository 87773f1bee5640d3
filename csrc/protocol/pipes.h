// Throughput mode across nodes. A channel has a pipe to the same channel of the same local
// rank in each other node. A pipe is a ring of mailboxes. A round is a few consecutive tokens, and
// sends one message down every pipe, if only an empty one, so the sequence never depends on data.
#pragma once

#include "csrc/protocol/mailbox.h"

namespace jax_ep {

inline constexpr int kControlPipeSlots =
    2;  // One holds all that plan or the weights send in a call.

// The order in which a channel handles its own tokens and those that it relays for other nodes.
// Step s holds their round s and its own round s - kLag: by then, in combine, their sums are back.
class Schedule {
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

  constexpr Schedule(const Shape& shape, int tokens)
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
  std::byte* receive_buffer;
  int slot_bits;  // The slots are a power of two.
  size_t slot_bytes;
  uint64_t rounds_done;  // In earlier calls.
};

template <typename Transport>
class Pipes {
 public:
  // `memory` must outlive it.
  JAX_EP_DEVICE Pipes(const Transport& transport, const Shape& shape, int rank, int node,
                      const PipeMemory& memory)
      : transport_(transport), shape_(shape), rank_(rank), memory_(memory), node_(node) {}

  JAX_EP_DEVICE int own_node() const { return node_; }

  JAX_EP_DEVICE Mailbox<Transport> mailbox(int round, int node) const {
    return {transport_, peer_in(node), memory_.flags[index(round, own_node(), node)],
            memory_.flags[index(round, node, own_node())],
            (memory_.rounds_done + round) >> memory_.slot_bits};
  }

  JAX_EP_DEVICE std::byte* send_buffer(int round, int node) const {
    return transport_.send_buffer(peer_in(node), request(round, node));
  }

  JAX_EP_DEVICE std::byte* receive_buffer(int round, int node) const {
    return memory_.receive_buffer + index(round, own_node(), node) * memory_.slot_bytes;
  }

  JAX_EP_DEVICE void post(int round, int node, size_t bytes, bool is_rows) const {
    mailbox(round, node).post(request(round, node, bytes, is_rows));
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

  // The four jobs on the pipes of rows, each for a warp or a team of its own. The stages learn
  // from the first two which rounds they may write, and which they may read.
  template <typename Tell>
  JAX_EP_DEVICE void watch_room(int rounds, Tell rounds_with_room) const {
    watch(rounds, [](const Mailbox<Transport>& each) { each.await_room(); }, rounds_with_room);
  }

  template <typename Tell>
  JAX_EP_DEVICE void watch_messages(int rounds, Tell rounds_arrived) const {
    watch(rounds, [](const Mailbox<Transport>& each) { each.await_message(); }, rounds_arrived);
  }

  // `await_written(round, node)` returns the size of the message, once it has room and is written.
  template <typename AwaitWritten>
  JAX_EP_DEVICE void send_rows(int rounds, Team team, AwaitWritten await_written) const {
    for_each_message(rounds, team, [&](int round, int node) {
      post(round, node, await_written(round, node), true);
    });
  }

  // `await_read(round)` returns once the round has arrived and been read.
  template <typename AwaitRead>
  JAX_EP_DEVICE void acknowledge_rows(int rounds, AwaitRead await_read) const {
    for_each_message(rounds, Team{}, [&](int round, int node) {
      await_read(round);
      mailbox(round, node).release();
    });
  }

 private:
  template <typename Await, typename Tell>
  JAX_EP_DEVICE void watch(int rounds, Await await, Tell tell) const {
    for (int round = 0; round < rounds; ++round) {
      for (int node = 0; node < shape_.num_nodes(); ++node) {
        if (node != node_) await(mailbox(round, node));
      }
      tell(round + 1);
    }
  }

  JAX_EP_DEVICE Put request(int round, int node, size_t bytes = 0, bool is_rows = false) const {
    return {memory_.receive_buffer + index(round, node, own_node()) * memory_.slot_bytes,
            memory_.staging + index(round, own_node(), node) * memory_.slot_bytes, bytes, is_rows};
  }

  JAX_EP_DEVICE int peer_in(int node) const {
    return rank_ + (node - node_) * shape_.ranks_per_node;
  }

  // The slot that a rank of node `owner` uses for `node`.
  JAX_EP_DEVICE unsigned index(int round, int owner, int node) const {
    const unsigned slot = (unsigned(memory_.rounds_done) + round) & ((1 << memory_.slot_bits) - 1);
    return (node - (node > owner)) << memory_.slot_bits | slot;
  }

  const Transport transport_;
  const Shape& shape_;
  const int rank_;
  const PipeMemory& memory_;
  const int node_;
};

}  // namespace jax_ep

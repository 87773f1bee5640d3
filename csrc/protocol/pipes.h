// Throughput mode across nodes. A channel has a pipe to the same channel of the same local rank in
// each other node. A pipe is a ring of mailboxes. pipe_messages.h says what they carry.
#pragma once

#include "csrc/protocol/mailbox.h"
#include "csrc/protocol/pipe_messages.h"

namespace jax_ep {

// One control slot holds all that plan or the weights send in a call.
inline constexpr int kControlPipeSlots = 2;

// The warps that serve a channel's pipes. Two watch for room and for arrivals, one releases
// messages that have been read, and a team posts those that are full.
enum PipeWarp { kRoomWatcher, kMessageWatcher, kAcknowledger, kFirstPoster };

// The messages that a slot has carried in earlier calls.
struct SlotUses {
  uint64_t sent;
  uint64_t received;
};

// One channel's pipes of one kind. Arrays are [other node][slot].
struct PipeMemory {
  Flags* flags;
  SlotUses* uses;
  std::byte* staging;
  std::byte* receive_buffer;
  size_t slot_bytes;
  int slots;
  int first_slot;

  // Calls start alternately in each half of the ring, so that a short call does not wait for the
  // releases of the one before.
  static constexpr int first_slot_after(uint64_t calls, int slots) {
    return calls % 2 * (slots / 2);
  }
};

// What a channel's pipes carry in a call that moves rows.
struct RowCall {
  Schedule schedule;
  Visits own;
  Visits relayed;
  Order order;
  int row_bytes;
};

template <typename Transport>
class Pipes {
 public:
  // `memory` must outlive it.
  JAX_EP_DEVICE Pipes(const Transport& transport, const Shape& shape, int rank, int node,
                      const PipeMemory& memory)
      : transport_(transport), shape_(shape), rank_(rank), memory_(memory), node_(node) {}

  JAX_EP_DEVICE std::byte* send_buffer(int node, PipeRow::Place place = {},
                                       int row_bytes = 0) const {
    return transport_.send_buffer(peer_in(node), request(node, place.slot)) + place.row * row_bytes;
  }

  JAX_EP_DEVICE std::byte* receive_buffer(int node, PipeRow::Place place = {},
                                          int row_bytes = 0) const {
    return memory_.receive_buffer + index(place.slot, node_, node) * memory_.slot_bytes +
           place.row * row_bytes;
  }

  JAX_EP_DEVICE void await_room(const PipeMessage& message) const {
    mailbox(message, uses(message).sent).await_room();
  }

  JAX_EP_DEVICE void await_message(const PipeMessage& message) const {
    mailbox(message, uses(message).received).await_message();
  }

  // post() and release() call `await()` first, which must not return before the message's wait
  // above has. That wait reads the slot's count of uses, which these update after the call's last
  // message.
  template <typename Await>
  JAX_EP_DEVICE void post(const PipeMessage& message, size_t bytes, bool is_rows,
                          Await await) const {
    const Mailbox<Transport> outbox = mailbox(message, uses(message).sent);
    await();
    outbox.post(request(message.node, message.slot, bytes, is_rows));
    if (message.is_last_in_slot) uses(message).sent = outbox.use + 1;
  }

  template <typename Await>
  JAX_EP_DEVICE void release(const PipeMessage& message, Await await) const {
    const Mailbox<Transport> inbox = mailbox(message, uses(message).received);
    await();
    inbox.release();
    if (message.is_last_in_slot) uses(message).received = inbox.use + 1;
  }

  // Calls `visit(message)` for a team's share of one message for each other node. Each node starts
  // with its next neighbour, so that they do not all send to the same one.
  template <typename Visit>
  JAX_EP_DEVICE void for_each_node(Visit visit, Team team = {}) const {
    const int nodes = shape_.num_nodes();
    for (int distance = 1 + team.member; distance < nodes; distance += team.size)
      visit(PipeMessage::alone((node_ + distance) % nodes));
  }

  // Sends an empty control message to each node, and awaits one from each. Without it, nodes in
  // different calls might never notice, since each one's first rows may wait for the other's. It
  // posts before the node's handshake, which may wait for a rank that waits for another node.
  template <typename Warp>
  JAX_EP_DEVICE void greet(const Warp& warp) const {
    for_each_node([&](const PipeMessage& each) { await_room(each), post(each, 0, false, [] {}); });
    warp.await_handshake();
    for_each_node([&](const PipeMessage& each) { await_message(each), release(each, [] {}); });
  }

  // A warp's job on the pipes of rows. The stages learn from the two watchers up to which time they
  // may write, and read. A `Warp` provides:
  //
  //   void deal(MessageList, Team, visit)   calls visit(message) on its share of those that exist
  //   void begin(int time)                  tells the block that this warp is done with all before
  //   void await_handshake()                returns once the node's ranks have met
  //   void await_watcher(PipeWarp, int time), await_stages(int time)
  //                                         return once those warps are past the time
  template <typename Warp>
  JAX_EP_DEVICE void serve(PipeWarp job, Team team, const RowCall& call, const Warp& warp) const {
    const bool sends = job == kRoomWatcher || job == kFirstPoster;
    const bool watches = job == kRoomWatcher || job == kMessageWatcher;
    const bool is_own = sends == (call.order == Order::kBackwards);
    const MessageList messages{shape_,
                               call.schedule,
                               is_own ? call.own : call.relayed,
                               node_,
                               is_own ? Tokens::kOwn : Tokens::kRelayed,
                               call.order,
                               watches ? Moment::kTakenUp : Moment::kDone};
    warp.deal(messages, team, [&](const PipeMessage& message) {
      // Wait for the handshake first, so that a late rank of this node is the one blamed. Room for
      // the first lap depends only on earlier calls, so the stages can fill those messages
      // meanwhile.
      if (job != kRoomWatcher || message.lap > 0) warp.await_handshake();
      if (watches) {
        warp.begin(message.time);
        return sends ? await_room(message) : await_message(message);
      }
      const auto await_done = [&] {
        warp.await_watcher(sends ? kRoomWatcher : kMessageWatcher, message.time);
        warp.await_stages(message.time);
      };
      if (!sends) return release(message, await_done);
      post(message, size_t(message.rows) * call.row_bytes, true, await_done);
    });
  }

 private:
  JAX_EP_DEVICE SlotUses& uses(const PipeMessage& message) const {
    return memory_.uses[index(message.slot, node_, message.node)];
  }

  JAX_EP_DEVICE Mailbox<Transport> mailbox(const PipeMessage& message, uint64_t earlier) const {
    return {transport_, peer_in(message.node),
            memory_.flags[index(message.slot, node_, message.node)],
            memory_.flags[index(message.slot, message.node, node_)], earlier + message.lap};
  }

  JAX_EP_DEVICE Put request(int node, int slot, size_t bytes = 0, bool is_rows = false) const {
    return {memory_.receive_buffer + index(slot, node, node_) * memory_.slot_bytes,
            memory_.staging + index(slot, node_, node) * memory_.slot_bytes, bytes, is_rows};
  }

  JAX_EP_DEVICE int peer_in(int node) const {
    return rank_ + (node - node_) * shape_.ranks_per_node;
  }

  // Where a rank of node `owner` keeps that slot of its pipe to `node`.
  JAX_EP_DEVICE unsigned index(int slot, int owner, int node) const {
    slot += memory_.first_slot;
    return (node - (node > owner)) * memory_.slots + slot - (slot >= memory_.slots) * memory_.slots;
  }

  const Transport transport_;
  const Shape& shape_;
  const int rank_;
  const PipeMemory& memory_;
  const int node_;
};

}  // namespace jax_ep

// One block of a throughput kernel in the host model: its signals, its copies and its pipes.
#pragma once

#include <map>
#include <span>
#include <utility>

#include "csrc/protocol/dispatch_loops.h"
#include "csrc/protocol/pipes.h"
#include "tests/protocol/model.h"
#include "tests/protocol/throughput_routing.h"

namespace jax_ep::model {

inline constexpr int kStages = 2;
inline constexpr Ring kRing{2 * kStages, sizeof(uint64_t)};

// What has been put on the network: messages of rows, and their releases.
struct Sent {
  int messages = 0;
  int rows = 0;
};

struct CountingTransport : Transport {
  Sent& sent;

  void put(int peer, const Put& request, Flag& theirs, Flag& ours, uint64_t stamp) const {
    ++sent.messages, sent.rows += request.bytes / sizeof(uint64_t);
    Transport::put(peer, request, theirs, ours, stamp);
  }
};

// What a rank's peers in its node read and write.
struct NodeWindow {
  uint64_t ring[kRing.num_slots];
  std::map<int, Signals> from;
};

// As transport/channel.cuh. Peers are named by their local rank.
struct Channel {
  // The calls' numbers start just below a wrap of the stamps' upper bits.
  static constexpr uint64_t kFirstCall = (uint64_t{1} << 39) - 2;

  Machine& machine;
  std::span<NodeWindow> windows;  // Of this node.
  int own;
  int call;

  int local_rank() const { return own; }
  int peers() const { return windows.size(); }
  Signals& from(int peer) const { return signals(own, peer); }
  Signals& to(int peer) const { return signals(peer, own); }
  std::byte* ring(int owner) const { return reinterpret_cast<std::byte*>(windows[owner].ring); }

  void signal(uint64_t& word, int count) const { word = stamp(kFirstCall + call, count); }
  void credit(uint64_t& word, int count) const {
    if (machine.bug() != Bug::kLoseCredit) signal(word, count);
  }

  bool has_come(const uint64_t& word, int count, WaitKind kind) const {
    if (kind == WaitKind::kFreeSlot && (count <= 0 || machine.bug() == Bug::kSkipCredit))
      return true;
    return reached(word, stamp(kFirstCall + call, count));
  }
  void wait(uint64_t& word, int count, int, WaitKind kind) const {
    machine.await([&] { return has_come(word, count, kind); });
  }

  void begin_handshake() const {
    for (int peer = 0; peer < peers(); ++peer) signal(to(peer).handshake[call % 2], 0);
  }
  void await_handshake() const {
    for (; met_ < peers();) {
      const int peer = met_;
      wait(from(peer).handshake[call % 2], 0, peer, WaitKind::kHandshake);
      met_ = std::max(met_, peer + 1);
    }
  }

  Signals& signals(int owner, int writer) const {
    const auto [entry, is_new] = windows[owner].from.try_emplace(writer);
    if (is_new)
      std::fill_n(&entry->second.handshake[0], sizeof(Signals) / 8, stamp(kFirstCall - 1, 0));
    return entry->second;
  }

  mutable int met_ = 0;  // The peers that are known to have begun the call.
};

// A warp's bulk copies, at their worst. A load's source must hold the right row from when the copy
// starts until it is awaited. A store spoils its target at once, and lands only when it is awaited.
class Copies {
 public:
  explicit Copies(Machine& machine) : machine_(machine) {}
  Copies(const Copies&) = delete;

  void load(const std::byte* from, uint64_t expected) {
    loads_.emplace_back(reinterpret_cast<const uint64_t*>(from), expected);
    check_loads();
  }

  void store(std::byte* to, uint64_t row) {
    stores_.emplace_back(rows_at(to), row);
    *rows_at(to) = 0;
  }

  void await_loads() {
    if (!loads_.empty()) machine_.yield();
    check_loads();
    loads_.clear();
  }

  void await_stores() {
    if (!stores_.empty()) machine_.yield();
    // With the bug, each call lands only the stores that the one before should have.
    if (machine_.bug() == Bug::kUnawaitedStore) std::swap(stores_, late_);
    for (const auto& [to, row] : std::exchange(stores_, {})) *to = row;
  }

 private:
  void check_loads() const {
    for (const auto& [from, expected] : loads_) machine_.expect_data(*from == expected);
  }

  Machine& machine_;
  std::vector<std::pair<const uint64_t*, uint64_t>> loads_;
  std::vector<std::pair<uint64_t*, uint64_t>> stores_, late_;
};

// What a block's warps share.
struct Block {
  const Channel channel;
  const Pipes<CountingTransport> pipes;
  const Routing& routing;
  const int rank;
  const Order order;

  Machine& machine = channel.machine;
  const int node = routing.node_of(rank);
  const std::vector<Item>& items = routing.items[rank];
  const std::vector<Incoming>& incoming = routing.incoming[rank];
  // The time that each stage, and each warp of the pipes, has begun.
  std::vector<int> begun = std::vector(kStages, 0);
  std::vector<int> watched = std::vector(kFirstPoster + 1, 0);

  // The row of an item that a rank of this node offers. Either of its two numbers names the rank.
  uint64_t row_of(int relay, const Item& item) const {
    return tag(channel.call, routing.relay_of(relay, item.node), item.token);
  }
  uint64_t row_of(const Incoming& entry) const {
    const int relay = routing.relay_of(entry.sender, node);
    return row_of(relay, routing.items[relay][entry.item]);
  }

  // Calls `use(node, pipe_row)` for each other node that an item of the rank's own goes to.
  template <typename Use>
  void for_each_visit(const Item& item, Use use) const {
    if (item.node != node) return;
    const Visits visits = routing.own(rank);
    for (const int other : routing.other_nodes(rank, item.token))
      use(other, visits.pipe_row(visits.of_token(item.token, other), other));
  }

  // These two are as in transfers/throughput/network_staging.cuh.
  const std::byte* arrived(int step, int other, int pipe_row) const {
    await_watcher(kMessageWatcher, time_of(step, order));
    return pipes.receive_buffer(other, PipeRow::place(pipe_row, order), sizeof(uint64_t));
  }
  std::byte* leaving(int step, int other, int pipe_row) const {
    await_watcher(kRoomWatcher, time_of(step, order));
    return pipes.send_buffer(other, PipeRow::place(pipe_row, order), sizeof(uint64_t));
  }

  void await_past(std::span<const int> times, int time) const {
    machine.await([=] { return std::ranges::min(times) > time; });
  }
  void await_watcher(PipeWarp watcher, int time) const { await_past({&watched[watcher], 1}, time); }
};

// The warp of Pipes::serve() and Pipes::greet().
struct ServingWarp {
  Block& block;
  PipeWarp job;

  void run(Team team) const {
    const Routing& routing = block.routing;
    block.pipes.serve(job, team,
                      {routing.schedule, routing.own(block.rank), routing.relayed(block.rank),
                       block.order, sizeof(uint64_t)},
                      *this);
    begin(kEndOfTime);
  }

  template <typename Visit>
  void deal(const MessageList& messages, Team team, Visit visit) const {
    for (int index = 0, dealt = 0; index < messages.size(); ++index) {
      const PipeMessage message = messages[index];
      if (message.exists && dealt++ % team.size == team.member) visit(message);
    }
  }
  void begin(int time) const { block.watched[job] = time; }
  void await_handshake() const { block.channel.await_handshake(); }
  void await_watcher(PipeWarp watcher, int time) const { block.await_watcher(watcher, time); }
  void await_stages(int time) const { block.await_past(block.begun, time); }
};

// What every warp that moves rows provides. The model has no faults, so it is always ok().
struct CopyingWarp {
  Block& block;
  Team team;
  mutable Copies copies{block.machine};

  static bool ok() { return true; }
  void await_loads() const { copies.await_loads(); }
  void await_stores() const { copies.await_stores(); }
  void begin(int time) const { block.begun[team.member] = time; }
};

}  // namespace jax_ep::model

// One channel of dispatch and combine, with the warps' roles of csrc/transfers/throughput.
#pragma once

#include <array>
#include <climits>
#include <deque>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "csrc/protocol/pipes.h"
#include "csrc/protocol/ring.h"
#include "csrc/protocol/teams.h"
#include "tests/protocol/model.h"
#include "tests/protocol/throughput_routing.h"

namespace jax_ep::model {

inline constexpr int kTopK = 4, kStages = 2;
inline constexpr Ring kRing{2 * kStages, 1};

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

class Cluster {
 public:
  Cluster(const Shape& shape, Bug bug, unsigned seed)
      : shape_(shape),
        mailboxes_((shape.num_nodes() - 1) * shape.pipe_slots),
        slot_bytes_(shape.round_tokens * sizeof(uint64_t)),
        greetings_((shape.num_nodes() - 1) * kControlPipeSlots),
        machine_(shape.num_ranks,
                 (greetings_ + mailboxes_) * sizeof(Flags) + 2 * mailboxes_ * slot_bytes_, bug,
                 seed),
        random_(seed),
        states_(shape.num_ranks, {std::vector<SlotUses>(mailboxes_ + greetings_)}) {}

  // Any calls, on any routings.
  Outcome run(int calls, int max_tokens, int batch = kRing.num_slots) {
    std::vector<Chosen> chosen;
    for (int call = 0; call < calls; ++call) chosen.push_back(draw(1 + random_() % max_tokens));
    return run(chosen, random_(), batch);
  }

  // `combines` has a bit for each call.
  Outcome run(const std::vector<Chosen>& chosen, unsigned combines, int batch = kRing.num_slots) {
    for (const Chosen& each : chosen) routings_.emplace_back(shape_, each);
    for (int rank = 0; rank < shape_.num_ranks; ++rank) {
      machine_.spawn(rank, [=, this] {
        for (int call = 0; call < std::ssize(routings_); ++call)
          Kernel{*this, rank, call, bool(combines >> call & 1), batch}.run();
      });
    }
    return machine_.run();
  }

  // Even ranks dispatch by one routing. Odd ones dispatch or combine by the other.
  Outcome run_different_calls(const Chosen& even, const Chosen& odd, bool combines) {
    routings_.emplace_back(shape_, even), routings_.emplace_back(shape_, odd);
    for (int rank = 0; rank < shape_.num_ranks; ++rank) {
      machine_.spawn(rank, [=, this] {
        Kernel{*this, rank, 0, combines && rank % 2 != 0, 1, routings_[rank % 2]}.run();
      });
    }
    return machine_.run();
  }

  Sent sent() const { return sent_; }

 private:
  struct State {
    std::vector<SlotUses> uses;
    uint64_t ring[kRing.num_slots];
    std::map<int, Signals> from;
  };

  // A rank is idle, sends everything to a few ranks, or sends anywhere. Or it fills one pipe, while
  // its rare tokens for the others keep their messages open.
  Chosen draw(int tokens) {
    const int ranks = shape_.num_ranks;
    Chosen chosen{size_t(ranks), std::vector<std::set<int>>(tokens)};
    for (auto& own : chosen) {
      const int reach = std::array{0, std::min(ranks, 3), ranks, ranks}[random_() % 4];
      const int favourite = random_() % 3 == 0 ? random_() % ranks : -1;
      for (auto& token : own) {
        if (favourite >= 0) token.insert(favourite);
        if (favourite >= 0 && random_() % 16 != 0) continue;
        for (int k = 0; k < kTopK && reach > 0; ++k) token.insert(random_() % reach);
      }
    }
    return chosen;
  }

  struct Kernel {
    Cluster& cluster;
    const int rank;
    const int call;
    const bool combines;
    const int batch;
    const Routing& routing = cluster.routings_[call];

    Machine& machine = cluster.machine_;
    const Shape& shape = cluster.shape_;
    const std::vector<Item>& items = routing.items[rank];
    const int node = routing.node_of(rank);
    const Order order = combines ? Order::kForwards : Order::kBackwards;
    const CountingTransport transport{
        {machine, rank,
         sign(combines ? Operation::kCombine : Operation::kDispatch, routing.tokens, {call})},
        cluster.sent_};
    std::byte* const staging =
        machine.window(rank) + (cluster.mailboxes_ + cluster.greetings_) * sizeof(Flags);
    const PipeMemory memory{reinterpret_cast<Flags*>(machine.window(rank)),
                            cluster.states_[rank].uses.data(),
                            staging,
                            staging + cluster.mailboxes_ * cluster.slot_bytes_,
                            cluster.slot_bytes_,
                            shape.pipe_slots,
                            PipeMemory::first_slot_after(call, shape.pipe_slots)};
    const Pipes<CountingTransport> pipes{transport, shape, rank, node, memory};
    const PipeMemory control{memory.flags + cluster.mailboxes_,
                             memory.uses + cluster.mailboxes_,
                             staging,
                             staging,
                             0,
                             kControlPipeSlots,
                             PipeMemory::first_slot_after(call, kControlPipeSlots)};
    // The time that each stage, and each watcher, has begun.
    std::vector<int> begun = std::vector(kStages, 0);
    std::vector<int> watched = std::vector(kFirstPoster + 1, 0);

    // The call's number starts just below a wrap of the stamps' upper bits.
    uint64_t stamped(int count) const { return stamp((uint64_t{1} << 39) - 2 + call, count); }
    Signals& from(int peer) { return signals(rank, peer); }
    Signals& to(int peer) { return signals(peer, rank); }
    Signals& signals(int owner, int writer) {
      const auto [entry, is_new] = cluster.states_[owner].from.try_emplace(writer);
      if (is_new)
        std::fill_n(&entry->second.handshake[0], sizeof(Signals) / 8,
                    stamp((uint64_t{1} << 39) - 3, 0));
      return entry->second;
    }
    void wait(uint64_t& word, int count) {
      machine.await([&word, wanted = stamped(count)] { return reached(word, wanted); });
    }
    void await_past(std::span<const int> times, int time) {
      machine.await([=] { return std::ranges::min(times) > time; });
    }
    void await_watcher(PipeWarp watcher, int time) { await_past({&watched[watcher], 1}, time); }
    uint64_t& slot(int owner, int turn) { return cluster.states_[owner].ring[kRing.slot(turn)]; }
    uint64_t tag_of(int relay, const Item& item) {
      return tag(call, routing.relay_of(relay, item.node), item.token);
    }

    void write(int step, int other, int pipe_row, uint64_t row) {
      await_watcher(kRoomWatcher, time_of(step, order));
      *rows_at(pipes.send_buffer(other, PipeRow::place(pipe_row, order), sizeof(row))) = row;
    }
    void check(int step, int other, int pipe_row, uint64_t row) {
      await_watcher(kMessageWatcher, time_of(step, order));
      machine.expect_data(*rows_at(pipes.receive_buffer(other, PipeRow::place(pipe_row, order),
                                                        sizeof(row))) == row);
    }

    // Calls `use(node, pipe_row)` for each other node that an item of the rank's own goes to.
    template <typename Use>
    void for_each_visit(const Item& item, Use use) {
      if (item.node != node) return;
      const Visits visits = routing.own(rank);
      for (const int other : routing.other_nodes(rank, item.token))
        use(other, visits.pipe_row(visits.of_token(item.token, other), other));
    }

    // Dispatch takes the items from the last to the first.
    int turn_of(int item) const { return routing.tokens * shape.num_nodes() - 1 - item; }

    void send(int stage) {
      const auto begin = [&](int index) {
        begun[stage] = index < 0 ? INT_MAX : time_of(items[index].step, order);
      };
      begin(std::ssize(items) - 1 - stage);
      for (int index = std::ssize(items) - 1 - stage; index >= 0; index -= kStages) {
        const Item& item = items[index];
        const int turn = turn_of(index), previous = index + kRing.num_slots;
        if (item.node != node) check(item.step, item.node, item.pipe_row, tag_of(rank, item));
        for_each_visit(item, [&](int other, int pipe_row) {
          write(item.step, other, pipe_row, tag_of(rank, item));
        });
        begin(index - kStages);
        await_handshake();
        if (previous < std::ssize(items)) {
          for (const int peer : items[previous].peers)
            wait(from(peer).freed[kRing.slot(turn)], Ring::done(kRing.predecessor(turn)));
        }
        slot(rank, turn) = tag_of(rank, item);
        for (const int peer : item.peers)
          to(peer).ready[kRing.slot(turn)] = stamped(Ring::done(turn));
      }
    }

    // One receiver alone is the likeliest to be stuck.
    void receive() {
      for (const auto [relay, item, ticket] : routing.incoming[rank] | std::views::reverse) {
        const int turn = turn_of(item);
        wait(from(relay).ready[kRing.slot(turn)], Ring::done(turn));
        machine.expect_data(slot(relay, turn) == tag_of(relay, routing.items[relay][item]));
        to(relay).freed[kRing.slot(turn)] = stamped(Ring::done(turn));
      }
    }

    // It waits for the first sum of a batch that has no room, and sends all that have.
    void fold() {
      const std::vector<Incoming>& incoming = routing.incoming[rank];
      for (auto next = incoming.begin(); next != incoming.end();) {
        const auto first = std::exchange(next, next + std::min<int>(batch, incoming.end() - next));
        for (std::vector<Incoming> left(first, next); !left.empty();) {
          machine.await([&] { return has_room(left[0]); });
          std::erase_if(left, [&](const Incoming& each) { return has_room(each) && push(each); });
        }
      }
    }
    bool has_room(const Incoming& sum) {
      const int previous = kRing.predecessor(sum.ticket);
      return previous < 0 || reached(from(sum.relay).consumed, stamped(Ring::done(previous)));
    }
    bool push(const Incoming& sum) {
      slot(sum.relay, sum.ticket) = tag_of(sum.relay, routing.items[sum.relay][sum.item]) + rank;
      to(sum.relay).ready[kRing.slot(sum.ticket)] = stamped(Ring::done(sum.ticket));
      return true;
    }

    // Credit and finished sums wait until the whole batch is in. A batch ends with its step.
    void sum() {
      int terms = 0, consumed = 0;
      std::vector<Item> homebound;
      const auto end_batch = [&] {
        for_each_peer([&](int each) { to(each).consumed = stamped(consumed); });
        for (const auto& each : std::exchange(homebound, {}))
          write(each.step, each.node, each.pipe_row, tag_of(rank, each));
        terms = 0;
      };
      const auto add_term = [&] {
        if (terms == batch) end_batch();
        ++terms;
      };
      const auto begin = [&](int step) {
        if (step != begun[0]) end_batch();
        std::ranges::fill(begun, step);
      };
      for (const Item& item : items) {
        begin(item.step);
        for (int ticket = item.first_ticket; const int peer : item.peers) {
          add_term();
          wait(from(peer).ready[kRing.slot(ticket)], Ring::done(ticket));
          machine.expect_data(slot(rank, ticket) == tag_of(rank, item) + peer);
          consumed = Ring::done(ticket++);
        }
        if (item.node != node) homebound.push_back(item);
        for_each_visit(item, [&](int other, int pipe_row) {
          add_term();
          check(item.step, other, pipe_row, tag_of(rank, item));
        });
      }
      begin(INT_MAX);
    }

    // As Pipes::serve() needs it.
    struct ServingWarp {
      Kernel& kernel;
      PipeWarp job;

      template <typename Visit>
      void deal(const MessageList& messages, Team team, Visit visit) const {
        for (int index = 0, dealt = 0; index < messages.size(); ++index) {
          const PipeMessage message = messages[index];
          if (message.exists && dealt++ % team.size == team.member) visit(message);
        }
      }
      void begin(int time) const { kernel.watched[job] = time; }
      void await_handshake() const { kernel.await_handshake(); }
      void await_watcher(PipeWarp watcher, int time) const { kernel.await_watcher(watcher, time); }
      void await_stages(int time) const { kernel.await_past(kernel.begun, time); }
    };

    void serve(PipeWarp job, Team team) {
      const ServingWarp warp{*this, job};
      pipes.serve(
          job, team,
          {routing.schedule, routing.own(rank), routing.relayed(rank), order, sizeof(uint64_t)},
          warp);
      warp.begin(INT_MAX);
    }

    template <typename Visit>
    void for_each_peer(Visit visit) {
      for (int local_rank = 0; local_rank < shape.ranks_per_node; ++local_rank)
        visit(routing.relay_of(local_rank, node));
    }

    void await_handshake() {
      for_each_peer([&](int peer) { wait(from(peer).handshake[call % 2], 0); });
    }

    void run() {
      for_each_peer([&](int peer) { to(peer).handshake[call % 2] = stamped(0); });
      std::vector<std::function<void()>> warps{
          [&] { await_handshake(), combines ? fold() : receive(); }};
      if (combines) warps.push_back([&] { await_handshake(), sum(); });
      for (int i = 0; i < kStages && !combines; ++i) warps.push_back([this, i] { send(i); });
      for (const PipeWarp job : {kRoomWatcher, kMessageWatcher})
        warps.push_back([=, this] { serve(job, {}); });
      warps.push_back([this] {
        Pipes{transport, shape, rank, node, control}.greet(ServingWarp{*this, kAcknowledger});
        serve(kAcknowledger, {});
      });
      for (int i = 0, size = posters(shape); i < size; ++i)
        warps.push_back([=, this] { serve(kFirstPoster, {i, size}); });
      machine.kernel(rank, warps);
    }
  };

  const Shape shape_;
  const size_t mailboxes_;
  const size_t slot_bytes_;
  const size_t greetings_;  // The mailboxes of the control pipes, which follow those of rows.
  Machine machine_;
  std::minstd_rand random_;
  std::vector<State> states_;
  std::deque<Routing> routings_;
  Sent sent_;
};

}  // namespace jax_ep::model

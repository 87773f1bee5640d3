// One channel of dispatch and combine, with the warps' roles of csrc/kernels/throughput.
#include <bit>
#include <climits>
#include <map>
#include <set>
#include <utility>

#include "csrc/protocol/pipes.h"
#include "csrc/protocol/ring.h"
#include "csrc/protocol/teams.h"
#include "tests/expect.h"
#include "tests/protocol/model.h"

namespace jax_ep::model {
namespace {

constexpr int kTopK = 4, kRoundTokens = 2, kStages = 2;
constexpr Ring kRing{2 * kStages, 1};

struct Item {
  Schedule::Entry entry;
  std::vector<int> peers;  // The other ranks of the node that want it.
  int first_ticket;
};

struct Incoming {
  int relay;
  int turn;
  int ticket;
};

// What plan would work out.
struct Routing {
  int tokens;
  std::vector<std::vector<std::set<int>>> chosen;  // [rank][token]
  std::vector<std::vector<Item>> items;            // [rank]
  std::vector<std::vector<Incoming>> incoming;     // [rank]
};

class Cluster {
 public:
  Cluster(int ranks, int per_node, Bug bug, unsigned seed)
      : shape_{.num_ranks = ranks, .ranks_per_node = per_node, .round_tokens = kRoundTokens},
        mailboxes_((shape_.num_nodes() - 1) * kRowPipeSlots),
        machine_(ranks, mailboxes_ * (sizeof(Flags) + 2 * kSlotBytes), bug, seed),
        random_(seed),
        states_(ranks) {}

  Outcome run(int calls, int max_tokens, int batch = kRing.num_slots) {
    for (int call = 0; call < calls; ++call) routings_.push_back(draw(1 + random_() % max_tokens));
    const unsigned combines = random_();
    for (int rank = 0; rank < shape_.num_ranks; ++rank) {
      machine_.spawn(rank, [=, this] {
        for (int call = 0; call < calls; ++call)
          Kernel{*this, rank, call, bool(combines >> call & 1), batch}.run();
      });
    }
    return machine_.run();
  }

 private:
  static constexpr size_t kSlotBytes = kRoundTokens * sizeof(uint64_t);

  struct State {
    uint64_t rounds_done = 0;
    uint64_t ring[kRing.num_slots];
    std::map<int, Signals> from;
  };

  int node_of(int rank) const { return rank / shape_.ranks_per_node; }
  int relay_of(int rank, int node) const {
    return node * shape_.ranks_per_node + rank % shape_.ranks_per_node;
  }

  bool visits(const Routing& routing, int source, int token, int node) const {
    return token < routing.tokens &&
           std::ranges::any_of(
               routing.chosen[source][token], [&](int rank) { return node_of(rank) == node; });
  }

  // How many of a round's tokens before `token` go to `node`.
  int before(const Routing& routing, int source, int round, int token, int node) const {
    int count = 0;
    for (int each = round * kRoundTokens; each < token; ++each)
      count += visits(routing, source, each, node);
    return count;
  }

  // Each rank is idle, sends everything to a few ranks, or sends anywhere.
  Routing draw(int tokens) {
    const int ranks = shape_.num_ranks;
    Routing routing{tokens, {size_t(ranks), std::vector<std::set<int>>(tokens)}};
    for (auto& own : routing.chosen) {
      const int reach = std::array{0, std::min(ranks, 3), ranks, ranks}[random_() % 4];
      for (auto& token : own) {
        for (int k = 0; k < kTopK && reach > 0; ++k) token.insert(random_() % reach);
      }
    }
    routing.items.resize(ranks);
    routing.incoming.resize(ranks);
    std::vector<int> tickets(ranks);
    const Schedule schedule(shape_, tokens);
    for (int index = 0; index < schedule.size(); ++index) {
      for (int relay = 0; relay < ranks; ++relay) {
        const Schedule::Entry entry = schedule.entry(index, node_of(relay));
        const int source = relay_of(relay, entry.node);
        if (!entry.exists ||
            (source != relay && !visits(routing, source, entry.token, node_of(relay))))
          continue;
        Item item{entry, {}, tickets[relay]};
        for (const int rank : routing.chosen[source][entry.token]) {
          if (rank == relay || node_of(rank) != node_of(relay)) continue;
          item.peers.push_back(rank);
          routing.incoming[rank].push_back(
              {relay, int(routing.items[relay].size()), tickets[relay]++});
        }
        routing.items[relay].push_back(item);
      }
    }
    return routing;
  }

  struct Kernel {
    Cluster& cluster;
    const int rank;
    const int call;
    const bool combines;
    const int batch;

    Machine& machine = cluster.machine_;
    const Routing& routing = cluster.routings_[call];
    const std::vector<Item>& items = routing.items[rank];
    const int node = cluster.node_of(rank);
    const int rounds = Schedule(cluster.shape_, routing.tokens).rounds();
    const Transport transport{
        machine, rank, sign(combines ? Operation::kCombine : Operation::kDispatch, 1, {call})};
    std::byte* const staging = machine.window(rank) + cluster.mailboxes_ * sizeof(Flags);
    const PipeMemory memory{reinterpret_cast<Flags*>(machine.window(rank)),
                            staging,
                            staging + cluster.mailboxes_ * kSlotBytes,
                            std::countr_zero(unsigned{kRowPipeSlots}),
                            kSlotBytes,
                            cluster.states_[rank].rounds_done};
    const Pipes<Transport> pipes{transport, cluster.shape_, rank, node, memory};
    int written[kStages] = {}, read[kStages] = {};  // The step that each stage has begun.
    int with_room = 0, arrived = 0;                 // Rounds.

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
    void await_more(const int& rounds, int round) {
      machine.await([&rounds, round] { return rounds > round; });
    }
    uint64_t& slot(int owner, int turn) { return cluster.states_[owner].ring[kRing.slot(turn)]; }
    uint64_t tag_of(int relay, const Item& item) {
      return tag(call, cluster.relay_of(relay, item.entry.node), item.entry.token);
    }

    // `source` and `visited` say which pipe's tokens these are: they go out in dispatch, and back
    // in combine.
    uint64_t& row_in(std::byte* message, int source, int token, int visited) {
      return rows_at(
          message)[cluster.before(routing, source, token / kRoundTokens, token, visited)];
    }
    void write(int other, int source, int token, int visited) {
      await_more(with_room, token / kRoundTokens);
      row_in(pipes.send_buffer(token / kRoundTokens, other), source, token, visited) =
          tag(call, source, token);
    }
    void check(int other, int source, int token, int visited) {
      await_more(arrived, token / kRoundTokens);
      machine.expect_data(row_in(pipes.receive_buffer(token / kRoundTokens, other), source, token,
                                 visited) == tag(call, source, token));
    }
    template <typename Visit>
    void for_each_other_node(int token, Visit visit) {
      std::set<int> others;
      for (const int each : routing.chosen[rank][token]) others.insert(cluster.node_of(each));
      others.erase(node);
      std::ranges::for_each(others, visit);
    }

    void export_tokens(int stage) {
      for (int token = stage; token < routing.tokens; token += kStages) {
        written[stage] = token / kRoundTokens;
        for_each_other_node(token, [&](int other) { write(other, rank, token, other); });
      }
      written[stage] = INT_MAX;
    }

    void send(int stage) {
      for (int turn = stage; turn < std::ssize(items); turn += kStages) {
        const auto [source_node, token, step, exists] = items[turn].entry;
        read[stage] = step;
        if (source_node != node)
          check(source_node, cluster.relay_of(rank, source_node), token, node);
        if (const int previous = kRing.predecessor(turn); previous >= 0) {
          for (const int peer : items[previous].peers)
            wait(from(peer).freed[kRing.slot(turn)], Ring::done(previous));
        }
        slot(rank, turn) = tag_of(rank, items[turn]);
        for (const int peer : items[turn].peers)
          to(peer).ready[kRing.slot(turn)] = stamped(Ring::done(turn));
      }
      read[stage] = INT_MAX;
    }

    // One receiver alone is the likeliest to be stuck.
    void receive() {
      for (const auto [relay, turn, ticket] : routing.incoming[rank]) {
        wait(from(relay).ready[kRing.slot(turn)], Ring::done(turn));
        machine.expect_data(slot(relay, turn) == tag_of(relay, routing.items[relay][turn]));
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
      slot(sum.relay, sum.ticket) = tag_of(sum.relay, routing.items[sum.relay][sum.turn]) + rank;
      to(sum.relay).ready[kRing.slot(sum.ticket)] = stamped(Ring::done(sum.ticket));
      return true;
    }

    // Credit and finished sums wait until the whole batch is in. A batch ends with its step.
    void sum() {
      int terms = 0, consumed = 0;
      std::vector<Schedule::Entry> homebound;
      const auto end_batch = [&] {
        for_each_peer([&](int each) { to(each).consumed = stamped(consumed); });
        for (const auto& each : std::exchange(homebound, {}))
          write(each.node, cluster.relay_of(rank, each.node), each.token, node);
        terms = 0;
      };
      const auto add_term = [&] {
        if (terms == batch) end_batch();
        ++terms;
      };
      const auto begin = [&](int step) {
        if (step != read[0]) end_batch();
        std::ranges::fill(written, step), std::ranges::fill(read, step);
      };
      for (const Item& item : items) {
        begin(item.entry.step);
        for (int ticket = item.first_ticket; const int peer : item.peers) {
          add_term();
          wait(from(peer).ready[kRing.slot(ticket)], Ring::done(ticket));
          machine.expect_data(slot(rank, ticket) == tag_of(rank, item) + peer);
          consumed = Ring::done(ticket++);
        }
        if (item.entry.node != node) {
          homebound.push_back(item.entry);
          continue;
        }
        for_each_other_node(item.entry.token, [&](int other) {
          add_term();
          check(other, rank, item.entry.token, other);
        });
      }
      begin(INT_MAX);
    }

    void await_past(const int* steps, int step) {
      machine.await([=] { return *std::min_element(steps, steps + kStages) > step; });
    }

    void post(Team team) {
      pipes.send_rows(rounds, team, [&](int round, int other) {
        await_more(with_room, round);
        await_past(written, round);
        const int source = combines ? cluster.relay_of(rank, other) : rank;
        return sizeof(uint64_t) * cluster.before(routing, source, round, (round + 1) * kRoundTokens,
                                                 combines ? node : other);
      });
    }

    void acknowledge() {
      pipes.acknowledge_rows(rounds, [&](int round) {
        await_more(arrived, round);
        await_past(read, round + (combines ? Schedule::kLag : 0));
      });
    }

    template <typename Visit>
    void for_each_peer(Visit visit) {
      for (int local_rank = 0; local_rank < cluster.shape_.ranks_per_node; ++local_rank)
        visit(cluster.relay_of(local_rank, node));
    }

    void run() {
      for_each_peer([&](int peer) { to(peer).handshake[call % 2] = stamped(0); });
      for_each_peer([&](int peer) { wait(from(peer).handshake[call % 2], 0); });
      std::vector<std::function<void()>> warps{[&] { combines ? fold() : receive(); }};
      if (combines) warps.push_back([&] { sum(); });
      for (int i = 0; i < kStages && !combines; ++i) {
        warps.push_back([this, i] { export_tokens(i); });
        warps.push_back([this, i] { send(i); });
      }
      warps.push_back([&] { pipes.watch_room(rounds, [&](int n) { with_room = n; }); });
      warps.push_back([&] { pipes.watch_messages(rounds, [&](int n) { arrived = n; }); });
      warps.push_back([&] { acknowledge(); });
      for (int i = 0, size = posters(cluster.shape_); i < size; ++i)
        warps.push_back([=, this] { post({i, size}); });
      machine.kernel(rank, warps);
      cluster.states_[rank].rounds_done += rounds;
    }
  };

  const Shape shape_;
  const size_t mailboxes_;
  Machine machine_;
  std::minstd_rand random_;
  std::vector<State> states_;
  std::vector<Routing> routings_;
};

void every_schedule_is_exact(int ranks, int per_node, int seeds) {
  for (int seed = 1; seed <= seeds; ++seed) {
    const int batch = kRing.num_slots - (seed - 1) % kRing.num_slots;
    EXPECT(Cluster(ranks, per_node, Bug::kNone, seed).run(4, 50, batch) == Outcome::kExact);
  }
}

void a_batch_longer_than_the_ring_is_stuck() {
  EXPECT(Cluster(8, 8, Bug::kNone, 1).run(16, 50, kRing.num_slots + 1) == Outcome::kDeadlock);
}

void bugs_are_found() {
  expect_each_bug_found([](Bug bug, unsigned seed) { return Cluster(8, 2, bug, seed).run(4, 50); });
}

}  // namespace
}  // namespace jax_ep::model

int main() {
  using namespace jax_ep::model;
  RUN(every_schedule_is_exact(2, 1, 300));
  RUN(every_schedule_is_exact(3, 3, 100));
  RUN(every_schedule_is_exact(6, 3, 200));
  RUN(every_schedule_is_exact(8, 2, 100));
  RUN(every_schedule_is_exact(16, 1, 10));
  RUN(every_schedule_is_exact(144, 72, 2));
  RUN(every_schedule_is_exact(256, 8, 2));
  RUN(a_batch_longer_than_the_ring_is_stuck());
  RUN(bugs_are_found());
}

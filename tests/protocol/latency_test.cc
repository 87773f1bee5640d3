// The halves of latency calls in any order that XLA may choose, as in csrc/transfers/latency.
#include <numeric>

#include "csrc/protocol/buffer_sets.h"
#include "tests/expect.h"
#include "tests/protocol/model.h"

namespace jax_ep::model {
namespace {

struct Half {
  int call;
  bool sends;
};

// Sends run ahead of receives by any distance, and a receive is sometimes repeated or has no send.
std::vector<Half> draw_program(int calls, std::minstd_rand random) {
  std::vector<Half> program;
  std::vector<int> open;
  const unsigned eagerness = 1 + random() % 4;
  for (int next = 0; next < calls || !open.empty();) {
    if (next < calls && random() % 6 == 0) {
      program.push_back({next++, false});
      continue;
    }
    if (next < calls && (open.empty() || random() % 5 < eagerness)) {
      program.push_back({open.emplace_back(next++), true});
      continue;
    }
    std::swap(open[random() % open.size()], open.back());
    program.push_back({open.back(), false});
    if (random() % 8 != 0) open.pop_back();
  }
  return program;
}

class Rank {
 public:
  static size_t window_bytes(int ranks) {
    return kRowSets * ranks * (sizeof(Flags) + 2 * sizeof(uint64_t));
  }

  Rank(Machine& machine, int ranks, int rank) : machine_(machine), ranks_(ranks), rank_(rank) {}

  void run(const std::vector<Half>& program) {
    std::vector<Receipt> receipts(program.size(), kNothingSent);
    for (const auto [call, is_send] : program) {
      const Lease lease = is_send ? pool_.lease_to_send() : pool_.lease_to_receive(receipts[call]);
      const Transport transport{machine_, rank_, sign(Operation::kDispatch, 1, {call})};
      if (is_send) receipts[call] = lease.receipt;
      if (lease.sends) send(call, transport, lease);
      if (!is_send) receive(call, transport, lease);
    }
  }

  void run_without_halves(int calls) {
    for (int call = 0; call < calls; ++call) {
      const Transport transport{machine_, rank_, sign(Operation::kDispatch, 1, {call})};
      post(call, transport, lease_in_turn(call));
      read(call, transport, lease_in_turn(call));
    }
  }

 private:
  void send(int call, const Transport& transport, const Lease& lease) {
    for (const int peer : shuffled_peers()) {
      if (const auto box = mailbox(transport, lease, peer); !box.has_room()) box.await_room();
    }
    post(call, transport, lease);
  }

  void receive(int call, const Transport& transport, const Lease& lease) {
    read(call, transport, lease);
    for (const int peer : shuffled_peers()) mailbox(transport, lease, peer).release();
  }

  // Messages are posted as they are finished, and read as they come: in no fixed order.
  void post(int call, const Transport& transport, const Lease& lease) {
    const int set = lease.receipt.set;
    for (const int peer : shuffled_peers()) {
      *rows_at(staging(set, peer)) = tag(call, rank_, peer);
      mailbox(transport, lease, peer)
          .post({receive_buffer(set, rank_), staging(set, peer), sizeof(uint64_t)});
    }
  }

  void read(int call, const Transport& transport, const Lease& lease) {
    const int set = lease.receipt.set;
    for (const int peer : shuffled_peers()) {
      if (const auto box = mailbox(transport, lease, peer); !box.has_message()) box.await_message();
      machine_.expect_data(*rows_at(receive_buffer(set, peer)) == tag(call, peer, rank_));
    }
  }

  std::vector<int> shuffled_peers() {
    std::vector<int> peers(ranks_);
    std::iota(peers.begin(), peers.end(), 0);
    std::ranges::shuffle(peers, random_);
    return peers;
  }

  Flags* flags(int set) { return reinterpret_cast<Flags*>(machine_.window(rank_)) + set * ranks_; }
  std::byte* staging(int set, int peer) {
    return reinterpret_cast<std::byte*>(flags(kRowSets)) +
           2 * (set * ranks_ + peer) * sizeof(uint64_t);
  }
  std::byte* receive_buffer(int set, int peer) { return staging(set, peer) + sizeof(uint64_t); }
  Mailbox<Transport> mailbox(const Transport& transport, const Lease& lease, int peer) {
    Flags* all = flags(lease.receipt.set);
    return {transport, peer, all[peer], all[rank_], lease.use};
  }

  Machine& machine_;
  const int ranks_;
  const int rank_;
  BufferSetPool<kRowSets> pool_{};
  std::minstd_rand random_{unsigned(rank_ + 1)};
};

Outcome run(int ranks, int calls, Bug bug, unsigned seed) {
  Machine machine(ranks, Rank::window_bytes(ranks), bug, seed);
  const std::vector<Half> program = draw_program(calls, std::minstd_rand(seed));
  for (int rank = 0; rank < ranks; ++rank) {
    machine.spawn(rank, [&, rank] { Rank(machine, ranks, rank).run(program); });
  }
  return machine.run();
}

void every_schedule_is_exact(int ranks, int calls, int seeds) {
  for (int seed = 1; seed <= seeds; ++seed)
    EXPECT(run(ranks, calls, Bug::kNone, seed) == Outcome::kExact);
}

void calls_without_halves_need_no_release(int ranks, int calls, int seeds) {
  for (int seed = 1; seed <= seeds; ++seed) {
    Machine machine(ranks, Rank::window_bytes(ranks), Bug::kNone, seed);
    for (int rank = 0; rank < ranks; ++rank)
      machine.spawn(rank, [&, rank] { Rank(machine, ranks, rank).run_without_halves(calls); });
    EXPECT(machine.run() == Outcome::kExact);
  }
}

void bugs_are_found() {
  expect_each_bug_found([](Bug bug, unsigned seed) { return run(4, 30, bug, seed); });
}

void calls_in_turn_go_round_the_sets() {
  BufferSetPool<kRowSets> pool{};
  for (int call = 0; call < 10; ++call) {
    const Lease sent = pool.lease_to_send(), received = pool.lease_to_receive(sent.receipt);
    EXPECT(sent.sends && sent.receipt.set == call % kRowSets && sent.use == call / kRowSets);
    EXPECT(!received.sends && received.receipt.set == sent.receipt.set && received.use == sent.use);
  }
}

void sends_leave_one_set_free() {
  BufferSetPool<kRowSets> pool{};
  for (int call = 1; call < kRowSets; ++call) EXPECT(pool.lease_to_send().sends);
  const Lease sent = pool.lease_to_send(), received = pool.lease_to_receive(sent.receipt);
  EXPECT(!sent.sends && received.sends && received.receipt.set == kRowSets - 1);
}

}  // namespace
}  // namespace jax_ep::model

int main() {
  using namespace jax_ep::model;
  RUN(every_schedule_is_exact(1, 30, 20));
  RUN(every_schedule_is_exact(3, 30, 500));
  RUN(every_schedule_is_exact(16, 20, 20));
  RUN(every_schedule_is_exact(256, 7, 2));
  RUN(calls_without_halves_need_no_release(3, 30, 200));
  RUN(calls_without_halves_need_no_release(72, 7, 2));
  RUN(bugs_are_found());
  RUN(calls_in_turn_go_round_the_sets());
  RUN(sends_leave_one_set_free());
}

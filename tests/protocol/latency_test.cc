// The halves of latency calls in any order that XLA may choose, as in csrc/kernels/latency.
#include "csrc/protocol/buffer_sets.h"
#include "tests/expect.h"
#include "tests/protocol/model.h"

namespace jax_ep::model {
namespace {

struct Half {
  int call;
  bool sends;
};

// Sends run ahead of receives by any distance, and a receive is sometimes repeated.
std::vector<Half> draw_program(int calls, std::minstd_rand random) {
  std::vector<Half> program;
  std::vector<int> open;
  const unsigned eagerness = 1 + random() % 4;
  for (int next = 0; next < calls || !open.empty();) {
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
    std::vector<Receipt> receipts(program.size());
    for (const auto [call, sends] : program) {
      if (sends) {
        const int set = send(call, SendPolicy::kEarly, {});
        receipts[call] = set == kNoSet ? Receipt{0, kNoSet} : pool_.take(set);
      } else {
        send(call, SendPolicy::kIfNotEarly, receipts[call]);
        receive(call, pool_.set_for(SendPolicy::kEitherWay, receipts[call]));
      }
    }
  }

 private:
  int send(int call, SendPolicy policy, const Receipt& receipt) {
    const int set = pool_.set_for(policy, receipt);
    if (set == kNoSet) return set;
    const Transport transport{machine_, rank_, sign(Operation::kDispatch, 1, {call})};
    for (int peer = 0; peer < ranks_; ++peer) mailbox(transport, set, peer).await_room();
    for (int peer = 0; peer < ranks_; ++peer) {
      *rows_at(staging(set, peer)) = tag(call, rank_, peer);
      mailbox(transport, set, peer)
          .post({receive_buffer(set, rank_), staging(set, peer), sizeof(uint64_t)});
    }
    return set;
  }

  void receive(int call, int set) {
    const Transport transport{machine_, rank_, sign(Operation::kDispatch, 1, {call})};
    for (int peer = 0; peer < ranks_; ++peer) mailbox(transport, set, peer).await_message();
    for (int peer = 0; peer < ranks_; ++peer) {
      machine_.expect_data(*rows_at(receive_buffer(set, peer)) == tag(call, peer, rank_));
      mailbox(transport, set, peer).release();
    }
    pool_.give_back(set);
  }

  Flags* flags(int set) { return reinterpret_cast<Flags*>(machine_.window(rank_)) + set * ranks_; }
  std::byte* staging(int set, int peer) {
    return reinterpret_cast<std::byte*>(flags(kRowSets)) +
           2 * (set * ranks_ + peer) * sizeof(uint64_t);
  }
  std::byte* receive_buffer(int set, int peer) { return staging(set, peer) + sizeof(uint64_t); }
  Mailbox<Transport> mailbox(const Transport& transport, int set, int peer) {
    return {transport, peer, flags(set)[peer], flags(set)[rank_], pool_.use(set)};
  }

  Machine& machine_;
  const int ranks_;
  const int rank_;
  BufferSetPool<kRowSets> pool_;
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

void bugs_are_found() {
  expect_each_bug_found([](Bug bug, unsigned seed) { return run(4, 30, bug, seed); });
}

void calls_in_turn_alternate_between_sets() {
  BufferSetPool<kRowSets> pool;
  for (int call = 0; call < 10; ++call) {
    const int set = pool.set_for(SendPolicy::kEarly, {});
    EXPECT(set == 1 + call % 2 && pool.set_for(SendPolicy::kEitherWay, pool.take(set)) == set);
    pool.give_back(set);
  }
}

}  // namespace
}  // namespace jax_ep::model

int main() {
  using namespace jax_ep::model;
  RUN(every_schedule_is_exact(1, 30, 20));
  RUN(every_schedule_is_exact(3, 30, 500));
  RUN(every_schedule_is_exact(16, 20, 20));
  RUN(every_schedule_is_exact(256, 7, 2));
  RUN(bugs_are_found());
  RUN(calls_in_turn_alternate_between_sets());
}

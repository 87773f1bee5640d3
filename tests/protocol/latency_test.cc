// The halves of latency calls in any order that XLA may choose, as in csrc/transfers/latency.
#include <numeric>

#include "csrc/protocol/exchange.h"
#include "tests/expect.h"
#include "tests/protocol/model.h"

namespace jax_ep::model {
namespace {

struct Launch {
  int call;
  Phase phase;
};

// Sends run ahead of receives by any distance, and a receive is sometimes repeated or has no send.
std::vector<Launch> draw_program(int calls, std::minstd_rand random) {
  std::vector<Launch> program;
  std::vector<int> open;
  const unsigned eagerness = 1 + random() % 4;
  for (int next = 0; next < calls || !open.empty();) {
    if (next < calls && random() % 6 == 0) {
      program.push_back({next++, random() % 2 ? Phase::kReceive : Phase::kBoth});
      continue;
    }
    if (next < calls && (open.empty() || random() % 5 < eagerness)) {
      program.push_back({open.emplace_back(next++), Phase::kSend});
      continue;
    }
    std::swap(open[random() % open.size()], open.back());
    program.push_back({open.back(), Phase::kReceive});
    if (random() % 8 != 0) open.pop_back();
  }
  return program;
}

// How a GPU runs a launch's blocks.
struct Grid {
  static constexpr int kBlocks = 2;

  bool has_halves;
  bool in_turn;       // A block starts only when the one before it has ended.
  bool draws = true;  // Otherwise each block keeps to the work items of its own index.
};

class Rank {
 public:
  static size_t window_bytes(int ranks) {
    return kRowSets * ranks * (sizeof(Flags) + 2 * sizeof(uint64_t));
  }

  Rank(Machine& machine, int ranks, int rank, Grid grid)
      : machine_(machine), ranks_(ranks), rank_(rank), grid_(grid) {}

  void run(const std::vector<Launch>& program) {
    std::vector<Receipt> receipts(program.size(), kNothingSent);
    for (const Launch& launch : program) {
      const Lease lease = grid_.has_halves ? pool_.lease(launch.phase, receipts[launch.call])
                                           : lease_in_turn(launch.call);
      if (launch.phase == Phase::kSend) receipts[launch.call] = lease.receipt;
      Warps blocks;
      for (int index = 0; index < Grid::kBlocks; ++index)
        blocks.push_back([&, index] { Block{*this, launch, lease, index}.run(); });
      if (!grid_.in_turn) machine_.kernel(rank_, blocks);
      if (grid_.in_turn) std::ranges::for_each(blocks, [](const auto& block) { block(); });
    }
  }

 private:
  // As run_exchange() needs it. The model has no faults, so it is always ok.
  struct Block {
    Rank& rank;
    const Launch& launch;
    const Lease& leased;
    const int own;
    const Transport transport{rank.machine_, rank.rank_,
                              sign(Operation::kDispatch, 1, {launch.call})};

    void run() const {
      const auto send = [&](int work_item) {
        rank.post(launch.call, transport, leased, work_item);
      };
      const auto receive = [&](int work_item) {
        EXPECT(0 <= work_item && work_item < count());
        rank.read(launch.call, transport, leased);
      };
      rank.grid_.has_halves ? latency::run_exchange<true>(*this, launch.phase, send, receive)
                            : latency::run_exchange<false>(*this, launch.phase, send, receive);
    }

    int index() const { return own; }
    static int count() { return Grid::kBlocks; }
    static bool all_ok() { return true; }
    static bool finish() { return true; }
    const Lease& lease() const { return leased; }
    const Block& buffers() const { return *this; }

    int first_draw() const { return draw(0); }
    int draw(int turn) const {
      if (!rank.grid_.draws) return turn * count() + own;
      return rank.count_up(rank.drawn_, latency::last_draw(count()));
    }
    bool is_last() const { return rank.count_up(rank.done_, count() - 1) == count() - 1; }

    bool await_room() const {
      for (const int peer : rank.shuffled_peers()) {
        if (const auto box = rank.mailbox(transport, leased, peer); !box.has_room())
          box.await_room();
      }
      return true;
    }
    void release() const {
      for (const int peer : rank.shuffled_peers()) rank.mailbox(transport, leased, peer).release();
    }
  };

  // As CUDA's atomicInc().
  int count_up(int& counter, int last) {
    machine_.yield();
    return std::exchange(counter, counter == last ? 0 : counter + 1);
  }

  // Messages are posted as they are finished, and read as they come: in no fixed order.
  void post(int call, const Transport& transport, const Lease& lease, int work_item) {
    const int set = lease.receipt.set;
    for (const int peer : shuffled_peers()) {
      if (peer % Grid::kBlocks != work_item) continue;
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
  const Grid grid_;
  BufferSetPool<kRowSets> pool_{};
  int drawn_ = 0;
  int done_ = 0;
  std::minstd_rand random_{unsigned(rank_ + 1)};
};

Outcome run(int ranks, int calls, Grid grid, Bug bug, unsigned seed) {
  Machine machine(ranks, Rank::window_bytes(ranks), bug, seed);
  std::vector<Launch> program;
  if (grid.has_halves) program = draw_program(calls, std::minstd_rand(seed));
  for (int call = 0; call < calls && !grid.has_halves; ++call)
    program.push_back({call, Phase::kBoth});
  for (int rank = 0; rank < ranks; ++rank) {
    machine.spawn(rank, [&, rank] { Rank(machine, ranks, rank, grid).run(program); });
  }
  return machine.run();
}

void every_schedule_is_exact(int ranks, int calls, int seeds, bool has_halves = true) {
  for (int seed = 1; seed <= seeds; ++seed)
    EXPECT(run(ranks, calls, {has_halves, seed % 2 == 0}, Bug::kNone, seed) == Outcome::kExact);
}

void calls_without_halves_need_no_release(int ranks, int calls, int seeds) {
  every_schedule_is_exact(ranks, calls, seeds, false);
}

void blocks_that_run_in_turn_must_draw_their_work() {
  const auto outcome = [](bool in_turn) {
    return run(3, 5, {.has_halves = false, .in_turn = in_turn, .draws = false}, Bug::kNone, 1);
  };
  EXPECT(outcome(false) == Outcome::kExact && outcome(true) == Outcome::kDeadlock);
}

void bugs_are_found() {
  expect_each_bug_found(
      [](Bug bug, unsigned seed) { return run(4, 30, {true, false}, bug, seed); });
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
  RUN(blocks_that_run_in_turn_must_draw_their_work());
  RUN(bugs_are_found());
  RUN(calls_in_turn_go_round_the_sets());
  RUN(sends_leave_one_set_free());
}

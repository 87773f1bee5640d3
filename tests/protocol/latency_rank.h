// One rank's latency kernels, as in csrc/transfers/latency.
#pragma once

#include <numeric>

#include "csrc/protocol/exchange.h"
#include "csrc/protocol/roll_call.h"
#include "tests/expect.h"
#include "tests/protocol/model.h"

namespace jax_ep::model {

struct Launch {
  int call;
  Phase phase;
};

// Sends run ahead of receives by any distance, and a receive is sometimes repeated or has no send.
inline std::vector<Launch> draw_program(int calls, bool has_halves, std::minstd_rand random) {
  std::vector<Launch> program;
  std::vector<int> open;
  const unsigned eagerness = 1 + random() % 4;
  for (int next = 0; next < calls || !open.empty();) {
    if (!has_halves) {
      program.push_back({next++, Phase::kBoth});
      continue;
    }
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
  bool can_lose_ranks = false;
};

enum class Step { kLaunch, kCount, kMessage, kRollCall, kRead, kRelease };

class Rank {
 public:
  static size_t window_bytes(int ranks) {
    return kRowSets * ranks * (sizeof(Flags) + 2 * sizeof(uint64_t));
  }

  Rank(Machine& machine, int ranks, int rank, Grid grid)
      : notices(ranks), machine_(machine), ranks_(ranks), rank_(rank), grid_(grid) {
    Atomics::machine = &machine;
  }

  std::function<void(Step)> before_step = [](Step) {};
  std::vector<Notice> notices;
  uint64_t patience = 0;
  bool may_misread = false;  // Only once the hosts have found this rank to be lost.

  bool has_failed() const { return has_failed_; }
  bool has_left_out(int peer) const { return avoided_from_[peer] != 0; }

  void run(const std::vector<Launch>& program) {
    std::vector<Receipt> receipts(program.size(), kNothingSent);
    for (const Launch& launch : program) {
      before_step(Step::kLaunch);
      const Lease lease = grid_.has_halves ? pool_.lease(launch.phase, receipts[launch.call])
                                           : lease_in_turn(launch.call);
      if (launch.phase == Phase::kSend) receipts[launch.call] = lease.receipt;
      ++launches_;
      counted_.clear();
      Warps blocks;
      for (int index = 0; index < Grid::kBlocks; ++index)
        blocks.push_back([&, index] { Block{*this, launch, lease, index}.run(); });
      if (!grid_.in_turn) machine_.kernel(rank_, blocks);
      if (grid_.in_turn) std::ranges::for_each(blocks, [](const auto& block) { block(); });
    }
  }

 private:
  // Other blocks and ranks may run before each write.
  struct Atomics {
    static uint64_t load(uint64_t& word) { return word; }
    static void store(uint64_t& word, uint64_t value) { machine->yield(), word = value; }
    static void fetch_add(uint64_t& word, uint64_t value) { machine->yield(), word += value; }
    static void fetch_or(uint64_t& word, uint64_t bits) { machine->yield(), word |= bits; }
    static uint64_t fetch_max(uint64_t& word, uint64_t value) {
      machine->yield();
      return std::exchange(word, std::max(word, value));
    }

    static inline Machine* machine;
  };

  // As run_exchange() and call_roll() need it.
  struct Block {
    using Atomics = Rank::Atomics;

    Rank& gpu;
    const Launch& launch;
    const Lease& leased;
    const int own;
    const Transport transport{gpu.machine_, gpu.rank_,
                              sign(Operation::kDispatch, 1, {launch.call})};
    mutable bool ok = !gpu.has_failed_;
    mutable bool knows_of_loss = gpu.losses_ != 0;
    mutable std::vector<int> missing = {};

    void run() const {
      const auto send = [&](int work_item) { gpu.post(*this, work_item); };
      const auto receive = [&](int work_item) {
        EXPECT(0 <= work_item && work_item < count());
        gpu.step(Step::kRollCall);
        if (await_senders()) gpu.step(Step::kRead), gpu.read(*this);
      };
      gpu.grid_.has_halves ? latency::run_exchange<true>(*this, launch.phase, send, receive)
                           : latency::run_exchange<false>(*this, launch.phase, send, receive);
    }

    int index() const { return own; }
    static int count() { return Grid::kBlocks; }
    bool all_ok() const { return ok; }
    bool finish() const { return ok; }
    const Lease& lease() const { return leased; }
    const Block& buffers() const { return *this; }

    int first_draw() const { return draw(0); }
    int draw(int turn) const {
      if (!gpu.grid_.draws) return turn * count() + own;
      return gpu.count_up(gpu.drawn_, latency::last_draw(count()));
    }
    bool is_last() const { return ok && gpu.count_up(gpu.done_, count() - 1) == count() - 1; }

    bool await_room() const {
      if (gpu.grid_.can_lose_ranks)
        return roll([&](int peer) { return finds_left_out(peer) || mailbox(peer).has_room(); });
      for (const int peer : gpu.shuffled_peers()) {
        if (const auto box = mailbox(peer); !box.has_room()) box.await_room();
      }
      return true;
    }
    bool await_senders() const {
      return !gpu.grid_.can_lose_ranks || roll([&](int peer) {
        return intake(peer).settle(finds_left_out(peer), mailbox(peer));
      });
    }
    void release() const {
      for (const int peer : gpu.shuffled_peers()) {
        if (is_left_out(peer)) continue;
        gpu.step(Step::kRelease);
        mailbox(peer).release();
      }
    }

    Mailbox<Transport> mailbox(int peer) const {
      Flags* all = gpu.flags(leased.receipt.set);
      return {transport, peer, all[peer], all[gpu.rank_], leased.use};
    }
    Intake<Atomics> intake(int peer) const {
      const int copy = gpu.machine_.bug() == Bug::kOwnIntake ? own : 0;
      return {gpu.taken_[(copy * kRowSets + leased.receipt.set) * gpu.ranks_ + peer], leased.use};
    }
    bool is_left_out(int peer) const { return roster().is_left_out(peer); }
    bool finds_left_out(int peer) const { return is_left_out(peer) && (knows_of_loss = true); }

    template <typename IsSettled>
    bool roll(IsSettled is_settled) const {
      missing = gpu.shuffled_peers();
      return call_roll(*this, is_settled);
    }

    Roster<Atomics> roster() const {
      return {gpu.avoided_from_.data(), gpu.losses_, gpu.launches_};
    }
    Notice* notices() const { return gpu.notices.data(); }
    int rank() const { return gpu.rank_; }
    uint64_t now() const { return gpu.machine_.now() * kTickNs; }
    uint64_t patience() const { return gpu.patience; }
    void withdraw() const { ok = false, gpu.has_failed_ = true; }
    void check(bool is_overdue, int) const {
      if (is_overdue || gpu.has_failed_) withdraw();
    }

    // A real block would spin. This one sleeps until its next pass could differ.
    template <typename IsMissing>
    bool lacks_any(IsMissing is_missing) const {
      const auto news = [this] {
        return gpu.machine_.now() + gpu.losses_ + gpu.machine_.signals(gpu.rank_);
      };
      const uint64_t before = news();
      std::erase_if(missing, [&](int peer) { return !is_missing(peer); });
      if (missing.empty() || !ok) return false;
      gpu.machine_.await([&] { return news() != before; });
      return true;
    }
  };

  void step(Step kind) {
    if (grid_.can_lose_ranks) before_step(kind), machine_.yield();
  }

  // As CUDA's atomicInc().
  int count_up(int& counter, int last) {
    before_step(Step::kCount), machine_.yield();
    return std::exchange(counter, counter == last ? 0 : counter + 1);
  }

  // As in a dispatch, the peers of every other call read one copy. A rank that is left out no
  // longer holds it back, so may read a later call's. Whatever it sends that peer then is wrong.
  bool shares_copy(const Block& block) const {
    return grid_.can_lose_ranks && block.launch.call % 2 == 0;
  }

  // Messages are posted as they are finished, and read as they come: in no fixed order.
  void post(const Block& block, int work_item) {
    const int set = block.leased.receipt.set, call = block.launch.call;
    for (const int peer : shuffled_peers()) {
      if (peer % Grid::kBlocks != work_item) continue;
      const bool heeds = machine_.bug() != Bug::kPostToLostRank;
      if (heeds && block.knows_of_loss && block.is_left_out(peer)) continue;
      const bool signals = !(heeds && block.is_left_out(peer));
      step(Step::kMessage);
      const int place = shares_copy(block) ? rank_ : peer;
      const bool is_wrong = misread_in_[peer] < launches_ && !shares_copy(block);
      *rows_at(staging(set, place)) = is_wrong ? 0 : tag(call, rank_, place);
      if (!signals) continue;
      block.mailbox(peer).post({receive_buffer(set, rank_), staging(set, place), sizeof(uint64_t)});
    }
  }

  void read(const Block& block) {
    std::vector<bool> counts(ranks_);
    for (const int peer : shuffled_peers()) {
      counts[peer] = !block.knows_of_loss || block.intake(peer).counts();
      machine_.expect_data(counts[peer] || block.is_left_out(peer));
      if (!counts[peer]) continue;
      if (const auto box = block.mailbox(peer); !box.has_message()) box.await_message();
      const uint64_t row = *rows_at(receive_buffer(block.leased.receipt.set, peer));
      if (row == tag(block.launch.call, peer, shares_copy(block) ? peer : rank_)) continue;
      machine_.expect_data(shares_copy(block) && may_misread);
      misread_in_[peer] = std::min(misread_in_[peer], launches_);
    }
    machine_.expect_data(counted_.empty() || counted_ == counts);
    counted_ = counts;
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

  Machine& machine_;
  const int ranks_;
  const int rank_;
  const Grid grid_;
  BufferSetPool<kRowSets> pool_{};
  int drawn_ = 0;
  int done_ = 0;
  std::minstd_rand random_{unsigned(rank_ + 1)};

  uint64_t launches_ = 0;
  uint64_t losses_ = 0;
  bool has_failed_ = false;
  std::vector<uint64_t> avoided_from_ = std::vector<uint64_t>(ranks_);
  std::vector<uint64_t> taken_ = std::vector<uint64_t>(Grid::kBlocks * kRowSets * ranks_);
  std::vector<uint64_t> misread_in_ = std::vector<uint64_t>(ranks_, UINT64_MAX);
  std::vector<bool> counted_;  // The messages that counted for this launch's first block to read.
};

}  // namespace jax_ep::model

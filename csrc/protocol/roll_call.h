// How a latency kernel waits in a group that can lose ranks. The host model in tests/protocol runs
// it too, and docs/lost-ranks.md has the argument.
//
// No kernel decides who is lost. It tells its host whom it misses, the hosts agree among themselves
// (lookout.h), and the kernel reads their verdict. Once it has left a peer out, this rank neither
// writes to that peer nor takes a new message from it.
#pragma once

#include "csrc/protocol/stamps.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

// A waiting kernel talks to its host this often.
inline constexpr uint64_t kTickNs = 1'000'000;

// How long a kernel waits with no verdict. The peer may be late, then wait for a rank that is lost,
// and then be late again.
constexpr double verdict_timeout(double seconds) { return 4 * seconds + 2; }

// What a rank's kernels and its host tell each other about one rank, in host memory.
struct Notice {
  uint64_t missed;   // A stamp of the last launch that waited long for it, and of that wait's tick.
  uint64_t is_lost;  // The verdict.
};

// The ranks that this rank's kernels have left out. `Atomics` has load(), store(), fetch_add(),
// fetch_or() and fetch_max(), all relaxed.
template <typename Atomics>
struct Roster {
  uint64_t* avoided_from;  // [rank]: 0, or the launch after the one that left the rank out.
  uint64_t& losses;        // It rises with each loss. A launch that finds 0 trusts every rank.
  uint64_t launch;

  JAX_EP_DEVICE bool is_left_out(int peer) const { return Atomics::load(avoided_from[peer]) != 0; }

  // Unlike the above, this has one answer throughout a launch.
  JAX_EP_DEVICE bool was_left_out_earlier(int peer) const {
    return Atomics::load(avoided_from[peer]) - 1 < launch;
  }

  JAX_EP_DEVICE void leave_out(int peer) const {
    Atomics::store(avoided_from[peer], launch + 1);
    Atomics::fetch_add(losses, 1);
  }
};

// Whether the message in a mailbox counts. A message may come just as its sender is left out, and
// all blocks must treat it alike. So the first to take it, or to close the mailbox, decides.
template <typename Atomics>
class Intake {
 public:
  // `taken` is the mailbox's own word, and `use` is as in `Mailbox`.
  JAX_EP_DEVICE Intake(uint64_t& taken, uint64_t use) : taken_(taken), message_(use + 1) {}

  JAX_EP_DEVICE bool counts() const { return (Atomics::load(taken_) & ~kClosed) == message_; }

  // Returns whether the block can go on, with the message or without its sender.
  template <typename Mailbox>
  JAX_EP_DEVICE bool settle(bool is_left_out, const Mailbox& mailbox) const {
    const uint64_t seen = Atomics::load(taken_);
    const bool has_come = mailbox.has_any_message();  // Last, since later loads wait for it.
    if (is_left_out && !(seen & kClosed)) Atomics::fetch_or(taken_, kClosed);
    if (is_left_out || seen == message_) return true;
    // If the mailbox is closed, the word keeps its value, and the block will soon see why.
    return has_come && !(Atomics::fetch_max(taken_, message_) & kClosed);
  }

 private:
  static constexpr uint64_t kClosed = uint64_t{1} << 63;

  uint64_t& taken_;
  const uint64_t message_;
};

// Waits until `is_settled(peer)` holds for every rank, which it must once that rank is left out.
// Returns false if the call has failed. The whole block takes part. A `Block` provides:
//
//   Atomics, roster(), notices(), rank(), now()
//   lacks_any(is_missing)   has a thread ask it of each rank; false if none is, or after a fault
//   withdraw()              fails this call and all later ones, and records no fault
//   check(is_overdue, peer) fails the call if it is overdue, or if another block has failed
//   patience()              the ticks after which a wait with no verdict is overdue
//   all_ok()                as in transport/call.cuh
template <typename Block, typename IsSettled>
JAX_EP_DEVICE bool call_roll(const Block& block, IsSettled is_settled) {
  using Atomics = typename Block::Atomics;
  // Ticks are counted, and not read off the clock, so a GPU that was paused does not give up at
  // once.
  uint64_t next_tick = 0, ticks = 0, losses = 0;
  bool reports = false;

  const auto report = [&](int peer) {
    Notice* notices = block.notices();
    if (Atomics::load(notices[block.rank()].is_lost)) return block.withdraw();
    if (Atomics::load(notices[peer].is_lost)) return block.roster().leave_out(peer);
    if (peer != block.rank())
      Atomics::store(notices[peer].missed, stamp(block.roster().launch, count_of(ticks)));
    block.check(ticks > block.patience(), peer);
  };
  const auto is_missing = [&](int peer) {
    if (is_settled(peer)) return false;
    if (reports) report(peer);
    return true;
  };

  while (block.lacks_any(is_missing)) {
    const uint64_t now = block.now();
    reports = next_tick != 0 && now >= next_tick;
    if (next_tick == 0 || reports) next_tick = now + kTickNs;
    if (!reports) continue;
    const uint64_t latest = Atomics::load(block.roster().losses);
    ticks = latest == losses ? ticks + 1 : 0;
    losses = latest;
  }
  return block.all_ok();
}

}  // namespace jax_ep

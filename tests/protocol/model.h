// Runs the kernels' sequencing code on the host. A seeded scheduler interleaves fibers, which stand
// for warps, with the steps of a network that reorders all it may.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "csrc/protocol/mailbox.h"
#include "tests/expect.h"

namespace jax_ep::model {

enum class Outcome { kExact, kWrongData, kDeadlock, kLivingRankLost };

// Planted faults, which the tests must find.
enum class Bug {
  kNone,
  kSignalFirst,     // The network delivers a signal before its data.
  kSkipCredit,      // A writer does not wait for a free slot or mailbox.
  kLoseCredit,      // A reader's credit never arrives.
  kUnawaitedStore,  // A warp signals a slot before its copy has landed.
  kNoBeats,         // A rank that waits for a lost one does not say so.
  kOwnIntake,       // Each block decides alone whether a message counts.
  kPostToLostRank,  // Messages still go to a rank that is left out.
};

using Warps = std::vector<std::function<void()>>;

class Machine {
 public:
  static constexpr int kNever = 1 << 30;

  Machine(int ranks, size_t window_bytes, Bug bug, unsigned seed)
      : bug_(bug),
        random_(seed),
        window_lines_(window_bytes / sizeof(Flag) + 1),
        memory_(ranks * window_lines_),
        paused_until_(ranks),
        signals_(ranks) {
    // A few ranks are slow, and in some runs so is the network.
    for (int rank = 0; rank < ranks; ++rank) slowness_.push_back(random_() % 4 == 0 ? 8 : 1);
    network_slowness_ = 1 + random_() % 6;
  }

  Bug bug() const { return bug_; }
  std::byte* window(int rank) {
    return reinterpret_cast<std::byte*>(&memory_[rank * window_lines_]);
  }
  int signals(int rank) const { return signals_[rank]; }  // Those that it has received.
  void expect_data(bool right) { wrong_ |= !right; }

  void spawn(int rank, std::function<void()> body) {
    Fiber& fiber = *fibers_.emplace_back(new Fiber{rank, std::move(body)});
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    fiber.context.uc_link = &scheduler_;
    makecontext(&fiber.context, run_current, 0);
  }

  // Runs the bodies side by side, as the warps of one kernel, and waits for them.
  void kernel(int rank, Warps warps) {
    int running = warps.size();
    for (auto& warp : warps) spawn(rank, [&] { warp(), --running; });
    await([&] { return running == 0; });
  }

  // Blocks the current fiber until it is `ready`. Other fibers may run even if it already is.
  void await(std::function<bool()> ready) {
    if (!is_paused(*current_) && ready() && random_() % 4 != 0) return;
    current_->ready = std::move(ready);
    swapcontext(&current_->context, &scheduler_);
  }

  void yield() {
    await([] { return true; });
  }

  // Time passes only while nothing else can happen.
  int now() const { return now_; }

  void sleep(int ticks) {
    await([this, until = now_ + ticks] { return now_ >= until; });
  }

  // Stops all fibers of a rank, each at its next wait. With `kNever` they end there.
  void pause(int rank, int ticks) { paused_until_[rank] = now_ + ticks; }

  void put(std::byte* to, const std::byte* from, size_t bytes, uint64_t* signal, uint64_t add) {
    messages_.push_back({to, from, bytes, signal, add});
  }

  Outcome run(int most_ticks = 0) {
    while (!fibers_.empty() && !wrong_) {
      bool alive = !messages_.empty();
      std::erase_if(messages_, [&](Message& each) {
        return random_() % network_slowness_ == 0 && advance(each);
      });
      std::shuffle(fibers_.begin(), fibers_.end(), random_);
      for (size_t i = 0; i < fibers_.size(); ++i) {
        current_ = fibers_[i].get();
        current_->done = paused_until_[current_->rank] >= kNever;
        if (is_paused(*current_) || !current_->ready()) continue;
        alive = true;
        if (random_() % slowness_[current_->rank] == 0)
          swapcontext(&scheduler_, &current_->context);
      }
      std::erase_if(fibers_, [](const auto& fiber) { return fiber->done; });
      if (!alive && !fibers_.empty() && ++now_ > most_ticks) return Outcome::kDeadlock;
    }
    return wrong_ ? Outcome::kWrongData : Outcome::kExact;
  }

 private:
  static constexpr size_t kStackBytes = 32 * 1024;

  struct Fiber {
    int rank;
    std::function<void()> body;
    std::function<bool()> ready = [] { return true; };
    bool done = false;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
    ucontext_t context;
  };

  struct Message {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
    uint64_t* signal;
    uint64_t add;
    int steps_done = 0;
  };

  bool is_paused(const Fiber& fiber) const { return now_ < paused_until_[fiber.rank]; }

  static void run_current() {
    Fiber* fiber = current_;
    fiber->body();
    fiber->done = true;
  }

  // Takes the next of a message's two steps, and says whether that was its last.
  bool advance(Message& message) {
    if (message.steps_done == (bug_ == Bug::kSignalFirst ? 0 : 1)) {
      *message.signal += message.add;
      ++signals_[(reinterpret_cast<std::byte*>(message.signal) - window(0)) / sizeof(Flag) /
                 window_lines_];
    } else if (message.bytes > 0) {
      std::memcpy(message.to, message.from, message.bytes);
    }
    return ++message.steps_done == 2;
  }

  static inline Fiber* current_;

  const Bug bug_;
  std::minstd_rand random_;
  const size_t window_lines_;
  std::vector<Flag> memory_;
  std::vector<int> paused_until_;
  std::vector<int> signals_;
  int now_ = 0;
  std::vector<int> slowness_;
  int network_slowness_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Message> messages_;
  ucontext_t scheduler_;
  bool wrong_ = false;
};

// As transport/transport.cuh, for one rank in one call.
struct Transport {
  static std::byte* send_buffer(int, const Put& request) { return request.from; }
  static uint64_t look(Flag& flag) { return flag.seen; }

  Machine& machine;
  int rank;
  Signature own;

  bool ok() const { return true; }
  Signature signature() const { return own; }

  bool expect(Signature theirs, int) const {
    machine.expect_data(theirs.bits == own.bits);
    return true;
  }

  uint64_t wait(Flag& flag, uint64_t wanted, int, WaitKind kind) const {
    if (kind != WaitKind::kCredit || machine.bug() != Bug::kSkipCredit) {
      machine.await([&flag, wanted] { return reached(flag.seen, wanted); });
    }
    return flag.seen;
  }

  void put(int peer, const Put& request, Flag& theirs, Flag& ours, uint64_t stamp) const {
    if (request.to == nullptr && machine.bug() == Bug::kLoseCredit) return;
    const ptrdiff_t there = machine.window(peer) - machine.window(rank);
    machine.put(request.to ? request.to + there : nullptr, request.from, request.bytes,
                reinterpret_cast<uint64_t*>(reinterpret_cast<std::byte*>(&theirs.seen) + there),
                stamp - std::exchange(ours.raised, stamp));
  }
};

// Each planted bug must show within twenty schedules of `run(bug, seed)`. The `early_signal` is
// the one that suits the links under test.
inline void expect_each_bug_found(const std::function<Outcome(Bug, unsigned)>& run,
                                  Bug early_signal = Bug::kSignalFirst) {
  const auto is_found = [&](Bug bug, Outcome outcome) {
    for (unsigned seed = 1; seed <= 20; ++seed) {
      if (run(bug, seed) == outcome) return true;
    }
    return false;
  };
  EXPECT(is_found(early_signal, Outcome::kWrongData));
  EXPECT(is_found(Bug::kSkipCredit, Outcome::kWrongData));
  EXPECT(is_found(Bug::kLoseCredit, Outcome::kDeadlock));
}

// What a model row holds: who sent it, in which call, and which one it is.
inline uint64_t tag(int call, int rank, int index) {
  return uint64_t(call + 1) << 48 | uint64_t(rank) << 24 | index;
}

inline uint64_t* rows_at(std::byte* message) { return reinterpret_cast<uint64_t*>(message); }

}  // namespace jax_ep::model

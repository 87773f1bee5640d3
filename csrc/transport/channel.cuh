// A block's connection to the blocks of the same index on its peers, through peer memory.
// It holds the one way to publish and the one way to wait.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "csrc/protocol/stamps.h"
#include "csrc/transport/link.h"

namespace jax_ep {

template <typename T>
using SystemAtomic = cuda::atomic_ref<T, cuda::thread_scope_system>;
template <typename T>
using DeviceAtomic = cuda::atomic_ref<T, cuda::thread_scope_device>;
template <typename T>
using BlockAtomic = cuda::atomic_ref<T, cuda::thread_scope_block>;

// After a fault, waits return false at once and signals are withheld. So a kernel runs on to its
// end without early exits, and no peer takes its later data for good.
class Channel {
 public:
  struct State {
    uint64_t call;
    int failed;
    bool entered;
  };

  // kResume goes on with the call that the previous kernel began and did not finish.
  enum Start { kBegin, kResume };

  // The whole block takes part. Unless ok(), the windows must not be touched.
  __device__ Channel(const Link& link, Signature signature, State& state, Start start = kBegin)
      : link_(link), signature_(signature), state_(state) {
    if (threadIdx.x == 0) enter(start);
    __syncthreads();
  }

  // Ends the call, and says whether it succeeded. The whole block takes part.
  __device__ bool finish() const {
    __syncthreads();
    if (threadIdx.x == 0 && state_.entered) turn().fetch_add(1, cuda::memory_order_relaxed);
    return ok();
  }

  __device__ bool ok() const { return !BlockAtomic<int>(state_.failed).load(kRelaxed); }
  __device__ int index() const { return blockIdx.x; }
  __device__ int rank() const { return link_.rank; }
  __device__ const Shape& shape() const { return link_.shape; }

  __device__ Signals& to(int peer) const { return signals(peer, index())[rank()]; }
  __device__ Signals& from(int peer) const { return signals(rank(), index())[peer]; }
  __device__ std::byte* ring(int owner) const { return at(layout().rings, owner, index()); }
  __device__ Quota* quotas(int owner) const { return at(layout().quotas, owner, index()); }
  __device__ int32_t* counts(int owner) const { return at(layout().counts, owner, parity()); }
  __device__ Choice* choices(int owner) const { return at(layout().choices, owner, parity()); }
  __device__ float* weights(int owner) const { return at(layout().weights, owner, parity()); }

  // Publishes all that this thread has written, or has seen written, to whoever waits on `word`.
  __device__ void signal(uint64_t& word, uint32_t count) const {
    // Pairs with the acquire in poll(). System scope: the reader is another GPU.
    if (ok()) SystemAtomic<uint64_t>(word).store(stamp(call(), count), cuda::memory_order_release);
  }

  // Waits until `peer` has signalled `count` or more on `word`. False after a fault.
  __device__ bool wait(uint64_t& word, uint32_t count, int peer, Phase phase) const {
    poll(word, stamp(call(), count), peer, phase);
    return ok();
  }

  // Meets this channel on every rank, and checks that they are in the same call. Afterwards their
  // earlier calls are over, and what their blocks wrote before greeting is visible to this one.
  __device__ bool greet() const {
    say_hello();
    return await_hellos({index(), index() + 1});
  }

  __device__ void say_hello() const {
    __syncthreads();
    for (int peer = threadIdx.x; peer < shape().num_ranks; peer += blockDim.x) {
      signal(to(peer).hello[parity()], signature_.bits);
    }
  }

  __device__ bool await_hellos(Range channels) const {
    const int ranks = shape().num_ranks;
    for (int i = threadIdx.x; i < ranks * channels.size() && ok(); i += blockDim.x) {
      const int peer = i % ranks;
      uint64_t& hello = signals(rank(), channels.begin + i / ranks)[peer].hello[parity()];
      const Signature theirs{count_of(poll(hello, stamp(call(), 0), peer, Phase::kGreeting))};
      if (ok() && theirs.bits != signature_.bits) {
        fail(Cause::kMismatch, peer, Phase::kGreeting, theirs.operation());
      }
    }
    // One verdict for the block: a thread that reads ok() later could see a newer fault.
    return __syncthreads_and(ok());
  }

 private:
  static constexpr auto kRelaxed = cuda::memory_order_relaxed;
  static constexpr int kPollsPerClockRead = 64;

  __device__ const WindowLayout& layout() const { return link_.layout; }
  __device__ uint64_t call() const { return state_.call; }
  __device__ int parity() const { return call() & 1; }
  __device__ DeviceAtomic<uint64_t> status() const { return DeviceAtomic<uint64_t>(*link_.status); }

  template <typename Element>
  __device__ Element* at(const Region<Element>& region, int owner, int index) const {
    return region.in(link_.windows[owner], index);
  }
  __device__ Signals* signals(int owner, int channel) const {
    return at(layout().signals, owner, channel);
  }
  __device__ DeviceAtomic<uint64_t> turn() const {
    return DeviceAtomic<uint64_t>(at(layout().turns, rank(), 0)[index()]);
  }

  __device__ void enter(Start start) const {
    state_ = {};
    // If the group failed earlier, that fault is on record already and this one is not added.
    if (status().load(kRelaxed) != link_.group) return fail(Cause::kClosed);
    const uint64_t turns = turn().fetch_add(start == kBegin, kRelaxed);
    state_.entered = true;
    state_.call = turns / 2 + 1;
    if (turns % 2 != (start == kResume)) fail(Cause::kOverlap);
  }

  __device__ uint64_t poll(uint64_t& word, uint64_t wanted, int peer, Phase phase) const {
    uint64_t deadline = 0;
    for (unsigned polls = 1;; ++polls) {
      // Pairs with the release in signal(). System scope: the writer is another GPU.
      const uint64_t seen = SystemAtomic<uint64_t>(word).load(cuda::memory_order_acquire);
      if (reached(seen, wanted) || !ok()) return seen;
      if (polls % kPollsPerClockRead != 0) continue;
      const uint64_t now = cuda::ptx::get_sreg_globaltimer();
      if (deadline == 0) deadline = now + link_.timeout_ns;
      // A changed status means that another block has given up, and has recorded why.
      if (now > deadline || status().load(kRelaxed) != link_.group) {
        fail(Cause::kDeadline, peer, phase);
      }
    }
  }

  __device__ void fail(Cause cause, int peer = -1, Phase phase = {}, Operation theirs = {}) const {
    BlockAtomic<int>(state_.failed).store(1, kRelaxed);
    if (status().fetch_or(Link::kFailed, kRelaxed) & Link::kFailed) return;
    *link_.fault = {Cause::kNone, signature_.operation(), theirs, phase, rank(), peer, link_.group,
                    call(),       link_.timeout_ns};
    // Pairs with the acquire in runtime/status.cc. System scope: the reader is the host.
    SystemAtomic<Cause>(link_.fault->cause).store(cause, cuda::memory_order_release);
  }

  const Link& link_;
  const Signature signature_;
  State& state_;
};

}  // namespace jax_ep

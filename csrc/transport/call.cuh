// A block's part in one call: its number, its deadline and its faults.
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

inline constexpr auto kRelaxed = cuda::memory_order_relaxed;
inline constexpr unsigned kAllLanes = ~0u;

__device__ inline int this_lane() { return threadIdx.x % kWarpSize; }
__device__ inline uint64_t now_ns() { return cuda::ptx::get_sreg_globaltimer(); }

// The modes share no buffer, and count their calls apart.
enum class Mode { kThroughput, kLatency };

// After a fault, waits return at once and signals are withheld. So a kernel runs on to its end
// without early exits, and no peer takes its later data for good.
class Call {
 public:
  struct State {
    uint64_t number;
    int failed;
    bool entered;
  };

  // kResume goes on with the call that the previous kernel began and did not finish.
  enum Start { kBegin, kResume };

  // The whole block takes part. Unless ok(), the windows must not be touched.
  __device__ Call(const Link& link, Mode mode, Signature signature, State& state, Start start)
      : link_(link), mode_(mode), signature_(signature), state_(state) {
    if (threadIdx.x == 0) enter(start);
    __syncthreads();
  }

  // Ends the call, and says whether it succeeded. The whole block takes part.
  __device__ bool finish() const {
    __syncthreads();
    if (threadIdx.x == 0 && state_.entered) turn().fetch_add(1, kRelaxed);
    return ok();
  }

  __device__ bool ok() const { return !BlockAtomic<int>(state_.failed).load(kRelaxed); }

  // A barrier with one verdict for the block: a thread that reads ok() later may see a new fault.
  __device__ bool all_ok() const { return __syncthreads_and(ok()); }

  __device__ const Link& link() const { return link_; }
  __device__ const Shape& shape() const { return link_.shape; }
  __device__ uint64_t number() const { return state_.number; }
  __device__ Signature signature() const { return signature_; }

  // One thread's account of one wait.
  struct Patience {
    unsigned polls = 0;
    uint64_t deadline = 0;
  };

  // To be asked between polls. Every wait for a peer ends here, at the latest.
  __device__ bool may_wait(Patience& patience, int peer, Phase phase) const {
    constexpr int kPollsPerClockRead = 64;
    if (++patience.polls % kPollsPerClockRead == 0) {
      if (patience.deadline == 0) patience.deadline = now_ns() + link_.timeout_ns;
      // A changed status means that another block has given up, and has recorded why.
      if (now_ns() > patience.deadline || status().load(kRelaxed) != link_.group) {
        fail(Cause::kDeadline, peer, phase);
      }
    }
    return ok();
  }

  __device__ void expect(Signature theirs, int peer) const {
    if (ok() && theirs.bits != signature_.bits)
      fail(Cause::kMismatch, peer, {}, theirs.operation());
  }

  __device__ void fail(Cause cause, int peer = -1, Phase phase = {}, Operation theirs = {}) const {
    BlockAtomic<int>(state_.failed).store(1, kRelaxed);
    if (status().fetch_or(Link::kFailed, kRelaxed) & Link::kFailed) return;
    *link_.fault = {
        Cause::kNone, signature_.operation(), theirs, phase, link_.rank, peer, link_.group,
        number(),     link_.timeout_ns};
    // Pairs with the acquire in runtime/status.cc. System scope: the reader is the host.
    SystemAtomic<Cause>(link_.fault->cause).store(cause, cuda::memory_order_release);
  }

 private:
  __device__ DeviceAtomic<uint64_t> status() const { return DeviceAtomic<uint64_t>(*link_.status); }
  __device__ DeviceAtomic<uint64_t> turn() const {
    return DeviceAtomic<uint64_t>(link_.layout.turns.in(link_.window(), int(mode_))[blockIdx.x]);
  }

  __device__ void enter(Start start) const {
    state_ = {};
    // If the group failed earlier, that fault is on record already and this one is not added.
    if (status().load(kRelaxed) != link_.group) return fail(Cause::kClosed);
    const uint64_t turns = turn().fetch_add(start == kBegin, kRelaxed);
    state_.entered = true;
    state_.number = turns / 2 + 1;
    if (turns % 2 != (start == kResume)) fail(Cause::kOverlap);
  }

  const Link& link_;
  const Mode mode_;
  const Signature signature_;
  State& state_;
};

}  // namespace jax_ep

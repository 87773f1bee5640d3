// Throughput mode: a block's connection to the blocks of the same index in its node, through peer
// memory. Peers are named by their place in the node.
#pragma once

#include "csrc/transport/call.cuh"

namespace jax_ep {

class Channel : public Call {
 public:
  __device__ Channel(const Link& link, Signature signature, State& state, Start start = kBegin)
      : Call(link, Mode::kThroughput, signature, state, start) {}

  __device__ int index() const { return blockIdx.x; }
  __device__ int place() const { return link().place; }
  __device__ int peers() const { return shape().ranks_per_node; }

  __device__ Signals& to(int peer) const { return at(layout().signals, peer, index())[place()]; }
  __device__ Signals& from(int peer) const { return at(layout().signals, place(), index())[peer]; }
  __device__ std::byte* ring(int owner) const { return at(layout().rings, owner, index()); }
  __device__ Quota* quotas(int owner) const { return at(layout().quotas, owner, index()); }
  __device__ int32_t* counts(int owner) const { return at(layout().counts, owner, parity()); }
  __device__ Choice* own_choices() const { return at(layout().own_choices, place(), 0); }
  __device__ Choice* choices(int owner) const { return at(layout().choices, owner, parity()); }
  __device__ float* weights(int owner) const { return at(layout().weights, owner, parity()); }
  __device__ int32_t* directory(int owner) const {
    return at(layout().directory, owner, parity() * shape().num_channels + index());
  }

  // Publishes all that this thread has written, or has seen written, to whoever waits on `word`.
  __device__ void signal(uint64_t& word, uint32_t count) const {
    // Pairs with the acquire in poll(). System scope: the reader is another GPU.
    if (ok())
      SystemAtomic<uint64_t>(word).store(stamp(number(), count), cuda::memory_order_release);
  }

  // Waits until `peer` has signalled `count` or more on `word`, or until a fault.
  __device__ void wait(uint64_t& word, uint32_t count, int peer, Phase phase) const {
    poll(word, count, peer, phase);
  }

  // Meets this channel on the node's ranks, and checks that they are in the same call. Afterwards
  // their earlier calls are over, and what their blocks wrote before is visible to this one.
  __device__ bool greet() const {
    say_hello();
    return await_hellos({index(), index() + 1});
  }

  __device__ void say_hello() const {
    __syncthreads();
    for (int peer = threadIdx.x; peer < peers(); peer += blockDim.x) {
      signal(to(peer).hello[parity()], signature().bits);
    }
  }

  __device__ bool await_hellos(Range channels) const {
    for (int i = threadIdx.x; i < peers() * channels.size() && ok(); i += blockDim.x) {
      const int peer = i % peers();
      Signals& signals = at(layout().signals, place(), channels.begin + i / peers())[peer];
      const uint64_t hello = poll(signals.hello[parity()], 0, peer, Phase::kGreeting);
      expect(Signature{count_of(hello)}, link().first_of_node() + peer);
    }
    return all_ok();
  }

 private:
  __device__ const NodeLayout& layout() const { return link().layout.node; }
  __device__ int parity() const { return number() & 1; }

  template <typename Element>
  __device__ Element* at(const Region<Element>& region, int owner, int index) const {
    return region.in(link().windows[owner], index);
  }

  __device__ uint64_t poll(uint64_t& word, uint32_t count, int peer, Phase phase) const {
    const uint64_t wanted = stamp(number(), count);
    for (Patience patience;;) {
      // Pairs with the release in signal(). System scope: the writer is another GPU.
      const uint64_t seen = SystemAtomic<uint64_t>(word).load(cuda::memory_order_acquire);
      if (reached(seen, wanted) || !may_wait(patience, link().first_of_node() + peer, phase))
        return seen;
    }
  }
};

}  // namespace jax_ep

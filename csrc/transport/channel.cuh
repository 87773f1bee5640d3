// Throughput mode: a block's connection to the blocks of the same index in its node, through peer
// memory. Peers are named by their local rank.
#pragma once

#include "csrc/transport/call.cuh"

namespace jax_ep {

class Channel : public Call {
 public:
  // In shared memory. Registers would not hold the addresses that the stages use for every row.
  struct State : Call::State {
    Signals* from;
    size_t to;
    size_t ring;
    size_t weights;
    int handshake_done;
  };

  __device__ Channel(const DeviceHandle& handle, Signature signature, State& state)
      : Call(
            handle, Protocol::kThroughput, signature, state, [] {},
            [&] { find_offsets(handle, state); }),
        state_(state) {}

  __device__ int index() const { return blockIdx.x; }
  __device__ int local_rank() const { return handle().local_rank; }
  __device__ int peers() const { return shape().ranks_per_node; }

  __device__ Signals& to(int peer) const { return *at<Signals>(peer, state_.to); }
  __device__ Signals& from(int peer) const { return state_.from[peer]; }
  __device__ std::byte* ring(int owner) const { return at<std::byte>(owner, state_.ring); }
  __device__ Quota* quotas(int owner) const { return at(layout().quotas, owner, index()); }
  __device__ ExpertCount* counts(int owner) const {
    return at(layout().counts, owner, by_parity());
  }
  __device__ Choice* own_choices() const { return at(layout().own_choices, local_rank(), 0); }
  __device__ Choice* choices(int owner) const { return at(layout().choices, owner, parity()); }
  __device__ int8_t* local_ranks(int owner, int item) const {
    return at(layout().local_ranks, owner, parity()) + size_t(item) * round_up(shape().top_k, 8);
  }
  __device__ float* weights(int owner) const { return at<float>(owner, state_.weights); }
  __device__ int32_t* directory(int owner) const {
    return at(layout().directory, owner, by_parity());
  }

  // Publishes all that this thread has written, or has seen written, to whoever waits on `word`.
  __device__ void signal(uint64_t& word, uint32_t count) const {
    // Pairs with the acquire in poll(). System scope: the reader is another GPU.
    if (ok())
      SystemAtomic<uint64_t>(word).store(stamp(number(), count), cuda::memory_order_release);
  }

  // As signal(), but it publishes nothing, and so needs no fence. For loads that have completed.
  __device__ void credit(uint64_t& word, uint32_t count) const {
    if (ok()) SystemAtomic<uint64_t>(word).store(stamp(number(), count), kRelaxed);
  }

  // Waits until `peer` has signalled `count` or more on `word`, or until a fault.
  __device__ void wait(uint64_t& word, uint32_t count, int peer, WaitKind kind) const {
    poll(word, count, peer, kind);
  }

  // The whole warp calls this, and some lanes `take_part`. It waits only for the first of those,
  // and tells each whether its own count has come.
  __device__ bool wait_for_first(bool takes_part, uint64_t& word, int count, int peer,
                                 WaitKind kind) const {
    const int first = __ffs(__ballot_sync(kAllLanes, takes_part)) - 1;
    bool has_come = takes_part && count <= 0;
    const auto is_over = [&] {
      if (takes_part && !has_come) has_come = reached(acquire(word), stamp(number(), count));
      return has_come || this_lane() != first;
    };
    wait_until(
        is_over, [](bool flag) { return __all_sync(kAllLanes, flag); },
        handle().first_of_node() + __shfl_sync(kAllLanes, peer, first), kind);
    return has_come;
  }

  // Whether the block has written anything for its peers before a handshake.
  enum Writes { kNothing, kWrites };

  // Meets this channel on the node's ranks, and checks that they are in the same call. Afterwards
  // their earlier calls are over, and what their blocks offer is visible to this one. The whole
  // block takes part.
  __device__ bool handshake(Writes writes) const {
    if (all_ok() && threadIdx.x < kWarpSize) handshake_for_block(writes);
    return all_ok();
  }

  // The same by one warp, after all_ok(), while the others load what they will need.
  __device__ void handshake_for_block(Writes writes) const {
#pragma unroll 1
    for (int peer = this_lane(); peer < peers(); peer += kWarpSize) {
      uint64_t& word = to(peer).handshake[parity()];
      writes == kWrites ? signal(word, signature().bits) : credit(word, signature().bits);
    }
#pragma unroll 1
    for (int peer = this_lane(); peer < peers(); peer += kWarpSize) {
      const uint64_t handshake =
          poll(from(peer).handshake[parity()], 0, peer, WaitKind::kHandshake);
      expect(Signature{count_of(handshake)}, handle().first_of_node() + peer);
    }
    __syncwarp();
    // Pairs with the acquire in await_handshake(). Block scope.
    if (this_lane() == 0)
      BlockAtomic<int>(state_.handshake_done).store(1, cuda::memory_order_release);
  }

  // Before a warp touches the window of a peer in its node, or waits for one: a late rank is blamed
  // in the handshake.
  __device__ void await_handshake() const {
    while (!BlockAtomic<int>(state_.handshake_done).load(cuda::memory_order_acquire))
      __nanosleep(32);
  }

 private:
  __device__ const NodeLayout& layout() const { return handle().layout.node; }
  __device__ int parity() const { return number() & 1; }
  __device__ int by_parity() const { return parity() * shape().num_channels + index(); }

  __device__ static void find_offsets(const DeviceHandle& handle, State& state) {
    const NodeLayout& layout = handle.layout.node;
    state.from = layout.signals.in(handle.window(), blockIdx.x);
    state.to = layout.signals.offset_of(blockIdx.x) + handle.local_rank * sizeof(Signals);
    state.ring = layout.rings.offset_of(blockIdx.x);
    state.handshake_done = 0;
    state.weights = layout.weights.offset_of(state.number & 1);
  }

  template <typename Element>
  __device__ Element* at(int owner, size_t offset) const {
    return reinterpret_cast<Element*>(handle().windows[owner] + offset);
  }

  template <typename Element>
  __device__ Element* at(const Region<Element>& region, int owner, int index) const {
    return region.in(handle().windows[owner], index);
  }

  // Pairs with the release in signal(). System scope: the writer is another GPU.
  __device__ static uint64_t acquire(uint64_t& word) {
    return SystemAtomic<uint64_t>(word).load(cuda::memory_order_acquire);
  }

  __device__ uint64_t poll(uint64_t& word, uint32_t count, int peer, WaitKind kind) const {
    const uint64_t wanted = stamp(number(), count);
    uint64_t seen;
    const auto is_over = [&] { return reached(seen = acquire(word), wanted); };
    wait_until(is_over, [](bool flag) { return flag; }, handle().first_of_node() + peer, kind);
    return seen;
  }

  State& state_;
};

}  // namespace jax_ep

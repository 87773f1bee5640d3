// A network on one machine that does the worst that NVSHMEM's contract allows.
//
// A put only records its arguments beside the peer's flag. The peer does the copy while it waits on
// that very flag, and no sooner than the link's latency and rate allow. So a source is read as late
// as it may be, messages overtake each other freely, and data that nobody waits for never arrive.
// A hostile network also spoils the destination at once, as an early write may. One that is timed
// carries only signals, and raises one that is already due as it is put. Every window must be
// mapped.
#include "csrc/testing/simulated_network.h"
#include "csrc/transport/call.cuh"
#include "csrc/transport/networks.cuh"

namespace jax_ep::stand_in {
namespace {

using namespace testing;

struct PendingPut {
  enum : uint64_t { kNone, kBeingDelivered };

  uint64_t due;  // A time, or one of the above.
  uint64_t to;
  uint64_t from;
  uint64_t bytes;
  uint64_t add;
};
static_assert(sizeof(PendingPut) <= sizeof(Flag::scratch));

__device__ PendingPut& pending_put(Flag& flag) {
  return reinterpret_cast<PendingPut&>(flag.scratch);
}

__device__ NetworkState& state_of(const DeviceHandle& handle) {
  return *reinterpret_cast<NetworkState*>(handle.stand_in.state);
}

__device__ bool leader() { return this_lane() == 0; }

__device__ bool in_window(const DeviceHandle& handle, const std::byte* begin, size_t bytes) {
  return handle.window() <= begin && begin + bytes <= handle.window() + handle.layout.bytes;
}

__device__ void spoil(std::byte* begin, size_t bytes) {
  constexpr size_t kStride = 256;
  for (size_t i = this_lane() * kStride; i < bytes; i += kWarpSize * kStride) {
    begin[i + min(bytes - i, kStride) - 1] = std::byte{0x7f};
  }
}

template <typename Word>
__device__ void copy(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr int kInFlight = 2;
  const size_t words = bytes / sizeof(Word);
  for (size_t base = this_lane(); base < words; base += kInFlight * kWarpSize) {
    Word held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const size_t index = base + i * kWarpSize;
      if (index < words) held[i] = __ldcg(reinterpret_cast<const Word*>(from) + index);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const size_t index = base + i * kWarpSize;
      if (index < words) reinterpret_cast<Word*>(to)[index] = held[i];
    }
  }
}

// Takes `duration` on a resource, no sooner than `earliest`, and returns when that time ends.
__device__ uint64_t occupy(uint64_t& free_at, uint64_t earliest, uint64_t duration) {
  atomicMax(global_word(free_at), earliest);
  return atomicAdd(global_word(free_at), duration) + duration;
}

// Counts a message, queues it on this rank's link, and returns when it arrives.
__device__ uint64_t book(const DeviceHandle& handle, const Simulation& simulation, int peer,
                         const Put& request) {
  const auto count = [](uint64_t& counter, uint64_t n) { atomicAdd(global_word(counter), n); };
  NetworkState& state = state_of(handle);
  PeerState& to_peer = reinterpret_cast<PeerState*>(&state + 1)[peer];
  Traffic& counters = to_peer.traffic;
  count(request.is_rows ? counters.row_bytes : counters.control_bytes, request.bytes);
  count(counters.control_bytes, sizeof(Flag::seen));
  count(counters.messages, 1);

  const bool slow = peer == simulation.slow_peer;
  const int slowdown = slow ? Simulation::kSlowdown : 1;
  const uint64_t now = now_ns(), duration = (request.bytes + sizeof(Flag::seen)) *
                                            simulation.ns_per_byte * slowdown;
  uint64_t sent = occupy(state.link_free_at[slow], now, duration);
  if (simulation.queues > 0) {
    // Under adaptive routing, the signal leaves only once the data are acknowledged, and its queue
    // sends nothing until then. The link serves other queues meanwhile, so it is booked apart.
    const unsigned queue = unsigned(atomicAdd(global_word(state.num_puts), 1)) % simulation.queues;
    const uint64_t stall = request.bytes > 0 ? 2 * simulation.latency_ns : 0;
    sent = occupy(to_peer.queue_free_at[queue], sent - duration, duration + stall);
  }

  // Mostly none, so that fast paths race too; now and then up to 65 us.
  const uint64_t dice = (now + threadIdx.x + peer) * 0x9e3779b97f4a7c15 >> 32;
  return sent + simulation.latency_ns + (simulation.hostile && dice >> 30 == 0 ? dice & 0xffff : 0);
}

}  // namespace

__device__ bool put(const DeviceHandle& handle, int peer, Put request, Flag& theirs, uint64_t add) {
  const Simulation simulation = state_of(handle).simulation;
  const PlantedFault fault = simulation.fault;
  std::byte* window = handle.peer(peer).window;
  Flag& flag = *handle.translate(&theirs, window);
  PendingPut& pending = pending_put(flag);
  const SystemAtomic<uint64_t> due(pending.due);

  if (fault == PlantedFault::kForeignSource) request.from += handle.layout.bytes;
  if (request.bytes > 0 && !(in_window(handle, request.from, request.bytes) &&
                             in_window(handle, request.to, request.bytes)))
    return false;
  // Two signals in flight on one flag: the receiver could not tell which had come.
  if (__any_sync(kAllLanes, due.load(kRelaxed) != PendingPut::kNone)) return false;
  if (fault == PlantedFault::kLoseCredit && request.to == nullptr) return true;
  if (simulation.hostile) spoil(handle.translate(request.to, window), request.bytes);
  if (fault == PlantedFault::kReuseSource && request.is_rows) spoil(request.from, request.bytes);
  if (fault == PlantedFault::kSignalFirst && request.is_rows) request.bytes = 0;
  __syncwarp();

  const uint64_t arrival = leader() ? book(handle, simulation, peer, request) : 0;
  if (leader() && simulation.is_timed() && arrival <= now_ns()) {
    // The caller's fence has published the data. Pairs with the acquire in Transport::wait().
    atomicAdd_system(global_word(flag.seen), add);
  } else if (leader()) {
    pending.to = request.to - handle.window();
    pending.from = request.from - handle.window();
    pending.bytes = request.bytes;
    pending.add = add;
    // Pairs with the acquire in poll(). System scope: the reader is another process.
    due.store(arrival, cuda::memory_order_release);
  }
  __syncwarp();
  return true;
}

__device__ void poll(const DeviceHandle& handle, int peer, Flag& ours) {
  const bool is_credit = uintptr_t(&ours) % sizeof(Flags) == offsetof(Flags, freed);
  if (is_credit && state_of(handle).simulation.fault == PlantedFault::kSkipCredit) {
    if (leader()) SystemAtomic<uint64_t>(ours.seen).fetch_add(stamp(1, 0), kRelaxed);
    return;
  }
  PendingPut& pending = pending_put(ours);
  const SystemAtomic<uint64_t> due(pending.due);
  const uint64_t time = leader() ? due.load(cuda::memory_order_acquire) : PendingPut::kNone;
  const bool is_due = time > PendingPut::kBeingDelivered && time <= now_ns();
  const auto claim_for = [&](uint64_t next) {
    uint64_t expected = time;
    return is_due && due.compare_exchange_strong(expected, next, kRelaxed);
  };
  if (handle.stand_in.writes_in_place) {
    // The sender's fence has ended, so on one GPU its data are there for every warp. The memory
    // model would ask for another here, which would lengthen every trip.
    const uint64_t add = is_due ? pending.add : 0;
    if (claim_for(PendingPut::kNone)) atomicAdd_system(global_word(ours.seen), add);
    return __syncwarp();
  }
  if (!__any_sync(kAllLanes, claim_for(PendingPut::kBeingDelivered))) return;
  __syncwarp();

  const PendingPut claim = pending;
  std::byte* to = handle.window() + claim.to;
  const std::byte* from = handle.peer(peer).window + claim.from;
  const size_t whole = claim.bytes / sizeof(uint4) * sizeof(uint4);
  copy<uint4>(to, from, whole);
  copy<unsigned char>(to + whole, from + whole, claim.bytes - whole);
  __syncwarp();
  if (leader()) {
    due.store(PendingPut::kNone, kRelaxed);
    // Pairs with the acquire in Transport::wait().
    SystemAtomic<uint64_t>(ours.seen).fetch_add(claim.add, cuda::memory_order_release);
  }
}

}  // namespace jax_ep::stand_in

// What mailboxes (protocol/mailbox.h) run on between nodes.
// The whole warp calls every method, with the same arguments.
#pragma once

#include "csrc/transport/call.cuh"
#include "csrc/transport/networks.cuh"

namespace jax_ep {

class Transport {
 public:
  __device__ explicit Transport(const Call& call) : call_(call) {}

  __device__ bool ok() const { return all(call_.ok()); }
  __device__ Signature signature() const { return call_.signature(); }

  __device__ bool expect(Signature theirs, int peer) const {
    call_.expect(theirs, peer);
    return ok();
  }

  // Where to write data before their put: in this rank's window, on any real network.
  __device__ std::byte* send_buffer(int peer, const Put& request) const {
    return handle().stand_in.writes_in_place
               ? handle().translate(request.to, handle().peer(peer).window)
               : request.from;
  }

  __device__ uint64_t wait(Flag& ours, uint64_t wanted, int peer, WaitKind kind) const {
    const bool stands_in = handle().stand_in.state;
    uint64_t seen;
    const auto is_over = [&] {
      // Pairs with the network's add. System scope.
      seen = SystemAtomic<uint64_t>(ours.seen).load(cuda::memory_order_acquire);
      if (all(reached(seen, wanted))) return true;
      if (stands_in) stand_in::poll(handle(), peer, ours);
      __nanosleep(200);  // Many warps may wait here, for much longer than this.
      return false;
    };
    call_.wait_until(is_over, [](bool flag) { return all(flag); }, peer, kind);
    if (!stands_in && nvshmem::needs_flush && kind == WaitKind::kMessage && ok()) flush(ours, seen);
    return seen;
  }

  // Publishes all that this warp has written, or has seen written.
  __device__ void put(int peer, const Put& request, Flag& theirs, Flag& ours,
                      uint64_t stamp) const {
    __syncwarp();
    if (!ok()) return;
    // Only an addition is ordered after its data under adaptive routing; a store is not.
    uint64_t raised = stamp - jax_ep::stamp(1, 0);  // Releases count one by one.
    if (request.to && this_lane() == 0)
      raised = atomicExch(reinterpret_cast<unsigned long long*>(&ours.raised), stamp);
    if (request.bytes > 0) __threadfence_system();  // The NIC reads the data.
    const uint64_t add = stamp - __shfl_sync(kAllLanes, raised, 0);
    if (!handle().stand_in.state) {
      nvshmem::put(handle().peer(peer).pe, request, &theirs.seen, add);
    } else if (!stand_in::put(handle(), peer, request, theirs, add)) {
      call_.fail(Cause::kMisuse, peer);
    }
  }

 private:
  __device__ static bool all(bool flag) { return __all_sync(kAllLanes, flag); }

  // Many warps wait on one message, and each flush is a trip to host memory.
  __device__ void flush(Flag& ours, uint64_t seen) const {
    const DeviceAtomic<uint64_t> flushed(ours.flushed);
    if (all(flushed.load(cuda::memory_order_acquire) == seen)) return;
    nvshmem::acquire(&ours.seen, seen);
    // Pairs with the acquire above. Device scope.
    if (this_lane() == 0) flushed.store(seen, cuda::memory_order_release);
  }

  __device__ const DeviceHandle& handle() const { return call_.handle(); }

  const Call call_;
};

}  // namespace jax_ep

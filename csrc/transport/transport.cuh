// What mailboxes (protocol/mailbox.h) run on: peer memory within a node, and a network beyond it.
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

  // Where to write data before their put: at a near peer itself, or else in this rank's window.
  __device__ std::byte* send_buffer(int peer, const Put& request) const {
    if (handle().is_near(peer)) return handle().translate(request.to, window_of_near(peer));
    return handle().stand_in.writes_in_place
               ? handle().translate(request.to, handle().peer(peer).window)
               : request.from;
  }

  __device__ uint64_t wait(Flag& ours, uint64_t wanted, int peer, Phase phase) const {
    const bool far = !handle().is_near(peer), stands_in = far && handle().stand_in.state;
    uint64_t seen;
    const auto is_over = [&] {
      // Pairs with the release in put(), or with the network's add. System scope.
      seen = SystemAtomic<uint64_t>(ours.seen).load(cuda::memory_order_acquire);
      if (all(reached(seen, wanted))) return true;
      if (stands_in) stand_in::poll(handle(), peer, ours);
      if (far) __nanosleep(200);  // Many warps may wait here, for much longer than this.
      return false;
    };
    call_.wait_until(is_over, [](bool flag) { return all(flag); }, peer, phase);
    if (far && !stands_in && phase == Phase::kMessage && ok()) flush(ours, seen);
    return seen;
  }

  // Publishes all that this warp has written, or has seen written.
  __device__ void put(int peer, const Put& request, Flag& theirs, Flag& ours,
                      uint64_t stamp) const {
    __syncwarp();
    if (!ok()) return;
    if (handle().is_near(peer)) {
      uint64_t& word = *handle().translate(&theirs.seen, window_of_near(peer));
      // Pairs with the acquire in wait(). System scope: the reader is another GPU.
      if (this_lane() == 0) SystemAtomic<uint64_t>(word).store(stamp, cuda::memory_order_release);
      return;
    }
    // Only an addition is ordered after its data under adaptive routing; a store is not.
    uint64_t add = 0;
    if (this_lane() == 0)
      add = stamp - DeviceAtomic<uint64_t>(ours.raised).exchange(stamp, kRelaxed);
    add = __shfl_sync(kAllLanes, add, 0);
    if (request.bytes > 0) __threadfence_system();  // The NIC reads the data.
    if (!handle().stand_in.state) {
      nvshmem::put(handle().peer(peer).pe, request, &theirs.seen, add);
    } else if (!stand_in::put(handle(), peer, request, theirs, add)) {
      call_.fail(Cause::kMisuse, peer);
    }
  }

 private:
  __device__ static bool all(bool flag) { return __all_sync(kAllLanes, flag); }

  // Many warps wait on one message, and on some platforms each flush is a trip to the CPU proxy.
  __device__ void flush(Flag& ours, uint64_t seen) const {
    const DeviceAtomic<uint64_t> flushed(ours.flushed);
    if (all(flushed.load(cuda::memory_order_acquire) == seen)) return;
    nvshmem::acquire(&ours.seen, seen);
    // Pairs with the acquire above. Device scope.
    if (this_lane() == 0) flushed.store(seen, cuda::memory_order_release);
  }

  __device__ const DeviceHandle& handle() const { return call_.handle(); }
  __device__ std::byte* window_of_near(int peer) const {
    return handle().windows[peer - handle().first_of_node()];
  }

  const Call call_;
};

}  // namespace jax_ep

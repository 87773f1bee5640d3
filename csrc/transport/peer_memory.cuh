// What mailboxes (protocol/mailbox.h) run on within a node. Data are written in place, so a put
// only signals. One thread calls each method.
#pragma once

#include "csrc/protocol/mailbox.h"
#include "csrc/transport/call.cuh"

namespace jax_ep {

class PeerMemory {
 public:
  __device__ explicit PeerMemory(const Call& call) : call_(call) {}

  __device__ bool ok() const { return call_.ok(); }
  __device__ Signature signature() const { return call_.signature(); }

  __device__ bool expect(Signature theirs, int peer) const {
    call_.expect(theirs, peer);
    return ok();
  }

  // Pairs with the release in put(). System scope: the writer is another GPU.
  __device__ static uint64_t look(Flag& ours) {
    return SystemAtomic<uint64_t>(ours.seen).load(cuda::memory_order_acquire);
  }

  __device__ uint64_t wait(Flag& ours, uint64_t wanted, int peer, WaitKind kind) const {
    uint64_t seen;
    const auto is_over = [&] { return reached(seen = look(ours), wanted); };
    call_.wait_until(is_over, [](bool flag) { return flag; }, peer, kind);
    return seen;
  }

  // Publishes all that this thread has written, or has seen written. A release publishes nothing
  // and follows loads that have completed, so it needs no fence.
  __device__ void put(int peer, const Put& request, Flag& theirs, Flag&, uint64_t stamp) const {
    if (!ok()) return;
    const SystemAtomic<uint64_t> word(*call_.handle().at_near(peer, &theirs.seen));
    // Pairs with the acquire in look().
    request.to ? word.store(stamp, cuda::memory_order_release) : word.store(stamp, kRelaxed);
  }

 private:
  const Call& call_;
};

}  // namespace jax_ep

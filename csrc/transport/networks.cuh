// The two networks between nodes. The whole warp calls each function, with the same arguments.
#pragma once

#include "csrc/protocol/mailbox.h"
#include "csrc/transport/device_handle.h"

namespace jax_ep {

namespace nvshmem {

// Copies the data to the peer, and then adds to its `signal`. It does not wait for either.
__device__ void put(int pe, Put request, uint64_t* signal, uint64_t add);

// False if this GPU orders a NIC's writes for its own kernels, so that acquire() can be left out.
extern __constant__ bool needs_flush;

// Makes the data visible whose signal was seen to hold `value`.
__device__ void acquire(uint64_t* signal, uint64_t value);

}  // namespace nvshmem

// For a `StandInNetwork`. csrc/testing defines these.
namespace stand_in {

// As above. False if a real network could not do it safely.
__device__ bool put(const DeviceHandle& handle, int peer, Put request, Flag& theirs, uint64_t add);

// Called over and over while this rank waits for the peer to raise `ours`.
__device__ void poll(const DeviceHandle& handle, int peer, Flag& ours);

}  // namespace stand_in

}  // namespace jax_ep

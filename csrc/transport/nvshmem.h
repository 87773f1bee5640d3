// The host's side of nvshmem.cu. Both need NVSHMEM to be running, on the current device.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_ep::nvshmem {

// Gives this module's kernels NVSHMEM's state.
void start_device_side();

// Waits, on the device, until all that its kernels have put has arrived.
cudaError_t enqueue_quiet();

}  // namespace jax_ep::nvshmem

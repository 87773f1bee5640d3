// The host's side of nvshmem.cu. Both need NVSHMEM to be running, on the current device.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_ep::nvshmem {

// What no public call of NVSHMEM's tells.
struct DeviceState {
  bool has_heap;    // NVSHMEM reports a successful start even if its first allocation failed.
  bool uses_ibgda;  // If not, the CPU proxy drives any NIC.
};

// Gives this module's kernels NVSHMEM's state, and sets `needs_flush` in networks.cuh.
cudaError_t start_device_side(bool needs_flush, DeviceState& state);

// Waits, on the device, until all that its kernels have put has arrived.
cudaError_t enqueue_quiet();

}  // namespace jax_ep::nvshmem

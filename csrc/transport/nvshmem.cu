// All of NVSHMEM's device interface that is used. Only start_device_side() reads its internals.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "csrc/transport/networks.cuh"
#include "csrc/transport/nvshmem.h"

namespace jax_ep::nvshmem {
namespace {

__global__ void quiet_kernel() { nvshmem_quiet(); }

// Reads the field by which NVSHMEM's own device code chooses a put's path.
bool uses_ibgda(const nvshmemi_device_host_state_t& state) {
#if NVSHMEM_VENDOR_MAJOR_VERSION == 3 && NVSHMEM_VENDOR_MINOR_VERSION < 6
  return state.ibgda_is_initialized;
#else
  return state.selected_device_transport == NVSHMEMI_DEVICE_TRANSPORT_TYPE_IBGDA;
#endif
}

}  // namespace

__constant__ bool needs_flush;

__device__ void put(int pe, Put request, uint64_t* signal, uint64_t add) {
  if (request.bytes > 0) {
    nvshmemx_putmem_signal_nbi_warp(request.to, request.from, request.bytes, signal, add,
                                    NVSHMEM_SIGNAL_ADD, pe);
  } else if (threadIdx.x % kWarpSize == 0) {  // Some transports mishandle an empty put.
    nvshmemx_signal_op(signal, add, NVSHMEM_SIGNAL_ADD, pe);
  }
  __syncwarp();
}

__device__ void acquire(uint64_t* signal, uint64_t value) {
  // A test that succeeds also flushes what the NIC has written, where the platform needs that.
  if (threadIdx.x % kWarpSize == 0) nvshmem_uint64_test(signal, NVSHMEM_CMP_EQ, value);
  __syncwarp();
}

cudaError_t start_device_side(bool flushes, DeviceState& state) {
  // This comes first because it loads the module. NVSHMEM would end the process if that failed.
  if (const auto error = cudaMemcpyToSymbol(needs_flush, &flushes, sizeof(flushes))) return error;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_init_attr(0, &attributes);

  nvshmemi_device_host_state_t copy{};
  const cudaError_t error = cudaMemcpyFromSymbol(&copy, nvshmemi_device_state_d, sizeof(copy));
  // The start takes the counters of NVSHMEM's barriers from the new heap.
  state = {.has_heap = copy.sync_counter != nullptr, .uses_ibgda = uses_ibgda(copy)};
  return error;
}

cudaError_t enqueue_quiet() {
  quiet_kernel<<<1, 1>>>();
  return cudaGetLastError();
}

}  // namespace jax_ep::nvshmem

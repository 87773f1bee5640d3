// All of NVSHMEM's device interface that is used. Public calls only.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "csrc/transport/networks.cuh"
#include "csrc/transport/nvshmem.h"

namespace jax_ep::nvshmem {
namespace {

__global__ void quiet_kernel() { nvshmem_quiet(); }

}  // namespace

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

void start_device_side() {
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_init_attr(0, &attributes);
}

cudaError_t enqueue_quiet() {
  quiet_kernel<<<1, 1>>>();
  return cudaGetLastError();
}

}  // namespace jax_ep::nvshmem

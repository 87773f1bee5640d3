// For measurements in which ranks share a GPU. MPS caps the SM pairs that a process may use, but
// reserves none. When two ranks split a pair, a block waits for a whole kernel, and the call takes
// twice as long. A green context gives each rank's kernels SMs of their own, as a GPU would.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace jax_ep {

// From now on this process's kernels run on the `index`th of `count` equal parts of the device.
// Returns the SMs in a part.
int confine_kernels(int device, int index, int count);

// Calls `enqueue` with `stream` or, if kernels are confined, with a stream that takes its place.
cudaError_t on_own_sms(cudaStream_t stream,
                       const std::function<cudaError_t(cudaStream_t)>& enqueue);

}  // namespace jax_ep

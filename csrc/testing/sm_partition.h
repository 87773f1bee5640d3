// For measurements in which ranks share a GPU. MPS caps the SM pairs that a process may use, but
// reserves none. When two ranks split a pair, a block waits for a whole kernel, and the call takes
// twice as long. A green context gives each rank's kernels SMs of their own, as a GPU would.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

#include "csrc/runtime/rig.h"

namespace jax_ep::testing {

// The `index`th of `count` equal parts of a device. Its context is never freed: recorded graphs
// refer to it.
class SmPartition {
 public:
  SmPartition(int device, int index, int count);

  int num_sms() const { return num_sms_; }

  // As Rig::launch(), on these SMs.
  cudaError_t launch(cudaStream_t stream, const Rig::Enqueue& enqueue);

 private:
  int num_sms_;
  std::mutex mutex_;
  cudaStream_t stream_;
  cudaEvent_t there_;
  cudaEvent_t back_;
};

}  // namespace jax_ep::testing

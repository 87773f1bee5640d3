// The only hook for tests and benchmarks. csrc/testing overrides it, and by default it does
// nothing.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

#include "csrc/transport/device_handle.h"

namespace jax_ep {

class Rig {
 public:
  using Enqueue = std::function<cudaError_t(cudaStream_t)>;

  virtual ~Rig() = default;

  virtual StandInNetwork network() const { return {}; }
  // Where the call counter starts.
  virtual uint64_t calls_made() const { return 0; }
  // Calls `enqueue` with `stream`, or with a stream that is ordered in its stead.
  virtual cudaError_t launch(cudaStream_t stream, const Enqueue& enqueue) const {
    return enqueue(stream);
  }
};

}  // namespace jax_ep

// The current GPU.
#pragma once

#include "csrc/runtime/device.h"

namespace jax_ep::gemm {

inline int count_sms() {
  int device, count;
  check(cudaGetDevice(&device), "find the current GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count the SMs");
  return count;
}

}  // namespace jax_ep::gemm

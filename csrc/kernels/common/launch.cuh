// The one way to launch a kernel: every kernel of a mode has the same grid.
#pragma once

#include "csrc/kernels/ops.h"
#include "csrc/protocol/teams.h"

namespace jax_ep {

// As XLA gives its own collectives: peers wait for this rank, while the work beside it can wait.
inline cudaLaunchAttribute highest_priority() {
  cudaLaunchAttribute attribute{cudaLaunchAttributePriority};
  int lowest = 0;
  cudaDeviceGetStreamPriorityRange(&lowest, &attribute.val.priority);  // The launch would fail too.
  return attribute;
}

template <typename... Parameters>
cudaError_t launch(const LaunchContext& context, void (*kernel)(Parameters...), int threads,
                   int shared_bytes, const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute priority = highest_priority();
  const Shape& shape = context.handle.shape;
  const dim3 blocks(context.half == Half::kWhole ? shape.num_channels : shape.latency_blocks);
  const size_t bytes = shared_bytes + kStageAlignment;
  const cudaLaunchConfig_t config{blocks, dim3(threads), bytes, context.stream, &priority, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace jax_ep

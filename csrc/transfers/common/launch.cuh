// The one way to launch a kernel: every kernel of a mode has the same grid.
#pragma once

#include "csrc/protocol/teams.h"
#include "csrc/transfers/ops.h"

namespace jax_ep {

// As XLA gives its own collectives: peers wait for this rank, while the work beside it can wait.
inline cudaLaunchAttribute highest_priority() {
  cudaLaunchAttribute attribute{cudaLaunchAttributePriority};
  int lowest = 0;
  cudaDeviceGetStreamPriorityRange(&lowest, &attribute.val.priority);  // The launch would fail too.
  return attribute;
}

// Single blocks spread over twice as many pairs of SMs, and a clustered GEMM beside them can use
// only whole pairs.
inline cudaLaunchAttribute in_pairs() {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  return attribute;
}

template <typename... Parameters>
cudaError_t launch(const LaunchContext& context, void (*kernel)(Parameters...), int threads,
                   int shared_bytes, const std::type_identity_t<Parameters>&... arguments) {
  const Shape& shape = context.handle.shape;
  const bool is_whole = context.half == Half::kWhole;
  const dim3 blocks(is_whole ? shape.num_channels : shape.latency_blocks);
  const bool pairs = is_whole && context.handle.has_clusters && blocks.x % 2 == 0;
  cudaLaunchAttribute attributes[] = {highest_priority(), in_pairs()};
  const size_t bytes = shared_bytes + kStageAlignment;
  const cudaLaunchConfig_t config{blocks,         dim3(threads), bytes,
                                  context.stream, attributes,    1u + pairs};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace jax_ep

// How a kernel is launched, and how it fetches its arguments.
#pragma once

#include "csrc/protocol/teams.h"
#include "csrc/transfers/ops.h"

namespace jax_ep {

// XLA gives its own collectives this priority too: peers are waiting for this rank, while the work
// beside it can wait.
inline cudaLaunchAttribute highest_priority() {
  cudaLaunchAttribute attribute{cudaLaunchAttributePriority};
  int lowest = 0;
  cudaDeviceGetStreamPriorityRange(&lowest, &attribute.val.priority);  // The launch would fail too.
  return attribute;
}

// Launches blocks in clusters of two. Single blocks would spread over twice as many pairs of SMs,
// and a clustered GEMM beside them can use only whole pairs.
inline cudaLaunchAttribute in_pairs() {
  cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {2, 1, 1};
  return attribute;
}

// Every kernel of a protocol has the same grid.
struct Grid {
  int blocks;
  bool in_pairs;
};

inline Grid grid_of(const throughput::Context& context) {
  const int channels = context.handle.shape.num_channels;
  return {channels, context.handle.has_clusters && channels % 2 == 0};
}

inline Grid grid_of(const latency::Context& context) {
  return {context.handle.shape.latency_blocks, false};
}

template <typename Context, typename... Parameters>
cudaError_t launch(const Context& context, void (*kernel)(Parameters...), int threads,
                   int shared_bytes, const std::type_identity_t<Parameters>&... arguments) {
  const Grid grid = grid_of(context);
  cudaLaunchAttribute attributes[] = {highest_priority(), in_pairs()};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(threads),
                                  .dynamicSmemBytes = size_t(shared_bytes + kStageAlignment),
                                  .stream = context.stream,
                                  .attrs = attributes,
                                  .numAttrs = 1u + grid.in_pairs};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// A kernel fetches each cache line of its arguments on first use. Here seven warps fetch them all
// at once, while the first warp enters the call.
template <typename Args>
__device__ void prefetch_arguments(const Args& args) {
  constexpr int kWarps = 7, kLineWords = 16, kLines = sizeof(Args) / sizeof(int) / kLineWords;
  const unsigned member = threadIdx.x / kWarpSize - 1;
  if (member >= kWarps) return;
  int sum = 0;
#pragma unroll
  for (int line = 0; line < kLines; line += kWarps)
    sum += reinterpret_cast<const int*>(&args)[min(line + member, kLines - 1) * kLineWords];
  if (sum == -1) __nanosleep(0);  // This use keeps the compiler from dropping the loads.
}

}  // namespace jax_ep

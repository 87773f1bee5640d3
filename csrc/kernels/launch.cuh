// The one way to launch a kernel: a block for each channel.
#pragma once

#include "csrc/kernels/calls.h"
#include "csrc/protocol/teams.h"

namespace jax_ep {

template <typename... Parameters>
cudaError_t launch(const Site& site, void (*kernel)(Parameters...), int threads, int shared_bytes,
                   const std::type_identity_t<Parameters>&... arguments) {
  // SMs come in pairs, which MPS and clustered GEMMs take whole. Single blocks would split them.
  cudaLaunchAttribute pairs{.id = cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config{dim3(site.link.shape.num_channels),
                                  dim3(threads),
                                  size_t(shared_bytes + kStageAlignment),
                                  site.stream,
                                  &pairs,
                                  site.link.paired_blocks};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace jax_ep

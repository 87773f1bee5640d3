// Router weights are small enough to lie in the window whole, so they need no ring.
#pragma once

#include "csrc/transport/channel.cuh"
#include "csrc/wire/routes.h"

namespace jax_ep {

// The channel's part of any [num_tokens][top_k] array.
__device__ inline Range assignments_of(const Channel& channel, const Routes& routes) {
  const Range tokens = channel.shape().tokens_of(channel.index(), routes.num_tokens);
  return {tokens.begin * channel.shape().top_k, tokens.end * channel.shape().top_k};
}

template <typename Visit>
__device__ void for_each_by_threads(Range range, Visit visit) {
  for (int i = range.begin + threadIdx.x; i < range.end; i += blockDim.x) visit(i);
}

// Copies the channel's weights to where peers can read them once they have been greeted.
__device__ inline void offer_weights(const Channel& channel, const Routes& routes,
                                     const float* weights) {
  if (!channel.ok()) return;
  float* offered = channel.weights(channel.rank());
  for_each_by_threads(assignments_of(channel, routes), [&](int i) { offered[i] = weights[i]; });
}

}  // namespace jax_ep

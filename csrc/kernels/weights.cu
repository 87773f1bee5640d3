// Moves one number for each assignment to its row, and back. Each direction costs one greeting.
#include "csrc/kernels/weights.cuh"

#include "csrc/kernels/calls.h"

namespace jax_ep {
namespace {

constexpr int kThreads = 1024;

struct WeightsArgs {
  Link link;
  Signature signature;
  Routes routes;
  const float* from;
  float* to;
};

// Calls `visit(row, weight)` with the window's word for each of the channel's incoming rows.
template <typename Visit>
__device__ void for_each_incoming(const Channel& channel, const Routes& routes, Visit visit) {
  for_each_by_threads(routes.spans[channel.index()], [&](int i) {
    const Incoming entry = routes.incoming[i];
    const int assignment = entry.token * channel.shape().top_k + entry.position;
    visit(entry.row, channel.weights(entry.rank)[assignment]);
  });
}

__device__ void poison(float* values, int size) {
  for_each_by_threads({0, size}, [&](int i) { values[i] = nanf(""); });
}

__global__ void __launch_bounds__(kThreads)
    dispatch_weights_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.link, args.signature, state);

  offer_weights(channel, args.routes, args.from);
  if (channel.greet()) {
    for_each_incoming(channel, args.routes, [&](int row, float weight) { args.to[row] = weight; });
    for_each_by_threads(assignments_of(channel, args.routes), [&](int i) {
      const Outgoing entry = args.routes.outgoing[i];
      if (entry.term == Term::kOwnRow) args.to[entry.row] = args.from[i];
    });
  }
  if (!channel.finish()) poison(args.to, args.routes.num_rows);
}

__global__ void __launch_bounds__(kThreads)
    collect_weights_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.link, args.signature, state);

  if (channel.ok()) {
    for_each_incoming(channel, args.routes, [&](int row, float& word) { word = args.from[row]; });
  }
  if (channel.greet()) {
    const float* returned = channel.weights(channel.rank());
    for_each_by_threads(assignments_of(channel, args.routes), [&](int i) {
      const Outgoing entry = args.routes.outgoing[i];
      const bool own = entry.term == Term::kOwnRow;
      args.to[i] = entry.row < 0 ? 0.0f : own ? args.from[entry.row] : returned[i];
    });
  }
  if (!channel.finish()) poison(args.to, args.routes.num_tokens * channel.shape().top_k);
}

}  // namespace

cudaError_t dispatch_weights(cudaStream_t stream, const Link& link, const Routes& routes,
                             const float* from, float* to) {
  const size_t bytes = routes.num_rows * sizeof(float);
  if (const cudaError_t error = cudaMemsetAsync(to, 0, bytes, stream)) return error;
  const Signature signature =
      sign(Operation::kDispatchWeights, {routes.num_tokens, routes.num_rows});
  dispatch_weights_kernel<<<link.shape.num_channels, kThreads, 0, stream>>>(
      {link, signature, routes, from, to});
  return cudaGetLastError();
}

cudaError_t collect_weights(cudaStream_t stream, const Link& link, const Routes& routes,
                            const float* from, float* to) {
  const Signature signature =
      sign(Operation::kCollectWeights, {routes.num_tokens, routes.num_rows});
  collect_weights_kernel<<<link.shape.num_channels, kThreads, 0, stream>>>(
      {link, signature, routes, from, to});
  return cudaGetLastError();
}

const void* dispatch_weights_entry() {
  return reinterpret_cast<const void*>(dispatch_weights_kernel);
}

const void* collect_weights_entry() {
  return reinterpret_cast<const void*>(collect_weights_kernel);
}

}  // namespace jax_ep

// What every throughput kernel is given. A rank offers items to its node: its own tokens, and those
// that the same local rank of another node sent it. Within a node, nothing tells them apart.
#pragma once

#include "csrc/protocol/teams.h"
#include "csrc/protocol/throughput_routes.h"
#include "csrc/transfers/common/launch.cuh"
#include "csrc/transfers/common/work_sharing.cuh"
#include "csrc/transport/channel.cuh"

namespace jax_ep::throughput {

// The methods return the calling block's share of the routes.
struct Args {
  DeviceHandle handle;
  Signature signature;
  int num_tokens;
  int num_rows;
  std::byte* buffer;
  Routes layout;
  // These are worked out on the host, or a kernel would keep them in registers that it cannot
  // spare.
  int nodes = handle.shape.num_nodes();
  int channel_tokens = handle.shape.tokens_per_channel(num_tokens);
  int network_warps = jax_ep::network_warps(handle.shape);

  static Args of(const Context& context, Signature signature) {
    return {context.handle,     signature,
            context.num_tokens, context.num_rows,
            context.routes,     Routes(context.handle.shape, context.num_tokens, context.num_rows)};
  }

  __device__ Range tokens() const {
    const int begin = blockIdx.x * channel_tokens;
    return {min(begin, num_tokens), min(begin + channel_tokens, num_tokens)};
  }
  __device__ Schedule schedule() const { return {handle.shape, tokens().size()}; }
  template <bool kNetwork>
  __device__ int schedule_size() const {
    return kNetwork ? schedule().size() : tokens().size();
  }
  // The channel's items are numbered from here on every rank, so that channels never overlap.
  __device__ int first_item() const { return tokens().begin * nodes; }

  __device__ Extent* extents() const { return layout.extents.in(buffer); }
  __device__ ChannelSpans& spans() const { return layout.spans.in(buffer)[blockIdx.x]; }
  __device__ Item* items() const { return layout.items.in(buffer); }
  __device__ Outgoing* outgoing(int item = 0) const { return layout.outgoing.in(buffer, item); }
  __device__ Incoming* incoming() const { return layout.incoming.in(buffer); }
  __device__ RoundTokens* leaving(int round) const { return by_round(layout.leaving, round); }
  __device__ RoundTokens* arriving(int round) const { return by_round(layout.arriving, round); }
  __device__ Visits own_visits() const { return {handle.shape, schedule().rounds(), leaving(0)}; }
  __device__ Visits relayed_visits() const {
    return {handle.shape, schedule().rounds(), arriving(0)};
  }

  // On one node the items are the tokens, which saves a load on the path of every row.
  template <bool kNetwork>
  __device__ Item item(int index) const {
    if (kNetwork) return items()[index];
    return {index - first_item(), 0, 0, 0, 0};  // nvcc 13.0 can leave omitted fields undefined.
  }

  // The word in the sender's window that holds the row's weight.
  __device__ float& weight_at_source(const Channel& channel, const Incoming& entry) const {
    const int item = first_item() + entry.item;
    return channel.weights(entry.sender)[item * handle.shape.top_k + entry.position];
  }

 private:
  __device__ RoundTokens* by_round(const Region<RoundTokens>& region, int round) const {
    return region.in(buffer, blockIdx.x) + round * nodes;
  }
};

// Calls `launch_one(args, packed)` for each packed row of the operation.
template <typename Op, typename LaunchOne>
cudaError_t enqueue_rows(const Context& context, const Op& op, LaunchOne launch_one) {
  const Shape& shape = context.handle.shape;
  for (const PackedRow& packed : op.packed_rows) {
    if (!packed.fits(shape.has_network() ? shape.row_bytes : kMaxSlotBytes))
      return cudaErrorInvalidValue;
    const Args args = Args::of(context, signature_of(context, op, packed));
    if (const cudaError_t error = launch_one(args, packed)) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::throughput

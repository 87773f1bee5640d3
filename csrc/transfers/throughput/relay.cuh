// What the throughput kernels share. A rank offers items to its node: its own tokens, and those
// that the same local rank of another node sent it. Within a node, nothing tells them apart.
#pragma once

#include "csrc/protocol/teams.h"
#include "csrc/protocol/throughput_routes.h"
#include "csrc/transfers/common/launch.cuh"
#include "csrc/transfers/common/work_sharing.cuh"
#include "csrc/transport/channel.cuh"
#include "csrc/transport/transport.cuh"

namespace jax_ep::throughput {

// The methods give the calling block's part of the routes.
struct Args {
  DeviceHandle handle;
  Signature signature;
  int num_tokens;
  int num_rows;
  std::byte* buffer;
  Routes layout;
  // Worked out here, since a kernel would keep them in registers that it cannot spare.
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
  // Items are numbered from here on every rank, so that channels never overlap.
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

__device__ inline uint64_t& calls_done(const DeviceHandle& handle, const PipeLayout& layout) {
  return *layout.calls_done.in(handle.window(), blockIdx.x);
}

// Where the block's pipes of one kind stand.
__device__ inline PipeMemory find_pipes(const Call& call, const PipeLayout& layout) {
  const DeviceHandle& handle = call.handle();
  const uint64_t calls = handle.shape.has_network() && call.ok() ? calls_done(handle, layout) : 0;
  return {layout.flags.in(handle.window(), blockIdx.x),
          layout.uses.in(handle.window(), blockIdx.x),
          layout.staging.in(handle.window(), blockIdx.x),
          layout.receive_buffer.in(handle.window(), blockIdx.x),
          layout.slot_bytes,
          layout.slots,
          PipeMemory::first_slot_after(calls, layout.slots)};
}

__device__ inline Pipes<Transport> pipes_of(const Call& call, const PipeMemory& memory) {
  return {Transport(call), call.shape(), call.handle().rank, call.handle().node, memory};
}

// Ends a call's use of them. A barrier must lie between find_pipes() and this.
__device__ inline void advance_pipes(const DeviceHandle& handle, const PipeLayout& layout) {
  if (threadIdx.x == blockDim.x - 1 && handle.shape.has_network()) ++calls_done(handle, layout);
}

// One small message to each other node, and one from each. The whole block calls await_room(),
// swap() and one of the releases, and stops if one returns false. On one node no message is sent.
class ControlMessages {
 public:
  __device__ explicit ControlMessages(const Channel& channel)
      : channel_(channel), memory_(find_pipes(channel, channel.handle().layout.control_pipes)) {}

  __device__ bool await_room() const {
    for_each_message([&](const PipeMessage& each) { pipes().await_room(each); });
    return channel_.all_ok();
  }

  template <typename BytesFor>
  __device__ bool swap(BytesFor bytes_for) const {
    __syncthreads();
    for_each_message(
        [&](const PipeMessage& each) { pipes().post(each, bytes_for(each.node), false, [] {}); });
    for_each_message([&](const PipeMessage& each) { pipes().await_message(each); });
    return channel_.all_ok();
  }

  __device__ void release() const {
    __syncthreads();
    release(all_warps_of_block());
  }

  // As Channel::handshake(kWrites), while the other warps release.
  __device__ bool release_during_handshake() const {
    if (!channel_.all_ok()) return false;
    const Team all = all_warps_of_block();
    if (all.member == 0) channel_.handshake_for_block(Channel::kWrites);
    if (all.member > 0) release({all.member - 1, all.size - 1});
    return channel_.all_ok();
  }

  __device__ std::byte* to(int node) const { return pipes().send_buffer(node); }
  __device__ std::byte* from(int node) const { return pipes().receive_buffer(node); }

 private:
  __device__ Pipes<Transport> pipes() const { return pipes_of(channel_, memory_); }

  __device__ void release(Team team) const {
    for_each_message([&](const PipeMessage& each) { pipes().release(each, [] {}); }, team);
    advance_pipes(channel_.handle(), channel_.handle().layout.control_pipes);
  }

  template <typename Visit>
  __device__ void for_each_message(Visit visit, Team team = all_warps_of_block()) const {
    pipes().for_each_node(visit, team);
  }

  const Channel channel_;
  const PipeMemory memory_;
};

}  // namespace jax_ep::throughput

// What the throughput kernels share. A rank offers items to its node: its own tokens, and those
// that the same local rank of another node sent it. Within a node, nothing tells them apart.
#pragma once

#include "csrc/kernels/common/launch.cuh"
#include "csrc/kernels/common/warp.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/protocol/throughput_routes.h"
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

  static Args of(const LaunchContext& context, Signature signature) {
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

  __device__ int round_of(int token) const { return token / handle.shape.round_tokens; }
  __device__ bool holds(RoundTokens tokens_sent, int token) const {
    return tokens_sent.tokens & bit_of(token);
  }
  __device__ int row_in_message(RoundTokens tokens_sent, int token) const {
    return __popc(tokens_sent.tokens & (bit_of(token) - 1));
  }

  // How many of the channel's tokens cross in all, given leaving(0) or arriving(0).
  __device__ int visits(const RoundTokens* by_round, int node) const {
    const int rounds = schedule().rounds();
    if (rounds == 0) return 0;
    const RoundTokens last = by_round[(rounds - 1) * nodes + node];
    return last.before + __popc(last.tokens);
  }

 private:
  __device__ unsigned bit_of(int token) const { return 1u << token % handle.shape.round_tokens; }
  __device__ RoundTokens* by_round(const Region<RoundTokens>& region, int round) const {
    return region.in(buffer, blockIdx.x) + round * nodes;
  }
};

// The widest packed row.
inline int slot_limit(const Shape& shape) {
  return shape.has_network() ? shape.row_bytes : kMaxSlotBytes;
}

__device__ inline uint64_t& rounds_done(const DeviceHandle& handle, const PipeLayout& layout) {
  return *layout.rounds_done.in(handle.window(), blockIdx.x);
}

// Where the block's pipes of one kind stand. Only while the call is ok().
__device__ inline PipeMemory find_pipes(const DeviceHandle& handle, const PipeLayout& layout) {
  return {layout.flags.in(handle.window(), blockIdx.x),
          layout.staging.in(handle.window(), blockIdx.x),
          layout.receive_buffer.in(handle.window(), blockIdx.x),
          __ffs(layout.slots) - 1,
          layout.slot_bytes,
          handle.shape.has_network() ? rounds_done(handle, layout) : 0};
}

__device__ inline Pipes<Transport> pipes_of(const Call& call, const PipeMemory& memory) {
  return {Transport(call), call.shape(), call.handle().rank, call.handle().node, memory};
}

// Ends a call's use of them. The whole block takes part.
__device__ inline void advance_pipes(const DeviceHandle& handle, const PipeLayout& layout,
                                     int rounds) {
  __syncthreads();
  if (threadIdx.x == 0 && handle.shape.has_network()) rounds_done(handle, layout) += rounds;
}

// One small message to each other node, and one from each. The whole block calls the first three
// methods, in order, and stops if one returns false. On one node they do nothing.
class ControlMessages {
 public:
  __device__ explicit ControlMessages(const Call& call)
      : call_(call), memory_(find_pipes(call.handle(), call.handle().layout.control_pipes)) {}

  __device__ bool await_room() const {
    for_each_node([&](int node) { pipes().mailbox(0, node).await_room(); });
    return call_.all_ok();
  }

  template <typename BytesFor>
  __device__ bool swap(BytesFor bytes_for) const {
    __syncthreads();
    for_each_node([&](int node) { pipes().post(0, node, bytes_for(node), false); });
    for_each_node([&](int node) { pipes().mailbox(0, node).await_message(); });
    return call_.all_ok();
  }

  __device__ void release() const {
    __syncthreads();
    for_each_node([&](int node) { pipes().mailbox(0, node).release(); });
    advance_pipes(call_.handle(), call_.handle().layout.control_pipes, 1);
  }

  __device__ std::byte* to(int node) const { return pipes().send_buffer(0, node); }
  __device__ std::byte* from(int node) const { return pipes().receive_buffer(0, node); }

 private:
  __device__ Pipes<Transport> pipes() const { return pipes_of(call_, memory_); }

  template <typename Visit>
  __device__ void for_each_node(Visit visit) const {
    pipes().for_each_message(1, all_warps_of_block(), [&](int, int node) { visit(node); });
  }

  const Call call_;
  const PipeMemory memory_;
};

}  // namespace jax_ep::throughput

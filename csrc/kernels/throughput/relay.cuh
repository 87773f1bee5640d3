// What the throughput kernels share. A rank offers items to its node: its own tokens, and those
// that the rank at its place in another node sent it. Within a node, nothing tells them apart.
#pragma once

#include "csrc/kernels/launch.cuh"
#include "csrc/kernels/warp.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transport/channel.cuh"
#include "csrc/transport/wire.cuh"

namespace jax_ep::throughput {

// The methods give the calling block's part of the routes.
struct Args {
  Link link;
  Signature signature;
  int num_tokens;
  int num_rows;
  std::byte* buffer;
  ThroughputRoutes layout;
  // Worked out here, since a kernel would keep them in registers that it cannot spare.
  int nodes = link.shape.num_nodes();
  int channel_tokens = link.shape.tokens_per_channel(num_tokens);
  int network_warps = jax_ep::network_warps(link.shape);

  static Args of(const Site& site, Signature signature) {
    return {site.link,       signature,
            site.num_tokens, site.num_rows,
            site.routes,     ThroughputRoutes(site.link.shape, site.num_tokens, site.num_rows)};
  }

  __device__ Range tokens() const {
    const int begin = blockIdx.x * channel_tokens;
    return {min(begin, num_tokens), min(begin + channel_tokens, num_tokens)};
  }
  __device__ Timetable timetable() const { return {link.shape, tokens().size()}; }
  template <bool kNetwork>
  __device__ int timetable_size() const {
    return kNetwork ? timetable().size() : tokens().size();
  }
  // Items are numbered from here on every rank, so that channels never overlap.
  __device__ int first_item() const { return tokens().begin * nodes; }

  __device__ Extent* extents() const { return layout.extents.in(buffer); }
  __device__ ChannelSpans& spans() const { return layout.spans.in(buffer)[blockIdx.x]; }
  __device__ Item* items() const { return layout.items.in(buffer); }
  __device__ Outgoing* outgoing(int item = 0) const { return layout.outgoing.in(buffer, item); }
  __device__ Incoming* incoming() const { return layout.incoming.in(buffer); }
  __device__ Crossing* leaving(int round) const { return crossings(layout.leaving, round); }
  __device__ Crossing* arriving(int round) const { return crossings(layout.arriving, round); }

  // On one node the items are the tokens, which saves a load on the path of every row.
  template <bool kNetwork>
  __device__ Item item(int index) const {
    if (kNetwork) return items()[index];
    return {index - first_item(), 0, 0, 0, 0};  // nvcc 13.0 can leave omitted fields undefined.
  }

  // The word in the sender's window that holds the row's weight.
  __device__ float& weight_at_source(const Channel& channel, const Incoming& entry) const {
    const int item = first_item() + entry.index;
    return channel.weights(entry.rank)[item * link.shape.top_k + entry.position];
  }

  __device__ int round_of(int token) const { return token / link.shape.round_tokens; }
  __device__ bool holds(Crossing crossing, int token) const {
    return crossing.tokens & bit_of(token);
  }
  __device__ int place_in(Crossing crossing, int token) const {
    return __popc(crossing.tokens & (bit_of(token) - 1));
  }

  // How many of the channel's tokens cross in all, given leaving(0) or arriving(0).
  __device__ int visits(const Crossing* crossings, int node) const {
    const int rounds = timetable().rounds();
    if (rounds == 0) return 0;
    const Crossing last = crossings[(rounds - 1) * nodes + node];
    return last.before + __popc(last.tokens);
  }

 private:
  __device__ unsigned bit_of(int token) const { return 1u << token % link.shape.round_tokens; }
  __device__ Crossing* crossings(const Region<Crossing>& region, int round) const {
    return region.in(buffer, blockIdx.x) + round * nodes;
  }
};

// The widest parcel.
inline int slot_limit(const Shape& shape) {
  return shape.has_network() ? shape.row_bytes : kMaxSlotBytes;
}

__device__ inline uint64_t& rounds_done(const Link& link, const PipeLayout& layout) {
  return *layout.rounds_done.in(link.window(), blockIdx.x);
}

// Where the block's pipes of one kind stand. Only while the call is ok().
__device__ inline PipeMemory find_pipes(const Link& link, const PipeLayout& layout) {
  return {layout.flags.in(link.window(), blockIdx.x),
          layout.staging.in(link.window(), blockIdx.x),
          layout.landing.in(link.window(), blockIdx.x),
          __ffs(layout.slots) - 1,
          layout.slot_bytes,
          link.shape.has_network() ? rounds_done(link, layout) : 0};
}

__device__ inline Pipes<Wire> pipes_of(const Call& call, const PipeMemory& memory) {
  return {Wire(call), call.shape(), call.link().rank, call.link().node, memory};
}

// Ends a call's use of them. The whole block takes part.
__device__ inline void advance_pipes(const Link& link, const PipeLayout& layout, int rounds) {
  __syncthreads();
  if (threadIdx.x == 0 && link.shape.has_network()) rounds_done(link, layout) += rounds;
}

// One small message to each other node, and one from each. The whole block calls the first three
// methods, in order, and stops if one returns false. On one node they do nothing.
class Notes {
 public:
  __device__ explicit Notes(const Call& call)
      : call_(call), memory_(find_pipes(call.link(), call.link().layout.note_pipes)) {}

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
    advance_pipes(call_.link(), call_.link().layout.note_pipes, 1);
  }

  __device__ std::byte* to(int node) const { return pipes().outbox(0, node); }
  __device__ std::byte* from(int node) const { return pipes().landing(0, node); }

 private:
  __device__ Pipes<Wire> pipes() const { return pipes_of(call_, memory_); }

  template <typename Visit>
  __device__ void for_each_node(Visit visit) const {
    pipes().for_each_message(1, all_warps_of_block(), [&](int, int node) { visit(node); });
  }

  const Call call_;
  const PipeMemory memory_;
};

}  // namespace jax_ep::throughput

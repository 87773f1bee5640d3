// What the throughput kernels share. A rank offers items to its node: its own tokens, and those
// that the rank at its place in another node sent it. Within a node, nothing tells them apart.
#pragma once

#include <climits>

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

  static Args of(const Site& site, Signature signature) {
    return {site.link,       signature,
            site.num_tokens, site.num_rows,
            site.routes,     ThroughputRoutes(site.link.shape, site.num_tokens, site.num_rows)};
  }

  __device__ Range tokens() const { return link.shape.tokens_of(blockIdx.x, num_tokens); }
  __device__ Timetable timetable() const { return {link.shape, tokens().size()}; }
  // Items are numbered from here on every rank, so that channels never overlap.
  __device__ int first_item() const { return tokens().begin * link.shape.num_nodes(); }

  __device__ Extent* extents() const { return layout.extents.in(buffer); }
  __device__ ChannelSpans& spans() const { return layout.spans.in(buffer)[blockIdx.x]; }
  __device__ Item* items() const { return layout.items.in(buffer); }
  __device__ Outgoing* outgoing(int item = 0) const { return layout.outgoing.in(buffer, item); }
  __device__ Incoming* incoming() const { return layout.incoming.in(buffer); }
  __device__ Crossing* leaving(int round) const { return crossings(layout.leaving, round); }
  __device__ Crossing* arriving(int round) const { return crossings(layout.arriving, round); }

  // On one node the items are the tokens, which saves a load on the path of every row.
  template <bool kMayHaveNetwork = true>
  __device__ Item item(int index) const {
    if (kMayHaveNetwork && link.shape.has_network()) return items()[index];
    return {index - first_item(), 0, 0, 0, 0};  // nvcc 13.0 can leave omitted fields undefined.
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
    const Crossing last = crossings[(rounds - 1) * link.shape.num_nodes() + node];
    return last.before + __popc(last.tokens);
  }

 private:
  __device__ unsigned bit_of(int token) const { return 1u << token % link.shape.round_tokens; }
  __device__ Crossing* crossings(const Region<Crossing>& region, int round) const {
    return region.in(buffer, blockIdx.x) + round * link.shape.num_nodes();
  }
};

// The widest parcel.
inline int slot_limit(const Shape& shape) {
  return shape.has_network() ? shape.row_bytes : kMaxSlotBytes;
}

// The block's pipes of one kind. Only to be made while the call is ok().
class BlockPipes : public Pipes<Wire> {
 public:
  __device__ BlockPipes(const Call& call, const Link& link, const PipeLayout& layout)
      : Pipes(Wire(call), link.shape, link.rank,
              {layout.flags.in(link.window(), blockIdx.x),
               layout.staging.in(link.window(), blockIdx.x),
               layout.landing.in(link.window(), blockIdx.x), layout.slots, layout.slot_bytes,
               link.shape.has_network() ? rounds_done(link, layout) : 0}) {}

  // Ends a call's use of them. The whole block takes part.
  __device__ static void advance(const Link& link, const PipeLayout& layout, int rounds) {
    if (!link.shape.has_network()) return;
    __syncthreads();
    if (threadIdx.x == 0) rounds_done(link, layout) += rounds;
  }

 private:
  __device__ static uint64_t& rounds_done(const Link& link, const PipeLayout& layout) {
    return *layout.rounds_done.in(link.window(), blockIdx.x);
  }
};

// One small message to each other node, and one from each. The whole block calls the first three
// methods, in order, and stops if one returns false. On one node they do nothing.
class Notes {
 public:
  __device__ explicit Notes(const Call& call)
      : call_(call), pipes_(call, call.link(), call.link().layout.note_pipes) {}

  __device__ bool await_room() const {
    for_each_node([&](int node) { pipes_.mailbox(0, node).await_room(); });
    return call_.all_ok();
  }

  template <typename BytesFor>
  __device__ bool swap(BytesFor bytes_for) const {
    __syncthreads();
    for_each_node([&](int node) { pipes_.post(0, node, bytes_for(node), false); });
    for_each_node([&](int node) { pipes_.mailbox(0, node).await_message(); });
    return call_.all_ok();
  }

  __device__ void release() const {
    __syncthreads();
    for_each_node([&](int node) { pipes_.mailbox(0, node).release(); });
    BlockPipes::advance(call_.link(), call_.link().layout.note_pipes, 1);
  }

  __device__ std::byte* to(int node) const { return pipes_.staging(0, node); }
  __device__ std::byte* from(int node) const { return pipes_.landing(0, node); }

 private:
  template <typename Visit>
  __device__ void for_each_node(Visit visit) const {
    pipes_.for_each_message(1, all_warps_of_block(), [&](int, int node) { visit(node); });
  }

  const Call call_;
  const BlockPipes pipes_;
};

// How far each stage has come through the timetable. In shared memory.
class Progress {
 public:
  static constexpr int kDone = INT_MAX;

  // The whole block takes part, before a barrier.
  __device__ void reset() {
    for_each_by_threads({0, kMaxWarps}, [&](int i) { steps_[i] = 0; });
  }

  // This warp's loads and stores for all earlier steps have landed.
  __device__ void begin(int step) {
    __syncwarp();
    // Pairs with the acquire in await(). Block scope.
    if (this_lane() == 0)
      BlockAtomic<int>(steps_[threadIdx.x / kWarpSize]).store(step, cuda::memory_order_release);
  }

  // Waits until the `warps` are past `step`. Their own waits have deadlines.
  template <typename Idle>
  __device__ void await(Range warps, int step, Idle idle) {
    const int warp = min(warps.begin + this_lane(), warps.end - 1);
    while (__any_sync(kAllLanes,
                      BlockAtomic<int>(steps_[warp]).load(cuda::memory_order_acquire) <= step)) {
      idle();
      __nanosleep(128);
    }
  }

 private:
  int steps_[kMaxWarps];
};

// The rows of one call on the network.
struct Freight {
  const Crossing* crossings;  // Of the rows that this rank sends: leaving(0) or arriving(0).
  int row_bytes;
  Range writers;  // The warps that fill messages. They write round r in step r.
  Range readers;  // The warps that empty them,
  int read_lag;   // in step r + read_lag.
};

// A real NIC delivers while the stages work. When the simulated one is timed, idle warps do.
__device__ inline void deliver_ahead(const Link& link, const BlockPipes& pipes, int round) {
  if (!link.simulation.enabled || link.simulation.hostile) return;
  pipes.for_each_message(kRowPipeSlots, Team{}, [&](int ahead, int node) {
    const Mailbox<Wire> mailbox = pipes.mailbox(round + ahead, node);
    simulated::deliver(link, mailbox.peer, mailbox.ours.ready);
  });
}

// The whole life of one of the network_warps(), numbered from 0.
__device__ inline void serve_pipes(const Args& args, const BlockPipes& pipes, Progress& progress,
                                   const Freight& freight, int warp) {
  const int rounds = args.timetable().rounds(), nodes = args.link.shape.num_nodes();
  if (warp < kPosters) {
    pipes.send_rows(rounds, {warp, kPosters}, [&](int round, int node) {
      const int rows = __popc(freight.crossings[round * nodes + node].tokens);
      progress.await(freight.writers, round, [] {});
      return size_t(rows) * freight.row_bytes;
    });
  } else {
    pipes.acknowledge_rows(rounds, {warp - kPosters, kAcknowledgers}, [&](int round) {
      progress.await(freight.readers, round + freight.read_lag,
                     [&] { deliver_ahead(args.link, pipes, round); });
    });
  }
}

}  // namespace jax_ep::throughput

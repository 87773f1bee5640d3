// Dispatch. A rank writes each token once into a ring of its own. Every peer that wants the token
// reads it from there once, and writes it to each row that needs it.
#include "csrc/kernels/calls.h"
#include "csrc/kernels/stage.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transport/channel.cuh"

namespace jax_ep {
namespace {

struct DispatchArgs {
  Link link;
  Signature signature;
  Routes routes;
  Parcel parcel;
  DispatchTeams teams;
  bool zero_tail;
};

__device__ void zero_padding(const DispatchArgs& args) {
  const auto padding = [&](const Extent& extent) {
    return Range{extent.filled, args.zero_tail ? extent.end : extent.padded};
  };
  deal(
      args.routes.extents, {0, args.link.shape.local_experts()}, Team{},
      [&](const Extent& extent) { return padding(extent).size() > 0; },
      [&](const Extent& extent, int) {
        for (const Slab& slab : args.parcel)
          fill_rows(slab, padding(extent), 0, all_warps_of_grid());
      });
}

// Lanes call `visit(peer)` for each of the token's rows on another rank. Says if there was any.
template <typename Visit>
__device__ bool for_each_peer(const DispatchArgs& args, int token, Visit visit) {
  const int top_k = args.link.shape.top_k;
  bool any = false;
  for (int position = this_lane(); position < top_k; position += kWarpSize) {
    const Outgoing entry = args.routes.outgoing[token * top_k + position];
    if (entry.row < 0 || entry.rank == args.link.rank) continue;
    visit(entry.rank);
    any = true;
  }
  return __any_sync(kAllLanes, any);
}

__device__ void send(const DispatchArgs& args, const Channel& channel, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const int top_k = channel.shape().top_k;
  const Range tokens = channel.shape().tokens_of(channel.index(), args.routes.num_tokens);

  for (int item = team.member; item < tokens.size(); item += team.size) {
    const int token = tokens.begin + item;
    const int slot = ring.slot(item);
    for (const Slab& slab : args.parcel) stage.load_row(slab, token);

    const bool leaves = for_each_peer(args, token, [](int) {});
    // Also when this token stays at home: the slot's next user looks back only one step.
    if (const int previous = ring.predecessor(item); previous >= 0) {
      for_each_peer(args, tokens.begin + previous, [&](int peer) {
        channel.wait(channel.from(peer).freed[slot], Ring::done(previous), peer, Phase::kFreeSlot);
      });
    }
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (leaves && __all_sync(kAllLanes, channel.ok())) {
      stage.store_slot(channel.ring(channel.rank()) + ring.offset(item), args.parcel.bytes);
      stage.await_stores();
      for_each_peer(args, token, [&](int peer) {
        channel.signal(channel.to(peer).ready[slot], Ring::done(item));
      });
    }

    stage.await_loads();
    deal(
        args.routes.outgoing, {token * top_k, (token + 1) * top_k}, Team{},
        [](const Outgoing& entry) { return entry.term == Term::kOwnRow; },
        [&](const Outgoing& entry, int) {
          for (const Slab& slab : args.parcel) stage.store_row(slab, entry.row);
        });
  }
}

__device__ void receive(const DispatchArgs& args, const Channel& channel, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const Range tokens = channel.shape().tokens_of(channel.index(), args.routes.num_tokens);

  const auto take_message = [&](const Incoming& last, int index) {
    const int peer = last.rank;
    const int item = last.token - tokens.begin;
    const int slot = ring.slot(item);
    if (this_lane() == 0) {
      channel.wait(channel.from(peer).ready[slot], Ring::done(item), peer, Phase::kRow);
    }
    stage.load_slot(channel.ring(peer) + ring.offset(item), args.parcel.bytes);
    deal(args.routes.incoming, {index + 1 - last.closes, index + 1}, Team{}, Everything{},
         [&](const Incoming& entry, int) {
           for (const Slab& slab : args.parcel) stage.store_row(slab, entry.row);
         });
    // The stores have waited for the load, so the slot has been read.
    if (this_lane() == 0) channel.signal(channel.to(peer).freed[slot], Ring::done(item));
  };
  deal(
      args.routes.incoming, args.routes.spans[channel.index()], team,
      [](const Incoming& entry) { return entry.closes != 0; }, take_message);
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Channel::State state;
  __shared__ ptx::Barrier loaded[kMaxWarps];
  const Channel channel(args.link, args.signature, state);

  if (channel.greet()) {
    const int warp = this_warp();
    const int senders = args.teams.senders;
    Stage stage(stage_buffer(warp, args.teams.ring.slot_bytes), loaded[warp], args.link);
    if (warp < senders) {
      send(args, channel, stage, {warp, senders});
    } else {
      receive(args, channel, stage, {warp - senders, args.teams.receivers});
    }
    zero_padding(args);
  }

  if (channel.finish()) return;
  for (const Slab& slab : args.parcel) {
    fill_rows(slab, {0, args.routes.num_rows}, kPoison, all_warps_of_block());
  }
}

}  // namespace

cudaError_t dispatch(cudaStream_t stream, const Link& link, const Routes& routes,
                     std::span<const Transfer> transfers, bool zero_tail) {
  for (const Parcel& parcel : pack(transfers)) {
    const DispatchTeams teams = dispatch_teams(link.shape, parcel.bytes);
    const Signature signature =
        sign(Operation::kDispatch, {routes.num_tokens, routes.num_rows, parcel.num_slabs,
                                    parcel.bytes, parcel.slabs[0].stride});
    dispatch_kernel<<<link.shape.num_channels, teams.warps() * kWarpSize, teams.shared_bytes(),
                      stream>>>({link, signature, routes, parcel, teams, zero_tail});
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  return cudaSuccess;
}

const void* dispatch_entry() { return reinterpret_cast<const void*>(dispatch_kernel); }

}  // namespace jax_ep

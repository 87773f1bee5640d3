// Combine, as two pipelines in each block. One folds the rows that another rank's token has here
// into a partial sum, and writes that to a ring on the token's rank. The other sums this rank's
// tokens, from their own rows and the partial sums that arrive.
#include "csrc/kernels/calls.h"
#include "csrc/kernels/pipeline.cuh"
#include "csrc/kernels/weights.cuh"
#include "csrc/transport/channel.cuh"

namespace jax_ep {
namespace {

struct CombineArgs {
  Link link;
  Signature signature;
  Routes routes;
  Slab slab;
  Element element;
  const float* weights;
  CombineTeams teams;
};

constexpr int kAllConsumed = -1;

__device__ void fold(const CombineArgs& args, const Channel& channel, Stage& stage, Feeder feeder,
                     Team team) {
  const Ring ring = args.teams.ring;
  const int top_k = channel.shape().top_k;

  // A partial sum is announced after the next load has been issued, so that the two overlap.
  int peer = -1, ticket = 0;
  const auto announce = [&] {
    if (peer < 0) return;
    stage.await_stores();
    if (this_lane() == 0)
      channel.signal(channel.to(peer).ready[ring.slot(ticket)], Ring::done(ticket));
    peer = -1;
  };

  const auto fold_row = [&](const Incoming& entry, int) {
    stage.load_row(args.slab, entry.row);
    const int assignment = entry.token * top_k + entry.position;
    const float weight = args.weights ? channel.weights(entry.rank)[assignment] : 1.0f;
    announce();
    feeder.add({.weight = weight, .ticket = -1, .has_row = true, .closes = entry.closes != 0});
    if (!entry.closes) return;

    if (const int previous = ring.predecessor(entry.ticket); previous >= 0 && this_lane() == 0) {
      channel.wait(channel.from(entry.rank).consumed, Ring::done(previous), entry.rank,
                   Phase::kFreeSlot);
    }
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (!__all_sync(kAllLanes, channel.ok())) return;
    stage.store_slot(channel.ring(entry.rank) + ring.offset(entry.ticket), ring.slot_bytes);
    peer = entry.rank;
    ticket = entry.ticket;
  };
  const Range span = args.routes.spans[channel.index()];
  const int steps = deal(args.routes.incoming, span, team, Everything{}, fold_row);
  announce();
  feeder.stop_after(steps);
}

__device__ void sum(const CombineArgs& args, const Channel& channel, Stage& stage, Feeder feeder,
                    Team team) {
  const Ring ring = args.teams.ring;

  const auto add_term = [&](const Outgoing& entry, int assignment) {
    float weight = 1.0f;
    if (entry.term == Term::kOwnRow) {
      stage.load_row(args.slab, entry.row);
      if (args.weights) weight = args.weights[assignment];
    } else if (entry.term == Term::kPartial) {
      if (this_lane() == 0) {
        channel.wait(channel.from(entry.rank).ready[ring.slot(entry.ticket)],
                     Ring::done(entry.ticket), entry.rank, Phase::kRow);
      }
      stage.load_slot(channel.ring(channel.rank()) + ring.offset(entry.ticket), ring.slot_bytes);
    }
    feeder.add({.weight = weight,
                .ticket = entry.ticket,
                .has_row = entry.term != Term::kZero,
                .closes = entry.closes != 0});
    if (entry.closes) stage.store_row(args.slab, assignment / channel.shape().top_k);
  };
  feeder.stop_after(deal(
      args.routes.outgoing, assignments_of(channel, args.routes), team,
      [](const Outgoing& entry) { return entry.term != Term::kNone; }, add_term));
}

// Tells every peer how far the sums have come. One warp does it, so that the stamps only rise.
// It ends when the adders do, whose waits have deadlines.
__device__ void give_credit(const Channel& channel, int& consumed) {
  for (int told = 0;;) {
    // Pairs with the release in add(). Block scope: the writer is an adder.
    const int now =
        warp_group().shfl(BlockAtomic<int>(consumed).load(cuda::memory_order_acquire), 0);
    if (now == kAllConsumed) return;
    if (now == told) {
      __nanosleep(64);
      continue;
    }
    __syncwarp();
    for (int peer = this_lane(); peer < channel.shape().num_ranks; peer += kWarpSize) {
      channel.signal(channel.to(peer).consumed, now);
    }
    told = now;
  }
}

// `consumed` is null on all but one lane of the summing pipeline.
__device__ void add(const CombineArgs& args, Handover* handovers, Range stages, Team team,
                    int* consumed) {
  const auto observe = [&](const Step& step) {
    if (consumed == nullptr || (step.ticket < 0 && !step.stops)) return;
    // Pairs with the acquire in give_credit(). Steps come in ticket order.
    BlockAtomic<int>(*consumed).store(step.stops ? kAllConsumed : Ring::done(step.ticket),
                                      cuda::memory_order_release);
  };
  const int bytes = args.teams.ring.slot_bytes;
  switch (args.element) {
    case Element::kFloat32:
      return run_adder<float>(handovers, stages, bytes, team, observe);
    case Element::kFloat16:
      return run_adder<half>(handovers, stages, bytes, team, observe);
    case Element::kBFloat16:
      return run_adder<nv_bfloat16>(handovers, stages, bytes, team, observe);
  }
}

// Warps in order: folding stages, summing stages, folding adders, summing adders, credit.
__device__ void play_role(const CombineArgs& args, const Channel& channel, Handover* handovers,
                          int& consumed) {
  const CombineTeams& teams = args.teams;
  const int warp = this_warp();
  const int adder = warp - teams.stages();
  if (adder == 2 * teams.adders) return give_credit(channel, consumed);

  const bool folds = adder < 0 ? warp < teams.fold_stages : adder < teams.adders;
  const Range stages =
      folds ? Range{0, teams.fold_stages} : Range{teams.fold_stages, teams.stages()};
  if (adder >= 0) {
    const bool reports = adder == teams.adders && this_lane() == 0;
    return add(args, handovers, stages, {adder % teams.adders, teams.adders},
               reports ? &consumed : nullptr);
  }

  const Team team{warp - stages.begin, stages.size()};
  Stage stage(stage_buffer(warp, teams.ring.slot_bytes), handovers[warp].loaded, args.link);
  const Feeder feeder(stage, handovers[warp], team);
  return folds ? fold(args, channel, stage, feeder, team) : sum(args, channel, stage, feeder, team);
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Channel::State state;
  __shared__ Handover handovers[kMaxWarps];
  __shared__ int consumed;
  if (threadIdx.x < args.teams.stages()) handovers[threadIdx.x].init(args.teams.adders);
  if (threadIdx.x == 0) consumed = 0;
  const Channel channel(args.link, args.signature, state);

  if (args.weights) offer_weights(channel, args.routes, args.weights);
  if (channel.greet()) play_role(args, channel, handovers, consumed);

  if (channel.finish()) return;
  fill_rows(args.slab, {0, args.routes.num_tokens}, kPoison, all_warps_of_block());
}

}  // namespace

cudaError_t combine(cudaStream_t stream, const Link& link, const Routes& routes,
                    const Transfer& transfer, Element element, const float* weights) {
  const Signature signature =
      sign(Operation::kCombine, {routes.num_tokens, routes.num_rows, transfer.row_bytes,
                                 int64_t(element), weights != nullptr});
  for (const Slab& slab : split_into_slabs(transfer)) {
    const CombineTeams teams = combine_teams(link.shape, slab.bytes);
    combine_kernel<<<link.shape.num_channels, teams.warps() * kWarpSize, teams.shared_bytes(),
                     stream>>>({link, signature, routes, slab, element, weights, teams});
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  return cudaSuccess;
}

const void* combine_entry() { return reinterpret_cast<const void*>(combine_kernel); }

}  // namespace jax_ep

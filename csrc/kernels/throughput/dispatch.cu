// Dispatch. A rank sends each token once to each other node that wants it, and writes each item
// once into a ring of its own. Every peer that wants the item reads it from there once, and writes
// it to each row that needs it.
#include "csrc/kernels/rows.cuh"
#include "csrc/kernels/throughput/relay.cuh"

namespace jax_ep::throughput {
namespace {

struct DispatchArgs : Args {
  Parcel parcel;
  DispatchTeams teams;
  bool zero_tail;
};

// Lanes call `visit(peer)` for each of the item's rows on another rank. Says if there was any.
template <typename Visit>
__device__ bool for_each_peer(const DispatchArgs& args, int item, Visit visit) {
  bool any = false;
  for (int position = this_lane(); position < args.link.shape.top_k; position += kWarpSize) {
    const Outgoing entry = args.outgoing(item)[position];
    if (entry.row < 0 || entry.rank == args.link.place) continue;
    visit(entry.rank);
    any = true;
  }
  return __any_sync(kAllLanes, any);
}

__device__ void export_tokens(const DispatchArgs& args, const BlockPipes& pipes, Progress& progress,
                              Stage& stage, Team team) {
  for_each_in_team({0, args.tokens().size()}, team, [&](int token) {
    const int round = args.round_of(token);
    stage.await_stores();
    progress.begin(round);
    load_token(stage, args.parcel, args.tokens().begin + token);
    deal(
        args.leaving(round), {0, args.link.shape.num_nodes()}, Team{},
        [&](Crossing crossing) { return args.holds(crossing, token); },
        [&](Crossing crossing, int node) {
          if (!pipes.mailbox(round, node).await_room()) return;
          const int offset = args.place_in(crossing, token) * args.parcel.bytes;
          stage.store_slot(pipes.staging(round, node) + offset, args.parcel.bytes,
                           ptx::Reuse::kStream);
        });
    stage.await_loads();
  });
  stage.await_stores();
}

template <bool kNetwork>
__device__ void load_item(const DispatchArgs& args, const BlockPipes& pipes, Progress& progress,
                          Stage& stage, const Item& item) {
  if (kNetwork) progress.begin(item.step);
  if (!kNetwork || item.node == args.link.node)
    return load_token(stage, args.parcel, args.tokens().begin + item.token);
  pipes.mailbox(item.step, item.node).await_message();
  stage.load_slot(pipes.landing(item.step, item.node) + item.place * args.parcel.bytes,
                  args.parcel.bytes);
}

template <bool kNetwork>
__device__ void send(const DispatchArgs& args, const Channel& channel, const BlockPipes& pipes,
                     Progress& progress, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const Range items = args.spans().items;

  for_each_in_team({0, items.size()}, team, [&](int turn) {
    const int item = items.begin + turn, slot = ring.slot(turn);
    load_item<kNetwork>(args, pipes, progress, stage, args.item<kNetwork>(item));

    const bool leaves = for_each_peer(args, item, [](int) {});
    // Also when this item stays at home: the slot's next user looks back only one turn.
    if (const int previous = ring.predecessor(turn); previous >= 0) {
      for_each_peer(args, items.begin + previous, [&](int peer) {
        channel.wait(channel.from(peer).freed[slot], Ring::done(previous), peer, Phase::kFreeSlot);
      });
    }
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (leaves && __all_sync(kAllLanes, channel.ok())) {
      stage.store_slot(channel.ring(channel.place()) + ring.offset(turn), args.parcel.bytes,
                       ptx::Reuse::kRing);
      stage.await_stores();
      for_each_peer(args, item, [&](int peer) {
        channel.signal(channel.to(peer).ready[slot], Ring::done(turn));
      });
    }

    stage.await_loads();
    deal(
        args.outgoing(item), {0, channel.shape().top_k}, Team{},
        [](const Outgoing& entry) { return entry.term == Term::kOwnRow; },
        [&](const Outgoing& entry, int) { store_row(stage, args.parcel, entry.row); });
  });
}

__device__ void receive(const DispatchArgs& args, const Channel& channel, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const auto take_item = [&](const Incoming& last, int index) {
    const int peer = last.rank, turn = last.index, slot = ring.slot(turn);
    if (this_lane() == 0)
      channel.wait(channel.from(peer).ready[slot], Ring::done(turn), peer, Phase::kRow);
    stage.load_slot(channel.ring(peer) + ring.offset(turn), args.parcel.bytes);
    place_token(stage, args.parcel, args.incoming(), last, index);
    if (this_lane() == 0) channel.signal(channel.to(peer).freed[slot], Ring::done(turn));
  };
  deal(
      args.incoming(), args.spans().incoming, team,
      [](const Incoming& entry) { return entry.closes != 0; }, take_item);
}

// Warps in order: senders, exporters, receivers, and those that serve the pipes.
template <bool kNetwork>
__device__ void play_role(const DispatchArgs& args, const Channel& channel, Progress& progress) {
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const DispatchTeams& teams = args.teams;
  const Range senders{0, teams.senders}, exporters{senders.end, senders.end + teams.exporters};
  const int warp = this_warp();
  const BlockPipes pipes(channel, args.link, args.link.layout.row_pipes);
  if (kNetwork && warp >= teams.stages()) {
    const Freight freight{args.leaving(0), args.parcel.bytes, exporters, senders, 0};
    return serve_pipes(args, pipes, progress, freight, warp - teams.stages());
  }

  Stage stage(stage_buffer(warp, teams.stage_bytes), loaded[warp], args.link);
  if (warp < senders.end) {
    send<kNetwork>(args, channel, pipes, progress, stage, {warp, teams.senders});
  } else if (kNetwork && warp < exporters.end) {
    export_tokens(args, pipes, progress, stage, {warp - exporters.begin, teams.exporters});
  } else {
    receive(args, channel, stage, {warp - exporters.end, teams.receivers});
  }
  progress.begin(Progress::kDone);
}

// Without the network's code, everything fits in registers.
template <bool kNetwork>
__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Call::State state;
  __shared__ Progress progress;
  progress.reset();
  const Channel channel(args.link, args.signature, state);

  if (channel.greet()) {
    play_role<kNetwork>(args, channel, progress);
    pad(args.parcel, args.extents(), channel.shape().local_experts(), args.zero_tail);
    BlockPipes::advance(args.link, args.link.layout.row_pipes, args.timetable().rounds());
  }
  if (!channel.finish()) poison(args.parcel, args.num_rows);
}

const bool kListed = list_kernels(dispatch_kernel<false>, dispatch_kernel<true>);

}  // namespace

cudaError_t enqueue(const Site& site, const DispatchCall& call) {
  const Shape& shape = site.link.shape;
  for (const Parcel& parcel : pack(call.cargo, slot_limit(shape))) {
    const DispatchTeams teams = dispatch_teams(shape, parcel);
    const DispatchArgs args{Args::of(site, signature_of(Operation::kDispatch, site, parcel)),
                            parcel, teams, call.zero_tail};
    const auto kernel = shape.has_network() ? dispatch_kernel<true> : dispatch_kernel<false>;
    const cudaError_t error =
        launch(site, kernel, teams.warps() * kWarpSize, teams.shared_bytes(), args);
    if (error) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::throughput

// Dispatch. A rank sends each token once to each other node that wants it, and writes each item
// once into a ring of its own. Every peer that wants the item reads it from there once, and writes
// it to each row that needs it.
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/throughput/network_staging.cuh"
#include "csrc/kernels/throughput/scaling.cuh"
#include "csrc/protocol/dispatch_teams.h"

namespace jax_ep::throughput {
namespace {

struct DispatchArgs : Args {
  PackedRow packed;
  DispatchTeams teams;
  bool zero_tail;
  Scaling scaling;
};

// An item's assignments, shared out among the lanes. The first of each is loaded at once, since a
// load after a wait has to go to L2.
class Assignments {
 public:
  // There are none if `item` is negative.
  __device__ Assignments(const DispatchArgs& args, int item)
      : all_(args.outgoing(max(item, 0))),
        size_(item < 0 ? 0 : args.handle.shape.top_k),
        first_(at(this_lane())) {}

  // Lanes call `visit(peer)` for each row on a rank other than `own`. Says if there was any.
  template <typename Visit>
  __device__ bool for_each_peer(int own, Visit visit) const {
    bool any = false;
    for_each([&](Target target) {
      if (target.row < 0 || target.rank == own) return;
      visit(target.rank);
      any = true;
    });
    return __any_sync(kAllLanes, any);
  }

  // The whole warp calls `visit(row)` for each row on `own`.
  template <typename Visit>
  __device__ void for_each_row(int own, Visit visit) const {
    for_each([&](Target target) {
      for (unsigned lanes = __ballot_sync(kAllLanes, target.row >= 0 && target.rank == own);
           lanes != 0; lanes &= lanes - 1) {
        visit(__shfl_sync(kAllLanes, target.row, __ffs(lanes) - 1));
      }
    });
  }

 private:
  struct Target {
    int row;
    int rank;
  };

  __device__ Target at(int position) const {
    return position < size_ ? Target{all_[position].row, all_[position].rank} : Target{-1, -1};
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 1
    for (int base = 0; base < size_; base += kWarpSize)
      visit(base == 0 ? first_ : at(base + this_lane()));
  }

  const Outgoing* const all_;
  const int size_;
  const Target first_;
};

__device__ void scale_into(const DispatchArgs& args, const Stage& stage, int row) {
  store_scaled(stage, args.packed.parts[0], args.scaling, row);
}

__device__ void export_tokens(const DispatchArgs& args, const NetworkStaging& staging,
                              Progress& progress, Stage& stage, Team team) {
  for_each_in_team({0, args.tokens().size()}, team, [&](int token) {
    const int round = args.round_of(token);
    stage.await_stores();
    progress.begin(round);
    load_token(stage, args.packed, args.tokens().begin + token);
    deal(
        args.leaving(round), {0, args.handle.shape.num_nodes()}, Team{},
        [&](RoundTokens tokens_sent) { return args.holds(tokens_sent, token); },
        [&](RoundTokens tokens_sent, int node) {
          if (std::byte* slot =
                  staging.leaving(round, node, args.row_in_message(tokens_sent, token)))
            stage.store_slot(slot, args.packed.bytes, ptx::Reuse::kStream);
        });
    stage.await_loads();
  });
  stage.await_stores();
}

template <bool kNetwork>
__device__ void load_item(const DispatchArgs& args, const NetworkStaging& staging,
                          Progress& progress, Stage& stage, const Item& item) {
  if (kNetwork) progress.begin(item.step);
  if (!kNetwork || item.node == args.handle.node)
    return load_token(stage, args.packed, args.tokens().begin + item.token);
  stage.load_slot(staging.arrived(item.step, item.node, item.message_row), args.packed.bytes);
}

template <bool kNetwork, bool kScales>
__device__ void send(const DispatchArgs& args, const Channel& channel,
                     const NetworkStaging& staging, Progress& progress, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const Range items = args.spans().items;
  const int own = channel.local_rank();

  for_each_in_team({0, items.size()}, team, [&](int number) {
    const int item = items.begin + number, slot = ring.slot(number),
              previous = ring.predecessor(number);
    const Assignments next(args, item), last(args, previous < 0 ? -1 : items.begin + previous);
    load_item<kNetwork>(args, staging, progress, stage, args.item<kNetwork>(item));
    channel.await_handshake();

    // Also when this item stays at home: the slot's next user looks back only one turn.
    last.for_each_peer(own, [&](int peer) {
      channel.wait(channel.from(peer).freed[slot], Ring::done(previous), peer, Phase::kFreeSlot);
    });
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (next.for_each_peer(own, [](int) {}) && __all_sync(kAllLanes, channel.ok())) {
      stage.store_slot(channel.ring(own) + ring.offset(number), args.packed.bytes,
                       ptx::Reuse::kRing);
      stage.await_stores();
    }
    stage.await_loads();
    // A plain store is only queued, so it can run beside the signal's fence. Scaling takes long.
    if (!kScales) next.for_each_row(own, [&](int row) { store_row(stage, args.packed, row); });
    next.for_each_peer(
        own, [&](int peer) { channel.signal(channel.to(peer).ready[slot], Ring::done(number)); });
    if (kScales) next.for_each_row(own, [&](int row) { scale_into(args, stage, row); });
  });
}

template <bool kScales>
__device__ void receive(const DispatchArgs& args, const Channel& channel, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const auto take_item = [&](const Incoming& last, int index) {
    const int peer = last.sender, number = last.item, slot = ring.slot(number);
    channel.await_handshake();
    if (this_lane() == 0)
      channel.wait(channel.from(peer).ready[slot], Ring::done(number), peer, Phase::kRow);
    // After a fault the peer may be gone, and its window with it.
    if (!__all_sync(kAllLanes, channel.ok())) return;
    stage.load_slot(channel.ring(peer) + ring.offset(number), args.packed.bytes);
    kScales ? stage.await_loads() : scatter_token(stage, args.packed, args.incoming(), last, index);
    if (this_lane() == 0) channel.credit(channel.to(peer).freed[slot], Ring::done(number));
    if (kScales)
      for_each_row(args.incoming(), last, index, [&](int row) { scale_into(args, stage, row); });
  };
  deal(
      args.incoming(), args.spans().incoming, team,
      [](const Incoming& entry) { return entry.closes != 0; }, take_item);
}

// Warps in order: senders, exporters, receivers, and those that serve the pipes.
template <bool kNetwork, bool kScales>
__device__ void play_role(const DispatchArgs& args, const Channel& channel, Progress& progress,
                          const PipeMemory& pipes) {
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const DispatchTeams& teams = args.teams;
  const Range senders{0, teams.senders}, exporters{senders.end, senders.end + teams.exporters};
  const int warp = this_warp();
  if (warp == teams.warps() - 1) channel.handshake_for_block(Channel::kNothing);
  const NetworkStaging staging(args, channel, progress, pipes, args.packed.bytes);
  if (kNetwork && staging.is_served_by(warp))
    return staging.serve({args.leaving(0), exporters, senders, 0}, warp);

  Stage stage(stage_memory() + teams.offset_of(warp), loaded[warp], args.handle);
  if (warp < senders.end) {
    send<kNetwork, kScales>(args, channel, staging, progress, stage, {warp, teams.senders});
  } else if (kNetwork && warp < exporters.end) {
    export_tokens(args, staging, progress, stage, {warp - exporters.begin, teams.exporters});
  } else {
    receive<kScales>(args, channel, stage, {warp - exporters.end, teams.receivers});
  }
  progress.begin(Progress::kDone);
}

// Without the network's code, everything fits in registers.
template <bool kNetwork, bool kScales>
__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Channel::State state;
  __shared__ Progress progress;
  __shared__ PipeMemory pipes;
  prefetch_arguments(args);
  progress.reset();
  const Channel channel(args.handle, args.signature, state);

  const bool has_dots = kScales && args.scaling.dots;
  if (kNetwork) NetworkStaging::prepare(channel, pipes);
  if (channel.all_ok()) {
    play_role<kNetwork, kScales>(args, channel, progress, pipes);
    pad(args.packed, args.extents(), channel.shape().local_experts(), args.zero_tail);
    if (has_dots) pad(args.scaling.dots, args.extents(), channel.shape().local_experts());
    if (kNetwork)
      advance_pipes(args.handle, args.handle.layout.row_pipes, args.schedule().rounds());
  }
  if (channel.finish()) return;
  poison(args.packed, args.num_rows);
  if (has_dots) poison(args.scaling.dots, args.num_rows);
}

// By whether there is a network, and whether the rows are scaled.
constexpr decltype(&dispatch_kernel<false, false>) kKernels[2][2] = {
    {dispatch_kernel<false, false>, dispatch_kernel<false, true>},
    {dispatch_kernel<true, false>, dispatch_kernel<true, true>}};
const bool kListed = list_kernels(kKernels[0][0], kKernels[0][1], kKernels[1][0], kKernels[1][1]);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const DispatchOp& op) {
  const Shape& shape = context.handle.shape;
  for (const PackedRow& packed : op.packed_rows) {
    if (!packed.fits(slot_limit(shape))) return cudaErrorInvalidValue;
    const DispatchTeams teams = dispatch_teams(shape, packed);
    const ptrdiff_t column =
        op.scaling.weights ? packed.parts[0].to - op.packed_rows[0].parts[0].to : 0;
    const DispatchArgs args{Args::of(context, signature_of(Operation::kDispatch, context, packed)),
                            packed, teams, op.zero_tail, op.scaling.from_byte(column)};
    const auto kernel = kKernels[shape.has_network()][op.scaling.weights != nullptr];
    const cudaError_t error =
        launch(context, kernel, teams.warps() * kWarpSize, teams.shared_bytes(), args);
    if (error) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::throughput

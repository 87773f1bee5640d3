// Dispatch. A rank sends each token once to each other node that wants it, and writes each item
// once into a ring of its own. Every peer that wants the item reads it from there once, and writes
// it to each row that needs it. Items go from the last to the first: protocol/schedule.h says why.
#include "csrc/protocol/dispatch_teams.h"
#include "csrc/transfers/common/rows.cuh"
#include "csrc/transfers/throughput/network_staging.cuh"
#include "csrc/transfers/throughput/scaling.cuh"

namespace jax_ep::throughput {
namespace {

struct DispatchArgs : Args {
  PackedRow packed;
  DispatchTeams teams;
  bool zero_tail;
  Scaling scaling;
  int last_turn = channel_tokens * nodes - 1;

  // An item's number in its rank's ring. `item` is counted from the channel's first.
  __device__ int turn_of(int item) const { return last_turn - item; }
};

constexpr Order kOrder = Order::kBackwards;

// Holds -i for each i of the range, and so meets them from the last to the first.
__device__ Range reversed(Range range) { return {1 - range.end, 1 - range.begin}; }

struct ReversedIncoming {
  const Incoming* entries;

  __device__ Incoming operator[](int negated) const { return entries[-negated]; }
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
      for_each_lane(target.row >= 0 && target.rank == own, target.row, visit);
    });
  }

  // The whole warp calls `visit(node, pipe_row)` for each other node that the item goes to.
  template <typename Visit>
  __device__ void for_each_node(Visit visit) const {
    for_each([&](Target target) {
      for_each_lane(target.crossing.node >= 0, target.crossing,
                    [&](Crossing each) { visit(each.node, each.pipe_row); });
    });
  }

 private:
  struct alignas(4) Crossing {
    int16_t node;  // -1 unless this is the token's first assignment to another node.
    int16_t pipe_row;
  };

  struct Target {
    int row;
    int rank;
    Crossing crossing;
  };

  __device__ Target at(int position) const {
    if (position >= size_) return {-1, -1, {-1, 0}};
    const Outgoing& entry = all_[position];
    return {entry.row,
            entry.rank,
            {entry.term == Term::kRemote ? entry.node : int16_t(-1), entry.pipe_row}};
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
  store_scaled(stage, args.packed.fields[0], args.scaling, row);
}

template <bool kNetwork>
__device__ void load_item(const DispatchArgs& args, const NetworkStaging& staging, Stage& stage,
                          const Item& item) {
  if (!kNetwork || item.node == args.handle.node)
    return load_token(stage, args.packed, args.tokens().begin + item.token);
  stage.load_slot(staging.arrived(item.step, item.node, item.pipe_row), args.packed.bytes);
}

// Writes the stage's token into a message to each other node that wants it. Says if any does.
__device__ bool export_token(const DispatchArgs& args, const NetworkStaging& staging, Stage& stage,
                             const Item& item, const Assignments& assignments) {
  bool any = false;
  assignments.for_each_node([&](int node, int pipe_row) {
    if (std::byte* slot = staging.leaving(item.step, node, pipe_row))
      stage.store_slot(slot, args.packed.bytes, ptx::Reuse::kStream);
    any = true;
  });
  return any;
}

template <bool kNetwork, bool kScales>
__device__ void send(const DispatchArgs& args, const Channel& channel,
                     const NetworkStaging& staging, Progress& progress, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const Range items = args.spans().items;
  const int own = channel.local_rank();
  const auto time_at = [&](int index) {
    return index < items.begin ? Progress::kDone : time_of(args.items()[index].step, kOrder);
  };

  if (kNetwork) progress.begin(time_at(items.end - 1 - team.member));
  for_each_in_team(reversed(items), team, [&](int negated) {
    const int index = -negated, turn = args.turn_of(index - args.first_item());
    const int slot = ring.slot(turn), previous = ring.predecessor(turn);
    const Assignments next(args, index),
        last(args, index + ring.num_slots < items.end ? index + ring.num_slots : -1);
    const Item item = args.item<kNetwork>(index);
    const int next_time = kNetwork ? time_at(index - team.size) : 0;
    load_item<kNetwork>(args, staging, stage, item);
    // The messages do not wait for the node's own part, so the link starts sooner.
    if (kNetwork) {
      if (export_token(args, staging, stage, item, next)) stage.await_stores();
      stage.await_loads();
      progress.begin(next_time);
    }
    channel.await_handshake();

    // Also when this item stays at home: the slot's next user looks back only one turn.
    last.for_each_peer(own, [&](int peer) {
      channel.wait(channel.from(peer).freed[slot], Ring::done(previous), peer, WaitKind::kFreeSlot);
    });
    // After a fault the slot is left alone, since a late peer may yet read it.
    const bool is_shared =
        next.for_each_peer(own, [](int) {}) && __all_sync(kAllLanes, channel.ok());
    if (is_shared) {
      stage.store_slot(channel.ring(own) + ring.offset(turn), args.packed.bytes, ptx::Reuse::kRing);
      stage.await_stores();
    }
    stage.await_loads();
    // A plain store is only queued, so it can run beside the signal's fence. Scaling takes long.
    if (!kScales) next.for_each_row(own, [&](int row) { store_row(stage, args.packed, row); });
    next.for_each_peer(
        own, [&](int peer) { channel.signal(channel.to(peer).ready[slot], Ring::done(turn)); });
    if (kScales) next.for_each_row(own, [&](int row) { scale_into(args, stage, row); });
  });
}

template <bool kScales>
__device__ void receive(const DispatchArgs& args, const Channel& channel, Stage& stage, Team team) {
  const Ring ring = args.teams.ring;
  const auto take_item = [&](const Incoming& last, int index) {
    const int peer = last.sender, turn = args.turn_of(last.item), slot = ring.slot(turn);
    channel.await_handshake();
    if (this_lane() == 0)
      channel.wait(channel.from(peer).ready[slot], Ring::done(turn), peer, WaitKind::kRow);
    // After a fault the peer may be gone, and its window with it.
    if (!__all_sync(kAllLanes, channel.ok())) return;
    stage.load_slot(channel.ring(peer) + ring.offset(turn), args.packed.bytes);
    kScales ? stage.await_loads() : scatter_token(stage, args.packed, args.incoming(), last, index);
    if (this_lane() == 0) channel.credit(channel.to(peer).freed[slot], Ring::done(turn));
    if (kScales)
      for_each_row(args.incoming(), last, index, [&](int row) { scale_into(args, stage, row); });
  };
  deal(
      ReversedIncoming{args.incoming()}, reversed(args.spans().incoming), team,
      [](const Incoming& entry) { return entry.closes != 0; },
      [&](const Incoming& last, int negated) { take_item(last, -negated); });
}

// Warps in order: senders, receivers, and those that serve the pipes.
template <bool kNetwork, bool kScales>
__device__ void play_role(const DispatchArgs& args, const Channel& channel, Progress& progress,
                          const NetworkStaging::Memory& pipes) {
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const DispatchTeams& teams = args.teams;
  const int warp = this_warp();
  if (warp == teams.warps() - 1) channel.handshake_for_block(Channel::kNothing);
  const NetworkStaging staging(args, channel, progress, pipes, args.packed.bytes, kOrder);
  if (kNetwork && staging.is_served_by(warp)) return staging.serve({0, teams.senders}, warp);

  Stage stage(stage_memory() + teams.offset_of(warp), loaded[warp], args.handle.bulk_copies);
  if (warp < teams.senders) {
    send<kNetwork, kScales>(args, channel, staging, progress, stage, {warp, teams.senders});
  } else {
    receive<kScales>(args, channel, stage, {warp - teams.senders, teams.receivers});
  }
  progress.begin(Progress::kDone);
}

// Without the network's code, everything fits in registers.
template <bool kNetwork, bool kScales>
__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Channel::State state;
  __shared__ Progress progress;
  __shared__ NetworkStaging::Memory pipes;
  prefetch_arguments(args);
  progress.reset();
  const Channel channel(args.handle, args.signature, state);

  const bool has_dots = kScales && args.scaling.dots;
  if (kNetwork) NetworkStaging::prepare(channel, pipes, true);
  if (channel.all_ok()) {
    play_role<kNetwork, kScales>(args, channel, progress, pipes);
    pad(args.packed, args.extents(), channel.shape().local_experts(), args.zero_tail);
    if (has_dots) pad(args.scaling.dots, args.extents(), channel.shape().local_experts());
    if (kNetwork) NetworkStaging::finish(args.handle, pipes);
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

cudaError_t enqueue(const Context& context, const DispatchOp& op) {
  const Shape& shape = context.handle.shape;
  const auto kernel = kKernels[shape.has_network()][op.scaling.weights != nullptr];
  return enqueue_rows(context, op, [&](const Args& args, const PackedRow& packed) {
    const DispatchTeams teams = dispatch_teams(shape, packed);
    const ptrdiff_t column =
        op.scaling.weights ? packed.fields[0].to - op.packed_rows[0].fields[0].to : 0;
    return launch(context, kernel, teams.warps() * kWarpSize, teams.shared_bytes(),
                  {args, packed, teams, op.zero_tail, op.scaling.from_byte(column)});
  });
}

}  // namespace jax_ep::throughput

// Dispatch. A rank sends each token once to each other node that wants it, and writes each item
// once into a ring of its own. Every peer that wants the item reads it from there once, and writes
// it to each row that needs it. Items go from the last to the first: protocol/schedule.h says why.
#include "csrc/protocol/dispatch_loops.h"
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
  RingTurns turns{channel_tokens, nodes};
};

struct ReversedIncoming {
  const Incoming* entries;

  __device__ Incoming operator[](int negated) const { return entries[-negated]; }
};

// An item's assignments, shared out among the lanes. Each lane loads its first one right away,
// since a load after a wait has to go to L2.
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

// What both loops of protocol/dispatch_loops.h need of a warp.
template <bool kScales>
struct CopyingWarp {
  const DispatchArgs& args;
  const Channel& channel;
  Stage& stage;

  __device__ const Ring& ring() const { return args.teams.ring; }
  __device__ bool ok() const { return __all_sync(kAllLanes, channel.ok()); }
  __device__ void load_slot(const std::byte* slot) const {
    stage.load_slot(slot, args.packed.bytes);
  }
  __device__ void store_slot(std::byte* slot, ptx::Reuse reuse = ptx::Reuse::kRing) const {
    stage.store_slot(slot, args.packed.bytes, reuse);
  }
  __device__ void await_loads() const { stage.await_loads(); }
  __device__ void await_stores() const { stage.await_stores(); }

  __device__ void write_row(int row) const {
    if constexpr (kScales) {
      store_scaled(stage, args.packed.fields[0], args.scaling, row);
    } else {
      store_row(stage, args.packed, row);
    }
  }
};

template <bool kNetwork, bool kScales>
struct SendingWarp : CopyingWarp<kScales> {
  using CopyingWarp<kScales>::args;

  const NetworkStaging& staging;
  Progress& progress;

  __device__ const Range& items() const { return args.spans().items; }
  __device__ int first_item() const { return args.first_item(); }
  __device__ Item item(int index) const { return args.template item<kNetwork>(index); }
  __device__ int step_of(int index) const { return args.items()[index].step; }
  __device__ Assignments assignments(int index) const { return {args, index}; }
  __device__ void begin(int time) const { progress.begin(time); }

  __device__ void load_item(const Item& item) const {
    if (!kNetwork || item.node == args.handle.node)
      return load_token(this->stage, args.packed, args.tokens().begin + item.token);
    this->load_slot(staging.arrived(item.step, item.node, item.pipe_row));
  }

  __device__ bool export_item(const Item& item, const Assignments& assignments) const {
    bool any = false;
    assignments.for_each_node([&](int node, int pipe_row) {
      if (std::byte* slot = staging.leaving(item.step, node, pipe_row))
        this->store_slot(slot, ptx::Reuse::kStream);
      any = true;
    });
    return any;
  }

  __device__ void write_rows(const Assignments& assignments, int own) const {
    assignments.for_each_row(own, [&](int row) { this->write_row(row); });
  }
};

// An item is named by the last of its entries in the incoming routes.
template <bool kScales>
struct ReceivingWarp : CopyingWarp<kScales> {
  using CopyingWarp<kScales>::args;

  Team team;

  __device__ static int lane() { return this_lane(); }

  template <typename Visit>
  __device__ void for_each_incoming(Visit visit) const {
    deal(
        ReversedIncoming{args.incoming()}, reversed(args.spans().incoming), team,
        [](const Incoming& entry) { return entry.closes != 0; },
        [&](const Incoming& last, int negated) { visit(last, -negated); });
  }

  __device__ void write_rows(const Incoming& last, int index) const {
    for_each_row(args.incoming(), last, index, [&](int row) { this->write_row(row); });
  }
};

// The block's first warps send, the next ones receive, and the last ones serve the pipes.
template <bool kNetwork, bool kScales>
__device__ void play_role(const DispatchArgs& args, const Channel& channel, Progress& progress,
                          const NetworkStaging::Memory& pipes) {
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const DispatchTeams& teams = args.teams;
  const int warp = this_warp();
  if (warp == teams.warps() - 1) channel.handshake_for_block(Channel::kNothing);
  const NetworkStaging staging(args, channel, progress, pipes, args.packed.bytes, kDispatchOrder);
  if (kNetwork && staging.is_served_by(warp)) return staging.serve({0, teams.senders}, warp);

  Stage stage(stage_memory() + teams.offset_of(warp), loaded[warp], args.handle.bulk_copies);
  if (warp < teams.senders) {
    const SendingWarp<kNetwork, kScales> sender{{args, channel, stage}, staging, progress};
    send_items<kNetwork, kScales>(channel, args.turns, {warp, teams.senders}, sender);
  } else {
    const ReceivingWarp<kScales> receiver{{args, channel, stage},
                                          {warp - teams.senders, teams.receivers}};
    receive_items<kScales>(channel, args.turns, receiver);
  }
  progress.begin(kEndOfTime);
}

// The kernel for one node omits the network's code, so that everything fits in registers.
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

// Indexed by whether there is a network, and then by whether the rows are scaled.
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

// Combine, as two pipelines in each block. One folds the rows that another rank's item has here
// into a partial sum, and writes that to a ring on that rank. The other sums this rank's items, and
// sends those of other nodes home. So a token's rows in a node cross the network as one.
#include "csrc/kernels/common/pipeline.cuh"
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/throughput/network_staging.cuh"

namespace jax_ep::throughput {
namespace {

struct CombineArgs : Args {
  PackedRow packed;
  Element element;
  const float* weights;
  bool weights_by_token;
  CombineTeams teams;

  __device__ const Columns& columns() const { return packed.parts[0]; }
};

__device__ void offer_weights(const CombineArgs& args, const Channel& channel) {
  const int top_k = channel.shape().top_k;
  for_each_by_threads({args.tokens().begin * top_k, args.tokens().end * top_k},
                      [&](int i) { channel.weights(channel.local_rank())[i] = args.weights[i]; });
}

__device__ float weight_of(const CombineArgs& args, const Channel& channel, const Incoming& entry) {
  if (args.weights_by_token) return args.weight_at_source(channel, entry);
  return args.weights ? args.weights[entry.row] : 1.0f;
}

// In shared memory.
struct SharedState {
  StageSync syncs[kMaxPipelineStages];
  Progress progress;
  int consumed;  // The tickets whose partial sums have been read.
  PipeMemory pipes;
};

constexpr int kAllConsumed = -1;

__device__ void fold(const CombineArgs& args, const Channel& channel, Producer& producer,
                     Team team) {
  const Ring& ring = args.teams.ring;

  // Partial sums are announced after the next loads have been issued, so that the two overlap.
  int peer = -1, ticket = 0;
  const auto announce = [&] {
    if (!__any_sync(kAllLanes, peer >= 0)) return;
    producer.stage.await_stores();
    if (peer >= 0) channel.signal(channel.to(peer).ready[ring.slot(ticket)], Ring::done(ticket));
    peer = -1;
  };

  // The credit for one sum may depend on an earlier one of its batch, so those go before any wait.
  const auto store_sums = [&](const Incoming& entry, BatchLane lane) {
    for (bool waits = lane.is_taken() && entry.closes; __any_sync(kAllLanes, waits);) {
      announce();
      const bool has_room = channel.wait_for_first(waits, channel.from(entry.sender).consumed,
                                                   Ring::done(ring.predecessor(entry.ticket)),
                                                   entry.sender, Phase::kFreeSlot);
      // After a fault the slot is left alone, since a late peer may yet read it.
      if (!__all_sync(kAllLanes, channel.ok())) return;
      std::byte* slot = channel.ring(entry.sender) + ring.offset(entry.ticket);
      producer.stage.order_against_signals();
      producer.stage.store_each(producer.copy(lane, has_room, slot, ring.slot_bytes),
                                ptx::Reuse::kRing);
      if (has_room) peer = entry.sender, ticket = entry.ticket, waits = false;
    }
  };

  const auto fold_rows = [&](const Incoming& entry, BatchLane lane) {
    producer.load_rows(lane, true, args.columns(), entry.row);
    channel.await_handshake();
    const float weight = lane.is_taken() && channel.ok() ? weight_of(args, channel, entry) : 0;
    announce();
    producer.add(lane, {weight, true, entry.closes != 0, -1});
    store_sums(entry, lane);
  };
  const bool is_next = deal_batches(args.incoming(), args.spans().incoming, team,
                                    args.teams.stages.batch, Everything{}, fold_rows);
  announce();
  producer.stop(is_next);
}

// A term of a sum, in as few registers as may be.
struct SumTerm {
  int row;  // Or its row in a message.
  int ticket;
  int destination;  // A token of the channel, or a row in a message.
  int step;
  uint32_t source : 13;  // A rank of this node, or another node.
  uint32_t home : 13;    // The token's node.
  Term term : 3;
  uint32_t closes : 3;
};

template <bool kNetwork>
struct SumTerms {
  const CombineArgs& args;

  __device__ SumTerm operator[](int index) const {
    const Outgoing entry = args.outgoing()[index];
    const Item item = args.item<kNetwork>(index / args.handle.shape.top_k);
    const bool remote = kNetwork && entry.term == Term::kRemote;
    const bool stays = !kNetwork || item.node == args.handle.node;
    return {remote ? entry.message_row : entry.row,
            entry.ticket,
            stays ? item.token : item.message_row,
            item.step,
            uint32_t(remote ? entry.node : entry.rank),
            uint32_t(item.node),
            entry.term,
            entry.closes};
  }
};

template <bool kNetwork>
__device__ void sum(const CombineArgs& args, const Channel& channel, const NetworkStaging& staging,
                    Progress& progress, Producer& producer, Team team) {
  const Ring& ring = args.teams.ring;
  const Columns& columns = args.columns();
  const int top_k = channel.shape().top_k, bytes = args.packed.bytes;
  Stage& stage = producer.stage;
  int step = 0;
  const auto any = [](BatchLane lane, bool flag) {
    return __any_sync(kAllLanes, lane.is_taken() && flag);
  };

  const auto load_sums = [&](const SumTerm& each, BatchLane lane) {
    const bool is_partial = each.term == Term::kPartial;
    const bool is_remote = kNetwork && each.term == Term::kRemote;
    if (!any(lane, is_partial || is_remote)) return;
    const std::byte* slot = channel.ring(channel.local_rank()) + ring.offset(max(each.ticket, 0));
    if (lane.is_taken() && is_partial) {
      channel.wait(channel.from(each.source).ready[ring.slot(each.ticket)], Ring::done(each.ticket),
                   each.source, Phase::kRow);
    }
    if (kNetwork && any(lane, is_remote)) {
      const std::byte* landed = staging.arrived(step - Schedule::kLag, each.source, each.row);
      if (is_remote) slot = landed;
    }
    stage.order_against_signals();
    stage.load_each(producer.copy(lane, is_partial || is_remote, slot, bytes));
  };
  const auto store_sums = [&](const SumTerm& each, BatchLane lane) {
    if (!any(lane, each.closes)) return;
    const bool leaves = kNetwork && each.home != args.handle.node;
    std::byte* to = columns.output(args.tokens().begin + each.destination);
    if (kNetwork && any(lane, each.closes && leaves)) {
      std::byte* slot = staging.leaving(step, each.home, each.destination);
      if (leaves) to = slot;
      stage.order_against_signals();
    }
    stage.store_each(producer.copy(lane, each.closes && to, to, leaves ? bytes : columns.bytes),
                     ptx::Reuse::kStream);
  };
  const auto add_terms = [&](const SumTerm& each, BatchLane lane) {
    if (const int now = kNetwork ? __shfl_sync(kAllLanes, each.step, 0) : 0; now != step) {
      stage.await_stores();
      progress.begin(step = now);
    }
    const bool is_own = lane.is_taken() && each.term == Term::kOwnRow;
    producer.load_rows(lane, is_own, columns, each.row);
    const float weight =
        is_own && args.weights ? args.weights[args.weights_by_token ? lane.index : each.row] : 1.0f;
    channel.await_handshake();
    load_sums(each, lane);
    producer.add(lane, {weight, each.term != Term::kZero, each.closes != 0, each.ticket});
    store_sums(each, lane);
  };

  const Range items = args.spans().items;
  producer.stop(deal_batches(
      SumTerms<kNetwork>{args}, {items.begin * top_k, items.end * top_k}, team,
      args.teams.stages.batch, [](const SumTerm& each) { return each.term != Term::kNone; },
      add_terms, [](const SumTerm& each) { return each.step; }));
  stage.await_stores();
  progress.begin(Progress::kDone);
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
    for (int peer = this_lane(); peer < channel.peers(); peer += kWarpSize) {
      channel.credit(channel.to(peer).consumed, now);
    }
    told = now;
  }
}

// One lane of the summing pipeline `reports` what it has consumed.
__device__ void add(const CombineArgs& args, SharedState& shared, Range stages, Team team,
                    bool reports) {
  const auto observe = [&](const BatchHeader& step) {
    if (!reports || (step.ticket < 0 && step.size > 0)) return;
    // Pairs with the acquire in give_credit(). Steps come in ticket order.
    BlockAtomic<int>(shared.consumed)
        .store(step.size == 0 ? kAllConsumed : Ring::done(step.ticket), cuda::memory_order_release);
  };
  run_adder(args.element, args.teams.stages, shared.syncs, stages, team, observe);
}

// Warps in order: folding stages, summing stages, folding adders, summing adders, credit,
// and those that serve the pipes.
template <bool kNetwork>
__device__ void play_role(const CombineArgs& args, const Channel& channel, SharedState& shared) {
  const CombineTeams& teams = args.teams;
  const Range folding{0, teams.fold_stages}, summing{teams.fold_stages, teams.stages.count};
  const int warp = this_warp(), adder = warp - teams.stages.count,
            helper = adder - 2 * teams.adders;
  if (helper == 0) {
    channel.handshake_for_block(args.weights_by_token ? Channel::kWrites : Channel::kNothing);
    return give_credit(channel, shared.consumed);
  }

  const bool folds = adder < 0 ? warp < folding.end : adder < teams.adders;
  const Range stages = folds ? folding : summing;
  if (adder >= 0 && helper < 0) {
    const bool reports = adder == teams.adders && this_lane() == 0;
    return add(args, shared, stages, {folds ? adder : adder - teams.adders, teams.adders}, reports);
  }

  const NetworkStaging staging(args, channel, shared.progress, shared.pipes, args.packed.bytes);
  if (kNetwork && staging.is_served_by(warp))
    return staging.serve({args.arriving(0), summing, summing, Schedule::kLag}, warp);

  const Team team{warp - stages.begin, stages.size()};
  Producer producer(teams.stages, shared.syncs, warp, args.handle);
  if (folds) return fold(args, channel, producer, team);
  sum<kNetwork>(args, channel, staging, shared.progress, producer, team);
}

// Without the network's code, everything fits in registers.
template <bool kNetwork>
__global__ void __launch_bounds__(max_combine_warps(kNetwork) * kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Channel::State state;
  __shared__ SharedState shared;
  if (threadIdx.x < args.teams.stages.count) shared.syncs[threadIdx.x].init(args.teams.adders);
  if (threadIdx.x == 0) shared.consumed = 0;
  shared.progress.reset();
  const Channel channel(args.handle, args.signature, state);

  if (args.weights_by_token && channel.ok()) offer_weights(args, channel);
  if (kNetwork) NetworkStaging::prepare(channel, shared.pipes);
  if (channel.all_ok()) {
    play_role<kNetwork>(args, channel, shared);
    if (kNetwork)
      advance_pipes(args.handle, args.handle.layout.row_pipes, args.schedule().rounds());
  }
  if (!channel.finish()) poison(args.packed, args.num_tokens);
}

const bool kListed = list_kernels(combine_kernel<false>, combine_kernel<true>);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const CombineOp& op) {
  const Shape& shape = context.handle.shape;
  for (const PackedRow& packed : pack({{op.columns}}, slot_limit(shape))) {
    const CombineTeams teams = combine_teams(shape, packed);
    const Signature signature = signature_of(Operation::kCombine, context, packed,
                                             2 * int(op.element) + op.weights_by_token);
    const CombineArgs args{Args::of(context, signature), packed, op.element, op.weights,
                           op.weights_by_token,          teams};
    const auto kernel = shape.has_network() ? combine_kernel<true> : combine_kernel<false>;
    const cudaError_t error =
        launch(context, kernel, teams.warps() * kWarpSize, teams.shared_bytes(), args);
    if (error) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::throughput

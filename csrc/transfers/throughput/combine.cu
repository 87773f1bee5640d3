// Combine, as two pipelines in each block. One folds the rows that another rank's item has here
// into a partial sum, and writes that to a ring on that rank. The other sums this rank's items, and
// sends those of other nodes home. So a token's rows in a node cross the network as one.
#include "csrc/transfers/common/rows.cuh"
#include "csrc/transfers/throughput/adder.cuh"
#include "csrc/transfers/throughput/combine.cuh"
#include "csrc/transfers/throughput/weights.cuh"

namespace jax_ep::throughput {
namespace {

// Leaves the weights of the channel's items in the window, where the stages look for them.
template <bool kNetwork>
__device__ void fetch_weights(const CombineArgs& args, const Channel& channel,
                              const ControlMessages& messages) {
  float* words = channel.weights(channel.local_rank());
  if (kNetwork) {
    return offer_weights(args, messages, args.weights,
                         [&](const Outgoing&, int index) -> float& { return words[index]; });
  }
  const int top_k = channel.shape().top_k;
  for_each_by_threads({args.tokens().begin * top_k, args.tokens().end * top_k},
                      [&](int i) { words[i] = args.weights[i]; });
}

// In shared memory.
struct SharedState {
  StageSync syncs[kMaxPipelineStages];
  Progress progress;
  int consumed;  // The tickets whose partial sums have been read.
  NetworkStaging::Memory pipes;
};

template <bool kNetwork>
__device__ void add(const CombineArgs& args, SharedState& shared, bool sums, int member) {
  const Range stages = sums ? args.teams.summing() : args.teams.folding();
  run_adder<kNetwork>(args.element, args.teams.stages, shared.syncs, stages, member, sums);
  if (sums) BlockAtomic<int>(shared.consumed).store(kAllConsumed, kRelaxed);
}

template <bool kNetwork>
__device__ void play_role(const CombineArgs& args, const Channel& channel, SharedState& shared) {
  const CombineTeams& teams = args.teams;
  const int warp = this_warp();
  const auto [role, team] = teams.role_of(warp);
  const NetworkStaging staging(args, channel, shared.progress, shared.pipes, args.packed.bytes,
                               Order::kForwards);
  // This is compiled once for each kind of copy. With both kinds in one loop, the roles would
  // outgrow the instruction cache.
  const auto run_stage = [&](auto bulk_copies) {
    Producer producer(teams.stages, shared.syncs, warp, bulk_copies);
    if (role == CombineRole::kFold) return FoldingWarp(args, channel, producer).run(team);
    SummingWarp<kNetwork> summing(args, channel, staging, shared.progress, shared.consumed,
                                  producer);
    sum_items(channel, team, summing);
  };

  switch (role) {
    case CombineRole::kFold:
    case CombineRole::kSum:
      return ptx::kHasBulkCopies && args.bulk_copies ? run_stage(std::true_type{})
                                                     : run_stage(std::false_type{});
    case CombineRole::kAddForFold:
    case CombineRole::kAddForSum:
      return add<kNetwork>(args, shared, role == CombineRole::kAddForSum, team.member);
    case CombineRole::kGiveCredit:
      channel.handshake_for_block(args.weights_by_token ? Channel::kWrites : Channel::kNothing);
      return give_credit(channel, CreditingWarp{shared.consumed});
    case CombineRole::kServePipes:
      if (kNetwork) staging.serve(teams.summing(), warp);
  }
}

// The kernel for one node omits the network's code, so that everything fits in registers.
template <bool kNetwork>
__global__ void __launch_bounds__(max_combine_warps(kNetwork) * kWarpSize, 1)
    combine_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Channel::State state;
  __shared__ SharedState shared;
  if (threadIdx.x < args.teams.stages.count) shared.syncs[threadIdx.x].init(args.teams.adders);
  if (threadIdx.x == 0) shared.consumed = 0;
  shared.progress.reset();
  const Channel channel(args.handle, args.signature, state);
  const ControlMessages messages(channel);

  if (kNetwork) NetworkStaging::prepare(channel, shared.pipes, !args.weights_by_token);
  if (args.weights_by_token && channel.all_ok()) fetch_weights<kNetwork>(args, channel, messages);
  if (channel.all_ok()) {
    if (kNetwork && args.weights_by_token) messages.release();
    play_role<kNetwork>(args, channel, shared);
    if (kNetwork) NetworkStaging::finish(args.handle, shared.pipes);
  }
  if (!channel.finish()) poison(args.packed, args.num_tokens);
}

const bool kListed = list_kernels(combine_kernel<false>, combine_kernel<true>);

}  // namespace

cudaError_t enqueue(const Context& context, const CombineOp& op) {
  const Shape& shape = context.handle.shape;
  const auto kernel = shape.has_network() ? combine_kernel<true> : combine_kernel<false>;
  return enqueue_rows(context, op, [&](const Args& args, const PackedRow& packed) {
    const CombineTeams teams = combine_teams(shape, packed);
    const Columns& columns = packed.fields[0];
    const bool bulk_copies = context.handle.bulk_copies && aligned(columns.from, columns.bytes) &&
                             aligned(columns.to, columns.stride);
    return launch(context, kernel, teams.warps() * kWarpSize, teams.shared_bytes(),
                  {args, packed, op.element, op.weights, op.weights_by_token, teams, bulk_copies});
  });
}

}  // namespace jax_ep::throughput

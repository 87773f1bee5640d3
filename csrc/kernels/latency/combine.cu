// Combine. The send half folds the rows that another rank's token has here into one. The receive
// half sums those that come back with this rank's own rows, which therefore are never rounded.
#include "csrc/kernels/latency/lane.cuh"
#include "csrc/kernels/pipeline.cuh"
#include "csrc/kernels/rows.cuh"

namespace jax_ep::latency {
namespace {

struct CombineArgs : Args {
  Parcels parcels;
  Element element;
  const float* weights;
  Stages stages;
  int adders;
};

// The block becomes one pipeline. Each stage calls `feed(feeder, team)`, which deals the batches.
template <typename Feed>
__device__ void run_pipeline(const CombineArgs& args, Feed feed) {
  __shared__ Handover handovers[kMaxPipelineStages];
  const int stages = args.stages.count, warp = this_warp();
  if (threadIdx.x < stages) handovers[threadIdx.x].init(args.adders);
  __syncthreads();
  if (warp >= stages) {
    return run_adder(args.element, args.stages, handovers, {0, stages},
                     {warp - stages, args.adders}, [](const Step&) {});
  }
  Feeder feeder(args.stages, handovers, warp, args.link);
  feeder.stage.order_against_signals();  // The block has waited for its lane.
  feeder.stop(feed(feeder, Team{warp, stages}));
}

__device__ float weight_of(const CombineArgs& args, Turn turn, int row) {
  return args.weights && turn.is_taken() && row >= 0 ? args.weights[row] : 1.0f;
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    combine_send_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Call::State state;
  const RowLane lane(args, state);
  const Parcel& parcel = args.parcels.on(lane);
  const size_t bytes = parcel.bytes;
  const auto load_for = [&](int peer) {
    const Range slots = args.sources()[peer].slots;
    return lane.homeward(peer, slots.begin * bytes, slots.size() * bytes);
  };

  if (lane.await_room()) {
    run_pipeline(args, [&](Feeder& feeder, Team team) {
      const auto fold_rows = [&](const Incoming& entry, Turn turn) {
        feeder.load_rows(turn, entry.row >= 0, parcel.slabs[0], entry.row);
        std::byte* slot = lane.outbox(entry.rank, load_for(entry.rank)) + entry.ticket * bytes;
        feeder.add(turn, {weight_of(args, turn, entry.row), entry.row >= 0, entry.closes != 0, -1});
        feeder.stage.store_each(feeder.copy(turn, entry.closes, slot, bytes), ptx::Reuse::kShort);
      };
      return deal_batches(
          args.incoming(), share_of_block(args, args.sources()[args.link.rank].incoming), team,
          args.stages.batch, [&](const Incoming& entry) { return entry.rank != args.link.rank; },
          fold_rows);
    });
  }
  lane.post(load_for);
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    combine_receive_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Call::State state;
  const RowLane lane(args, state);
  const Parcel& parcel = args.parcels.on(lane);
  const int me = args.link.rank, top_k = args.link.shape.top_k;

  if (lane.await_messages()) {
    const Range tokens = args.link.shape.tokens_of(blockIdx.x, args.num_tokens);
    const Incoming* own = args.incoming() + args.sources()[me].incoming.begin;
    const Slab& slab = parcel.slabs[0];
    run_pipeline(args, [&](Feeder& feeder, Team team) {
      const auto add_terms = [&](const Departure& each, Turn turn) {
        const bool is_back = turn.is_taken() && each.is_first && each.rank != me;
        const size_t slot = is_back ? args.manifests()[each.rank].slots.begin + each.slot : 0;
        const int row = turn.is_taken() && each.rank == me ? own[each.request].row : -1;
        feeder.load_rows(turn, row >= 0, slab, row);
        feeder.stage.load_each(feeder.copy<const std::byte>(
            turn, is_back, lane.returned() + slot * parcel.bytes, parcel.bytes));
        feeder.add(turn, {weight_of(args, turn, row), is_back || row >= 0, each.is_last, -1});
        std::byte* to = slab.output(turn.index / top_k);
        feeder.stage.store_each(feeder.copy(turn, each.is_last, to, slab.bytes),
                                ptx::Reuse::kStream);
      };
      return deal_batches(
          args.departures(), {tokens.begin * top_k, tokens.end * top_k}, team, args.stages.batch,
          [&](const Departure& each) { return each.is_first || each.rank == me || each.is_last; },
          add_terms);
    });
  }
  if (!lane.release()) poison(args.parcels.early, args.num_tokens);
}

const bool kListed = list_kernels(combine_send_kernel, combine_receive_kernel);

}  // namespace

cudaError_t enqueue(const Site& site, const CombineCall& call) {
  const Shape& shape = site.link.shape;
  return enqueue_rows(site, {{call.slab}}, [&](bool sends, Errand errand, const Parcels& parcels) {
    const int bytes = parcels.early.stage_bytes();
    const int adders = adders_for(bytes);
    const Stages stages = stages_for(shape, bytes, kMaxWarps - adders, kMaxBatch);
    const Signature signature =
        signature_of(Operation::kCombine, site, parcels.early, int(call.element));
    const auto kernel = sends ? combine_send_kernel : combine_receive_kernel;
    return launch(
        site, kernel, (stages.count + adders) * kWarpSize, stages.shared_bytes(),
        {Args::of(site, signature, errand), parcels, call.element, call.weights, stages, adders});
  });
}

}  // namespace jax_ep::latency

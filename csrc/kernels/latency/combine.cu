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
  int stage_bytes;
  int stages;
  int adders;
};

// The block becomes one pipeline. Each stage calls `feed(stage, feeder, team)`, which returns the
// steps of all.
template <typename Feed>
__device__ void run_pipeline(const CombineArgs& args, Feed feed) {
  __shared__ Handover handovers[kMaxWarps];
  if (threadIdx.x < args.stages) handovers[threadIdx.x].init(args.adders);
  __syncthreads();
  const int warp = this_warp();
  if (warp >= args.stages) {
    return run_adder(args.element, handovers, {0, args.stages}, args.stage_bytes,
                     {warp - args.stages, args.adders}, [](const Step&) {});
  }
  const Team team{warp, args.stages};
  Stage stage(stage_buffer(warp, args.stage_bytes), handovers[warp].loaded, args.link);
  Feeder feeder(stage, handovers[warp], team);
  feeder.stop_after(feed(stage, feeder, team));
}

__device__ void add_row(const CombineArgs& args, const Parcel& parcel, Stage& stage, Feeder& feeder,
                        int row, bool closes) {
  if (row >= 0) stage.load_row(parcel.slabs[0], row);
  feeder.add({.weight = args.weights && row >= 0 ? args.weights[row] : 1.0f,
              .has_row = row >= 0,
              .closes = closes});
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
    run_pipeline(args, [&](Stage& stage, Feeder& feeder, Team team) {
      return deal(
          args.incoming(), share_of_block(args, args.sources()[args.link.rank].incoming), team,
          [&](const Incoming& entry) { return entry.rank != args.link.rank; },
          [&](const Incoming& entry, int) {
            add_row(args, parcel, stage, feeder, entry.row, entry.closes != 0);
            if (!entry.closes) return;
            std::byte* message = lane.outbox(entry.rank, load_for(entry.rank));
            stage.store_slot(message + entry.ticket * bytes, bytes, ptx::Reuse::kShort);
          });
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
    run_pipeline(args, [&](Stage& stage, Feeder& feeder, Team team) {
      return deal(
          args.departures(), {tokens.begin * top_k, tokens.end * top_k}, team,
          [&](const Departure& each) { return each.is_first || each.rank == me || each.is_last; },
          [&](const Departure& each, int assignment) {
            if (each.is_first && each.rank != me) {
              const size_t slot = args.manifests()[each.rank].slots.begin + each.slot;
              stage.load_slot(lane.returned() + slot * parcel.bytes, parcel.bytes);
              feeder.add({.weight = 1.0f, .has_row = true, .closes = each.is_last});
            } else {
              add_row(args, parcel, stage, feeder, each.rank == me ? own[each.request].row : -1,
                      each.is_last);
            }
            if (each.is_last) stage.store_row(parcel.slabs[0], assignment / top_k);
          });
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
    const int adders = adders_for(bytes), stages = max_stages(shape, bytes, kMaxWarps - adders);
    const Signature signature =
        signature_of(Operation::kCombine, site, parcels.early, int(call.element));
    const auto kernel = sends ? combine_send_kernel : combine_receive_kernel;
    return launch(site, kernel, (stages + adders) * kWarpSize, stages * bytes,
                  {Args::of(site, signature, errand), parcels, call.element, call.weights, bytes,
                   stages, adders});
  });
}

}  // namespace jax_ep::latency

// Dispatch. Each token is loaded once, and stored once for each rank that it chose.
#include "csrc/kernels/latency/lane.cuh"
#include "csrc/kernels/rows.cuh"

namespace jax_ep::latency {
namespace {

struct DispatchArgs : Args {
  Parcels parcels;
  int stage_bytes;
  bool zero_tail;
};

__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_send_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Call::State state;
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const RowLane lane(args, state);
  const Parcel& parcel = args.parcels.on(lane);
  const size_t bytes = parcel.bytes;
  const int top_k = args.link.shape.top_k;
  const auto load_for = [&](int peer) {
    const Range slots = args.manifests()[peer].slots;
    return lane.outward(slots.begin * bytes, slots.size() * bytes);
  };

  if (lane.await_room()) {
    Stage stage(stage_buffer(this_warp(), args.stage_bytes), loaded[this_warp()], args.link);
    for_each_in_team({0, args.num_tokens}, all_warps_of_grid(), [&](int token) {
      load_token(stage, parcel, token);
      deal(
          args.departures(), {token * top_k, (token + 1) * top_k}, Team{},
          [](const Departure& departure) { return departure.is_first; },
          [&](const Departure& departure, int) {
            std::byte* message = lane.outbox(departure.rank, load_for(departure.rank));
            stage.store_slot(message + departure.slot * bytes, bytes, ptx::Reuse::kShort);
          });
      stage.await_loads();
    });
  }
  lane.post(load_for);
}

__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_receive_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Call::State state;
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const RowLane lane(args, state);
  const Parcel& parcel = args.parcels.on(lane);

  if (lane.await_messages()) {
    Stage stage(stage_buffer(this_warp(), args.stage_bytes), loaded[this_warp()], args.link);
    deal(
        args.incoming(), share_of_block(args), all_warps_of_block(),
        [](const Incoming& entry) { return entry.closes != 0; },
        [&](const Incoming& last, int index) {
          stage.load_slot(lane.from_rank(last.rank) + size_t(last.ticket) * parcel.bytes,
                          parcel.bytes);
          place_token(stage, parcel, args.incoming(), last, index);
        });
    pad(parcel, args.extents(), args.link.shape.local_experts(), args.zero_tail);
  }
  if (!lane.release()) poison(args.parcels.early, args.num_rows);
}

const bool kListed = list_kernels(dispatch_send_kernel, dispatch_receive_kernel);

}  // namespace

cudaError_t enqueue(const Site& site, const DispatchCall& call) {
  const Shape& shape = site.link.shape;
  return enqueue_rows(site, call.cargo, [&](bool sends, Errand errand, const Parcels& parcels) {
    const int bytes = parcels.early.stage_bytes(),
              stages = max_stages(shape, bytes, kMaxDispatchWarps);
    const Signature signature = signature_of(Operation::kDispatch, site, parcels.early);
    const auto kernel = sends ? dispatch_send_kernel : dispatch_receive_kernel;
    return launch(site, kernel, stages * kWarpSize, stages * bytes,
                  {Args::of(site, signature, errand), parcels, bytes, call.zero_tail});
  });
}

}  // namespace jax_ep::latency

// Moves one number for each assignment to its row, and back. A message has one for each request.
#include "csrc/kernels/latency/lane.cuh"
#include "csrc/kernels/rows.cuh"

namespace jax_ep::latency {
namespace {

constexpr int kThreads = 1024;

struct WeightsArgs : Args {
  WeightsCall call;
};

__device__ float* floats(std::byte* message) { return reinterpret_cast<float*>(message); }

__global__ void __launch_bounds__(kThreads)
    weights_send_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Call::State state;
  const NoteLane lane(args, state);
  const auto load_for = [&](int peer) {
    const size_t each = lane.bytes_by_rank();
    return args.call.collects
               ? lane.homeward(peer, args.link.rank * each,
                               args.sources()[peer].incoming.size() * sizeof(float))
               : lane.outward(peer * each, args.manifests()[peer].requests * sizeof(float));
  };
  const auto message_to = [&](int peer) { return floats(lane.outbox(peer, load_for(peer))); };

  if (const bool sends = lane.await_room(); sends && args.call.collects) {
    for_each_by_threads_of_grid({0, args.num_incoming()}, [&](int i) {
      const Incoming entry = args.incoming()[i];
      message_to(entry.rank)[entry.index] = entry.row < 0 ? 0.0f : args.call.from[entry.row];
    });
  } else if (sends) {
    for_each_by_threads_of_grid({0, args.assignments()}, [&](int i) {
      const Departure departure = args.departures()[i];
      if (departure.rank >= 0) message_to(departure.rank)[departure.request] = args.call.from[i];
    });
  }
  lane.post(load_for);
}

__global__ void __launch_bounds__(kThreads)
    weights_receive_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Call::State state;
  const NoteLane lane(args, state);

  if (const bool receives = lane.await_messages(); receives && args.call.collects) {
    for_each_by_threads_of_grid({0, args.assignments()}, [&](int i) {
      const Departure each = args.departures()[i];
      args.call.to[i] =
          each.rank < 0 ? 0.0f
                        : floats(lane.returned() + each.rank * lane.bytes_by_rank())[each.request];
    });
  } else if (receives) {
    for_each_by_threads_of_grid({0, args.num_incoming()}, [&](int i) {
      const Incoming entry = args.incoming()[i];
      if (entry.row >= 0) args.call.to[entry.row] = floats(lane.from_rank(entry.rank))[entry.index];
    });
    pad(args.call.to, args.extents(), args.link.shape.local_experts());
  }
  if (!lane.release())
    poison(args.call.to, args.call.collects ? args.assignments() : args.num_rows);
}

const bool kListed = list_kernels(weights_send_kernel, weights_receive_kernel);

}  // namespace

cudaError_t enqueue(const Site& site, const WeightsCall& call) {
  return enqueue_notes(site, [&](bool sends, Errand errand) {
    const auto kernel = sends ? weights_send_kernel : weights_receive_kernel;
    return launch(site, kernel, kThreads, 0,
                  {Args::of(site, signature_of(site, call), errand), call});
  });
}

}  // namespace jax_ep::latency

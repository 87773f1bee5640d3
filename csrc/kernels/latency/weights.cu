// Moves one number for each assignment to its row, and back. A message has one for each request.
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/latency/buffer_set.cuh"

namespace jax_ep::latency {
namespace {

constexpr int kThreads = 1024;

struct WeightsArgs : Args {
  WeightsOp op;
};

__device__ float* floats(std::byte* message) { return reinterpret_cast<float*>(message); }

__global__ void __launch_bounds__(kThreads)
    weights_send_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Call::State state;
  const ControlBuffers buffers(args, state);
  const auto put_for = [&](int peer) {
    const size_t each = buffers.bytes_by_rank();
    return args.op.collects
               ? buffers.to_source(peer, args.handle.rank * each,
                                   args.sources()[peer].incoming.size() * sizeof(float))
               : buffers.to_experts(peer * each, args.headers()[peer].requests * sizeof(float));
  };
  const auto message_to = [&](int peer) {
    return floats(buffers.send_buffer(peer, put_for(peer)));
  };

  if (const bool sends = buffers.await_room(); sends && args.op.collects) {
    for_each_by_threads_of_grid({0, args.num_incoming()}, [&](int i) {
      const Incoming entry = args.incoming()[i];
      message_to(entry.rank)[entry.request] = entry.row < 0 ? 0.0f : args.op.from[entry.row];
    });
  } else if (sends) {
    for_each_by_threads_of_grid({0, args.assignments()}, [&](int i) {
      const Outgoing outgoing = args.outgoing()[i];
      if (outgoing.rank >= 0) message_to(outgoing.rank)[outgoing.request] = args.op.from[i];
    });
  }
  buffers.post(put_for);
}

__global__ void __launch_bounds__(kThreads)
    weights_receive_kernel(const __grid_constant__ WeightsArgs args) {
  __shared__ Call::State state;
  const ControlBuffers buffers(args, state);

  if (const bool receives = buffers.await_messages(); receives && args.op.collects) {
    for_each_by_threads_of_grid({0, args.assignments()}, [&](int i) {
      const Outgoing each = args.outgoing()[i];
      args.op.to[i] =
          each.rank < 0
              ? 0.0f
              : floats(buffers.returned() + each.rank * buffers.bytes_by_rank())[each.request];
    });
  } else if (receives) {
    for_each_by_threads_of_grid({0, args.num_incoming()}, [&](int i) {
      const Incoming entry = args.incoming()[i];
      if (entry.row >= 0)
        args.op.to[entry.row] = floats(buffers.from_rank(entry.rank))[entry.request];
    });
    pad(args.op.to, args.extents(), args.handle.shape.local_experts());
  }
  if (!buffers.release()) poison(args.op.to, args.op.collects ? args.assignments() : args.num_rows);
}

const bool kListed = list_kernels(weights_send_kernel, weights_receive_kernel);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const WeightsOp& op) {
  return enqueue_control(context, [&](bool sends, SendPolicy policy) {
    const auto kernel = sends ? weights_send_kernel : weights_receive_kernel;
    return launch(context, kernel, kThreads, 0,
                  {Args::of(context, signature_of(context, op), policy), op});
  });
}

}  // namespace jax_ep::latency

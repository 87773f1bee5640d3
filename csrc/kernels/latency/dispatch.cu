// Dispatch. Each token is loaded once, and stored once for each rank that it chose.
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/latency/buffer_set.cuh"

namespace jax_ep::latency {
namespace {

struct DispatchArgs : Args {
  PackedRows packed_rows;
  int stage_bytes;
  bool zero_tail;
};

__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_send_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Call::State state;
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const RowBuffers buffers(args, state);
  const PackedRow& packed = args.packed_rows.on(buffers);
  const size_t bytes = packed.bytes;
  const int top_k = args.handle.shape.top_k;
  const auto put_for = [&](int peer) {
    const Range slots = args.headers()[peer].slots;
    return buffers.to_experts(slots.begin * bytes, slots.size() * bytes);
  };

  if (buffers.await_room()) {
    Stage stage(stage_buffer(this_warp(), args.stage_bytes), loaded[this_warp()], args.handle);
    for_each_in_team({0, args.num_tokens}, all_warps_of_grid(), [&](int token) {
      load_token(stage, packed, token);
      deal(
          args.outgoing(), {token * top_k, (token + 1) * top_k}, Team{},
          [](const Outgoing& outgoing) { return outgoing.is_first; },
          [&](const Outgoing& outgoing, int) {
            std::byte* message = buffers.send_buffer(outgoing.rank, put_for(outgoing.rank));
            stage.store_slot(message + outgoing.slot * bytes, bytes, ptx::Reuse::kShort);
          });
      stage.await_loads();
    });
  }
  buffers.post(put_for);
}

__global__ void __launch_bounds__(kMaxDispatchWarps* kWarpSize, 1)
    dispatch_receive_kernel(const __grid_constant__ DispatchArgs args) {
  __shared__ Call::State state;
  __shared__ ptx::Barrier loaded[kMaxDispatchWarps];
  const RowBuffers buffers(args, state);
  const PackedRow& packed = args.packed_rows.on(buffers);

  if (buffers.await_messages()) {
    Stage stage(stage_buffer(this_warp(), args.stage_bytes), loaded[this_warp()], args.handle);
    deal(
        args.incoming(), share_of_block(args), all_warps_of_block(),
        [](const Incoming& entry) { return entry.closes != 0; },
        [&](const Incoming& last, int index) {
          stage.load_slot(buffers.from_rank(last.rank) + size_t(last.slot) * packed.bytes,
                          packed.bytes);
          scatter_token(stage, packed, args.incoming(), last, index);
        });
    pad(packed, args.extents(), args.handle.shape.local_experts(), args.zero_tail);
  }
  if (!buffers.release()) poison(args.packed_rows.early, args.num_rows);
}

const bool kListed = list_kernels(dispatch_send_kernel, dispatch_receive_kernel);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const DispatchOp& op) {
  const Shape& shape = context.handle.shape;
  return enqueue_rows(
      context, op.packed_rows, [&](bool sends, SendPolicy policy, const PackedRows& packed_rows) {
        const int bytes = packed_rows.early.stage_bytes(),
                  stages = max_stages(shape, bytes, kMaxDispatchWarps);
        const Signature signature = signature_of(Operation::kDispatch, context, packed_rows.early);
        const auto kernel = sends ? dispatch_send_kernel : dispatch_receive_kernel;
        return launch(context, kernel, stages * kWarpSize, stages * bytes,
                      {Args::of(context, signature, policy), packed_rows, bytes, op.zero_tail});
      });
}

}  // namespace jax_ep::latency

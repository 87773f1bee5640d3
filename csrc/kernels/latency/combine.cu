// Combine. The send half folds the rows that another rank's token has here into one. The receive
// half sums those that come back with this rank's own rows, which therefore are never rounded.
#include "csrc/kernels/common/pipeline.cuh"
#include "csrc/kernels/common/rows.cuh"
#include "csrc/kernels/latency/buffer_set.cuh"

namespace jax_ep::latency {
namespace {

struct CombineArgs : Args {
  PackedRows packed_rows;
  Element element;
  const float* weights;
  Stages stages;
  int adders;
};

// The block becomes one pipeline. Each stage calls `feed(feeder, team)`, which deals the batches.
template <typename Feed>
__device__ void run_pipeline(const CombineArgs& args, Feed feed) {
  __shared__ StageSync syncs[kMaxPipelineStages];
  const int stages = args.stages.count, warp = this_warp();
  if (threadIdx.x < stages) syncs[threadIdx.x].init(args.adders);
  __syncthreads();
  if (warp >= stages) {
    return run_adder(args.element, args.stages, syncs, {0, stages}, {warp - stages, args.adders},
                     [](const BatchHeader&) {});
  }
  Producer producer(args.stages, syncs, warp, args.handle);
  producer.stage.order_against_signals();  // The block has waited for its buffer set.
  producer.stop(feed(producer, Team{warp, stages}));
}

__device__ float weight_of(const CombineArgs& args, BatchLane lane, int row) {
  return args.weights && lane.is_taken() && row >= 0 ? args.weights[row] : 1.0f;
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    combine_send_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Call::State state;
  const RowBuffers buffers(args, state);
  const PackedRow& packed = args.packed_rows.on(buffers);
  const size_t bytes = packed.bytes;
  const auto put_for = [&](int peer) {
    const Range slots = args.sources()[peer].slots;
    return buffers.to_source(peer, slots.begin * bytes, slots.size() * bytes);
  };

  if (buffers.await_room()) {
    run_pipeline(args, [&](Producer& producer, Team team) {
      const auto fold_rows = [&](const Incoming& entry, BatchLane lane) {
        producer.load_rows(lane, entry.row >= 0, packed.parts[0], entry.row);
        std::byte* slot = buffers.send_buffer(entry.rank, put_for(entry.rank)) + entry.slot * bytes;
        producer.add(lane,
                     {weight_of(args, lane, entry.row), entry.row >= 0, entry.closes != 0, -1});
        producer.stage.store_each(producer.copy(lane, entry.closes, slot, bytes),
                                  ptx::Reuse::kShort);
      };
      return deal_batches(
          args.incoming(), share_of_block(args, args.sources()[args.handle.rank].incoming), team,
          args.stages.batch, [&](const Incoming& entry) { return entry.rank != args.handle.rank; },
          fold_rows);
    });
  }
  buffers.post(put_for);
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 1)
    combine_receive_kernel(const __grid_constant__ CombineArgs args) {
  __shared__ Call::State state;
  const RowBuffers buffers(args, state);
  const PackedRow& packed = args.packed_rows.on(buffers);
  const int me = args.handle.rank, top_k = args.handle.shape.top_k;

  if (buffers.await_messages()) {
    const Range tokens = args.handle.shape.tokens_of(blockIdx.x, args.num_tokens);
    const Incoming* own = args.incoming() + args.sources()[me].incoming.begin;
    const Columns& columns = packed.parts[0];
    run_pipeline(args, [&](Producer& producer, Team team) {
      const auto add_terms = [&](const Outgoing& each, BatchLane lane) {
        const bool is_back = lane.is_taken() && each.is_first && each.rank != me;
        const size_t slot = is_back ? args.headers()[each.rank].slots.begin + each.slot : 0;
        const int row = lane.is_taken() && each.rank == me ? own[each.request].row : -1;
        producer.load_rows(lane, row >= 0, columns, row);
        producer.stage.load_each(producer.copy<const std::byte>(
            lane, is_back, buffers.returned() + slot * packed.bytes, packed.bytes));
        producer.add(lane, {weight_of(args, lane, row), is_back || row >= 0, each.is_last, -1});
        std::byte* to = columns.output(lane.index / top_k);
        producer.stage.store_each(producer.copy(lane, each.is_last, to, columns.bytes),
                                  ptx::Reuse::kStream);
      };
      return deal_batches(
          args.outgoing(), {tokens.begin * top_k, tokens.end * top_k}, team, args.stages.batch,
          [&](const Outgoing& each) { return each.is_first || each.rank == me || each.is_last; },
          add_terms);
    });
  }
  if (!buffers.release()) poison(args.packed_rows.early, args.num_tokens);
}

const bool kListed = list_kernels(combine_send_kernel, combine_receive_kernel);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const CombineOp& op) {
  const Shape& shape = context.handle.shape;
  return enqueue_rows(
      context, op.packed_rows, [&](bool sends, SendPolicy policy, const PackedRows& packed_rows) {
        const int bytes = packed_rows.early.stage_bytes();
        const int adders = adders_for(bytes);
        const Stages stages = stages_for(shape, bytes, kMaxWarps - adders, kMaxBatch);
        const Signature signature =
            signature_of(Operation::kCombine, context, packed_rows.early, int(op.element));
        const auto kernel = sends ? combine_send_kernel : combine_receive_kernel;
        return launch(context, kernel, (stages.count + adders) * kWarpSize, stages.shared_bytes(),
                      {Args::of(context, signature, policy), packed_rows, op.element, op.weights,
                       stages, adders});
      });
}

}  // namespace jax_ep::latency

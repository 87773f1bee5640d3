// Copies lent experts between the ranks of a node, or adds their gradients to their lenders'. It
// reads and writes the experts where they lie. protocol/copy_loop.h has the order.
#include "csrc/protocol/copy_loop.h"
#include "csrc/transfers/common/rows.cuh"
#include "csrc/transfers/common/vector_sum.cuh"
#include "csrc/transfers/throughput/args.cuh"

namespace jax_ep::throughput {
namespace {

constexpr int kSlots = kMaxWarps * kCopySlotsPerWarp;
constexpr int kInFlight = 4;  // The loads of each lane.
static_assert(kSlots <= kMaxSlots);

struct CopyArgs {
  DeviceHandle handle;
  Signature signature;
  CopyOp op;
  Ring ring;  // A slot holds one chunk.
  int chunks;
  int most_laps;
};

// With a `Scalar` other than void, it adds `from` to what `to` holds.
template <typename Scalar>
__device__ void move_by_lanes(std::byte* to, const std::byte* from, int bytes) {
  constexpr bool kAdds = !std::is_void_v<Scalar>;
  uint4* const targets = reinterpret_cast<uint4*>(to);
  const int vectors = bytes / kVectorBytes;
#pragma unroll 1
  for (int first = this_lane(); first < vectors; first += kInFlight * kWarpSize) {
    uint4 loaded[kInFlight], held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = min(first + i * kWarpSize, vectors - 1);
      loaded[i] = __ldcg(reinterpret_cast<const uint4*>(from) + at);
      if constexpr (kAdds) held[i] = __ldcg(targets + at);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if constexpr (kAdds) {
        VectorSum<Scalar> sum;
        sum.add(held[i], 1), sum.add(loaded[i], 1);
        loaded[i] = sum.take_partial();
      }
      if (first + i * kWarpSize < vectors) targets[first + i * kWarpSize] = loaded[i];
    }
  }
  __syncwarp();
}

// What protocol/copy_loop.h needs of a warp. A lane has the same vectors of an expert in every
// step, so sums are made in the order of the steps.
template <typename Scalar>
struct CopyingWarp {
  const CopyArgs& args;
  const Channel& channel;
  Team team = all_warps_of_grid();

  __device__ static int index() { return this_warp(); }
  __device__ static int lane() { return this_lane(); }
  __device__ int laps() const { return (args.chunks - team.member + team.size - 1) / team.size; }
  __device__ bool ok() const {
    __syncwarp();
    return __all_sync(kAllLanes, channel.ok());
  }

  __device__ void send(int expert, int lap, std::byte* slot) const {
    move_by_lanes<void>(slot, args.op.from + offset(expert, lap), bytes(lap));
  }
  __device__ void receive(int expert, int lap, const std::byte* slot) const {
    move_by_lanes<Scalar>(args.op.to + offset(expert, lap), slot, bytes(lap));
  }

  __device__ int64_t offset(int expert, int lap) const {
    return expert * args.op.expert_bytes +
           int64_t(lap * team.size + team.member) * args.ring.slot_bytes;
  }
  __device__ int bytes(int lap) const {
    return std::min<int64_t>(args.ring.slot_bytes, args.op.expert_bytes - offset(0, lap));
  }
};

template <typename Scalar>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    copy_experts_kernel(const __grid_constant__ CopyArgs args) {
  __shared__ Channel::State state;
  const Channel channel(args.handle, args.signature, state);
  if (channel.handshake(Channel::kNothing)) {
    const CopyingWarp<Scalar> warp{args, channel};
    copy_experts(channel, args.ring, args.op.steps, args.op.num_steps, warp.laps(), args.most_laps,
                 warp);
  }
  // A launch that the gate turned away is repeated, and needs the result as it was.
  if (channel.finish() || !channel.has_fault()) return;
  const int64_t bytes = args.op.expert_bytes;
  fill_rows({.to = args.op.to, .stride = bytes, .bytes = bytes}, {0, args.op.num_experts}, kPoison,
            all_warps_of_block());
}

const bool kListed = list_kernels(copy_experts_kernel<void>, copy_experts_kernel<float>,
                                  copy_experts_kernel<half>, copy_experts_kernel<nv_bfloat16>);

auto kernel_for(const CopyOp& op) {
  if (!op.adds) return copy_experts_kernel<void>;
  if (op.element == Element::kFloat32) return copy_experts_kernel<float>;
  return op.element == Element::kFloat16 ? copy_experts_kernel<half>
                                         : copy_experts_kernel<nv_bfloat16>;
}

}  // namespace

cudaError_t enqueue(const Context& context, const CopyOp& op) {
  const Shape& shape = context.handle.shape;
  const int ring_bytes = std::max(shape.dispatch_ring_bytes, shape.combine_ring_bytes);
  const Ring ring{kSlots, ring_bytes / kSlots / kLineBytes * kLineBytes};
  const int64_t chunks = ceil_div<int64_t>(op.expert_bytes, ring.slot_bytes);
  const int64_t laps = ceil_div<int64_t>(chunks, shape.num_channels * kMaxWarps);
  if (op.expert_bytes % kVectorBytes != 0 || op.expert_bytes > INT32_MAX ||
      laps * op.num_steps > kCountMask)
    return cudaErrorInvalidValue;
  if (op.to != op.held) {  // XLA drops the alias if it fuses a slice into the call.
    const size_t bytes = op.num_experts * op.expert_bytes;
    if (const cudaError_t error =
            cudaMemcpyAsync(op.to, op.held, bytes, cudaMemcpyDeviceToDevice, context.stream))
      return error;
  }
  const Signature signature =
      sign(Operation::kCopyExperts, 1, {op.expert_bytes, op.num_steps, op.adds, int(op.element)});
  return launch(context, kernel_for(op), kMaxWarps * kWarpSize, 0,
                {context.handle, signature, op, ring, int(chunks), int(laps)});
}

}  // namespace jax_ep::throughput

// The activation between two FP8 products. A scale spans more columns than one of their warps has.
#include <cuda_fp8.h>

#include "csrc/device/fp8.cuh"
#include "csrc/gemm/sm90/device.h"
#include "csrc/gemm/sm90/vectors.cuh"
#include "csrc/wire/shape.h"

namespace jax_ep::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 8;
constexpr int kScaleLanes = kScaleBlock / kVectorSize;

template <typename T>
__device__ void activate(const ActivateFp8<T>& op, int group, int64_t row, int column) {
  const int width = op.activation.width;
  float values[kVectorSize] = {}, output_weight = 0;
  uint32_t amax = 0;  // As bits, NaN is the largest.
  if (column < width) {
    const auto projected = GateUp<T>::load(op.projected, row, column, width);
    const auto one_value = [&](int i, Gated gated, float after) {
      values[i] = gated.value;
      output_weight = after;
      amax = max(amax, __float_as_uint(gated.value) & 0x7fffffff);
    };
    for_each_activated(op.activation, projected, op.activation.weights[row], group, column,
                       one_value);
  }
#pragma unroll
  for (int reach = 1; reach < kScaleLanes; reach *= 2)
    amax = max(amax, __shfl_xor_sync(~0u, amax, reach));
  if (column >= width) return;

  const float scale = fp8_scale(amax, false);
  const Divisor divisor(scale);
  struct alignas(kVectorSize) Bytes {
    __nv_fp8x2_storage_t pairs[kVectorSize / 2];
  } bytes;
#pragma unroll
  for (int i = 0; i < kVectorSize; i += 2) {
    const float2 pair{divisor.divide(values[i]), divisor.divide(values[i + 1])};
    bytes.pairs[i / 2] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  *reinterpret_cast<Bytes*>(op.inner.values + row * width + column) = bytes;
  if (column % kScaleBlock == 0)
    op.inner.scales[row * ceil_div(width, kScaleBlock) + column / kScaleBlock] =
        output_weight * scale;
}

// The blocks take the rows in turns.
template <typename T>
__global__ __launch_bounds__(kThreads, kBlocksPerSm) void activate_kernel(
    const __grid_constant__ ActivateFp8<T> op, const Groups groups) {
  const int padded = round_up(op.activation.width, kWarpSize * kVectorSize);
  int64_t row = blockIdx.x, end = 0;
  for (int group = 0; group < groups.count; ++group) {
    end = min(end + max(groups.sizes[group], 0), int64_t{groups.num_rows});
    for (; row < end; row += gridDim.x) {
      for (int column = threadIdx.x * kVectorSize; column < padded;
           column += kThreads * kVectorSize)
        activate(op, group, row, column);
    }
  }
}

}  // namespace

template <typename T>
void enqueue(const Groups& groups, const ActivateFp8<T>& op) {
  const int blocks = std::min(groups.num_rows, kBlocksPerSm * count_sms());
  activate_kernel<<<blocks, kThreads, 0, groups.stream>>>(op, groups);
  check(cudaGetLastError(), "launch an activation");
}

template void enqueue(const Groups&, const ActivateFp8<nv_bfloat16>&);
template void enqueue(const Groups&, const ActivateFp8<half>&);

}  // namespace jax_ep::gemm

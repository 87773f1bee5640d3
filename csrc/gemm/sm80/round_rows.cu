// Rounds rows to FP8 where no dispatch does, with the same bits. XLA's division on a GPU is not
// exactly rounded, so its values would differ wherever a quotient is a tie.
#include "csrc/device/fp8.cuh"
#include "csrc/device/vector.cuh"
#include "csrc/gemm/registry.h"
#include "csrc/runtime/device.h"

namespace jax_ep::gemm {
namespace {

constexpr int kThreads = 256, kValues = kVectorBytes / 2, kBlockLanes = kScaleBlock / kValues;

template <typename T>
__global__ void round_rows_kernel(const T* rows, uint8_t* values, float* scales, int64_t num_scales,
                                  int width, bool power_of_two, float smallest_amax) {
  const int64_t block = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kBlockLanes;
  const int row_blocks = ceil_div(width, kScaleBlock);
  const int column = block % row_blocks * kScaleBlock + threadIdx.x % kBlockLanes * kValues;
  const int64_t offset = block / row_blocks * width + column;
  const bool exists = block < num_scales && column < width;
  const Vector<T> vector = exists ? Vector<T>::load(rows + offset) : Vector<T>{};
  float own[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) own[i] = vector[i];
  const float scale = fp8_scale(block_amax<kBlockLanes>(own), power_of_two, smallest_amax);
  if (!exists) return;
  *reinterpret_cast<Fp8Vector<kValues>*>(values + offset) = to_fp8(own, Divisor(scale));
  if (column % kScaleBlock == 0) scales[block] = scale;
}

template <typename T>
void round_rows(const Call& call) {
  const Array rows = call["rows"], scales = call["rounded.scales"];
  const int64_t num_scales = int64_t{scales.size(0)} * scales.size(1);
  const int blocks = ceil_div<int64_t>(num_scales * kBlockLanes, kThreads);
  if (blocks == 0) return;
  round_rows_kernel<T><<<blocks, kThreads, 0, call.stream>>>(
      rows, call["rounded.values"], scales, num_scales, rows.size(1), call.option("power_of_two"),
      call.option("smallest_amax"));
  check(cudaGetLastError(), "round rows to FP8");
}

const bool kRegistered =
    register_kernels<nv_bfloat16>(kPortable, {{"round_rows", round_rows<nv_bfloat16>}}) &&
    register_kernels<half>(kPortable, {{"round_rows", round_rows<half>}});

}  // namespace
}  // namespace jax_ep::gemm

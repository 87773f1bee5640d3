// The two plain products for any GPU from Ampere on. A block has one tile, and each
// of its four warps a quarter of that.
#include <cuda_pipeline_primitives.h>

#include "csrc/gemm/products.h"
#include "csrc/gemm/scheduler/tiles.h"
#include "csrc/gemm/sm80/fragments.cuh"
#include "csrc/runtime/device.h"

namespace jax_ep::gemm {
namespace {

constexpr int kSide = kTileRows;
constexpr int kThreads = 4 * kWarpSize;
constexpr int kStages = 4;
constexpr int kFragments = kSide / 2 / kFragmentSide;  // Along each side of a warp's quarter.

template <typename T>
constexpr int kStepDepth = 2 * kFragmentDepth<T>;

// `__pipeline_memcpy_async` would branch on the size.
__device__ void copy_or_zero(void* shared, const void* global, bool copies) {
  asm volatile(
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(ptx::shared_address(shared)),
      "l"(global), "r"(copies ? kVectorBytes : 0)
      : "memory");
}

// The rows [begin, end) of an array.
template <typename T>
struct Window {
  T* data;
  int columns;
  int begin;
  int end;

  __device__ bool has(int row, int column) const {
    return (unsigned(row - begin) < unsigned(end - begin)) & (unsigned(column) < unsigned(columns));
  }
  __device__ T* at(int row, int column) const { return data + int64_t{row} * columns + column; }
};

// One step of an operand. Its lines run along the depth or across it, padded against bank
// conflicts.
template <typename T, Factor kFactor, bool kAlongDepth>
struct Slab {
  static constexpr int kLines = kAlongDepth ? kSide : kStepDepth<T>;
  static constexpr int kLength = kAlongDepth ? kStepDepth<T> : kSide;
  static constexpr int kStride = kLength + (kAlongDepth ? kVector<T> : 8);
  alignas(kVectorBytes) T values[kLines][kStride];

  // What lies outside the window is zeros.
  __device__ void load(const Window<const T>& from, int side, int depth) {
    constexpr int kLineVectors = kLength / kVector<T>;
    constexpr int kPassLines = kThreads / kLineVectors;
    const int line = threadIdx.x / kLineVectors, offset = threadIdx.x % kLineVectors * kVector<T>;
    const int row = (kAlongDepth ? side : depth) + line;
    const int column = (kAlongDepth ? depth : side) + offset;
    const T* source = from.at(row, column);
#pragma unroll
    for (int below = 0; below < kLines; below += kPassLines) {
      copy_or_zero(&values[line + below][offset], source, from.has(row + below, column));
      source += int64_t{kPassLines} * from.columns;
    }
  }

  using Part = Fragment<T, kFactor>;
  __device__ Part fragment(int side, int depth) const {
    return kAlongDepth ? Part::along_depth(&values[side][depth], kStride)
                       : Part::across_depth(&values[depth][side], kStride);
  }
};

enum class Layout { kKernels, kTransposedKernels, kOuter };

template <typename T, Layout kLayout>
struct Stage {
  Slab<T, Factor::kLeft, kLayout != Layout::kOuter> left;
  Slab<T, Factor::kRight, kLayout == Layout::kTransposedKernels> right;
};

template <typename T, Layout kLayout>
__device__ void add_step(Sums (&sums)[kFragments][kFragments], const Stage<T, kLayout>& stage,
                         int top, int left) {
#pragma unroll
  for (int depth = 0; depth < kStepDepth<T>; depth += kFragmentDepth<T>) {
    Fragment<T, Factor::kRight> columns[kFragments];
#pragma unroll
    for (int j = 0; j < kFragments; ++j)
      columns[j] = stage.right.fragment(left + j * kFragmentSide, depth);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto rows = stage.left.fragment(top + i * kFragmentSide, depth);
#pragma unroll
      for (int j = 0; j < kFragments; ++j) sums[i][j].add_product(rows, columns[j]);
    }
  }
}

template <typename T>
__device__ void store_pair(const Window<T>& to, int row, int column, float first, float second) {
  if (!to.has(row, column)) return;
  struct alignas(2 * sizeof(T)) Pair {
    T first, second;
  };
  *reinterpret_cast<Pair*>(to.at(row, column)) = {T(first), T(second)};
}

template <typename T, Layout kLayout>
__global__ __launch_bounds__(kThreads,
                             2) void portable_kernel(const T* left, const T* right, T* result,
                                                     int width,
                                                     const __grid_constant__ Tiling tiling) {
  const Tile tile = TileFinder(tiling).find(blockIdx.x / kPair, blockIdx.x % kPair);
  if (!tile.exists() || tile.column_tile == tiling.column_tiles) return;

  const int inner = tiling.left_columns, column = tile.column_tile * kSide;
  const int64_t own = int64_t{tile.group} * inner * width;
  Window<const T> rows{left, inner, tile.row + tile.skip, tile.row + kSide};
  Window<const T> columns{right + own, width, 0, inner};
  Window<T> to{result, width, rows.begin, rows.end};
  if (kLayout == Layout::kTransposedKernels) columns = {right + own, inner, 0, width};
  if (kLayout == Layout::kOuter) {
    rows = {left, inner, tile.first, tile.end};
    columns = {right, width, tile.first, tile.end};
    to.data += own;
  }

  extern __shared__ __align__(128) std::byte memory[];
  auto* stages = reinterpret_cast<Stage<T, kLayout>*>(memory);
  const int steps = ceil_div(tile.end - tile.first, kStepDepth<T>);
  const auto load = [&](int step) {
    if (step < steps) {
      const int depth = tile.first + step * kStepDepth<T>;
      stages[step % kStages].left.load(rows, tile.row, depth);
      stages[step % kStages].right.load(columns, column, depth);
    }
    __pipeline_commit();
  };

  const int warp = threadIdx.x / kWarpSize, top = warp / 2 * kSide / 2, side = warp % 2 * kSide / 2;
  Sums sums[kFragments][kFragments] = {};
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(kStages - 2);
    __syncthreads();  // This step has arrived, and all warps are done with the one before.
    load(step + kStages - 1);
    add_step(sums, stages[step % kStages], top, side);
  }
#pragma unroll
  for (int i = 0; i < kFragments * kFragments; ++i) {
    const int down = i / kFragments, across = i % kFragments;
    sums[down][across].for_each_pair([&](int row, int offset, float first, float second) {
      store_pair(to, tile.row + top + down * kFragmentSide + row,
                 column + side + across * kFragmentSide + offset, first, second);
    });
  }
}

template <Layout kLayout, typename T>
void launch(const Groups& groups, const T* left, const T* right, T* result, int left_columns,
            int width, bool zero_tail) {
  const Tiling tiling{groups.sizes,    groups.count,
                      groups.num_rows, ceil_div(width, kSide),
                      left_columns,    kLayout == Layout::kOuter,
                      zero_tail};
  constexpr int kBytes = kStages * sizeof(Stage<T, kLayout>);
  const auto kernel = portable_kernel<T, kLayout>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
        "reserve shared memory");
  kernel<<<tiling.most_tickets() * kPair, kThreads, kBytes, groups.stream>>>(left, right, result,
                                                                             width, tiling);
  check(cudaGetLastError(), "launch a grouped product");
}

}  // namespace

template <typename T>
void enqueue_portable(const Groups& groups, const Multiply<T>& op) {
  const auto run =
      op.transposed ? launch<Layout::kTransposedKernels, T> : launch<Layout::kKernels, T>;
  run(groups, op.rows, op.kernels, op.result, op.depth, op.width, op.zero_tail);
}

template <typename T>
void enqueue_portable(const Groups& groups, const SumOuterProducts<T>& op) {
  launch<Layout::kOuter>(groups, op.left, op.right, op.result, op.height, op.width, false);
}

template void enqueue_portable(const Groups&, const Multiply<nv_bfloat16>&);
template void enqueue_portable(const Groups&, const Multiply<half>&);
template void enqueue_portable(const Groups&, const Multiply<float>&);
template void enqueue_portable(const Groups&, const SumOuterProducts<nv_bfloat16>&);
template void enqueue_portable(const Groups&, const SumOuterProducts<half>&);
template void enqueue_portable(const Groups&, const SumOuterProducts<float>&);

}  // namespace jax_ep::gemm

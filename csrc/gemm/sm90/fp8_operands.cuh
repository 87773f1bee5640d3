// How the block-scaled operands of an FP8 product reach a stage. A step is one block deep. The
// tensor cores' sums are short of bits, so each step's are scaled and added up apart from them.
#pragma once

#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {

inline constexpr int kBlocks = kTileColumns / kScaleBlock;

// Scales lie in fours, of the rows r, r + 1, r + 8 and r + 9. A consumer lane needs no others
// of 16.
__device__ inline int row_of(int quad, int index) {
  return quad / 4 * 16 + quad % 4 * 2 + index / 2 * 8 + index % 2;
}

// Each row's scale times the kernel's, by `row_of`.
using StageScales = float4[kBlocks][kTileRows / 4];

// The kernels are [L, width, depth] if kMajor is K, and else [L, depth, width].
template <typename T, Major kMajor>
struct Fp8Operands {
  static constexpr int kStepDepth = kScaleBlock;
  static constexpr int kProducerRegisters = 40;
  using Scratch = StageScales[kStages];

  // The producer's lanes load these while it waits for a stage.
  struct Scales {
    float rows[4];
    float kernels[kBlocks];

    __device__ void store(Scratch& scratch, int slot) const {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const float by = kernels[block];
        scratch[slot][block][this_lane()] = {rows[0] * by, rows[1] * by, rows[2] * by,
                                             rows[3] * by};
      }
      __syncwarp();  // One lane arrives for all.
    }
  };

  Rows rows;
  Stack kernels;
  MultiplyFp8<T> op;

  __device__ Scales load_scales(const Tile& tile, int first) const {
    const int down = ceil_div(op.depth, kScaleBlock), across = ceil_div(op.width, kScaleBlock);
    const int step = first / kScaleBlock;
    Scales scales;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t row = tile.row + max(row_of(this_lane(), i), tile.skip);
      scales.rows[i] = __ldg(op.rows.scales + row * down + step);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const int block = min(tile.column_tile * kBlocks + i, across - 1);
      const int index = kMajor == Major::K ? block * down + step : step * across + block;
      scales.kernels[i] = __ldg(op.kernels.scales + tile.group * down * across + index);
    }
    return scales;
  }

  __device__ int locate(const Tile&, int first) const { return first; }
  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int box) const {
    const int column = tile.column_tile * kTileColumns;
    if (kMajor == Major::K) return kernels.box(tile.group, column + box * kBoxLines, first);
    return kernels.box(tile.group, first + box % 2 * kBoxLines, column + box / 2 * kScaleBlock);
  }
};

template <typename Product, typename T>
void launch(const Groups& groups, const MultiplyFp8<T>& op) {
  const auto [lines, length] =
      op.transposed ? std::pair(op.width, op.depth) : std::pair(op.depth, op.width);
  const Product product{{{op.rows.values, 1, groups.num_rows, op.depth},
                         {op.kernels.values, 1, groups.count, lines, length},
                         op}};
  launch(groups, product,
         {groups.sizes, groups.count, groups.num_rows, ceil_div(op.width, kTileColumns), op.depth});
}

// In fp8_plain.cu, for kernels that are not transposed.
template <typename T>
void enqueue_plain(const Groups& groups, const MultiplyFp8<T>& op);

}  // namespace jax_ep::gemm

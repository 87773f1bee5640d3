// The product of block-scaled FP8 operands, with the kernels as checkpoints have them.
//
// Tensor cores want both FP8 operands with the depth along their lines, which holds only for the
// rows. So this computes the transposed product, and takes the kernels through registers, where it
// can transpose them. Each warp group has one block of 128 columns, and all of the tile's rows.
#include <cute/arch/copy_sm75.hpp>

#include "csrc/experts/pipeline.cuh"
#include "csrc/experts/tensor_cores.cuh"
#include "csrc/experts/vectors.cuh"

namespace jax_ep::experts {
namespace {

constexpr int kBlocks = kTileColumns / kScaleBlock;
constexpr int kParts = 2;  // A warp's 32 columns take two instructions for each slice.

// A lane holds sums of two rows in every eight, and reads the scales of four such rows at once.
__device__ int row_of(int quad, int index) {
  return quad / 4 * 16 + quad % 4 * 2 + index / 2 * 8 + index % 2;
}

// Each row's scale times the kernel's, by `row_of`.
using StageScales = float4[kBlocks][kTileRows / 4];

// 16 columns of a kernel, as the left operand of a step. A lane has two adjacent columns, in the
// places of the instruction's rows r and r + 8.
struct Fragments {
  uint32_t slices[kSlices][4];

  // `ldmatrix` transposes pairs of bytes, from any eight lines. Two such matrices give a lane four
  // consecutive lines. Half of the lanes take them in the other order, to spread over the banks.
  __device__ Fragments(const std::byte* lines, int vector) {
    const int matrix = this_lane() / 8, row = this_lane() % 8;
    const int line = matrix / 2 * 16 + row / 2 * 4 + (matrix % 2 ^ row / 4) * 2 + row % 2;
    const auto* from = reinterpret_cast<const cute::uint128_t*>(lines + line * kLineBytes);
    const uint32_t even = this_lane() % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      constexpr int kSliceVectors = kScaleBlock / kSlices * kLineBytes / kVectorBytes;
      uint32_t a, b, c, d;
      cute::SM75_U16x8_LDSM_T::copy(from[i * kSliceVectors + (vector ^ line % 8)], a, b, c, d);
      slices[i][0] = __byte_perm(a, b, even);
      slices[i][1] = __byte_perm(a, b, odd);
      slices[i][2] = __byte_perm(c, d, even);
      slices[i][3] = __byte_perm(c, d, odd);
    }
#pragma unroll
    for (auto& slice : slices) pin(slice);
  }
};

template <typename T>
struct Fp8Product {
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
      scales.kernels[i] = __ldg(op.kernels.scales + (tile.group * down + step) * across + block);
    }
    return scales;
  }

  __device__ Box left_box(const Tile& tile, int first, int box) const {
    return rows.box(tile.row + box * kBoxLines, tile.row + tile.skip, first);
  }
  __device__ Box right_box(const Tile& tile, int first, int box) const {
    return kernels.box(tile.group, first + box % 2 * kBoxLines,
                       tile.column_tile * kTileColumns + box / 2 * kScaleBlock);
  }

  __device__ void consume(Shared<Scratch>& shared) const {
    Steps steps(shared);
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      if (uniform(tile.skip) >= kBoxLines) {
        multiply<gmma::MMA_64x64x32_F32E4M3E4M3_RS_TN<>>(shared, steps, tile);
      } else {
        multiply<gmma::MMA_64x128x32_F32E4M3E4M3_RS_TN<>>(shared, steps, tile);
      }
    }
  }

  template <typename Instruction>
  __device__ void multiply(Shared<Scratch>& shared, Steps<Scratch>& steps, const Tile& tile) const {
    constexpr int kSums = std::extent_v<typename Instruction::CRegisters>;
    constexpr int kAbove = kTileRows - 2 * kSums;  // The rows that the instruction leaves out.
    const int block = this_warp() / kGroupWarps, vector = this_warp() % kGroupWarps * kParts;
    float sums[kParts][kSums] = {}, product[kSums];
    for (int step = uniform(tile.steps(kStepDepth)); step > 0; --step) {
      const int slot = steps.acquire();
      const Stage& stage = shared.stages[slot];
      const Operand<Major::K> right(stage.left[kAbove / kBoxLines]);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Fragments left(stage.right[2 * block], vector + part);
        pin(product);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kSlices; ++i) {
          const auto& [a, b, c, d] = left.slices[i];
          start_product<Instruction>(product, i > 0, a, b, c, d, right.slice(i));
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin(product);
        add_scaled(sums[part], product, shared.scratch[slot][block] + kAbove / 4);
      }
      steps.release(0);
    }
    const int column = tile.column_tile * kTileColumns + block * kScaleBlock;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      store(sums[part], tile, column + (vector + part) * kVectorBytes + this_lane() / 4 * 2);
  }

  // Of each four sums, the first two are one column's and the others the next column's.
  template <int kSums>
  __device__ static void add_scaled(float (&sums)[kSums], const float (&product)[kSums],
                                    const float4* scales) {
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      const auto [a, b, c, d] = scales[i / 2 + this_lane() % 4];
      const float factors[] = {a, b, a, b, c, d, c, d};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i + j] = fmaf(factors[j], product[i + j], sums[i + j]);
    }
  }

  template <int kSums>
  __device__ void store(const float (&sums)[kSums], const Tile& tile, int column) const {
    if (column >= op.width) return;
    const int first = kTileRows - 2 * kSums + this_lane() % 4 * 2;
    T* const to = op.result + int64_t{tile.row + first} * op.width + column;
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int below = i / 2 * 8 + i % 2, sum = i / 2 * 4 + i % 2;
      if (first + below < tile.skip) continue;
      *reinterpret_cast<uint32_t*>(to + int64_t{below} * op.width) =
          round_pair<T>(sums[sum], sums[sum + 2]);
    }
  }
};

}  // namespace

template <typename T>
void enqueue(const Groups& groups, const MultiplyFp8<T>& op) {
  const Fp8Product<T> product{{op.rows.values, 1, groups.num_rows, op.depth},
                              {op.kernels.values, 1, groups.count, op.depth, op.width},
                              op};
  launch(groups, product,
         {groups.sizes, groups.count, groups.num_rows, ceil_div(op.width, kTileColumns), op.depth});
}

template void enqueue(const Groups&, const MultiplyFp8<nv_bfloat16>&);
template void enqueue(const Groups&, const MultiplyFp8<half>&);

}  // namespace jax_ep::experts

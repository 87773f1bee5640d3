// The FP8 product with kernels of [depth, width]. It is as fast as fp8_transposed.cu where memory
// sets the pace, and a fifth slower elsewhere.
//
// Tensor cores want both FP8 operands with the depth along their lines, which holds only for the
// rows. So this computes the transposed product, and takes the kernels through registers, where it
// can transpose them. Each warp group has one block of 128 columns, and all of the tile's rows.
#include <cute/arch/copy_sm75.hpp>

#include "csrc/gemm/sm90/fp8_operands.cuh"
#include "csrc/gemm/sm90/vectors.cuh"

namespace jax_ep::gemm {
namespace {

constexpr int kParts = 2;  // A warp's 32 columns take two instructions for each slice.
using Instruction = gmma::MMA_64x64x32_F32E4M3E4M3_RS_TN<>;
constexpr int kSums = std::extent_v<Instruction::CRegisters>;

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
  }
};

template <typename T>
struct PlainFp8Product : Fp8Operands<T, Major::MN> {
  using Scratch = StageScales[kStages];
  using Fp8Operands<T, Major::MN>::op;

  __device__ void consume(Shared<Scratch>& shared) const {
    Steps steps(shared);
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      if (uniform(tile.skip) >= kBoxLines) {
        multiply<1>(shared, steps, tile);
      } else {
        multiply<0>(shared, steps, tile);
      }
    }
  }

  template <int kFirstBox>
  __device__ void multiply(Shared<Scratch>& shared, Steps<Scratch>& steps, const Tile& tile) const {
    const int block = this_warp() / kGroupWarps, vector = this_warp() % kGroupWarps * kParts;
    float sums[kParts][kLeftBoxes][kSums] = {}, products[kLeftBoxes][kSums];
    int slot = steps.acquire();
    Fragments columns(shared.stages[slot].right[2 * block], vector);
    for (int left = uniform(tile.steps(kScaleBlock)) - 1; left >= 0; --left) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float4* scales = shared.scratch[slot][block];
#pragma unroll
        for (auto& slice : columns.slices) pin(slice);
#pragma unroll
        for (int box = kFirstBox; box < kLeftBoxes; ++box)
          start_step(products[box], columns, shared.stages[slot].left[box]);
        if (kFirstBox == 0) {
          cute::warpgroup_wait<1>();
          add_scaled(sums[part][0], products[0], scales);
        }
        const bool ends_step = part == kParts - 1;
        if (ends_step && left > 0) slot = steps.acquire();
        cute::warpgroup_wait<0>();
        columns = Fragments(shared.stages[slot].right[2 * block], vector + (part + 1) % kParts);
        add_scaled(sums[part][1], products[1], scales + kBoxLines / 4);
      }
      steps.release(left > 0);
    }
    const int column = tile.column_tile * kTileColumns + block * kScaleBlock + this_lane() / 4 * 2;
#pragma unroll
    for (int box = kFirstBox; box < kLeftBoxes; ++box) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        store(sums[part][box], tile, box, column + (vector + part) * kVectorBytes);
    }
  }

  __device__ static void start_step(float (&product)[kSums], Fragments& columns, const void* box) {
    const Operand<Major::K> rows(box);
    pin(product);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const auto& [a, b, c, d] = columns.slices[i];
      start_product<Instruction>(product, i > 0, a, b, c, d, rows.slice(i));
    }
    cute::warpgroup_commit_batch();
  }

  // Of each four sums, the first two are one column's and the others the next column's.
  __device__ static void add_scaled(float (&sums)[kSums], float (&product)[kSums],
                                    const float4* scales) {
    pin(product);
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      const auto [a, b, c, d] = scales[i / 2 + this_lane() % 4];
      const float factors[] = {a, b, a, b, c, d, c, d};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i + j] = fmaf(factors[j], product[i + j], sums[i + j]);
    }
    pin(sums);
  }

  __device__ void store(const float (&sums)[kSums], const Tile& tile, int box, int column) const {
    if (column >= op.width) return;
    const int first = box * kBoxLines + this_lane() % 4 * 2;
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
void enqueue_plain(const Groups& groups, const MultiplyFp8<T>& op) {
  launch<PlainFp8Product<T>>(groups, op);
}

template void enqueue_plain(const Groups&, const MultiplyFp8<nv_bfloat16>&);
template void enqueue_plain(const Groups&, const MultiplyFp8<half>&);

}  // namespace jax_ep::gemm

// The FP8 product with weights of [L, depth, columns]. It is as fast as fp8_transposed.cu where
// memory sets the pace, and slower elsewhere.
//
// FP8 WGMMA needs K-major operands, and here only the rows are. So this computes the transposed
// product, and takes the weights through registers, where it can transpose them. Each warp group
// has one block of 128 columns, and all of the tile's rows.
#include <cute/arch/copy_sm75.hpp>

#include "csrc/gemm/sm90/fp8_operands.cuh"

namespace jax_ep::gemm {
namespace {

constexpr int kFragments = 2;  // A warp has 32 columns, and an instruction takes 16 of them.
constexpr int kStagedRows = 32;
using Instruction = gmma::MMA_64x64x32_F32E4M3E4M3_RS_TN<>;
constexpr int kSums = std::extent_v<Instruction::CRegisters>;

// 16 columns of the weights, as the left operand of a step. A lane has two adjacent columns, in the
// places of the instruction's rows r and r + 8.
struct Fragment {
  uint32_t slices[kSlices][4];

  // `ldmatrix` transposes pairs of bytes, from any eight lines. Two such matrices give a lane four
  // consecutive lines. Half of the lanes take them in the other order, to spread over the banks.
  __device__ Fragment(const std::byte* lines, int vector) {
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

template <typename Epilogue>
struct PlainFp8Product : Fp8Operands<Epilogue, Major::MN> {
  using Staged = Staging<Epilogue, kStagedRows, kTileColumns>;
  struct Scratch {
    Staged staged;
    RowScales scales[kStages][kWeightScales];  // Each row's scale times one of the weights'.
  };
  using Memory = Shared<Scratch>;
  using Sums = float[kFragments][kLeftBoxes][kSums];

  __device__ static void publish(const StepScales& scales, Scratch& scratch, int slot) {
    const auto& [a, b, c, d] = scales.rows;
#pragma unroll
    for (int i = 0; i < kBlocks + Epilogue::kHalves - 1; ++i) {
      const float by = scales.weights[i];
      scratch.scales[slot][i][this_lane()] = {a * by, b * by, c * by, d * by};
    }
    __syncwarp();  // One lane arrives for all.
  }

  __device__ void consume(Memory& shared) const {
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
  __device__ void multiply(Memory& shared, Steps<Memory>& steps, const Tile& tile) const {
    const int block = this_warp() / kGroupWarps, vector = this_warp() % kGroupWarps * kFragments;
    Sums sums = {};
    float products[kLeftBoxes][kSums];
    int slot = steps.acquire();
    Fragment columns(shared.stages[slot].right[2 * block], vector);
    for (int left = uniform(tile.steps(kScaleBlock)) - 1; left >= 0; --left) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const float4* scales =
            shared.scratch
                .scales[slot][block + this->takes_third_scale(block, (vector + i) * kVectorBytes)];
#pragma unroll
        for (auto& slice : columns.slices) pin(slice);
#pragma unroll
        for (int box = kFirstBox; box < kLeftBoxes; ++box)
          start_step(products[box], columns, shared.stages[slot].left[box]);
        if (kFirstBox == 0) {
          cute::warpgroup_wait<1>();
          add_scaled(sums[i][0], products[0], scales);
        }
        const bool ends_step = i == kFragments - 1;
        if (ends_step && left > 0) slot = steps.acquire();
        cute::warpgroup_wait<0>();
        columns = Fragment(shared.stages[slot].right[2 * block], vector + (i + 1) % kFragments);
        add_scaled(sums[i][1], products[1], scales + kBoxLines / 4);
      }
      steps.release(left > 0);
    }
    finish<kFirstBox>(sums, shared.scratch.staged, tile);
  }

  __device__ static void start_step(float (&product)[kSums], Fragment& columns, const void* box) {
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

  // A row's columns are spread over all warps, so they stage their sums together.
  template <int kFirstBox>
  __device__ void finish(const Sums& sums, Staged& staged, const Tile& tile) const {
    const auto meet = [] { cutlass::arch::NamedBarrier::sync(kConsumerWarps * kWarpSize, 0); };
#pragma unroll 1
    for (int top = uniform(tile.skip) / kStagedRows * kStagedRows; top < kTileRows;
         top += kStagedRows) {
      meet();
#pragma unroll  // Registers can be indexed only by constants.
      for (int each = kFirstBox * kBoxLines; each < kTileRows; each += kStagedRows) {
        if (each == top) stage(sums, each, staged);
      }
      meet();
      staged.template finish<kConsumerWarps>(this->epilogue, corner_of<Epilogue>(tile, top),
                                             this_warp());
    }
  }

  __device__ static void stage(const Sums& sums, int top, Staged& staged) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const float* own = sums[fragment][top / kBoxLines] + top % kBoxLines / 2;
      const int column =
          (threadIdx.x / kWarpSize * kFragments + fragment) * 16 + this_lane() / 4 * 2;
#pragma unroll
      for (int i = 0; i < kStagedRows / 4; ++i) {
        const int row = i / 2 * 8 + this_lane() % 4 * 2 + i % 2, sum = i / 2 * 4 + i % 2;
        staged.put_pair(row, column, own[sum], own[sum + 2]);
      }
    }
  }
};

template <typename Epilogue>
constexpr Launch kLaunch = multiply_fp8<PlainFp8Product<Epilogue>>;

template <typename T>
bool register_products() {
  return register_kernels<T>(kHopper, {
                                          {"multiply_fp8", kLaunch<Store<T>>},
                                          {"activate_fp8", kLaunch<ActivateToFp8<T, 2>>},
                                          {"activate_ungated_fp8", kLaunch<ActivateToFp8<T, 1>>},
                                      });
}

const bool kRegistered = register_products<nv_bfloat16>() && register_products<half>();

}  // namespace
}  // namespace jax_ep::gemm

// The FP8 product with kernels of [width, depth], as the tensor cores want them. Each warp group
// has 64 rows of the tile, and takes its two blocks of columns in turn.
#include "csrc/gemm/sm90/fp8_operands.cuh"
#include "csrc/gemm/sm90/vectors.cuh"

namespace jax_ep::gemm {
namespace {

using Instruction = gmma::MMA_64x128x32_F32E4M3E4M3_SS_TN<>;
constexpr int kSums = std::extent_v<Instruction::CRegisters>;

template <typename T>
struct TransposedFp8Product : Fp8Operands<T, Major::K> {
  using Scratch = StageScales[kStages];
  using Fp8Operands<T, Major::K>::op;

  __device__ void consume(Shared<Scratch>& shared) const {
    const int box = this_warp() / kGroupWarps;
    Steps steps(shared);
    for (Tile tile; (tile = steps.next_tile()).exists();) {
      const int count = uniform(tile.steps(kScaleBlock));
      if (uniform(tile.skip) >= (box + 1) * kBoxLines) {
        steps.skip(count);
        continue;
      }
      float sums[kBlocks][kSums] = {};
      for (int step = 0; step < count; ++step) add_step(sums, shared, steps, box);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        store(sums[block], tile, tile.column_tile * kTileColumns + block * kScaleBlock);
    }
  }

  // Of each four sums, the first two are one row's and the others are eight rows below.
  __device__ static void add_step(float (&sums)[kBlocks][kSums], const Shared<Scratch>& shared,
                                  Steps<Scratch>& steps, int box) {
    const int slot = steps.acquire();
    const Operand<Major::K> rows(shared.stages[slot].left[box]);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float* four = &shared.scratch[slot][block][threadIdx.x / 8].x;
      const float scales[] = {four[threadIdx.x / 4 % 2], four[threadIdx.x / 4 % 2 + 2]};
      const Operand<Major::K> columns(shared.stages[slot].right[2 * block]);
      float product[kSums];
      pin(product);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < kSlices; ++i)
        start_product<Instruction>(product, i > 0, rows.slice(i), columns.slice(i));
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(product);
      if (block == kBlocks - 1) steps.release(0);
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        sums[block][i] = fmaf(scales[i / 2 % 2], product[i], sums[block][i]);
    }
  }

  // Neighbouring lanes swap pairs of columns, so that each store fills whole sectors.
  __device__ void store(const float (&sums)[kSums], const Tile& tile, int first_column) const {
    const bool is_odd = this_lane() % 2;
    const int column = first_column + is_odd * 8 + this_lane() / 2 % 2 * 4;
#pragma unroll
    for (int below = 0; below < 2; ++below) {
      const int row = this_warp() * 16 + below * 8 + this_lane() / 4;
      T* const to = op.result + int64_t{tile.row + row} * op.width + column;
#pragma unroll
      for (int i = 0; i < kSums; i += 8) {
        const float* own = sums + i + 2 * below;
        const uint32_t near = round_pair<T>(own[0], own[1]), far = round_pair<T>(own[4], own[5]);
        const uint32_t theirs = __shfl_xor_sync(~0u, is_odd ? near : far, 1);
        if (row >= tile.skip && column + 2 * i < op.width)
          *reinterpret_cast<uint2*>(to + 2 * i) = is_odd ? uint2{theirs, far} : uint2{near, theirs};
      }
    }
  }
};

}  // namespace

template <typename T>
void enqueue(const Groups& groups, const MultiplyFp8<T>& op) {
  op.transposed ? launch<TransposedFp8Product<T>>(groups, op) : enqueue_plain(groups, op);
}

template void enqueue(const Groups&, const MultiplyFp8<nv_bfloat16>&);
template void enqueue(const Groups&, const MultiplyFp8<half>&);

}  // namespace jax_ep::gemm

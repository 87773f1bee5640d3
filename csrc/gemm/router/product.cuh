// The router's product, with float32's precision on tensor cores. The experts are the rows of the
// instruction, so the matrix passes through registers, where it is split into bfloat16 terms.
#pragma once

#include "csrc/gemm/router/loader.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm::router {

inline constexpr int kGroupThreads = 128;

// A team of kStrips by kBatches warp groups multiplies a tile. Each has a strip of experts and
// kGroupTokens tokens. The sums of experts and tokens that do not exist are garbage.
template <typename T, int kStrips, int kBatches, int kGroupTokens, int kStages>
class TileProduct {
  static constexpr int kMatrixTerms = 3, kSliceDepth = kStepDepth / kSlices;
  using Instruction =
      std::conditional_t<kGroupTokens == 16, gmma::MMA_64x16x16_F32BF16BF16_RS<Major::K, Major::K>,
                         gmma::MMA_64x64x16_F32BF16BF16_RS<Major::K, Major::K>>;

 public:
  static constexpr int kThreads = kStrips * kBatches * kGroupThreads;
  static constexpr int kExperts = kStrips * kStripExperts, kTokens = kBatches * kGroupTokens;
  static constexpr int kPairs = kGroupTokens / 4;  // A thread has two experts of so many tokens.
  using Sums = float[2 * kPairs];

  using Loader = router::Loader<T, kExperts, kTokens, kThreads, kStages>;

  // Sums the loader's next `steps`, or as many as it has.
  __device__ static void sum_segment(Loader& loader, int steps, Sums& sums) {
    int step = 0;
#pragma unroll 1
    do multiply(loader.next(), sums, step > 0);
    while (++step < steps && loader.has_more());
  }

  // Calls `visit(token, expert, its sum, the next expert's sum)`, counting from the tile's corner.
  template <typename Visit>
  __device__ static void for_each_pair(const Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float* pair = sums + i / 2 * 4 + i % 2;
      visit(group_token() + i / 2 * 8 + this_lane() % 4 * 2 + i % 2, own_expert(),
            float2{pair[0], pair[2]});
    }
  }

 private:
  __device__ static int thread() { return threadIdx.x % kThreads; }
  __device__ static int group_token() {
    return thread() / (kStrips * kGroupThreads) * kGroupTokens;
  }
  // The instruction gives a thread two rows that lie 8 apart. They stand for adjacent experts.
  __device__ static int own_expert() { return thread() % (kStrips * kGroupThreads) / 4 * 2; }

  __device__ static void multiply(typename Loader::Stage& stage, Sums& sums, bool adds) {
    constexpr int kTokenTerms = Loader::Stage::kTokenTerms;
    const int first_token = kBatches > 1 ? uniform(group_token()) : 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      uint32_t terms[kMatrixTerms][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair_at = [&](int row) {
          // The swizzle repeats every 8 rows, so the slice and `i` only add a constant.
          const float* pair = &stage.matrix(this_lane() % 4 * 2 + row, own_expert());
          return *reinterpret_cast<const float2*>(pair +
                                                  (slice * kSliceDepth + i * 8) * kBoxExperts);
        };
        const float2 upper = pair_at(0), lower = pair_at(1);
        float2 first{upper.x, lower.x}, second{upper.y, lower.y};
        for (auto& term : terms) {
          term[2 * i] = take_terms(first);
          term[2 * i + 1] = take_terms(second);
        }
      }
      for (auto& term : terms) pin(term);
      cute::warpgroup_arrive();
      // The small terms go first, since the tensor cores truncate.
#pragma unroll
      for (int i = kMatrixTerms * kTokenTerms - 1; i >= 0; --i) {
        const auto& [a, b, c, d] = terms[i / kTokenTerms];
        const Operand<Major::K> tokens(stage.tokens[i % kTokenTerms][first_token]);
        start_product<Instruction>(sums, std::exchange(adds, true), a, b, c, d,
                                   tokens.slice(slice));
      }
      cute::warpgroup_commit_batch();
      if (kGroupTokens > 16) cute::warpgroup_wait<1>();  // It has registers for only two slices.
    }
    cute::warpgroup_wait<0>();
    pin(sums);
  }
};

}  // namespace jax_ep::gemm::router

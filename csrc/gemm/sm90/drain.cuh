// A warp finishes a tile's sums a little at each step of the next tile, so the tensor cores do not
// wait for an epilogue. The left half of the sums waits in shared memory, and the right half, also
// rounded, in registers.
#pragma once

#include "csrc/gemm/epilogue/staging.cuh"
#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {

inline constexpr int kSumsPerThread = kWarpRows * kTileColumns / kWarpSize;

template <typename Epilogue>
class Drain {
 public:
  using Staged = Staging<Epilogue, kWarpRows, kTileColumns / 2>;

 private:
  static constexpr int kHalfPasses = kWarpRows / Staged::kPassRows;
  static constexpr int kPasses = 2 * kHalfPasses;
  static constexpr int kPassesPerStep = Epilogue::kIsCheap ? 2 : 1;
  static constexpr int kHalfPairs = kSumsPerThread / 4;

 public:
  static constexpr int kAdvances = kPasses / kPassesPerStep;

  __device__ Drain(const Epilogue& epilogue, Staged& staged)
      : epilogue_(epilogue), staged_(staged) {}

  __device__ bool is_empty() const { return pass_ == kPasses; }

  __device__ void take(const float (&sums)[kSumsPerThread], const Tile& tile) {
    const int above = this_warp() * kWarpRows;
    if (above + kWarpRows <= tile.skip) return;
    corner_ = corner_of<Epilogue>(tile, above);
    pass_ = 0;
    epilogue_.prefetch(place(0));
    round_half(sums);
    stage();
    round_half(sums + kSumsPerThread / 2);
  }

  // A load in place of the prefetch would not do: the compiler waits for it before the next step.
  __device__ void advance() {
    if (is_empty()) return;
    if (pass_ == kHalfPasses) stage();
#pragma unroll
    for (int i = 0; i < kPassesPerStep; ++i) {
      const auto sums = staged_.read(top(pass_));
      if (pass_ + 1 < kPasses) epilogue_.prefetch(place(pass_ + 1));
      epilogue_.finish(place(pass_++), sums);
    }
  }

 private:
  __device__ void round_half(const float* sums) {
#pragma unroll
    for (int i = 0; i < kHalfPairs; ++i)
      held_[i] = round_pair<typename Epilogue::Value>(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ void stage() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHalfPairs; i += 4) {
      store_matrices(staged_.at(this_lane() % kWarpRows, i / 2 + this_lane() / kWarpRows), held_[i],
                     held_[i + 1], held_[i + 2], held_[i + 3]);
    }
    __syncwarp();
  }

  __device__ static int top(unsigned pass) { return pass % kHalfPasses * Staged::kPassRows; }

  __device__ Place place(unsigned pass) const {
    Place at = Staged::place(corner_, top(pass));
    at.column += pass / kHalfPasses * Staged::kResultColumns;
    return at;
  }

  const Epilogue& epilogue_;
  Staged& staged_;
  uint32_t held_[kHalfPairs];
  int pass_ = kPasses;
  Corner corner_;
};

}  // namespace jax_ep::gemm

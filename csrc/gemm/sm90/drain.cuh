// A warp finishes a tile's sums a little at each step of the next tile, so the tensor cores do not
// wait for an epilogue. The left half of the sums waits in shared memory, and the right half, also
// rounded, in registers.
#pragma once

#include "csrc/gemm/epilogue/staging.cuh"
#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/tensor_cores.cuh"

namespace jax_ep::gemm {

inline constexpr int kSumsPerThread = kWarpRows * kTileColumns / kWarpSize;

// One float32 sum, or two rounded ones.
template <typename T>
using Word = std::conditional_t<Vector<T>::kIsFloat, float, uint32_t>;

template <typename T, int kCount>
__device__ void round_sums(Word<T> (&words)[kCount], const float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (Vector<T>::kIsFloat) {
      words[i] = sums[i];
    } else {
      words[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
    }
  }
}

// The words are in the order in which the tensor cores leave a warp its kWarpRows rows.
template <int kCount, typename Staged, typename Word>
__device__ void stage_words(Staged& staged, const Word* words) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const Word* four = words + i;
    if constexpr (std::is_same_v<Word, float>) {
      const int row = this_lane() / 4, column = 2 * i + this_lane() % 4 * 2;
      staged.put_pair(row, column, four[0], four[1]);
      staged.put_pair(row + 8, column, four[2], four[3]);
    } else {
      store_matrices(staged.at(this_lane() % kWarpRows, i / 2 + this_lane() / kWarpRows), four[0],
                     four[1], four[2], four[3]);
    }
  }
}

template <typename Epilogue>
class Drain {
  using Value = typename Epilogue::Value;
  static_assert(!Vector<Value>::kIsFloat);

 public:
  using Staged = Staging<Epilogue, kWarpRows, kTileColumns / 2>;

 private:
  static constexpr int kHalfPasses = kWarpRows / Staged::kPassRows;
  static constexpr int kPasses = 2 * kHalfPasses;
  static constexpr int kPassesPerStep = Epilogue::kIsCheap ? 2 : 1;
  static constexpr int kHalfWords = kSumsPerThread / 4;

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
    prefetch(0);
    hold_half(sums);
    stage();
    hold_half(sums + kSumsPerThread / 2);
  }

  // A load in place of the prefetch would not do: the compiler waits for it before the next step.
  __device__ void advance() {
    if (is_empty()) return;
    if (pass_ == kHalfPasses) stage();
    const int pass = std::exchange(pass_, pass_ + kPassesPerStep);
    if (!is_empty()) prefetch(pass_);
    staged_.template finish_passes<kPassesPerStep>(epilogue_, corner(pass), top(pass));
  }

 private:
  __device__ void hold_half(const float* sums) { round_sums<Value>(held_, sums); }

  __device__ void stage() {
    __syncwarp();
    stage_words<kHalfWords>(staged_, held_);
    __syncwarp();
  }

  __device__ static int top(unsigned pass) { return pass % kHalfPasses * Staged::kPassRows; }

  __device__ Corner corner(unsigned pass) const {
    Corner of_half = corner_;
    of_half.column += pass / kHalfPasses * Staged::kResultColumns;
    return of_half;
  }

  __device__ void prefetch(int pass) const {
    epilogue_.prefetch(Staged::place(corner(pass), top(pass)));
  }

  const Epilogue& epilogue_;
  Staged& staged_;
  Word<Value> held_[kHalfWords];
  int pass_ = kPasses;
  Corner corner_;
};

}  // namespace jax_ep::gemm

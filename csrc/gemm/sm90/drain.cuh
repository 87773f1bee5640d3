// A warp finishes a tile's sums a little at each step of the next tile, so the tensor cores do not
// wait for an epilogue. The left half of the sums waits in shared memory, and the right half, also
// rounded, in registers. In float32, shared memory has room for a quarter, so the first cannot
// wait.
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

// Registers can be indexed only by constants, so the next piece moves to the front.
template <int kCount, typename Word, int kSize>
__device__ void drop_first(Word (&words)[kSize]) {
#pragma unroll
  for (int i = kCount; i < kSize; ++i) words[i - kCount] = words[i];
}

template <typename Epilogue>
class Drain {
  using Value = typename Epilogue::Value;
  static constexpr bool kIsFloat = Vector<Value>::kIsFloat;
  static constexpr int kPieces = kIsFloat ? 4 : 2;  // One is staged at a time.

 public:
  using Staged = Staging<Epilogue, kWarpRows, kTileColumns / kPieces>;

 private:
  static constexpr int kPiecePasses = kWarpRows / Staged::kPassRows;
  static constexpr int kPasses = kPieces * kPiecePasses;
  static constexpr int kPassesPerStep = Epilogue::kIsCheap ? 2 : 1;
  static constexpr int kPieceWords = kSumsPerThread / 4;

 public:
  static constexpr int kAdvances = (kPasses - kIsFloat * kPiecePasses) / kPassesPerStep;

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
    if constexpr (kIsFloat) {
      staged_.template finish<1>(epilogue_, corner_, 0);
      pass_ = kPiecePasses;
      stage();
    }
    hold_half(sums + kSumsPerThread / 2);
  }

  // A load in place of the prefetch would not do: the compiler waits for it before the next step.
  __device__ void advance() {
    if (is_empty()) return;
    if (pass_ == kPasses / 2 || pass_ == kPasses - kPiecePasses) stage();
    const int pass = std::exchange(pass_, pass_ + kPassesPerStep);
    if (!is_empty()) prefetch(pass_);
    staged_.template finish_passes<kPassesPerStep>(epilogue_, corner(pass), top(pass));
  }

 private:
  __device__ void hold_half(const float* sums) { round_sums<Value>(held_, sums); }

  __device__ void stage() {
    __syncwarp();
    stage_words<kPieceWords>(staged_, held_);
    drop_first<kPieceWords>(held_);
    __syncwarp();
  }

  __device__ static int top(unsigned pass) { return pass % kPiecePasses * Staged::kPassRows; }

  __device__ Corner corner(unsigned pass) const {
    Corner of_piece = corner_;
    of_piece.column += pass / kPiecePasses * Staged::kResultColumns;
    return of_piece;
  }

  __device__ void prefetch(int pass) const {
    epilogue_.prefetch(Staged::place(corner(pass), top(pass)));
  }

  const Epilogue& epilogue_;
  Staged& staged_;
  Word<Value> held_[kPieces / 2 * kPieceWords];
  int pass_ = kPasses;
  Corner corner_;
};

}  // namespace jax_ep::gemm

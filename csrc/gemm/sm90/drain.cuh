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
    epilogue_.prefetch(place(0));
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
#pragma unroll
    for (int i = 0; i < kPassesPerStep; ++i) {
      const auto sums = staged_.read(top(pass_));
      if (pass_ + 1 < kPasses) epilogue_.prefetch(place(pass_ + 1));
      epilogue_.finish(place(pass_++), sums);
    }
  }

 private:
  __device__ void hold_half(const float* sums) {
#pragma unroll
    for (int i = 0; i < std::size(held_); ++i) {
      if constexpr (kIsFloat) {
        held_[i] = sums[i];
      } else {
        held_[i] = round_pair<Value>(sums[2 * i], sums[2 * i + 1]);
      }
    }
  }

  __device__ void stage() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPieceWords; i += 4) {
      const auto* four = held_ + i;
      if constexpr (kIsFloat) {
        const int row = this_lane() / 4, column = 2 * i + this_lane() % 4 * 2;
        staged_.put_pair(row, column, four[0], four[1]);
        staged_.put_pair(row + 8, column, four[2], four[3]);
      } else {
        store_matrices(staged_.at(this_lane() % kWarpRows, i / 2 + this_lane() / kWarpRows),
                       four[0], four[1], four[2], four[3]);
      }
    }
#pragma unroll
    for (int i = kPieceWords; i < std::size(held_); ++i) held_[i - kPieceWords] = held_[i];
    __syncwarp();
  }

  __device__ static int top(unsigned pass) { return pass % kPiecePasses * Staged::kPassRows; }

  __device__ Place place(unsigned pass) const {
    Place at = Staged::place(corner_, top(pass));
    at.column += pass / kPiecePasses * Staged::kResultColumns;
    return at;
  }

  const Epilogue& epilogue_;
  Staged& staged_;
  std::conditional_t<kIsFloat, float, uint32_t> held_[kPieces / 2 * kPieceWords];
  int pass_ = kPasses;
  Corner corner_;
};

}  // namespace jax_ep::gemm

// A warp's finished sums leave a little at each step of the next tile, so the tensor cores do not
// wait for an epilogue. They are rounded first. One half then waits in shared memory, which also
// turns the tensor cores' fragments into vectors of a row, and the other half in registers.
#pragma once

#include "csrc/gemm/sm90/pipeline.cuh"
#include "csrc/gemm/sm90/vectors.cuh"

namespace jax_ep::gemm {

inline constexpr int kWarpRows = kTileRows / kConsumerWarps;
inline constexpr int kSumsPerThread = kWarpRows * kTileColumns / kWarpSize;
inline constexpr int kHalfVectors = kTileColumns / 2 / kVectorSize;  // Of a row.

using HalfTile = uint4[kWarpRows][kHalfVectors];

// Where a lane's vector belongs.
struct Place {
  int group;
  int row;
  int column;
  bool has_row;
};

// An Epilogue's `finish` takes kVectors at a time, which lie evenly over the half. Its `prefetch`
// sees each place a pass earlier. A load would not do: the compiler waits for it before any step.
template <typename Epilogue>
class Drain {
  using T = typename Epilogue::Value;
  static constexpr int kVectors = Epilogue::kVectors;
  static constexpr int kRowLanes = kHalfVectors / kVectors;
  static constexpr int kPassRows = kWarpSize / kRowLanes;
  static constexpr int kHalfPasses = kWarpRows / kPassRows;
  static constexpr int kPasses = 2 * kHalfPasses;
  static constexpr int kHalfPairs = kSumsPerThread / 4;

 public:
  static constexpr int kColumns = kTileColumns / kVectors;
  static constexpr int kAdvances = kPasses / Epilogue::kPassesPerStep;

  __device__ Drain(const Epilogue& epilogue, HalfTile& staged)
      : epilogue_(epilogue), staged_(staged) {}

  __device__ bool is_empty() const { return pass_ == kPasses; }

  __device__ void take(const float (&sums)[kSumsPerThread], const Tile& tile) {
    const int above = this_warp() * kWarpRows;
    if (above + kWarpRows <= tile.skip) return;
    group_ = tile.group;
    row_ = tile.row + above;
    skip_ = tile.skip - above;
    column_ = tile.column_tile * kColumns;
    pass_ = 0;
    epilogue_.prefetch(place(0));
    round_half(sums);
    stage();
    round_half(sums + kSumsPerThread / 2);
  }

  __device__ void advance() {
    if (is_empty()) return;
    if (pass_ == kHalfPasses) stage();
#pragma unroll
    for (int i = 0; i < Epilogue::kPassesPerStep; ++i) {
      Vector<T> sums[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const uint4 vector = at(row_in_warp(pass_), this_lane() % kRowLanes + v * kRowLanes);
        sums[v] = __builtin_bit_cast(Vector<T>, vector);
      }
      if (pass_ + 1 < kPasses) epilogue_.prefetch(place(pass_ + 1));
      epilogue_.finish(place(pass_++), sums);
    }
  }

 private:
  __device__ void round_half(const float* sums) {
#pragma unroll
    for (int i = 0; i < kHalfPairs; ++i) held_[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ void stage() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHalfPairs; i += 4) {
      uint4& to = at(this_lane() % kWarpRows, i / 2 + this_lane() / kWarpRows);
      cute::SM90_U32x4_STSM_N::copy(held_[i], held_[i + 1], held_[i + 2], held_[i + 3],
                                    reinterpret_cast<cute::uint128_t&>(to));
    }
    __syncwarp();
  }

  // Swizzled, so that neither a column nor a row of vectors meets a bank twice.
  __device__ uint4& at(int row, int vector) { return staged_[row][vector ^ row % 8]; }

  __device__ static int row_in_warp(unsigned pass) {
    return pass % kHalfPasses * kPassRows + this_lane() / kRowLanes;
  }

  __device__ Place place(unsigned pass) const {
    const int vector = pass / kHalfPasses * kRowLanes + this_lane() % kRowLanes;
    const int row = row_in_warp(pass);
    return {group_, row_ + row, column_ + vector * kVectorSize, row >= skip_};
  }

  const Epilogue& epilogue_;
  HalfTile& staged_;
  uint32_t held_[kHalfPairs];
  int pass_ = kPasses;
  int group_, row_, skip_, column_;
};

}  // namespace jax_ep::gemm

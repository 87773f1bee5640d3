// How the sums of any product reach any epilogue.
//
// Tensor cores leave a lane a few columns of several rows. So a kernel rounds its sums and stages
// them in shared memory, where each lane then takes a vector of one row. An epilogue has:
//
//   Value                 The type of the rounded sums.
//   kHalves               2 if a result needs a column from each half of the product, and else 1.
//   kIsCheap              Whether `finish` does little more than store. If so it takes arrays, for
//                         several passes over the same columns.
//   width                 The columns of one half.
//   prefetch(place)       Asks L2 for what `finish` will read there.
//   finish(place, sums)   Takes a vector from each half. All lanes of a warp call it together, and
//                         adjacent lanes have adjacent vectors of a row.
#pragma once

#include "csrc/device/vector.cuh"

namespace jax_ep::gemm {

// Where a lane's vector belongs in the result.
struct Place {
  int group;
  int row;
  int column;
  bool has_row;  // False if the row is another group's.
};

// Where the first staged sum belongs. The first `skip` staged rows are another group's.
struct Corner {
  int group;
  int row;
  int skip;
  int column;
};

// The same columns of each half of a row.
template <typename T, int kHalves>
struct Halves {
  Vector<T> vectors[kHalves];

  __device__ const Vector<T>& operator[](int half) const { return vectors[half]; }

  __device__ static Halves load(const T* array, int64_t row, int column, int width) {
    Halves loaded;
#pragma unroll
    for (int i = 0; i < kHalves; ++i)
      loaded.vectors[i] = Vector<T>::load(array + kHalves * row * width + column + i * width);
    return loaded;
  }

  __device__ void store(T* array, int64_t row, int column, int width) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i)
      vectors[i].store(array + kHalves * row * width + column + i * width);
  }
};

// With two halves, the left columns are from the first and the right ones from the second.
template <typename Epilogue, int kRows, int kColumns>
class Staging {
  using T = typename Epilogue::Value;
  static constexpr int kSize = Vector<T>::kSize;

 public:
  static constexpr int kResultColumns = kColumns / Epilogue::kHalves;
  static constexpr int kRowLanes = kResultColumns / kSize;
  static constexpr int kPassRows = kWarpSize / kRowLanes;  // The rows that a warp takes at once.

  // The column of the right operand that belongs at `column` of a row of stagings.
  __device__ static int operand_column(const Epilogue& epilogue, unsigned column) {
    if (Epilogue::kHalves == 1) return column;
    return column / kColumns * kResultColumns + column % kResultColumns +
           column % kColumns / kResultColumns * epilogue.width;
  }

  // Swizzled, so that neither a column nor a row of vectors meets a bank twice.
  __device__ uint4& at(unsigned row, unsigned vector) { return vectors_[row][vector ^ row % 8]; }

  __device__ void put_pair(unsigned row, unsigned column, float first, float second) {
    void* to = reinterpret_cast<T*>(&at(row, column / kSize)) + column % kSize;
    if constexpr (Vector<T>::kIsFloat) {
      *static_cast<float2*>(to) = {first, second};
    } else {
      *static_cast<uint32_t*>(to) = round_pair<T>(first, second);
    }
  }

  // This lane's place, in the pass that begins at staged row `top`.
  __device__ static Place place(const Corner& corner, int top) {
    const int row = top + this_lane() / kRowLanes;
    const int column = corner.column + this_lane() % kRowLanes * kSize;
    return {corner.group, corner.row + row, column, row >= corner.skip};
  }

  __device__ Halves<T, Epilogue::kHalves> read(int top) {
    Halves<T, Epilogue::kHalves> sums;
#pragma unroll
    for (int i = 0; i < Epilogue::kHalves; ++i) {
      const uint4 bits = at(top + this_lane() / kRowLanes, this_lane() % kRowLanes + i * kRowLanes);
      sums.vectors[i] = __builtin_bit_cast(Vector<T>, bits);
    }
    return sums;
  }

  // Finishes kCount passes, which begin kStride rows apart.
  template <int kCount, int kStride = kPassRows>
  __device__ void finish_passes(const Epilogue& epilogue, const Corner& corner, int top) {
    Place places[kCount];
    Halves<T, Epilogue::kHalves> sums[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      places[i] = place(corner, top + i * kStride), sums[i] = read(top + i * kStride);
    if constexpr (Epilogue::kIsCheap) {
      epilogue.finish(places, sums);
    } else {
      static_assert(kCount == 1);
      epilogue.finish(places[0], sums[0]);
    }
  }

  // Finishes all rows. kWarps warps call it, each with its own `warp`.
  template <int kWarps>
  __device__ void finish(const Epilogue& epilogue, const Corner& corner, int warp) {
    constexpr int kBatch = Epilogue::kIsCheap ? 4 : 1, kStride = kWarps * kPassRows;
    static_assert(kRows % (kBatch * kStride) == 0);
#pragma unroll 1
    for (int top = warp * kPassRows; top < kRows; top += kBatch * kStride) {
      if (top + (kBatch - 1) * kStride + kPassRows <= corner.skip) continue;
      finish_passes<kBatch, kStride>(epilogue, corner, top);
    }
  }

 private:
  uint4 vectors_[kRows][kColumns / kSize];
};

}  // namespace jax_ep::gemm

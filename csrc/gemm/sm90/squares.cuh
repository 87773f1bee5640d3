// Rounds squares of kScaleBlock values to FP8. WGMMA reads FP8 only along the axis that it sums
// over, so training needs most operands both ways round. A block has one square, and each of its
// threads a patch of it.
#pragma once

#include "csrc/device/fp8.cuh"
#include "csrc/device/vector.cuh"
#include "csrc/gemm/call.h"

namespace jax_ep::gemm {

inline constexpr int kPatchSide = 8;
inline constexpr int kPatchLanes = kScaleBlock / kPatchSide;
inline constexpr int kSquareThreads = kPatchLanes * kPatchLanes;
inline constexpr int kSquareWarps = kSquareThreads / kWarpSize;

using PatchLine = float[kPatchSide];
using Patch = PatchLine[kPatchSide];  // By rows, with zeros outside the array.

template <typename Visit>
__device__ void along_patch(Visit visit) {
#pragma unroll
  for (int i = 0; i < kPatchSide; ++i) visit(i);
}

// Of an array whose rows have `width` values. Those from the row `end` on are not its own.
struct Square {
  int row;
  int end;
  int column;
  int width;

  __device__ static int down() { return threadIdx.x / kPatchLanes; }
  __device__ static int across() { return threadIdx.x % kPatchLanes; }

  // Where row `i` of this thread's patch is.
  __device__ int own_row(int i) const { return row + down() * kPatchSide + i; }
  __device__ int own_column() const { return column + across() * kPatchSide; }
  __device__ bool has(int i) const { return own_row(i) < end && own_column() < width; }
  __device__ int64_t offset(int i) const { return int64_t{own_row(i)} * width + own_column(); }
  __device__ int64_t scale_offset(int i) const {
    return int64_t{own_row(i)} * ceil_div(width, kScaleBlock) + column / kScaleBlock;
  }

  template <typename T>
  __device__ void load(Patch& patch, const T* array) const {
    constexpr int kSize = Vector<T>::kSize;
    Vector<T> vectors[kPatchSide][kPatchSide / kSize] = {};
    along_patch([&](int i) {
#pragma unroll
      for (int j = 0; j < kPatchSide; j += kSize) {
        if (has(i)) vectors[i][j / kSize] = Vector<T>::load(array + offset(i) + j);
      }
    });
    along_patch([&](int i) {
      along_patch([&](int j) { patch[i][j] = vectors[i][j / kSize][j % kSize]; });
    });
  }

  __device__ void store_row(const Patch& patch, int i, float factor, uint8_t* array) const {
    auto* to = reinterpret_cast<Fp8Vector<kPatchSide>*>(array + offset(i));
    if (has(i)) *to = to_fp8(patch[i], Reciprocal{factor});
  }
};

// The runs of kScaleBlock rows in each group, as `row_tiles` in jax_ep/_experts/loops.py has them.
struct RowBlocks {
  const int32_t* table;  // [3, count]: the group, the first row and the group's end.
  int count;
  int num_groups;

  static RowBlocks of(const Call& call) {
    return {call["blocks"], call["blocks"].size(1), call.num_groups()};
  }

  __device__ int group(int block) const { return __ldg(table + block); }
  __device__ bool exists(int block) const { return group(block) < num_groups; }
  __device__ Square square(int block, int column, int width) const {
    return {__ldg(table + count + block), __ldg(table + 2 * count + block), column, width};
  }
};

// Unlike `fmaxf`, it keeps NaN.
__device__ inline float larger_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

template <typename Value>
__device__ float amax_along_patch(Value value) {
  float amax = 0;
  along_patch([&](int i) { amax = larger_magnitude(amax, value(i)); });
  return amax;
}

// `fp8_scale` as a power of two, and its reciprocal, with no division.
struct PowerOfTwo {
  float scale;
  float reciprocal;

  __device__ PowerOfTwo(float amax, float smallest_amax) {
    // 448 is 1.75 * 2^8, so a mantissa above 1.75 carries.
    const uint32_t rounded = __float_as_uint(fmaxf(amax, smallest_amax)) + 0x001fffff;
    const uint32_t bits = (rounded & 0x7f800000) - (8 << 23);
    scale = isfinite(amax) ? __uint_as_float(bits) : NAN;
    reciprocal = __uint_as_float((254 << 23) - bits);
  }
};

// Stores the square's columns as rows of `stride` bytes, times `factors`, and up to `length` long.
__device__ inline void store_transposed(const Patch& patch, const PatchLine& factors,
                                        const Square& square, uint8_t* to, int stride, int length) {
  __shared__ Fp8Vector<kPatchSide> turned[kScaleBlock][kPatchLanes];
  const int down = square.down(), across = square.across();
  along_patch([&](int j) {
    PatchLine column;
    along_patch([&](int i) { column[i] = patch[i][j]; });
    turned[across * kPatchSide + j][down ^ across] = to_fp8(column, Reciprocal{factors[j]});
  });
  __syncthreads();
  along_patch([&](int j) {
    const int line = down * kPatchSide + j, first = across * kPatchSide;
    if (square.column + line >= square.width || first >= length) return;
    *reinterpret_cast<Fp8Vector<kPatchSide>*>(to + int64_t{line} * stride + first) =
        turned[line][down ^ across];
  });
}

// [M, width], with a scale for each row of a square.
struct RoundedRows {
  uint8_t* values;  // Null if the call does not want them.
  float* scales;
  float smallest_amax;

  static RoundedRows of(const Call& call, const std::string& name) {
    return {call.optional(name + ".values"), call.optional(name + ".scales"),
            float(call.option("smallest_amax"))};
  }

  __device__ void store(const Patch& patch, const Square& square) const {
    along_patch([&](int i) {
      const float own = amax_along_patch([&](int j) { return patch[i][j]; });
      const PowerOfTwo by(reduce_over_lanes<kPatchLanes>(own, larger_magnitude), smallest_amax);
      square.store_row(patch, i, by.reciprocal, values);
      if (square.has(i) && square.across() == 0) scales[square.scale_offset(i)] = by.scale;
    });
  }
};

// `Columns` in jax_ep/_experts/fp8_columns.py.
struct RoundedColumns {
  uint8_t* values;      // [blocks, width, kScaleBlock]
  nv_bfloat16* scales;  // [blocks, width]
  float smallest_amax;

  static RoundedColumns of(const Call& call, const std::string& name) {
    return {call[name + ".values"], call[name + ".scales"], float(call.option("smallest_amax"))};
  }

  // `first` is the index of the square's first scale.
  __device__ void store(const Patch& patch, const Square& square, int64_t first) const {
    __shared__ alignas(kVectorBytes) float amaxes[kPatchLanes][kScaleBlock];
    __shared__ alignas(kVectorBytes) float reciprocals[kScaleBlock];
    const int own = square.across() * kPatchSide;
    along_patch([&](int j) {
      amaxes[square.down()][own + j] = amax_along_patch([&](int i) { return patch[i][j]; });
    });
    __syncthreads();
    if (const int column = threadIdx.x; column < kScaleBlock) {
      float amax = 0;
      for (const auto& each : amaxes) amax = larger_magnitude(amax, each[column]);
      const PowerOfTwo by(amax, smallest_amax);
      reciprocals[column] = by.reciprocal;
      if (square.column + column < square.width) scales[first + column] = by.scale;
    }
    __syncthreads();
    PatchLine factors;
    along_patch([&](int j) { factors[j] = reciprocals[own + j]; });
    store_transposed(patch, factors, square, values + first * kScaleBlock, kScaleBlock,
                     kScaleBlock);
  }
};

}  // namespace jax_ep::gemm

// The epilogue of a plain product.
#pragma once

#include "csrc/gemm/call.h"
#include "csrc/gemm/epilogue/staging.cuh"

namespace jax_ep::gemm {

template <typename T>
struct Store {
  using Value = T;
  static constexpr int kHalves = 1;
  static constexpr bool kIsCheap = true;

  T* result;  // [M, width], or [L, group_rows, width] if each group has a result of its own.
  int width;
  int group_rows;
  const T* bias;              // [L, width], or null.
  const float* bias_factors;  // [M]: how much of the bias each row gets.

  static Store of(const Call& call) {
    const Array result = call["result"];
    const bool by_group = result.shape.size() == 3;
    return {result, result.size(1 + by_group), by_group ? result.size(1) : 0,
            call.optional("bias.values"), call.optional("bias.factors")};
  }

  __device__ void prefetch(const Place&) const {}

  __device__ void finish(const Place& at, const Halves<T, 1>& sums) const {
    if (!at.has_row || at.column >= width) return;
    Vector<T> vector = sums[0];
    if (bias) {
      const auto addend = Vector<T>::load(bias + int64_t{at.group} * width + at.column);
      const float factor = bias_factors[at.row];
      float values[vector.kSize];
#pragma unroll
      for (int i = 0; i < vector.kSize; ++i) values[i] = fmaf(factor, addend[i], vector[i]);
      vector = Vector<T>::round(values);
    }
    vector.store(result + (int64_t{at.group} * group_rows + at.row) * width + at.column);
  }
};

}  // namespace jax_ep::gemm

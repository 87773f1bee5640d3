// The epilogue of a plain product.
#pragma once

#include "csrc/gemm/epilogue/staging.cuh"
#include "csrc/gemm/scheduler/groups.cuh"

namespace jax_ep::gemm {

template <typename T>
struct Store {
  using Value = T;
  static constexpr int kHalves = 1;
  static constexpr bool kIsCheap = true;

  GroupMatrices<T> result;  // [M, width], or [L, height, width].
  int width;
  const T* bias;              // [L, width], or null.
  const float* bias_factors;  // [M]: how much of the bias each row gets.

  static Store of(const Call& call) {
    const GroupMatrices<T> result(call.joined("result"));
    return {result, result.columns(), call.optional("bias.values"), call.optional("bias.factors")};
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
    vector.store(result.at(at.group, at.row, at.column));
  }
};

}  // namespace jax_ep::gemm

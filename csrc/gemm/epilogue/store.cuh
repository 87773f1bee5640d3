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

  // An address takes far more instructions than a store, so the passes share one.
  template <int kCount>
  __device__ void finish(const Place (&places)[kCount], Halves<T, 1> (&sums)[kCount]) const {
    const Place& top = places[0];
    if (top.column >= width) return;
    if (bias) {
      const auto addend = Vector<T>::load(bias + int64_t{top.group} * width + top.column);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        add(sums[i].vectors[0], places[i].has_row ? bias_factors[places[i].row] : 0, addend);
    }
    T* first = result.at(top.group, top.row, top.column);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      T* to = first + int64_t{places[i].row - top.row} * width;
      if (places[i].has_row) sums[i][0].store(to);
    }
  }

  __device__ static void add(Vector<T>& vector, float factor, const Vector<T>& addend) {
    float values[Vector<T>::kSize];
#pragma unroll
    for (int i = 0; i < vector.kSize; ++i) values[i] = fmaf(factor, addend[i], vector[i]);
    vector = Vector<T>::round(values);
  }
};

}  // namespace jax_ep::gemm

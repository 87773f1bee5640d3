// Eight 16-bit values, and the gated activation on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <numbers>
#include <type_traits>

#include "csrc/gemm/products.h"

namespace jax_ep::gemm {

inline constexpr int kVectorSize = 8;

template <typename T>
__device__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return __builtin_bit_cast(uint32_t, __half2_raw(__floats2half2_rn(low, high)));
  } else {
    return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

template <typename T>
struct alignas(16) Vector {
  uint32_t pairs[kVectorSize / 2];

  __device__ static Vector load(const T* from) {
    return __builtin_bit_cast(Vector, __ldg(reinterpret_cast<const uint4*>(from)));
  }

  __device__ static Vector round(const float (&values)[kVectorSize]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVectorSize; i += 2)
      vector.pairs[i / 2] = round_pair<T>(values[i], values[i + 1]);
    return vector;
  }

  __device__ void store(T* to) const {
    *reinterpret_cast<uint4*>(to) = __builtin_bit_cast(uint4, *this);
  }

  __device__ float operator[](int i) const {
    const uint32_t pair = pairs[i / 2];
    if constexpr (std::is_same_v<T, half>) return __ushort_as_half(i % 2 ? pair >> 16 : pair);
    return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
  }
};

// The same columns of both halves of a row of 2 * W.
template <typename T>
struct GateUp {
  Vector<T> gate = {};
  Vector<T> up = {};

  __device__ static GateUp load(const T* array, int64_t row, int column, int width) {
    const T* from = array + 2 * row * width + column;
    return {Vector<T>::load(from), Vector<T>::load(from + width)};
  }

  __device__ void store(T* array, int64_t row, int column, int width) const {
    T* to = array + 2 * row * width + column;
    gate.store(to);
    up.store(to + width);
  }
};

// One value of the activation, before any weight on the output, and its derivatives.
struct Gated {
  float value;
  float by_gate;
  float by_up;
};

// `__expf` and `__fdividef` spend instructions on subnormal numbers, which change nothing here.
__device__ inline float sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-std::numbers::log2e_v<float> * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

__device__ inline Gated swiglu(float gate, float up, float alpha = 1) {
  const float opening = sigmoid(alpha * gate), swish = gate * opening;
  return {swish * up, fmaf(alpha * swish, 1 - opening, opening) * up, swish};
}

// As jax_ep/_experts/activations.py. Comparisons keep NaN, which fminf would drop.
__device__ inline Gated clamped_swiglu(float gate, float up, const Gate& options) {
  const bool gate_is_cut = gate > options.limit, up_is_cut = fabsf(up) > options.limit;
  const Gated gated =
      swiglu(gate_is_cut ? options.limit : gate,
             (up_is_cut ? copysignf(options.limit, up) : up) + options.shift, options.alpha);
  return {gated.value, gate_is_cut ? 0 : gated.by_gate, up_is_cut ? 0 : gated.by_up};
}

// Calls `visit(i, gated, output_weight)` for each value of a vector. The usual activation takes
// half the instructions of the general one, so it has a loop of its own.
template <typename T, typename Visit>
__device__ void for_each_activated(const Activation<T>& activation, const GateUp<T>& projected,
                                   float weight, int group, int column, Visit visit) {
  if (activation.is_usual) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      visit(i, swiglu(projected.gate[i], projected.up[i]), weight);
    return;
  }
  const auto bias = activation.bias
                        ? GateUp<T>::load(activation.bias, group, column, activation.width)
                        : GateUp<T>{};
  const float before = activation.weighs_inputs ? weight : 1;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const Gated gated = clamped_swiglu(fmaf(before, projected.gate[i], bias.gate[i]),
                                       fmaf(before, projected.up[i], bias.up[i]), activation.gate);
    visit(i, gated, activation.weighs_inputs ? 1 : weight);
  }
}

}  // namespace jax_ep::gemm

// Eight 16-bit values, and the gated activation on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "csrc/experts/products.h"

namespace jax_ep::experts {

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

// As jax_ep/_experts/activations.py. Comparisons keep NaN, which fminf would drop.
__device__ inline Gated apply(const Gate& options, float gate, float up) {
  const bool gate_is_cut = gate > options.limit, up_is_cut = fabsf(up) > options.limit;
  gate = gate_is_cut ? options.limit : gate;
  up = (up_is_cut ? copysignf(options.limit, up) : up) + options.shift;
  const float sigmoid = __fdividef(1, 1 + __expf(-options.alpha * gate)), swish = gate * sigmoid;
  const float slope = fmaf(options.alpha * swish, 1 - sigmoid, sigmoid);
  return {swish * up, gate_is_cut ? 0 : slope * up, up_is_cut ? 0 : swish};
}

// The activation of one vector of a row.
template <typename T>
class ActivatedVector {
 public:
  __device__ ActivatedVector(const Activation<T>& activation, const GateUp<T>& projected,
                             float weight, int group, int column)
      : gate_(activation.gate),
        projected_(projected),
        before_(activation.weighs_inputs ? weight : 1),
        after_(activation.weighs_inputs ? 1 : weight) {
    if (activation.bias) bias_ = GateUp<T>::load(activation.bias, group, column, activation.width);
  }

  __device__ float output_weight() const { return after_; }

  __device__ Gated operator[](int i) const {
    return apply(gate_, fmaf(before_, projected_.gate[i], bias_.gate[i]),
                 fmaf(before_, projected_.up[i], bias_.up[i]));
  }

 private:
  const Gate& gate_;
  const GateUp<T>& projected_;
  GateUp<T> bias_;
  float before_;
  float after_;
};

}  // namespace jax_ep::experts

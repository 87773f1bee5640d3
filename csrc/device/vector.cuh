// Sixteen bytes of bfloat16, float16 or float32, and their values as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "csrc/device/warp.cuh"

namespace jax_ep {

template <typename T>
__device__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

template <typename T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  static constexpr bool kIsFloat = std::is_same_v<T, float>;

  uint32_t words[4];

  // Only for memory that no running kernel writes.
  __device__ static Vector load(const T* from) {
    return __builtin_bit_cast(Vector, __ldg(reinterpret_cast<const uint4*>(from)));
  }

  __device__ static Vector round(const float (&values)[kSize]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsFloat) {
        vector.words[i] = __float_as_uint(values[i]);
      } else {
        vector.words[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    return vector;
  }

  // To global memory. The compiler splits a plain store into words if it loses the alignment.
  __device__ void store(T* to) const {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]));
  }

  __device__ float operator[](int i) const {
    if constexpr (kIsFloat) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = widen_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }
};

}  // namespace jax_ep

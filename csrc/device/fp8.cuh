// The arithmetic of block-scaled FP8.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "csrc/device/warp.cuh"

namespace jax_ep {

inline constexpr float kLargestFp8 = 448, kSmallestAmax = 1e-4f;

// As `quantize` in jax_ep/_core/fp8.py, to the bit. `amax` holds the bits of a float.
__device__ inline float fp8_scale(uint32_t amax, bool power_of_two,
                                  float smallest = kSmallestAmax) {
  const float scale = __fdiv_rn(__uint_as_float(max(amax, __float_as_uint(smallest))), kLargestFp8);
  if (!power_of_two || isnan(scale)) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x007fffff) & 0x7f800000);
}

// Divides as IEEE does, for every quotient that FP8 can tell from zero, at three multiplications.
class Divisor {
 public:
  __device__ explicit Divisor(float scale) {
    reciprocal_ = __frcp_rn(scale);
    finite_ = isfinite(scale) ? scale : 0;
  }

  __device__ float divide(float x) const {
    const float rough = __fmul_rn(x, reciprocal_);
    return fmaf(-fmaf(rough, finite_, -x), reciprocal_, rough);
  }

 private:
  float reciprocal_;
  float finite_;
};

// The bits of the largest magnitude. As bits, NaN is the largest.
template <typename Scalar, int kSize>
__device__ uint32_t largest_magnitude(const Scalar (&values)[kSize]) {
  uint32_t words[sizeof(values) / 4], largest = 0;
  memcpy(words, values, sizeof(values));
  if constexpr (sizeof(Scalar) == 4) {
    for (const uint32_t word : words) largest = max(largest, word & 0x7fffffff);
    return largest;
  } else {
    for (const uint32_t word : words) largest = __vmaxu2(largest, word & 0x7fff7fff);
    const uint16_t bits = max(largest >> 16, largest & 0xffff);
    return __float_as_uint(reinterpret_cast<const Scalar&>(bits));
  }
}

// The same over a block of values that kLanes lanes hold between them.
template <int kLanes, typename Scalar, int kSize>
__device__ uint32_t block_amax(const Scalar (&values)[kSize]) {
  return reduce_over_lanes<kLanes>(largest_magnitude(values),
                                   [](uint32_t a, uint32_t b) { return max(a, b); });
}

template <int kSize>
struct alignas(kSize) Fp8Vector {
  __nv_fp8x2_storage_t pairs[kSize / 2];
};

// Divides by multiplying, which is exact only for a power of two.
struct Reciprocal {
  float value;

  __device__ float divide(float x) const { return __fmul_rn(x, value); }
};

// The scale is a `Divisor` or a `Reciprocal`.
template <typename Scalar, int kSize, typename Scale>
__device__ Fp8Vector<kSize> to_fp8(const Scalar (&values)[kSize], const Scale& scale) {
  Fp8Vector<kSize> packed;
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    const float2 pair{scale.divide(values[i]), scale.divide(values[i + 1])};
    packed.pairs[i / 2] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  return packed;
}

template <int kSize>
__device__ void from_fp8(const Fp8Vector<kSize>& packed, float scale, float (&values)[kSize]) {
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(packed.pairs[i / 2], __NV_E4M3));
    values[i] = pair.x * scale, values[i + 1] = pair.y * scale;
  }
}

}  // namespace jax_ep

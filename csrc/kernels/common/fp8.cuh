// The arithmetic of block-scaled FP8.
#pragma once

#include <cstdint>

namespace jax_ep {

// As `quantize` in jax_ep/_core/fp8.py, to the bit. `amax` holds the bits of a float.
__device__ inline float fp8_scale(uint32_t amax, bool power_of_two) {
  const float scale = __fdiv_rn(__uint_as_float(max(amax, __float_as_uint(1e-4f))), 448.0f);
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

}  // namespace jax_ep

// The arithmetic of combine. Both modes use it, so that their results have the same bits.
#pragma once

#include "csrc/device/vector.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transfers/common/work_sharing.cuh"

namespace jax_ep {

// Calls `use` with a value of the element's type.
template <typename Use>
__device__ void with_scalar(Element element, Use use) {
  switch (element) {
    case Element::kFloat32:
      return use(float{});
    case Element::kFloat16:
      return use(half{});
    case Element::kBFloat16:
      return use(nv_bfloat16{});
  }
}

// Sixteen bytes of a row, and their running sums.
template <typename Scalar>
struct VectorSum {
  float sums[Vector<Scalar>::kSize] = {};

  __device__ void add(uint4 bits, float weight) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<Scalar, float>) {
        sums[i] = fmaf(weight, __uint_as_float(words[i]), sums[i]);
      } else {
        const float2 pair = widen_pair<Scalar>(words[i]);
        sums[2 * i] = fmaf(weight, pair.x, sums[2 * i]);
        sums[2 * i + 1] = fmaf(weight, pair.y, sums[2 * i + 1]);
      }
    }
  }

  // Rounds the sums, and starts new ones.
  __device__ uint4 take_partial() {
    const uint4 rounded{word(0), word(1), word(2), word(3)};
    *this = {};
    return rounded;
  }

  // Like take_partial(), but -0 becomes +0. Some ranks skip a further sum, which would do that too.
  __device__ uint4 take() {
    const uint4 rounded = take_partial();
    return {plus_zero(rounded.x), plus_zero(rounded.y), plus_zero(rounded.z), plus_zero(rounded.w)};
  }

 private:
  __device__ uint32_t word(int i) const {
    if constexpr (std::is_same_v<Scalar, float>) {
      return __float_as_uint(sums[i]);
    } else {
      return round_pair<Scalar>(sums[2 * i], sums[2 * i + 1]);
    }
  }

  __device__ static uint32_t plus_zero(uint32_t word) {
    if constexpr (std::is_same_v<Scalar, float>) {
      return __float_as_uint(__fadd_rn(__uint_as_float(word), 0));
    } else {
      using Pair = std::conditional_t<std::is_same_v<Scalar, half>, half2, nv_bfloat162>;
      return bits_as<uint32_t>(__hadd2(reinterpret_cast<const Pair&>(word), Pair(0, 0)));
    }
  }
};

}  // namespace jax_ep

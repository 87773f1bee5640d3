// Masks, on the host and in kernels.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace jax_ep {

constexpr int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// `bits` must have one.
constexpr int lowest_bit(uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// Any `count` will do.
constexpr uint32_t low_bits(int count) { return (uint64_t{1} << std::clamp(count, 0, 32)) - 1; }

}  // namespace jax_ep

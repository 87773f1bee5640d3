// Bit masks, for both the host and the kernels.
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

// `bits` must not be 0.
constexpr int lowest_bit(uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// A mask of the lowest `count` bits. `count` is clamped to 0..32.
constexpr uint32_t low_bits(int count) { return (uint64_t{1} << std::clamp(count, 0, 32)) - 1; }

}  // namespace jax_ep

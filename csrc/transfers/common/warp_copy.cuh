// Copies and fills by the lanes of one warp, for any alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/device/warp.cuh"

namespace jax_ep {

// Calls `use` with the widest word that divides `alignment`, an OR of addresses and sizes.
template <typename Use>
__device__ void with_widest_word(uintptr_t alignment, Use use) {
  if (alignment % 16 == 0) return use(uint4{});
  if (alignment % 4 == 0) return use(uint32_t{});
  if (alignment % 2 == 0) return use(uint16_t{});
  return use(uint8_t{});
}

// This must be inlined. A function call would leave the stages too few registers.
template <int kInFlight>
__device__ void copy_by_lanes(std::byte* __restrict__ to, const std::byte* __restrict__ from,
                              int bytes) {
  with_widest_word(uintptr_t(to) | uintptr_t(from) | bytes, [&]<typename Word>(Word) {
    constexpr int kUnroll = sizeof(Word) == kVectorBytes ? 1 : kInFlight;
#pragma unroll kUnroll
    for (int i = this_lane(); i < bytes / int(sizeof(Word)); i += kWarpSize) {
      reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
    }
  });
}

// Unless all four bytes of `value` are alike, `to` and `bytes` must be multiples of four.
__device__ inline void fill_by_lanes(std::byte* to, uint32_t value, int bytes) {
  const uint32_t pattern[] = {value, value, value, value};
  with_widest_word(uintptr_t(to) | bytes, [&]<typename Word>(Word word) {
    memcpy(&word, pattern, sizeof(Word));
#pragma unroll 2
    for (int i = this_lane(); i < bytes / int(sizeof(Word)); i += kWarpSize) {
      reinterpret_cast<Word*>(to)[i] = word;
    }
  });
}

}  // namespace jax_ep

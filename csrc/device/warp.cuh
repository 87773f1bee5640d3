// A thread's place in its warp, and values that cross between lanes.
#pragma once

#include <cstdint>
#include <cstring>

#include "csrc/wire/shape.h"

namespace jax_ep {

inline constexpr unsigned kAllLanes = ~0u;

__device__ inline int this_lane() { return threadIdx.x % kWarpSize; }
__device__ inline unsigned lanes_below() { return (1u << this_lane()) - 1; }

// The shuffle tells the compiler that the whole warp takes the same branches on the value.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ inline int this_warp() { return uniform(threadIdx.x / kWarpSize); }

template <typename To, typename From>
__device__ To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename Value>
__device__ Value of_lane(Value value, int lane) {
  uint32_t words[sizeof(Value) / 4];
  static_assert(sizeof(words) == sizeof(Value));
  memcpy(words, &value, sizeof(Value));
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  memcpy(&value, words, sizeof(Value));
  return value;
}

// Combines the values of each run of kLanes lanes, and gives the result to all of them.
template <int kLanes, typename Value, typename Combine>
__device__ Value reduce_over_lanes(Value value, Combine combine) {
#pragma unroll
  for (int reach = 1; reach < kLanes; reach *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, reach));
  return value;
}

}  // namespace jax_ep

// What every rank of a group agrees on before any memory is allocated.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jax_ep {

inline constexpr int kMaxRanks = 72;  // The largest NVLink domain.
inline constexpr int kMaxSlots = 32;  // Slots in one ring.
inline constexpr int kMaxSlotBytes = 16 * 1024;
inline constexpr int kVectorBytes = 16;  // The widest access, and what a bulk copy is aligned to.
inline constexpr int kWarpSize = 32;

template <typename Int>
constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Int>
constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Range {
  int32_t begin;
  int32_t end;

  constexpr int32_t size() const { return end - begin; }
};

struct Shape {
  int num_ranks;
  int num_experts;
  int top_k;
  int max_tokens;
  int num_channels;  // One block, and so one SM, for each.
  int shared_bytes;  // Shared memory that a block may use on every rank.
  int dispatch_ring_bytes;
  int combine_ring_bytes;

  constexpr int local_experts() const { return num_experts / num_ranks; }

  // The tokens that `channel` carries, on every rank, in a call of `num_tokens`.
  constexpr Range tokens_of(int channel, int num_tokens) const {
    const int each = ceil_div(num_tokens, num_channels);
    return {std::min(channel * each, num_tokens), std::min((channel + 1) * each, num_tokens)};
  }
};

}  // namespace jax_ep

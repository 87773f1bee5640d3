// Plan gives each assignment a thread, which can compare it with the token's other assignments.
#pragma once

#include "csrc/transfers/common/layout.cuh"
#include "csrc/wire/bits.h"

namespace jax_ep {

// The block's last threads may cover only some of an item, and so read beyond their own keys.
inline constexpr int kItemKeyBytes = round_up(kMaxPlanThreads + kMaxTopK, 8) * sizeof(int16_t);

// A thread's assignment, among those of the items that the block is working on.
class ItemThread {
 public:
  // `keys` has kItemKeyBytes, in shared memory.
  __device__ ItemThread(const Divider& top_k, int16_t* keys)
      : top_k_(top_k),
        item_(int(threadIdx.x) / top_k),
        keys_(keys + item_ * top_k),
        votes_(reinterpret_cast<uint32_t*>(keys)) {}

  // All threads call `visit(index, is_valid)` together, until they have covered the range. Threads
  // that are left over have `is_valid` false.
  template <typename Visit>
  __device__ void for_each_item(Range range, Visit visit) const {
    const int at_once = int(blockDim.x) / top_k_;
#pragma unroll 1
    for (int base = range.begin; base < range.end; base += at_once) {
      visit(base + item_, item_ < at_once && base + item_ < range.end);
    }
  }

  __device__ int position() const { return threadIdx.x - item_ * top_k_; }

  // Shares a key with the threads of the item's other positions. The whole block takes part.
  __device__ void share(int key) const {
    __syncthreads();
    keys_[position()] = key;
    __syncthreads();
  }

  // These look for shared keys of which `holds` is true: among all of the item's, among those
  // before this position, or among those after it.
  template <typename Holds>
  __device__ int count(Holds holds) const {
    return count({0, top_k_}, holds);
  }
  template <typename Holds>
  __device__ int count_before(Holds holds) const {
    return count({0, position()}, holds);
  }
  template <typename Holds>
  __device__ bool any_before(Holds holds) const {
    return count_before(holds) > 0;
  }
  template <typename Holds>
  __device__ bool any_after(Holds holds) const {
    return count({position() + 1, top_k_}, holds) > 0;
  }
  // Returns the first position whose key `holds`. That must be true of this position's own.
  template <typename Holds>
  __device__ int first(Holds holds) const {
    int position = 0;
    while (!holds(keys_[position])) ++position;
    return position;
  }

  // Like share(), but for a few flags, which overwrite the keys.
  template <int kFlags>
  __device__ void vote(const bool (&flags)[kFlags]) const {
    static_assert(kFlags * kVoteWords * sizeof(uint32_t) <= kItemKeyBytes);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFlags; ++i)
      votes_[i * kVoteWords + threadIdx.x / kWarpSize] = __ballot_sync(kAllLanes, flags[i]);
    __syncthreads();
  }

  // Returns that flag of the item's positions from `first` on, as a mask.
  __device__ uint32_t votes(int flag, int first) const {
    const unsigned thread = item_ * top_k_ + first;
    const uint32_t* words = votes_ + flag * kVoteWords + thread / kWarpSize;
    return __funnelshift_r(words[0], words[1], thread) & low_bits(top_k_ - first);
  }

 private:
  static constexpr int kVoteWords = kMaxPlanThreads / kWarpSize + 1;

  template <typename Holds>
  __device__ int count(Range positions, Holds holds) const {
    int found = 0;
#pragma unroll 1
    for (int i = positions.begin; i < positions.end; ++i) found += holds(keys_[i]);
    return found;
  }

  const Divider& top_k_;
  const int item_;
  int16_t* const keys_;
  uint32_t* const votes_;
};

}  // namespace jax_ep

// Ways to share work among the lanes of a warp, and among warps.
#pragma once

#include <cooperative_groups.h>

#include "csrc/device/warp.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transport/call.cuh"

namespace jax_ep {

__device__ inline auto warp_group() {
  return cooperative_groups::tiled_partition<kWarpSize>(cooperative_groups::this_thread_block());
}

__device__ inline Team all_warps_of_block() { return {this_warp(), int(blockDim.x / kWarpSize)}; }

__device__ inline Team all_warps_of_grid() {
  const Team block = all_warps_of_block();
  return {int(block.member * gridDim.x + blockIdx.x), int(block.size * gridDim.x)};
}

template <typename Visit>
__device__ void for_each_by_threads(Range range, Visit visit) {
  for_each_in_team(range, {int(threadIdx.x), int(blockDim.x)}, visit);
}

template <typename Visit>
__device__ void for_each_by_threads_of_grid(Range range, Visit visit) {
  for_each_in_team(range, {int(blockIdx.x * blockDim.x + threadIdx.x), int(gridDim.x * blockDim.x)},
                   visit);
}

// The whole warp calls `visit` on the value of each lane that `has_one`, in the order of the lanes.
template <typename Value, typename Visit>
__device__ void for_each_lane(bool has_one, Value value, Visit visit) {
#pragma unroll 1
  for (unsigned lanes = __ballot_sync(kAllLanes, has_one); lanes != 0; lanes &= lanes - 1)
    visit(of_lane(value, __ffs(lanes) - 1));
}

// Deals the entries that `wanted` picks to the team's members in turn, and has the whole warp call
// `visit(entry, index)` on each of its own, in order.
template <typename List, typename Wanted, typename Visit>
__device__ void deal(List list, Range span, Team team, Wanted wanted, Visit visit) {
  int dealt = 0;
  for (int base = span.begin; base < span.end; base += kWarpSize) {
    const auto entry = list[min(base + this_lane(), span.end - 1)];
    const bool picked = base + this_lane() < span.end && wanted(entry);
    const unsigned picks = __ballot_sync(kAllLanes, picked);
    const int lane = (dealt + __popc(picks & lanes_below())) % team.size;
    for (unsigned own = __ballot_sync(kAllLanes, picked && lane == team.member); own != 0;
         own &= own - 1) {
      const int lane = __ffs(own) - 1;
      visit(of_lane(entry, lane), base + lane);
    }
    dealt += __popc(picks);
  }
}

// One lane's entry, while its warp visits a batch.
struct BatchLane {
  int in_batch;  // Its index in the batch, or -1 if it is not in it.

  __device__ bool is_taken() const { return in_batch >= 0; }
};

// Like deal(), but in batches of up to `size` entries that have the same `step_of(entry)`. The
// whole warp calls `visit(entry, lane)`, each lane with its own entry. Returns whether the next
// batch would have been this member's.
template <typename List, typename Wanted, typename Visit, typename StepOf>
__device__ bool deal_batches(List list, Range span, Team team, int size, Wanted wanted, Visit visit,
                             StepOf step_of) {
  int next = team.member * size;
  while (span.size() > 0) {
    const int index = span.begin + this_lane();
    const auto entry = list[min(index, span.end - 1)];
    const bool in_step = __shfl_sync(kAllLanes, step_of(entry), 0) == step_of(entry);
    const bool picked = index < span.end && in_step && wanted(entry);
    const unsigned picks = __ballot_sync(kAllLanes, picked);
    span.begin += __popc(__ballot_sync(kAllLanes, in_step));
    for (; next < __popc(picks); next += team.size * size) {
      const unsigned in_batch = __popc(picks & lanes_below()) - next;
      visit(entry, BatchLane{picked && in_batch < size ? int(in_batch) : -1});
    }
    next -= round_up(__popc(picks), size);
  }
  return next == 0;
}

}  // namespace jax_ep

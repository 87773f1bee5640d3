// Plan, in two trips. Sources count their assignments for each expert (choose.cu). Each rank then
// lays out its rows and answers with a quota for each (source, channel, expert), from which both
// sides work out every row (plan.cu). No atomic decides an order, so the routes follow from the
// expert ids alone.
//
// The layout needs the counts of all channels. They come from a kernel of their own that waits for
// nothing, so that no block ever waits for one that has yet to get an SM on its own GPU.
#pragma once

#include <cub/block/block_scan.cuh>

#include "csrc/kernels/calls.h"
#include "csrc/kernels/warp.cuh"
#include "csrc/kernels/weights.cuh"
#include "csrc/protocol/teams.h"
#include "csrc/transport/channel.cuh"

namespace jax_ep {

inline constexpr int kPlanThreads = 512;

struct PlanArgs {
  Link link;
  Signature signature;
  Routes routes;
  PlanCall call;
};

cudaError_t choose(cudaStream_t stream, const PlanArgs& args);

class RankSet {
 public:
  __device__ bool contains(int rank) const { return bits_ >> rank & 1; }

  // Says whether the rank is new.
  __device__ bool insert(int rank) {
    const bool fresh = !contains(rank);
    bits_ |= static_cast<unsigned __int128>(1) << rank;
    return fresh;
  }

 private:
  static_assert(kMaxRanks <= 128);
  unsigned __int128 bits_ = 0;
};

// Calls `emit(i, sum of count(j) for j < i, count(i))` for each i of the range, and returns the sum
// of all. The whole block takes part.
template <typename Count, typename Emit>
__device__ int scan_by_threads(Range range, Count count, Emit emit) {
  using Scan = cub::BlockScan<int, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  int total = 0;
  for (int base = range.begin; base < range.end; base += kPlanThreads) {
    const int i = base + threadIdx.x;
    const int own = i < range.end ? count(i) : 0;
    int before, tile;
    Scan(storage).ExclusiveSum(own, before, tile);
    if (i < range.end) emit(i, total + before, own);
    total += tile;
    __syncthreads();
  }
  return total;
}

// -1 for an assignment with no expert.
__device__ inline int rank_of(Choice choice, const Shape& shape) {
  return choice.expert == Choice::kNoExpert ? -1 : int(choice.expert) / shape.local_experts();
}

}  // namespace jax_ep

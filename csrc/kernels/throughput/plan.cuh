// Plan. Sources count their assignments for each expert, and tell each node that they chose
// (choose.cu). Each rank then lays out its rows and answers, within its node, with a quota for each
// (source, channel, expert), from which both sides work out every row (plan.cu). No atomic decides
// an order, so the routes follow from the expert ids alone.
//
// The layout needs the counts of all channels. They come from a kernel of their own, so that no
// block ever waits for one that has yet to get an SM on its own GPU.
#pragma once

#include "csrc/kernels/layout.cuh"
#include "csrc/kernels/throughput/relay.cuh"

namespace jax_ep::throughput {

struct PlanArgs : Args {
  PlanCall call;
};

cudaError_t choose(const Site& site, const PlanArgs& args);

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
  static_assert(kMaxNodeRanks <= 128);
  unsigned __int128 bits_ = 0;
};

// -1 for an assignment with no expert.
__device__ inline int node_of(Choice choice, const Shape& shape) {
  return choice.expert == Choice::kNoExpert ? -1 : int(choice.expert) / shape.node_experts();
}

// The expert's number within this rank's node, or -1 if it is not there.
__device__ inline int node_expert_of(Choice choice, const Link& link) {
  const unsigned expert = int(choice.expert) - link.node * link.shape.node_experts();
  return expert < link.shape.node_experts() ? int(expert) : -1;
}

// The place in this node of the expert's rank, or -1.
__device__ inline int place_of(Choice choice, const Link& link) {
  const int expert = node_expert_of(choice, link);
  return expert < 0 ? -1 : expert / link.shape.local_experts();
}

}  // namespace jax_ep::throughput

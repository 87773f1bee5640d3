// Plan. Sources count their assignments for each expert, and tell each node that they chose
// (choose.cuh). Each rank then lays out its rows and answers, within its node, with a quota for
// each (source, expert), from which both sides work out every row (plan.cu). No atomic decides an
// order, so the routes follow from the expert ids alone.
//
// Every block counts all of its rank's assignments for itself. So a channel hears only from the
// same channel of its peers, and no block waits for one that has yet to get an SM on its own GPU.
#pragma once

#include "csrc/transfers/common/item_thread.cuh"
#include "csrc/transfers/common/layout.cuh"
#include "csrc/transfers/throughput/control_messages.cuh"

namespace jax_ep::throughput {

struct PlanArgs : Args {
  PlanOp op;
  int counting_warps;  // The warps that number the channel's assignments.
  Divider per_warp;    // The assignments that each of them takes.
  Divider top_k = handle.shape.top_k;
  Divider peers = handle.shape.ranks_per_node;
  Divider local_experts = handle.shape.local_experts();
  Divider node_experts = handle.shape.node_experts();

  // -1 for an assignment with no expert.
  __device__ int node_of(Choice choice) const {
    return choice.expert == Choice::kNoExpert ? -1 : int(choice.expert) / node_experts;
  }

  // The expert's number within this rank's node, or -1 if it is not there.
  __device__ int node_expert_of(Choice choice) const {
    const int expert = int(choice.expert) - handle.node * node_experts;
    return unsigned(expert) < unsigned(node_experts) ? expert : -1;
  }

  // The local rank that holds the expert, or -1.
  __device__ int local_rank_of(Choice choice) const {
    const int expert = node_expert_of(choice);
    return expert < 0 ? -1 : expert / local_experts;
  }
};

// The whole block takes part.
template <typename Entry>
__device__ void clear(Entry* entries, Range range) {
  for_each_by_threads(range, [&](int i) { entries[i] = {}; });
}

}  // namespace jax_ep::throughput

// Plan. Sources count their assignments for each expert, and tell each node that they chose
// (choose.cuh). Each rank then lays out its rows and answers, within its node, with a quota for
// each (source, expert), from which both sides work out every row (plan.cu). No atomic decides an
// order, so the routes follow from the expert ids alone.
//
// Every block counts all of its rank's assignments for itself. So a channel hears only from the
// same channel of its peers, and no block waits for one that has yet to get an SM on its own GPU.
#pragma once

#include "csrc/kernels/common/layout.cuh"
#include "csrc/kernels/throughput/relay.cuh"

namespace jax_ep::throughput {

struct PlanArgs : Args {
  PlanOp op;
  int counters;  // Warps that number the channel's assignments,
  Divider part;  // and how many each takes.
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

inline constexpr int kItemKeyBytes = kMaxPlanThreads * sizeof(int16_t);

// A thread's assignment, among those of the items that the block is working on.
class ItemThread {
 public:
  // `keys` has an element for each thread, in shared memory.
  __device__ ItemThread(const Divider& top_k, int16_t* keys)
      : top_k_(top_k), item_(int(threadIdx.x) / top_k), keys_(keys + item_ * top_k) {}

  // All threads call `visit(index, is_real)` together, until each of the range has had its turn.
  template <typename Visit>
  __device__ void for_each_item(Range range, Visit visit) const {
    const int at_once = int(blockDim.x) / top_k_;
#pragma unroll 1
    for (int base = range.begin; base < range.end; base += at_once) {
      visit(base + item_, item_ < at_once && base + item_ < range.end);
    }
  }

  __device__ int position() const { return threadIdx.x - item_ * top_k_; }

  // Shows a key to the other positions of the item. The whole block takes part.
  __device__ void show(int key) const {
    __syncthreads();
    keys_[position()] = key;
    __syncthreads();
  }

  // Whether `holds` for a key that the positions before this one, or after it, have shown.
  template <typename Holds>
  __device__ bool any_before(Holds holds) const {
    return any({0, position()}, holds);
  }
  template <typename Holds>
  __device__ bool any_after(Holds holds) const {
    return any({position() + 1, top_k_}, holds);
  }

 private:
  template <typename Holds>
  __device__ bool any(Range positions, Holds holds) const {
    bool found = false;
#pragma unroll 1
    for (int i = positions.begin; i < positions.end; ++i) found |= holds(keys_[i]);
    return found;
  }

  const Divider& top_k_;
  const int item_;
  int16_t* const keys_;
};

// The whole block takes part.
template <typename Entry>
__device__ void clear(Entry* entries, Range range) {
  for_each_by_threads(range, [&](int i) { entries[i] = {}; });
}

}  // namespace jax_ep::throughput

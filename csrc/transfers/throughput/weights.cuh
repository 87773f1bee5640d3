// Sends routing weights to the nodes that hold their rows. All of a call's weights fit in the
// window, so they take one message between nodes.
#pragma once

#include "csrc/transfers/throughput/control_messages.cuh"

namespace jax_ep::throughput {

// Calls `visit(item, entry, index)` for each assignment of each of the channel's items. The index
// is that of its word in the window.
template <typename Visit>
__device__ void for_each_outgoing(const Args& args, Visit visit) {
  const int top_k = args.handle.shape.top_k;
  const Range items = args.spans().items;
  for_each_by_threads({items.begin * top_k, items.end * top_k}, [&](int i) {
    const Outgoing entry = args.outgoing()[i];
    visit(args.items()[i / top_k], entry, i - i % top_k + entry.position);
  });
}

// A control message holds top_k numbers for each token that crosses.
__device__ inline float& in_message(const Args& args, std::byte* message, int visit,
                                    const Outgoing& entry) {
  return reinterpret_cast<float*>(message)[visit * args.handle.shape.top_k + entry.position];
}

__device__ inline int visit_of(const Args& args, const Item& own, const Outgoing& entry) {
  return args.own_visits().of_token(own.token, entry.node);
}

__device__ inline int assignment_of(const Args& args, const Item& own, const Outgoing& entry) {
  return (args.tokens().begin + own.token) * args.handle.shape.top_k + entry.position;
}

__device__ inline bool swap_weights(const Args& args, const ControlMessages& messages,
                                    const Visits& visits) {
  return messages.swap(
      [&](int node) { return visits.total(node) * args.handle.shape.top_k * sizeof(float); });
}

// Sets `word(entry, index)` to the weight of each item's assignment that has a row in this node.
// The whole block takes part, and must release the messages later.
template <typename Word>
__device__ void offer_weights(const Args& args, const ControlMessages& messages,
                              const float* by_token, Word word) {
  if (args.handle.shape.has_network()) {
    if (!messages.await_room()) return;
    for_each_outgoing(args, [&](const Item& item, const Outgoing& entry, int) {
      if (entry.node < 0) return;
      in_message(args, messages.to(entry.node), visit_of(args, item, entry), entry) =
          by_token[assignment_of(args, item, entry)];
    });
    if (!swap_weights(args, messages, args.own_visits())) return;
  }
  for_each_outgoing(args, [&](const Item& item, const Outgoing& entry, int index) {
    if (entry.row < 0) return;
    word(entry, index) = item.node == args.handle.node
                             ? by_token[assignment_of(args, item, entry)]
                             : in_message(args, messages.from(item.node), item.visit, entry);
  });
}

}  // namespace jax_ep::throughput

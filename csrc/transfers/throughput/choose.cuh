// The first step of plan. A rank tells the other nodes what its tokens chose, and lists for its own
// node the items that result. See plan.cuh.
#pragma once

#include "csrc/transfers/throughput/plan.cuh"

namespace jax_ep::throughput {

__device__ inline ExpertCount& count_at_holder(const PlanArgs& args, const Channel& channel,
                                               int source_node, int node_expert) {
  const Divider& local = args.local_experts;
  const int source = source_node * channel.peers() + channel.local_rank();
  return channel.counts(node_expert / local)[source * local + node_expert % local];
}

// Each counting warp has a histogram. Two more count the earlier and the later channels.
inline constexpr int kOuterHistograms = 2;

__device__ inline Range own_assignments(const PlanArgs& args) {
  return {args.tokens().begin * args.top_k, args.tokens().end * args.top_k};
}

// Fills the histograms, while the first warp enters the call. A barrier must follow.
__device__ inline void count_choices(const PlanArgs& args, int* histograms) {
  const int experts = args.handle.shape.num_experts, all = args.num_tokens * args.top_k;
  const Range own = own_assignments(args);
  clear(histograms, {0, (args.counting_warps + kOuterHistograms) * experts});
  __syncthreads();
  if (threadIdx.x < kWarpSize) return;

  constexpr int kInFlight = 5;
  const int threads = blockDim.x - kWarpSize;
#pragma unroll 1
  for (int first = threadIdx.x - kWarpSize; first < all; first += kInFlight * threads) {
    unsigned ids[kInFlight];
#pragma unroll
    for (int j = 0, i = first; j < kInFlight; ++j, i += threads)
      ids[j] = i < all ? __ldg(args.op.expert_ids + i) : -1;
#pragma unroll
    for (int j = 0, i = first; j < kInFlight; ++j, i += threads) {
      const int histogram = i < own.begin ? 0
                            : i < own.end ? 1 + (i - own.begin) / args.per_warp
                                          : 1 + args.counting_warps;
      if (ids[j] < experts) atomicAdd(histograms + histogram * experts + ids[j], 1);
    }
  }
}

// Sends the rank's count for each expert, and numbers the channel's assignments in order.
template <bool kNetwork>
__device__ void number_choices(const PlanArgs& args, const Channel& channel,
                               const ControlMessages& messages, int* histograms) {
  const int experts = channel.shape().num_experts;
  for_each_by_threads({0, experts}, [&](int expert) {
    ExpertCount count{histograms[expert], histograms[expert]};
#pragma unroll 1
    for (int i = 1; i < args.counting_warps + kOuterHistograms; ++i)
      count.total += std::exchange(histograms[i * experts + expert], count.total);
    const int node = kNetwork ? expert / args.node_experts : 0;
    const int there = kNetwork ? expert % args.node_experts : expert;
    (!kNetwork || node == args.handle.node
         ? count_at_holder(args, channel, node, there)
         : PlanMessage(channel.shape(), 0).counts.in(messages.to(node))[there]) = count;
  });
  __syncthreads();

  const int warp = this_warp(), first = own_assignments(args).begin + warp * args.per_warp;
  const int end = min(first + args.per_warp, own_assignments(args).end);
#pragma unroll 1
  for (int base = first; base < end; base += kWarpSize) {
    const int i = base + this_lane();
    const unsigned expert = i < end ? __ldg(args.op.expert_ids + i) : -1;
    const unsigned ordinal = take_number(histograms + (1 + warp) * experts, experts, expert);
    if (i < end)
      channel.own_choices()[i] = {expert < experts ? expert : Choice::kNoExpert, ordinal, 0};
  }
  __syncthreads();
}

// Calls `visit(i, node)` for each i below `size` and each node but this rank's.
template <typename Visit>
__device__ void for_each_with_other_node(const DeviceHandle& handle, int size, Visit visit) {
  const int others = handle.shape.num_nodes() - 1;
  for_each_by_threads({0, size * others},
                      [&](int i) { visit(i / others, i % others + (i % others >= handle.node)); });
}

// Finds which tokens go to each other node, and puts their choices in its message.
__device__ inline void write_messages(const PlanArgs& args, const Channel& channel,
                                      const ControlMessages& messages) {
  const Shape& shape = channel.shape();
  const int tokens = args.tokens().size(), rounds = args.schedule().rounds(), top_k = shape.top_k;
  const Choice* choices = channel.own_choices() + args.tokens().begin * top_k;
  const PlanMessage message(shape, tokens);

  clear(args.leaving(0), {0, int(args.layout.leaving.size)});
  clear(args.arriving(0), {0, int(args.layout.arriving.size)});
  __syncthreads();
  // An OR gives the same result in any order, so these atomics keep the plan deterministic.
  for_each_by_threads({0, tokens * top_k}, [&](int i) {
    const int node = args.node_of(choices[i]), token = i / top_k;
    if (node < 0 || node == args.handle.node) return;
    atomicOr(&args.leaving(token / shape.round_tokens)[node].tokens,
             1u << token % shape.round_tokens);
  });
  __syncthreads();
  for_each_in_team({0, shape.num_nodes()}, all_warps_of_block(), [&](int node) {
    for (int base = 0, sent = 0; base < rounds && node != args.handle.node; base += kWarpSize) {
      const int round = base + this_lane();
      const unsigned bits = round < rounds ? __ldcg(&args.leaving(round)[node].tokens) : 0;
      const RoundTokens tokens_sent{bits, sent + cg::exclusive_scan(warp_group(), __popc(bits))};
      if (round < rounds)
        message.by_round.in(messages.to(node))[round] = args.leaving(round)[node] = tokens_sent;
      sent += __reduce_add_sync(kAllLanes, __popc(bits));
    }
  });
  __syncthreads();
  for_each_with_other_node(args.handle, tokens * top_k, [&](int i, int node) {
    const int visit = args.own_visits().of_token(i / top_k, node);
    if (visit != Visits::kNone)
      message.choices.in(messages.to(node), visit)[i % top_k] = choices[i];
  });
}

__device__ inline void read_messages(const PlanArgs& args, const Channel& channel,
                                     const ControlMessages& messages) {
  const PlanMessage message(channel.shape(), args.tokens().size());
  for_each_with_other_node(args.handle, args.node_experts, [&](int expert, int node) {
    count_at_holder(args, channel, node, expert) = message.counts.in(messages.from(node))[expert];
  });
  for_each_with_other_node(args.handle, args.schedule().rounds(), [&](int round, int node) {
    args.arriving(round)[node] = message.by_round.in(messages.from(node))[round];
  });
  __syncthreads();
}

// Lists the tokens that are here, in the schedule's order, and returns their items' numbers. An
// item takes one ticket for each other rank of the node that it chose, in order of first mention.
template <bool kNetwork>
__device__ Range offer_items(const PlanArgs& args, const Channel& channel,
                             const ControlMessages& messages, const ItemThread& thread) {
  const DeviceHandle& handle = args.handle;
  const int top_k = handle.shape.top_k;

  // Returns the entry's choices, or null if it has no token here.
  const auto look_up = [&](int index, Item& item) -> const Choice* {
    const Schedule::Entry entry =
        kNetwork ? args.schedule().entry(index, handle.node) : Schedule::Entry{0, 0, index, 0};
    item = {0, entry.step, 0, int16_t(entry.node), 0};
    if (!kNetwork || entry.node == handle.node) {
      item.token = entry.round * handle.shape.round_tokens + entry.row;
      if (item.token < 0 || item.token >= args.tokens().size()) return nullptr;
      return channel.own_choices() + (args.tokens().begin + item.token) * top_k;
    }
    if ((item.visit = args.relayed_visits().of_entry(entry)) == Visits::kNone) return nullptr;
    item.pipe_row = args.relayed_visits().pipe_row(item.visit, entry.node);
    return PlanMessage(handle.shape, args.tokens().size())
        .choices.in(messages.from(entry.node), item.visit);
  };

  int next_item = args.first_item(), next_ticket = 0;
  thread.for_each_item({0, args.schedule_size<kNetwork>()}, [&](int index, bool is_valid) {
    Item item;
    const Choice* choices = is_valid ? look_up(index, item) : nullptr;
    Choice choice = choices ? choices[thread.position()] : Choice{Choice::kNoExpert, 0, 0};
    const int local_rank = args.local_rank_of(choice);
    thread.share(local_rank);
    const bool takes_ticket = local_rank >= 0 && local_rank != handle.local_rank &&
                              !thread.any_before([&](int other) { return other == local_rank; });

    // One scan numbers both the items, in the upper half of a word, and the tickets, in the lower.
    constexpr int kOneItem = 1 << 16;
    const bool is_last = thread.position() == top_k - 1;
    const PrefixSums sums = block_scan((choices && is_last) * kOneItem + takes_ticket);
    const int number = next_item + sums.before / kOneItem;
    if (takes_ticket) choice.ticket = next_ticket + sums.before % kOneItem;
    if (choices) channel.choices(handle.local_rank)[number * top_k + thread.position()] = choice;
    if (choices) channel.local_ranks(handle.local_rank, number)[thread.position()] = local_rank;
    if (choices && is_last) args.items()[number] = item;
    if (kNetwork && is_valid && is_last)
      channel.directory(handle.local_rank)[index] = choices ? number : -1;
    next_item += sums.all / kOneItem;
    next_ticket += sums.all % kOneItem;
  });
  return {args.first_item(), next_item};
}

// Returns the channel's items. The whole block takes part, and must release the messages later.
template <bool kNetwork>
__device__ Range choose(const PlanArgs& args, const Channel& channel,
                        const ControlMessages& messages, const ItemThread& thread,
                        int* histograms) {
  if (kNetwork && !messages.await_room()) return {};
  number_choices<kNetwork>(args, channel, messages, histograms);
  if (kNetwork) {
    write_messages(args, channel, messages);
    const Region<Choice> choices = PlanMessage(channel.shape(), args.tokens().size()).choices;
    const auto bytes_for = [&](int node) {
      return choices.offset + args.own_visits().total(node) * choices.size * sizeof(Choice);
    };
    if (!messages.swap(bytes_for)) return {};
    read_messages(args, channel, messages);
  }
  return offer_items<kNetwork>(args, channel, messages, thread);
}

}  // namespace jax_ep::throughput

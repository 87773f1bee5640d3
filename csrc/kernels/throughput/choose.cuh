// The first half of plan: a rank tells the other nodes what its tokens chose, and offers its own
// node the items that result. See plan.cuh.
#pragma once

#include "csrc/kernels/throughput/plan.cuh"

namespace jax_ep::throughput {

__device__ inline Tally& tally_at_holder(const PlanArgs& args, const Channel& channel,
                                         int source_node, int node_expert) {
  const Divider& local = args.local_experts;
  const int source = source_node * channel.peers() + channel.place();
  return channel.tallies(node_expert / local)[source * local + node_expert % local];
}

// There is a histogram for the earlier channels, one for each counter, and one for the later.
inline constexpr int kOuterHistograms = 2;

__device__ inline Range own_assignments(const PlanArgs& args) {
  return {args.tokens().begin * args.top_k, args.tokens().end * args.top_k};
}

// Fills the histograms, while the first warp enters the call. A barrier must follow.
__device__ inline void count_choices(const PlanArgs& args, int* histograms) {
  const int experts = args.link.shape.num_experts, all = args.num_tokens * args.top_k;
  const Range own = own_assignments(args);
  clear(histograms, {0, (args.counters + kOuterHistograms) * experts});
  __syncthreads();
  if (threadIdx.x < kWarpSize) return;

  constexpr int kInFlight = 5;
  const int threads = blockDim.x - kWarpSize;
#pragma unroll 1
  for (int first = threadIdx.x - kWarpSize; first < all; first += kInFlight * threads) {
    unsigned ids[kInFlight];
#pragma unroll
    for (int j = 0, i = first; j < kInFlight; ++j, i += threads)
      ids[j] = i < all ? __ldg(args.call.expert_ids + i) : -1;
#pragma unroll
    for (int j = 0, i = first; j < kInFlight; ++j, i += threads) {
      const int histogram = i < own.begin ? 0
                            : i < own.end ? 1 + (i - own.begin) / args.part
                                          : 1 + args.counters;
      if (ids[j] < experts) atomicAdd(histograms + histogram * experts + ids[j], 1);
    }
  }
}

// Sends the rank's tally for each expert, and numbers the channel's assignments in order.
template <bool kNetwork>
__device__ void number_choices(const PlanArgs& args, const Channel& channel, const Notes& notes,
                               int* histograms) {
  const int experts = channel.shape().num_experts;
  for_each_by_threads({0, experts}, [&](int expert) {
    Tally tally{histograms[expert], histograms[expert]};
#pragma unroll 1
    for (int i = 1; i < args.counters + kOuterHistograms; ++i)
      tally.total += std::exchange(histograms[i * experts + expert], tally.total);
    const int node = kNetwork ? expert / args.node_experts : 0;
    const int there = kNetwork ? expert % args.node_experts : expert;
    (!kNetwork || node == args.link.node
         ? tally_at_holder(args, channel, node, there)
         : PlanNote(channel.shape(), 0).tallies.in(notes.to(node))[there]) = tally;
  });
  __syncthreads();

  const int warp = this_warp(), first = own_assignments(args).begin + warp * args.part;
  const int end = min(first + args.part, own_assignments(args).end);
#pragma unroll 1
  for (int base = first; base < end; base += kWarpSize) {
    const int i = base + this_lane();
    const unsigned expert = i < end ? __ldg(args.call.expert_ids + i) : -1;
    const unsigned ordinal =
        take_number(histograms + (1 + warp) * experts, expert, expert < experts);
    if (i < end)
      channel.own_choices()[i] = {expert < experts ? expert : Choice::kNoExpert, ordinal, 0};
  }
  __syncthreads();
}

// Calls `visit(i, node)` for each i below `size` and each node but this rank's.
template <typename Visit>
__device__ void for_each_with_other_node(const Link& link, int size, Visit visit) {
  const int others = link.shape.num_nodes() - 1;
  for_each_by_threads({0, size * others},
                      [&](int i) { visit(i / others, i % others + (i % others >= link.node)); });
}

// Finds which tokens go to each other node, and puts their choices in its note.
__device__ inline void write_notes(const PlanArgs& args, const Channel& channel,
                                   const Notes& notes) {
  const Shape& shape = channel.shape();
  const int tokens = args.tokens().size(), rounds = args.timetable().rounds(), top_k = shape.top_k;
  const Choice* choices = channel.own_choices() + args.tokens().begin * top_k;
  const PlanNote note(shape, tokens);

  clear(args.leaving(0), {0, int(args.layout.leaving.size)});
  clear(args.arriving(0), {0, int(args.layout.arriving.size)});
  __syncthreads();
  // An OR has no order.
  for_each_by_threads({0, tokens * top_k}, [&](int i) {
    const int node = args.node_of(choices[i]), token = i / top_k;
    if (node < 0 || node == args.link.node) return;
    atomicOr(&args.leaving(args.round_of(token))[node].tokens, 1u << token % shape.round_tokens);
  });
  __syncthreads();
  for_each_in_team({0, shape.num_nodes()}, all_warps_of_block(), [&](int node) {
    for (int base = 0, sent = 0; base < rounds && node != args.link.node; base += kWarpSize) {
      const int round = base + this_lane();
      const unsigned bits = round < rounds ? __ldcg(&args.leaving(round)[node].tokens) : 0;
      const Crossing crossing{bits, sent + cg::exclusive_scan(warp_group(), __popc(bits))};
      if (round < rounds)
        note.crossings.in(notes.to(node))[round] = args.leaving(round)[node] = crossing;
      sent += __reduce_add_sync(kAllLanes, __popc(bits));
    }
  });
  __syncthreads();
  for_each_with_other_node(args.link, tokens * top_k, [&](int i, int node) {
    const int token = i / top_k;
    const Crossing crossing = args.leaving(args.round_of(token))[node];
    if (!args.holds(crossing, token)) return;
    Choice* copy =
        note.choices.in(notes.to(node), crossing.before + args.place_in(crossing, token));
    copy[i % top_k] = choices[i];
  });
}

__device__ inline void read_notes(const PlanArgs& args, const Channel& channel,
                                  const Notes& notes) {
  const PlanNote note(channel.shape(), args.tokens().size());
  for_each_with_other_node(args.link, args.node_experts, [&](int expert, int node) {
    tally_at_holder(args, channel, node, expert) = note.tallies.in(notes.from(node))[expert];
  });
  for_each_with_other_node(args.link, args.timetable().rounds(), [&](int round, int node) {
    args.arriving(round)[node] = note.crossings.in(notes.from(node))[round];
  });
  __syncthreads();
}

// Lists the tokens that are here, in the timetable's order, and returns their items' numbers. An
// item takes one ticket for each other rank of the node that it chose, in order of first mention.
template <bool kNetwork>
__device__ Range offer_items(const PlanArgs& args, const Channel& channel, const Notes& notes,
                             const Seat& seat) {
  const Link& link = args.link;
  const int top_k = link.shape.top_k;

  // Returns the entry's choices, or null if it has no token here.
  const auto look_up = [&](int index, Item& item) -> const Choice* {
    const auto [node, token, step, exists] =
        kNetwork ? args.timetable().entry(index, link.node) : Timetable::Entry{0, index, 0, true};
    if (!exists) return nullptr;
    item = {token, step, 0, int16_t(node), 0};
    if (!kNetwork || node == link.node)
      return channel.own_choices() + (args.tokens().begin + token) * top_k;
    const Crossing crossing = args.arriving(args.round_of(token))[node];
    item.place = args.place_in(crossing, token);
    item.visit = crossing.before + item.place;
    if (!args.holds(crossing, token)) return nullptr;
    return PlanNote(link.shape, args.tokens().size()).choices.in(notes.from(node), item.visit);
  };

  int next_item = args.first_item(), next_ticket = 0;
  seat.for_each_item({0, args.timetable_size<kNetwork>()}, [&](int index, bool is_real) {
    Item item;
    const Choice* choices = is_real ? look_up(index, item) : nullptr;
    Choice choice = choices ? choices[seat.position()] : Choice{Choice::kNoExpert, 0, 0};
    const int place = args.place_of(choice);
    seat.show(place);
    const bool takes_ticket = place >= 0 && place != link.place &&
                              !seat.any_before([&](int other) { return other == place; });

    // One sum numbers both: items in the upper half of a word, and tickets in the lower.
    constexpr int kOneItem = 1 << 16;
    const bool is_last = seat.position() == top_k - 1;
    const Sums sums = sum_over_threads((choices && is_last) * kOneItem + takes_ticket);
    const int number = next_item + sums.before / kOneItem;
    if (takes_ticket) choice.ticket = next_ticket + sums.before % kOneItem;
    if (choices) channel.choices(link.place)[number * top_k + seat.position()] = choice;
    if (choices) channel.places(link.place, number)[seat.position()] = place;
    if (choices && is_last) args.items()[number] = item;
    if (kNetwork && is_real && is_last)
      channel.directory(link.place)[index] = choices ? number : -1;
    next_item += sums.all / kOneItem;
    next_ticket += sums.all % kOneItem;
  });
  return {args.first_item(), next_item};
}

// Returns the channel's items. The whole block takes part, and greets its peers next.
template <bool kNetwork>
__device__ Range choose(const PlanArgs& args, const Channel& channel, const Seat& seat,
                        int* histograms) {
  const Notes notes(channel);
  if (kNetwork && !notes.await_room()) return {};
  number_choices<kNetwork>(args, channel, notes, histograms);
  if (kNetwork) {
    write_notes(args, channel, notes);
    const Region<Choice> choices = PlanNote(channel.shape(), args.tokens().size()).choices;
    const auto bytes_for = [&](int node) {
      return choices.offset + args.visits(args.leaving(0), node) * choices.size * sizeof(Choice);
    };
    if (!notes.swap(bytes_for)) return {};
    read_notes(args, channel, notes);
  }
  const Range items = offer_items<kNetwork>(args, channel, notes, seat);
  if (kNetwork) notes.release();
  return items;
}

}  // namespace jax_ep::throughput

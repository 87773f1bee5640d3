// The first half of plan: a rank tells the other nodes what its tokens chose, and offers its own
// node the items that result. See plan.cuh.
#include "csrc/kernels/throughput/plan.cuh"

namespace jax_ep::throughput {
namespace {

__device__ int32_t& count_at_holder(const Channel& channel, int source_node, int node_expert) {
  const Shape& shape = channel.shape();
  const int local = shape.local_experts(), source = source_node * channel.peers() + channel.place();
  const int sender = source * shape.num_channels + channel.index();
  return channel.counts(node_expert / local)[sender * local + node_expert % local];
}

// Numbers the channel's assignments for each expert, in order, and writes out how many each has.
// `counters` warps take a part each, with a histogram of their own.
__device__ void count_choices(const PlanArgs& args, const Channel& channel, const Notes& notes,
                              int counters) {
  extern __shared__ int histograms[];
  const Shape& shape = channel.shape();
  const int experts = shape.num_experts;
  const Range all{args.tokens().begin * shape.top_k, args.tokens().end * shape.top_k};
  const int each = round_up(ceil_div(all.size(), counters), kWarpSize);
  Choice* choices = channel.own_choices();

  for_each_by_threads({0, counters * experts}, [&](int i) { histograms[i] = 0; });
  __syncthreads();
  const int warp = this_warp(),
            end = warp < counters ? min(all.begin + (warp + 1) * each, all.end) : 0;
  for (int base = all.begin + warp * each; base < end; base += kWarpSize) {
    const int i = base + this_lane();
    const unsigned expert = i < end ? args.call.expert_ids[i] : -1;
    const unsigned ordinal = take_number(histograms + warp * experts, expert, expert < experts);
    if (i < end) choices[i] = {expert < experts ? expert : Choice::kNoExpert, ordinal, 0};
  }
  __syncthreads();

  const PlanNote note(shape, args.tokens().size());
  for_each_by_threads({0, experts}, [&](int expert) {
    int count = 0;
    for (int part = 0; part < counters; ++part) {
      count += std::exchange(histograms[part * experts + expert], count);
    }
    const int node = expert / shape.node_experts(), there = expert % shape.node_experts();
    (node == args.link.node ? count_at_holder(channel, node, there)
                            : note.counts.in(notes.to(node))[there]) = count;
  });
  __syncthreads();

  for_each_by_threads(all, [&](int i) {
    const Choice choice = choices[i];
    if (choice.expert == Choice::kNoExpert) return;
    choices[i].ordinal =
        choice.ordinal + histograms[(i - all.begin) / each * experts + choice.expert];
  });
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
__device__ void write_notes(const PlanArgs& args, const Channel& channel, const Notes& notes) {
  const Shape& shape = channel.shape();
  const int tokens = args.tokens().size(), rounds = args.timetable().rounds(), top_k = shape.top_k;
  const Choice* choices = channel.own_choices() + args.tokens().begin * top_k;
  const PlanNote note(shape, tokens);

  // The routes start as zeros, and an OR has no order.
  for_each_by_threads({0, tokens * top_k}, [&](int i) {
    const int node = node_of(choices[i], shape), token = i / top_k;
    if (node < 0 || node == args.link.node) return;
    atomicOr(&args.leaving(args.round_of(token))[node].tokens, 1u << token % shape.round_tokens);
  });
  __syncthreads();
  for_each_with_other_node(args.link, 1, [&](int, int node) {
    for (int round = 0, before = 0; round < rounds; ++round) {
      const Crossing crossing{__ldcg(&args.leaving(round)[node].tokens), before};
      note.crossings.in(notes.to(node))[round] = args.leaving(round)[node] = crossing;
      before += __popc(crossing.tokens);
    }
  });
  __syncthreads();
  for_each_with_other_node(args.link, tokens, [&](int token, int node) {
    const Crossing crossing = args.leaving(args.round_of(token))[node];
    if (!args.holds(crossing, token)) return;
    Choice* copy =
        note.choices.in(notes.to(node), crossing.before + args.place_in(crossing, token));
    for (int position = 0; position < top_k; ++position)
      copy[position] = choices[token * top_k + position];
  });
}

__device__ void read_notes(const PlanArgs& args, const Channel& channel, const Notes& notes) {
  const PlanNote note(channel.shape(), args.tokens().size());
  for_each_with_other_node(args.link, channel.shape().node_experts(), [&](int expert, int node) {
    count_at_holder(channel, node, expert) = note.counts.in(notes.from(node))[expert];
  });
  for_each_with_other_node(args.link, args.timetable().rounds(), [&](int round, int node) {
    args.arriving(round)[node] = note.crossings.in(notes.from(node))[round];
  });
  __syncthreads();
}

// Lists the tokens that are here, in the timetable's order. An item takes one ticket for each
// other rank of the node that it chose, in order of first mention.
__device__ void offer_items(const PlanArgs& args, const Channel& channel, const Notes& notes) {
  const Link& link = args.link;
  const int top_k = link.shape.top_k;
  const PlanNote note(link.shape, args.tokens().size());

  // Returns the entry's choices, or null if it has no token here.
  const auto look_up = [&](int index, Item& item) -> const Choice* {
    const auto [node, token, step, exists] = args.timetable().entry(index, link.node);
    if (!exists) return nullptr;
    item = {token, step, 0, int16_t(node), 0};
    if (node == link.node) return channel.own_choices() + (args.tokens().begin + token) * top_k;
    const Crossing crossing = args.arriving(args.round_of(token))[node];
    item.place = args.place_in(crossing, token);
    item.visit = crossing.before + item.place;
    return args.holds(crossing, token) ? note.choices.in(notes.from(node), item.visit) : nullptr;
  };
  const auto takes_ticket = [&](Choice choice, RankSet& seen) {
    const int place = place_of(choice, link);
    return place >= 0 && place != link.place && seen.insert(place);
  };

  // One scan numbers both: items in the upper half of a word, and tickets in the lower.
  constexpr int64_t kOneItem = int64_t{1} << 32;
  const auto count = [&](int index) {
    Item item;
    const Choice* choices = look_up(index, item);
    int64_t counts = choices ? kOneItem : 0;
    RankSet seen;
    for (int i = 0; choices && i < top_k; ++i) counts += takes_ticket(choices[i], seen);
    return counts;
  };
  const auto write = [&](int index, int64_t before, int64_t counts) {
    const int number = args.first_item() + before / kOneItem;
    channel.directory(link.place)[index] = counts > 0 ? number : -1;
    if (counts == 0) return;
    const Choice* choices = look_up(index, args.items()[number]);
    RankSet seen;
    for (int i = 0, ticket = before % kOneItem; i < top_k; ++i) {
      Choice choice = choices[i];
      if (takes_ticket(choice, seen)) choice.ticket = ticket++;
      channel.choices(link.place)[number * top_k + i] = choice;
    }
  };
  const int items = scan_by_threads({0, args.timetable().size()}, count, write) / kOneItem;
  if (threadIdx.x == 0) args.spans().items = {args.first_item(), args.first_item() + items};
}

__device__ void publish_choices(const PlanArgs& args, const Channel& channel, int counters) {
  const Notes notes(channel);
  if (!notes.await_room()) return;
  count_choices(args, channel, notes, counters);
  if (channel.shape().has_network()) {
    write_notes(args, channel, notes);
    const Region<Choice> choices = PlanNote(channel.shape(), args.tokens().size()).choices;
    const auto bytes_for = [&](int node) {
      return choices.offset + args.visits(args.leaving(0), node) * choices.size * sizeof(Choice);
    };
    if (!notes.swap(bytes_for)) return;
    read_notes(args, channel, notes);
  }
  offer_items(args, channel, notes);
  notes.release();
}

__global__ void __launch_bounds__(kPlanThreads)
    choose_kernel(const __grid_constant__ PlanArgs args, int counters) {
  __shared__ Call::State state;
  const Channel channel(args.link, args.signature, state);
  if (channel.all_ok()) publish_choices(args, channel, counters);
  channel.say_hello();
}

const bool kListed = list_kernels(choose_kernel);

}  // namespace

cudaError_t choose(const Site& site, const PlanArgs& args) {
  const Shape& shape = args.link.shape;
  const int histogram_bytes = shape.num_experts * sizeof(int);
  const int assignments = shape.tokens_per_channel(args.num_tokens) * shape.top_k;
  const int counters = std::min({kPlanThreads / kWarpSize, ceil_div(assignments, kWarpSize),
                                 (shape.shared_bytes - kStaticSharedBytes) / histogram_bytes});
  return launch(site, choose_kernel, kPlanThreads, counters * histogram_bytes, args, counters);
}

}  // namespace jax_ep::throughput

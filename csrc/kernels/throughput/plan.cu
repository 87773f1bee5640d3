// The second half of plan: the ranks of a node agree on every row. See plan.cuh.
#include "csrc/kernels/throughput/plan.cuh"

namespace jax_ep::throughput {
namespace {

// What one source has for one local expert.
struct Offer {
  int32_t start;    // The place of its first assignment among the expert's.
  int32_t earlier;  // Assignments in earlier channels.
  int32_t own;      // Assignments in this channel.
  int32_t total;
};

// In shared memory.
struct Tables {
  Offer* offers;  // [source][local expert]
  Quota* quotas;  // [source][local expert]
  int* demand;    // [local expert]
  int* begins;    // [local expert]

  static_assert(sizeof(Offer) + sizeof(Quota) + 2 * sizeof(int) == kPlanBytesPerExpert);

  __device__ Tables(std::byte* memory, const Shape& shape)
      : offers(reinterpret_cast<Offer*>(memory)),
        quotas(reinterpret_cast<Quota*>(offers + shape.num_experts)),
        demand(reinterpret_cast<int*>(quotas + shape.num_experts)),
        begins(demand + shape.local_experts()) {}
};

__device__ int row_of(Choice choice, Quota quota) {
  return int(choice.ordinal) < quota.kept ? quota.first_row + int(choice.ordinal) : -1;
}

__device__ void tally_offers(const Channel& channel, const Tables& tables) {
  const Shape& shape = channel.shape();
  const int local = shape.local_experts();
  for_each_by_threads({0, shape.num_experts}, [&](int i) {
    const int* counts = channel.counts(channel.place()) + i / local * shape.num_channels * local;
    Offer offer{};
#pragma unroll 16
    for (int other = 0; other < shape.num_channels; ++other) {
      const int count = counts[other * local + i % local];
      offer.earlier += other < channel.index() ? count : 0;
      offer.own += other == channel.index() ? count : 0;
      offer.total += count;
    }
    tables.offers[i] = offer;
  });
  __syncthreads();
  for_each_by_threads({0, local}, [&](int expert) {
    int demand = 0;
    for (int source = 0; source < shape.num_ranks; ++source) {
      Offer& offer = tables.offers[source * local + expert];
      offer.start = demand;
      demand += offer.total;
    }
    tables.demand[expert] = demand;
  });
  __syncthreads();
}

// Returns how many rows come in through earlier channels.
__device__ int grant_quotas(const Channel& channel, const Tables& tables, int limit) {
  __shared__ int all_earlier;
  if (threadIdx.x == 0) all_earlier = 0;
  __syncthreads();

  const Shape& shape = channel.shape();
  const int local = shape.local_experts();
  int earlier = 0;
  for_each_by_threads({0, shape.num_experts}, [&](int i) {
    const int source = i / local, expert = i % local;
    const Offer offer = tables.offers[i];
    const int room = max(limit - offer.start, 0);
    const Quota quota{tables.begins[expert] + offer.start + offer.earlier,
                      std::clamp(room - offer.earlier, 0, offer.own)};
    // It goes to the rank that relays the source's tokens here.
    const int node = source / channel.peers(), relay = source % channel.peers();
    const int there = node * shape.node_experts() + channel.place() * local + expert;
    tables.quotas[i] = channel.quotas(relay)[there] = quota;
    if (relay != channel.place()) earlier += min(room, offer.earlier);
  });
  cg::reduce_update_async(warp_group(), BlockAtomic<int>(all_earlier), earlier, cg::plus<int>());
  __syncthreads();

  // The last warp, since it is the least likely to have rows to list next.
  for (int peer = kPlanThreads - 1 - threadIdx.x; peer < channel.peers(); peer += kPlanThreads) {
    channel.signal(channel.to(peer).quotas, 0);
  }
  return all_earlier;
}

__device__ void list_incoming(const PlanArgs& args, const Channel& channel, const Tables& tables,
                              int first) {
  const Shape& shape = channel.shape();
  const int peers = channel.peers(), local = shape.local_experts();

  // Calls `visit(entry)` for each row that the pair (timetable entry, peer) has here.
  const auto for_each_row = [&](int pair, auto visit) {
    const int index = pair / peers, peer = pair % peers;
    if (peer == channel.place()) return;
    const int item =
        shape.has_network() ? channel.directory(peer)[index] : args.first_item() + index;
    if (item < 0) return;
    const int source = args.timetable().entry(index, args.link.node).node * peers + peer;
    const Choice* choices = channel.choices(peer) + item * shape.top_k;
    int ticket = -1;
#pragma unroll 8
    for (int position = 0; position < shape.top_k; ++position) {
      const Choice choice = choices[position];
      const unsigned expert = int(choice.expert) - args.link.rank * local;
      if (expert >= local) continue;
      if (ticket < 0) ticket = choice.ticket;
      const int row = row_of(choice, tables.quotas[source * local + expert]);
      if (row >= 0)
        visit(
            Incoming{row, ticket, item - args.first_item(), uint16_t(peer), uint8_t(position), 0});
    }
  };
  const auto count_rows = [&](int pair) {
    int rows = 0;
    for_each_row(pair, [&](const Incoming&) { ++rows; });
    return rows;
  };
  const auto write_rows = [&](int pair, int before, int rows) {
    if (rows == 0) return;
    int next = first + before;
    for_each_row(pair, [&](Incoming entry) {
      if (next + 1 == first + before + rows) entry.closes = rows;
      args.incoming()[next++] = entry;
    });
  };
  const int size = scan_by_threads({0, args.timetable().size() * peers}, count_rows, write_rows);
  if (threadIdx.x == 0) args.spans().incoming = {first, first + size};
}

__device__ void list_outgoing(const PlanArgs& args, const Channel& channel, const Quota* all_quotas,
                              int number) {
  const Link& link = args.link;
  const int top_k = link.shape.top_k;
  const Item item = args.item(number);
  const Choice* choices = channel.choices(link.place) + number * top_k;
  const Quota* quotas = all_quotas + item.node * link.shape.node_experts();
  const auto row_here = [&](Choice choice) {
    const int expert = node_expert_of(choice, link);
    return expert < 0 ? -1 : row_of(choice, quotas[expert]);
  };

  RankSet holders;
  for (int position = 0; position < top_k; ++position) {
    if (row_here(choices[position]) >= 0) holders.insert(place_of(choices[position], link));
  }

  RankSet seen;
  int last_term = -1;
  for (int position = 0; position < top_k; ++position) {
    const Choice choice = choices[position];
    Outgoing entry{
        .row = row_here(choice), .ticket = -1, .rank = int16_t(place_of(choice, link)), .node = -1};
    if (entry.rank == link.place) {
      if (entry.row >= 0) entry.term = Term::kOwnRow;
    } else if (entry.rank >= 0) {
      if (seen.insert(entry.rank)) {
        entry.ticket = choice.ticket;
        entry.term = holders.contains(entry.rank) ? Term::kPartial : Term::kZero;
      }
    } else if (item.node == link.node && (entry.node = node_of(choice, link.shape)) >= 0) {
      entry.place = args.place_in(args.leaving(args.round_of(item.token))[entry.node], item.token);
      int first = 0;
      while (node_of(choices[first], link.shape) != entry.node) ++first;
      if (first == position) entry.term = Term::kRemote;
    }
    if (entry.term != Term::kNone) last_term = position;
    args.outgoing(number)[position] = entry;
  }
  if (last_term < 0) args.outgoing(number)[last_term = 0].term = Term::kZero;
  args.outgoing(number)[last_term].closes = true;
}

__device__ void await_quotas(const Channel& channel, Quota* quotas) {
  for_each_by_threads({0, channel.peers()}, [&](int peer) {
    channel.wait(channel.from(peer).quotas, 0, peer, Phase::kQuotas);
  });
  __syncthreads();
  const Quota* granted = channel.quotas(channel.place());
  for_each_by_threads({0, channel.shape().num_experts}, [&](int i) { quotas[i] = granted[i]; });
  __syncthreads();
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ PlanArgs args) {
  extern __shared__ __align__(16) std::byte memory[];
  __shared__ Call::State state;
  const Channel channel(args.link, args.signature, state, Call::kResume);
  const int local = channel.shape().local_experts();

  if (channel.await_hellos({0, channel.shape().num_channels})) {
    const Tables tables(memory, channel.shape());
    tally_offers(channel, tables);
    const int limit =
        lay_out_rows(args.call, local, args.num_rows, tables.demand, tables.begins, args.extents());
    list_incoming(args, channel, tables, grant_quotas(channel, tables, limit));
    await_quotas(channel, tables.quotas);
    for_each_by_threads(args.spans().items,
                        [&](int item) { list_outgoing(args, channel, tables.quotas, item); });
  }
  if (!channel.finish()) poison(args.call, local);
}

const bool kListed = list_kernels(plan_kernel);

}  // namespace

cudaError_t enqueue(const Site& site, const PlanCall& call) {
  const PlanArgs args{Args::of(site, signature_of(site, call)), call};
  const Shape& shape = site.link.shape;
  // Unused parts too, so that a plan has the same bits on every run.
  if (const cudaError_t error = cudaMemsetAsync(args.buffer, 0, args.layout.bytes(), site.stream))
    return error;
  if (const cudaError_t error = choose(site, args)) return error;
  return launch(site, plan_kernel, kPlanThreads, shape.num_experts * kPlanBytesPerExpert, args);
}

}  // namespace jax_ep::throughput

// The second half of plan: the ranks agree on every row. See plan.cuh.
#include "csrc/kernels/plan.cuh"

#include <cooperative_groups/reduce.h>

namespace jax_ep {
namespace {

namespace cg = cooperative_groups;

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
    const int* counts = channel.counts(channel.rank()) + i / local * shape.num_channels * local;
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

// The most rows that any expert keeps. Each warp works it out for itself.
__device__ int row_limit(const PlanCall& call, const int* demand, int local) {
  if (call.batched) return call.capacity / call.alignment * call.alignment;
  const auto fits = [&](int limit) {
    int rows = 0;
    for (int expert = this_lane(); expert < local; expert += kWarpSize) {
      rows += round_up(min(demand[expert], limit), call.alignment);
    }
    return cg::reduce(warp_group(), rows, cg::plus<int>()) <= call.capacity;
  };
  if (fits(call.capacity)) return call.capacity;
  int low = 0;
  for (int high = call.capacity; low < high;) {
    const int middle = high - (high - low) / 2;
    fits(middle) ? low = middle : high = middle - 1;
  }
  return low;
}

// Gives each local expert its rows. Every block does, and the first one reports them.
__device__ void lay_out_rows(const PlanArgs& args, const Tables& tables, int limit) {
  const PlanCall& call = args.call;
  const int local = args.link.shape.local_experts();
  const auto count = [&](int expert) { return min(tables.demand[expert], limit); };
  const auto size = [&](int expert) { return round_up(count(expert), call.alignment); };
  const auto room = [&](int expert) { return call.batched ? call.capacity : size(expert); };

  scan_by_threads({0, local}, room, [&](int expert, int begin, int rows) {
    tables.begins[expert] = begin;
    if (blockIdx.x != 0) return;
    const int end = expert + 1 == local ? args.routes.num_rows : begin + rows;
    args.routes.extents[expert] = {begin, begin + count(expert), begin + size(expert), end};
    call.demand[expert] = tables.demand[expert];
    call.counts[expert] = count(expert);
    call.group_sizes[expert] = size(expert);
  });
}

// Counts of incoming rows.
struct Arrivals {
  int earlier;  // In earlier channels.
  int total;
};

__device__ Arrivals grant_quotas(const Channel& channel, const Tables& tables, int limit) {
  __shared__ Arrivals arrivals;
  if (threadIdx.x == 0) arrivals = {};
  __syncthreads();

  const int local = channel.shape().local_experts();
  Arrivals own{};
  for_each_by_threads({0, channel.shape().num_experts}, [&](int i) {
    const int source = i / local, expert = i % local;
    const Offer offer = tables.offers[i];
    const int room = max(limit - offer.start, 0);
    const Quota quota{tables.begins[expert] + offer.start + offer.earlier,
                      std::clamp(room - offer.earlier, 0, offer.own)};
    tables.quotas[i] = channel.quotas(source)[channel.rank() * local + expert] = quota;
    if (source == channel.rank()) return;
    own.earlier += min(room, offer.earlier);
    own.total += min(room, offer.total);
  });
  cg::reduce_update_async(warp_group(), BlockAtomic<int>(arrivals.earlier), own.earlier,
                          cg::plus<int>());
  cg::reduce_update_async(warp_group(), BlockAtomic<int>(arrivals.total), own.total,
                          cg::plus<int>());
  __syncthreads();

  // The last warp, since it is the least likely to have messages to list next.
  for (int peer = kPlanThreads - 1 - threadIdx.x; peer < channel.shape().num_ranks;
       peer += kPlanThreads) {
    channel.signal(channel.to(peer).quotas, 0);
  }
  return arrivals;
}

__device__ void list_incoming(const PlanArgs& args, const Channel& channel, const Tables& tables,
                              Arrivals arrivals) {
  const Shape& shape = channel.shape();
  const int ranks = shape.num_ranks, local = shape.local_experts();
  const Range tokens = shape.tokens_of(channel.index(), args.routes.num_tokens);
  Incoming* incoming = args.routes.incoming + arrivals.earlier;

  // Calls `visit(entry)` for each row that the pair (token, source) has here.
  const auto for_each_row = [&](int pair, auto visit) {
    const int token = tokens.begin + pair / ranks, source = pair % ranks;
    if (source == channel.rank()) return;
    const Choice* choices = channel.choices(source) + token * shape.top_k;
    int ticket = -1;
#pragma unroll 8
    for (int position = 0; position < shape.top_k; ++position) {
      const Choice choice = choices[position];
      const unsigned expert = int(choice.expert) - channel.rank() * local;
      if (expert >= local) continue;
      if (ticket < 0) ticket = choice.ticket;
      const int row = row_of(choice, tables.quotas[source * local + expert]);
      if (row >= 0) visit(Incoming{row, ticket, token, uint16_t(source), uint8_t(position), 0});
    }
  };
  const auto count_rows = [&](int pair) {
    int rows = 0;
    for_each_row(pair, [&](const Incoming&) { ++rows; });
    return rows;
  };
  const auto write_rows = [&](int pair, int first, int rows) {
    int next = first;
    for_each_row(pair, [&](Incoming entry) {
      if (next + 1 == first + rows) entry.closes = rows;
      incoming[next++] = entry;
    });
  };
  const int size = scan_by_threads({0, tokens.size() * ranks}, count_rows, write_rows);
  if (threadIdx.x == 0) {
    args.routes.spans[channel.index()] = {arrivals.earlier, arrivals.earlier + size};
  }

  // Nothing reads the rest, but a plan should have the same bits on every run.
  const Range rest = shape.tokens_of(channel.index(), args.routes.max_incoming - arrivals.total);
  for_each_by_threads(rest, [&](int i) { args.routes.incoming[arrivals.total + i] = {}; });
}

__device__ void list_outgoing(const PlanArgs& args, const Channel& channel, const Quota* quotas) {
  const Shape& shape = channel.shape();
  for_each_by_threads(shape.tokens_of(channel.index(), args.routes.num_tokens), [&](int token) {
    const Choice* choices = channel.choices(channel.rank()) + token * shape.top_k;
    Outgoing* outgoing = args.routes.outgoing + token * shape.top_k;

    RankSet holders;
    for (int position = 0; position < shape.top_k; ++position) {
      const Choice choice = choices[position];
      const int rank = rank_of(choice, shape);
      if (rank >= 0 && row_of(choice, quotas[choice.expert]) >= 0) holders.insert(rank);
    }

    RankSet seen;
    int last_term = -1;
    for (int position = 0; position < shape.top_k; ++position) {
      const Choice choice = choices[position];
      Outgoing entry{.row = -1, .ticket = -1, .rank = rank_of(choice, shape)};
      if (entry.rank >= 0) entry.row = row_of(choice, quotas[choice.expert]);
      if (entry.rank == channel.rank()) {
        if (entry.row >= 0) entry.term = Term::kOwnRow;
      } else if (entry.rank >= 0 && seen.insert(entry.rank)) {
        entry.ticket = choice.ticket;
        entry.term = holders.contains(entry.rank) ? Term::kPartial : Term::kZero;
      }
      if (entry.term != Term::kNone) last_term = position;
      outgoing[position] = entry;
    }
    if (last_term < 0) outgoing[last_term = 0].term = Term::kZero;
    outgoing[last_term].closes = true;
  });
}

__device__ void await_quotas(const Channel& channel, Quota* quotas) {
  for_each_by_threads({0, channel.shape().num_ranks}, [&](int peer) {
    channel.wait(channel.from(peer).quotas, 0, peer, Phase::kQuotas);
  });
  __syncthreads();
  const Quota* granted = channel.quotas(channel.rank());
  for_each_by_threads({0, channel.shape().num_experts}, [&](int i) { quotas[i] = granted[i]; });
  __syncthreads();
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ PlanArgs args) {
  extern __shared__ __align__(16) std::byte memory[];
  __shared__ Channel::State state;
  const Channel channel(args.link, args.signature, state, Channel::kResume);
  const int local = channel.shape().local_experts();

  if (channel.await_hellos({0, channel.shape().num_channels})) {
    const Tables tables(memory, channel.shape());
    tally_offers(channel, tables);
    const int limit = row_limit(args.call, tables.demand, local);
    lay_out_rows(args, tables, limit);
    list_incoming(args, channel, tables, grant_quotas(channel, tables, limit));
    await_quotas(channel, tables.quotas);
    list_outgoing(args, channel, tables.quotas);
  }

  if (channel.finish()) return;
  // No later call of a failed group reads its routes. Empty groups keep a GEMM in bounds.
  for_each_by_threads({0, local}, [&](int expert) {
    args.call.demand[expert] = args.call.counts[expert] = -1;
    args.call.group_sizes[expert] = 0;
  });
}

}  // namespace

cudaError_t plan(cudaStream_t stream, const Link& link, const Routes& routes,
                 const PlanCall& call) {
  const Signature signature =
      sign(Operation::kPlan, {routes.num_tokens, call.capacity, call.alignment, call.batched});
  const PlanArgs args{link, signature, routes, call};
  if (const cudaError_t error = choose(stream, args)) return error;
  const int shared_bytes = link.shape.num_experts * kPlanBytesPerExpert;
  plan_kernel<<<link.shape.num_channels, kPlanThreads, shared_bytes, stream>>>(args);
  return cudaGetLastError();
}

const void* plan_entry() { return reinterpret_cast<const void*>(plan_kernel); }

}  // namespace jax_ep

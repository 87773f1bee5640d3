// The second step of plan, in which the ranks of a node agree on every row. See plan.cuh.
#include "csrc/protocol/sum_order.h"
#include "csrc/transfers/throughput/choose.cuh"

namespace jax_ep::throughput {
namespace {

// In shared memory.
struct Tables {
  ExpertCount* counts;  // [source][local expert]
  Quota* quotas;        // [source][local expert]
  int* demand;          // [local expert]
  int* begins;          // [local expert]

  static_assert(sizeof(ExpertCount) + sizeof(Quota) + 2 * sizeof(int) <= kPlanBytesPerExpert);

  __device__ Tables(int* memory, const PlanArgs& args)
      : counts(reinterpret_cast<ExpertCount*>(memory)),
        quotas(reinterpret_cast<Quota*>(counts + args.handle.shape.num_experts)),
        demand(reinterpret_cast<int*>(quotas + args.handle.shape.num_experts)),
        begins(demand + args.local_experts) {}
};

__device__ int row_of(Choice choice, Quota quota) {
  return int(choice.ordinal) < quota.kept ? quota.first_row + int(choice.ordinal) : -1;
}

// Adds up each expert's demand. Each quota's `first_row` is left holding how many of the expert's
// assignments come from earlier sources.
__device__ void add_counts(const PlanArgs& args, const Channel& channel, const Tables& tables) {
  const Shape& shape = channel.shape();
  const int local = args.local_experts;
  for_each_by_threads({0, shape.num_experts},
                      [&](int i) { tables.counts[i] = channel.counts(channel.local_rank())[i]; });
  __syncthreads();
  for_each_by_threads({0, local}, [&](int expert) {
    int demand = 0;
#pragma unroll 1
    for (int i = expert; i < shape.num_experts; i += local) {
      tables.quotas[i].first_row = demand;
      demand += tables.counts[i].total;
    }
    tables.demand[expert] = demand;
  });
  __syncthreads();
}

// The last threads talk to the peers, since they are the least likely to have rows to list.
__device__ int peer_of_thread() { return blockDim.x - 1 - threadIdx.x; }

// The rows that come in from other ranks. In shared memory, and 0 at first.
struct IncomingRows {
  int earlier;  // The rows that come through earlier channels.
  int all;
  bool has_drops;
};

__device__ void grant_quotas(const PlanArgs& args, const Channel& channel, const Tables& tables,
                             int limit, IncomingRows& incoming_rows) {
  const Divider& local = args.local_experts;
  int earlier = 0, all = 0;
  for_each_by_threads({0, channel.shape().num_experts}, [&](int i) {
    const int source = i / local, expert = i % local, start = tables.quotas[i].first_row;
    const Quota quota{tables.begins[expert] + start, max(limit - start, 0)};
    // The quota goes to the rank that relays the source's tokens to this node.
    const int node = source / args.peers, relay = source % args.peers;
    const int there = node * args.node_experts + channel.local_rank() * local + expert;
    tables.quotas[i] = channel.quotas(relay)[there] = quota;
    if (relay == channel.local_rank()) return;
    earlier += min(quota.kept, tables.counts[i].earlier);
    all += min(quota.kept, tables.counts[i].total);
    if (quota.kept < tables.counts[i].total) incoming_rows.has_drops = true;
  });
  earlier = __reduce_add_sync(kAllLanes, earlier), all = __reduce_add_sync(kAllLanes, all);
  if (this_lane() == 0)
    atomicAdd(&incoming_rows.earlier, earlier), atomicAdd(&incoming_rows.all, all);
  __syncthreads();

  if (const int peer = peer_of_thread(); peer < channel.peers())
    channel.signal(channel.to(peer).answer, 0);
}

template <bool kNetwork>
__device__ Range list_incoming(const PlanArgs& args, const Channel& channel, const Tables& tables,
                               const IncomingRows& rows_in) {
  const Shape& shape = channel.shape();
  const Divider& peers = args.peers;
  const int local = args.local_experts;
  const int first_expert = args.handle.rank * local, first_item = args.first_item();
  const int first = rows_in.earlier;

  // For the pair (schedule entry, peer), calls `visit(item, base, here)` for every eight positions.
  // `here` has a byte for each, which is 1 if it chose this rank.
  const auto for_each_eight = [&](int pair, auto visit) {
    const int index = pair / peers, peer = pair % peers;
    if (peer == channel.local_rank()) return;
    const int item = kNetwork ? channel.directory(peer)[index] : first_item + index;
    if (item < 0) return;
    const auto* local_ranks = reinterpret_cast<const uint2*>(channel.local_ranks(peer, item));
    const unsigned own = channel.local_rank() * 0x01010101u;
#pragma unroll 1
    for (int base = 0; base < shape.top_k; base += 8) {
      const uint2 eight = local_ranks[base / 8];
      const uint64_t here = __vseteq4(eight.x, own) | uint64_t(__vseteq4(eight.y, own)) << 32;
      visit(item, base, here & ~uint64_t{0} >> 8 * max(base + 8 - shape.top_k, 0));
    }
  };
  // Calls `visit(entry)` for each row that the pair has here.
  const auto for_each_row = [&](int pair, auto visit) {
    const int peer = pair % peers;
    const int node = kNetwork ? args.schedule().entry(pair / peers, args.handle.node).node : 0;
    const Quota* quotas = tables.quotas + (node * peers + peer) * local;
    int ticket = -1;
    for_each_eight(pair, [&](int item, int base, uint64_t here) {
      for (; here != 0; here &= here - 1) {
        const int position = base + __ffsll(here) / 8;
        const Choice choice = channel.choices(peer)[item * shape.top_k + position];
        if (ticket < 0) ticket = choice.ticket;
        const int row = row_of(choice, quotas[choice.expert - first_expert]);
        if (row < 0) continue;
        visit(Incoming{row, ticket, item - first_item, uint16_t(peer), uint8_t(position), 0});
      }
    });
  };
  const auto count_rows = [&](int pair) {
    int rows = 0;
    if (rows_in.has_drops)
      for_each_row(pair, [&](const Incoming&) { ++rows; });
    else
      for_each_eight(pair, [&](int, int, uint64_t here) { rows += __popcll(here); });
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
  return {first, first + scan_by_threads({0, args.schedule_size<kNetwork>() * peers}, count_rows,
                                         write_rows)};
}

template <bool kNetwork>
__device__ void list_outgoing(const PlanArgs& args, const Channel& channel,
                              const ItemThread& thread, Range items) {
  const DeviceHandle& handle = args.handle;
  thread.for_each_item(items, [&](int number, bool is_valid) {
    const Item item = args.item<kNetwork>(is_valid ? number : items.begin);
    const Choice choice =
        is_valid
            ? channel.choices(handle.local_rank)[number * handle.shape.top_k + thread.position()]
            : Choice{Choice::kNoExpert, 0, 0};
    Outgoing entry{
        -1,          -1, int8_t(args.local_rank_of(choice)), uint8_t(thread.position()), -1, 0,
        Term::kNone, 0};
    if (entry.rank >= 0) {
      const Quota* quotas = channel.quotas(handle.local_rank) + item.node * args.node_experts;
      entry.row = row_of(choice, quotas[args.node_expert_of(choice)]);
    } else if (kNetwork && item.node == handle.node && (entry.node = args.node_of(choice)) >= 0) {
      const Visits visits = args.own_visits();
      entry.pipe_row = visits.pipe_row(visits.of_token(item.token, entry.node), entry.node);
    }

    // A key is a rank of this node or another node, and then a bit for whether there is a row.
    const int target = entry.rank >= 0   ? entry.rank
                       : entry.node >= 0 ? kMaxNodeRanks + entry.node
                                         : -1;
    thread.share(2 * target + (entry.row >= 0));
    if (entry.rank == handle.local_rank) {
      if (entry.row >= 0) entry.term = Term::kOwnRow;
    } else if (target >= 0 && !thread.any_before([&](int key) { return key >> 1 == target; })) {
      const bool has_rows =
          entry.row >= 0 || thread.any_after([&](int key) { return key == 2 * target + 1; });
      entry.term = entry.node >= 0 ? Term::kRemote : has_rows ? Term::kPartial : Term::kZero;
      if (entry.rank >= 0) entry.ticket = choice.ticket;
    }

    const Reach reach = entry.rank == handle.local_rank ? Reach::kOwnRank
                        : entry.rank >= 0               ? Reach::kOwnNode
                        : entry.node >= 0               ? Reach::kOtherNode
                                                        : Reach::kNowhere;
    const bool is_term = entry.term != Term::kNone;
    // Flag r marks the assignments that are nearer than reach r.
    constexpr int kIsTerm = 5;
    thread.vote({false, reach < Reach::kOwnNode, reach < Reach::kOtherNode, reach < Reach::kNowhere,
                 true, is_term});
    if (!is_valid) return;
    const auto [place, steps] =
        place_in_sum(thread.position(), is_term, args.top_k, [&](int first) {
          const uint32_t inner = thread.votes(int(reach), first);
          return SumMasks{inner, thread.votes(int(reach) + 1, first) & ~inner,
                          thread.votes(kIsTerm, first)};
        });
    entry.steps = steps;
    if (!is_term && steps == kCloses) entry.term = Term::kZero;
    args.outgoing(number)[place] = entry;
  });
}

// Zeroes the unused routes. The blocks share the entries after the last channel's incoming rows.
__device__ void clear_unused(const PlanArgs& args, Range items, int incoming) {
  for_each_by_threads_of_grid({incoming, int(args.layout.incoming.size)},
                              [&](int i) { args.incoming()[i] = {}; });
  const Range unused{items.end, args.tokens().end * args.nodes};
  clear(args.items(), unused);
  clear(args.outgoing(), {unused.begin * args.top_k, unused.end * args.top_k});
}

template <bool kNetwork>
__global__ void __launch_bounds__(kMaxPlanThreads)
    plan_kernel(const __grid_constant__ PlanArgs args) {
  extern __shared__ __align__(16) int memory[];
  __shared__ Channel::State state;
  __shared__ IncomingRows incoming_rows;
  int* rest = memory + kItemKeyBytes / sizeof(int);
  if (threadIdx.x == 0) incoming_rows = {0, 0, false};
  count_choices(args, rest);
  prefetch_arguments(args);
  const Channel channel(args.handle, args.signature, state);
  const ItemThread thread(args.top_k, reinterpret_cast<int16_t*>(memory));
  const ControlMessages messages(channel);

  const Range items =
      channel.all_ok() ? choose<kNetwork>(args, channel, messages, thread, rest) : Range{};
  if (kNetwork ? messages.release_during_handshake() : channel.handshake(Channel::kWrites)) {
    const Tables tables(rest, args);
    add_counts(args, channel, tables);
    const int limit = lay_out_rows(args.op, args.handle, args.num_rows, args.local_experts,
                                   tables.demand, tables.begins, args.extents());
    grant_quotas(args, channel, tables, limit, incoming_rows);
    const Range incoming = list_incoming<kNetwork>(args, channel, tables, incoming_rows);
    if (threadIdx.x == 0) args.spans() = {items, incoming};
    clear_unused(args, items, incoming_rows.all);
    if (const int peer = peer_of_thread(); peer < channel.peers())
      channel.wait(channel.from(peer).answer, 0, peer, WaitKind::kQuotas);
    if (channel.all_ok()) list_outgoing<kNetwork>(args, channel, thread, items);
  }
  if (!channel.finish()) poison(args.op, args.local_experts);
}

const bool kListed = list_kernels(plan_kernel<false>, plan_kernel<true>);

}  // namespace

cudaError_t enqueue(const Context& context, const PlanOp& op) {
  const Shape& shape = context.handle.shape;
  const int histogram_bytes = shape.num_experts * sizeof(int);
  const int histograms =
      (shape.shared_bytes - kStaticSharedBytes - kItemKeyBytes) / histogram_bytes;
  const int assignments = shape.tokens_per_channel(context.num_tokens) * shape.top_k;
  const int threads = plan_threads(assignments * shape.num_nodes());
  const int counting_warps = std::min(
      {threads / kWarpSize, ceil_div(assignments, kWarpSize), histograms - kOuterHistograms});
  const int per_warp = round_up(ceil_div(assignments, counting_warps), kWarpSize);
  const int bytes = std::max((counting_warps + kOuterHistograms) * histogram_bytes,
                             shape.num_experts * kPlanBytesPerExpert);
  return launch(context, shape.has_network() ? plan_kernel<true> : plan_kernel<false>, threads,
                kItemKeyBytes + bytes,
                {Args::of(context, signature_of(context, op)), op, counting_warps, per_warp});
}

}  // namespace jax_ep::throughput

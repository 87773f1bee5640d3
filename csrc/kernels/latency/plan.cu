// Plan, in one trip. Each rank sends every other the assignments that it has for it. No answer is
// needed: a token is sent even if all its rows there are dropped, and then comes back as zeros.
#include "csrc/kernels/common/layout.cuh"
#include "csrc/kernels/latency/buffer_set.cuh"

namespace jax_ep::latency {
namespace {

struct PlanArgs : Args {
  PlanOp op;

  // -1 for an assignment with no expert.
  __device__ int rank_of(int assignment) const {
    const unsigned expert = op.expert_ids[assignment];
    return expert < handle.shape.num_experts ? int(expert) / handle.shape.local_experts() : -1;
  }
};

__device__ Put put_for(const ControlBuffers& buffers, int peer, int requests) {
  return buffers.to_experts(peer * buffers.bytes_by_rank(),
                            sizeof(PlanHeader) + requests * sizeof(Request));
}

__device__ Request* requests_in(std::byte* message) {
  return reinterpret_cast<Request*>(message + sizeof(PlanHeader));
}

// Finds where each rank's slots begin: a token takes one for each rank that it chose.
__device__ void lay_out_slots(const PlanArgs& args, int* begins) {
  const int ranks = args.handle.shape.num_ranks, top_k = args.handle.shape.top_k;
  for_each_by_threads({0, ranks}, [&](int rank) { begins[rank] = 0; });
  __syncthreads();
  for_each_by_threads({0, args.assignments()}, [&](int i) {
    const int rank = args.rank_of(i);
    bool is_first = rank >= 0;
    for (int earlier = i - i % top_k; earlier < i; ++earlier)
      is_first &= args.rank_of(earlier) != rank;
    if (is_first) atomicAdd(&begins[rank], 1);
    if (rank < 0 && blockIdx.x == 0 && args.policy == SendPolicy::kEarly) {
      args.outgoing()[i] = {.rank = -1, .is_last = (i + 1) % top_k == 0};
    }
  });
  __syncthreads();
  scan_by_threads(
      {0, ranks}, [&](int rank) { return begins[rank]; },
      [&](int rank, int begin, int) { begins[rank] = begin; });
  __syncthreads();
}

// One warp lists the assignments for `peer`: in the routes, and in `message` unless it is null.
__device__ void address(const PlanArgs& args, int peer, int first_slot, std::byte* message) {
  const int top_k = args.handle.shape.top_k;
  const bool writes_routes = args.policy == SendPolicy::kEarly;
  const auto token_of_last = [&](int base, unsigned lanes) {
    return (base + 31 - __clz(lanes)) / top_k;
  };
  int requests = 0, slots = 0, last_token = -1;

  for (int base = 0; base < args.assignments(); base += kWarpSize) {
    const int i = base + this_lane();
    const unsigned expert =
        i < args.assignments()
            ? args.op.expert_ids[i] - unsigned(peer * args.handle.shape.local_experts())
            : ~0u;
    const bool chosen = expert < args.handle.shape.local_experts();
    const unsigned all = __ballot_sync(kAllLanes, chosen), before = all & lanes_below();
    if (all == 0) continue;
    const bool is_first =
        chosen && i / top_k != (before ? token_of_last(base, before) : last_token);
    const unsigned firsts = __ballot_sync(kAllLanes, is_first);
    const int request = requests + __popc(before),
              slot = slots + __popc(firsts & lanes_below()) - !is_first;
    if (chosen && writes_routes)
      args.outgoing()[i] = {peer, request, slot, is_first, (i + 1) % top_k == 0};
    if (chosen && message) requests_in(message)[request] = {int(expert), slot};
    requests += __popc(all);
    slots += __popc(firsts);
    last_token = token_of_last(base, all);
  }

  const PlanHeader header{{first_slot, first_slot + slots}, requests};
  if (this_lane() == 0 && writes_routes) args.headers()[peer] = header;
  if (this_lane() == 0 && message) *reinterpret_cast<PlanHeader*>(message) = header;
}

__global__ void __launch_bounds__(kMaxPlanThreads)
    plan_send_kernel(const __grid_constant__ PlanArgs args) {
  extern __shared__ int slot_begins[];
  __shared__ Call::State state;
  const ControlBuffers buffers(args, state);

  // The send half owes the sent routes even if it finds no buffer set.
  if (const bool sends = buffers.await_room(); sends || args.policy == SendPolicy::kEarly) {
    lay_out_slots(args, slot_begins);
    for_each_in_team({0, args.handle.shape.num_ranks}, all_warps_of_grid(), [&](int peer) {
      address(args, peer, slot_begins[peer],
              sends ? buffers.send_buffer(peer, put_for(buffers, peer, 0)) : nullptr);
    });
  }
  buffers.post([&](int peer) { return put_for(buffers, peer, args.headers()[peer].requests); });
}

// In shared memory.
struct Tables {
  int* ordinals;  // [source][local expert]: the next ordinal among the expert's assignments.
  int* firsts;    // [source]: its first entry of `incoming`.
  int* demand;    // [local expert]
  int* begins;    // [local expert]

  __device__ Tables(int* memory, const Shape& shape)
      : ordinals(memory),
        firsts(ordinals + shape.num_experts),
        demand(firsts + shape.num_ranks),
        begins(demand + shape.local_experts()) {}
};

__device__ const PlanHeader& header_from(const ControlBuffers& buffers, int source) {
  return *reinterpret_cast<const PlanHeader*>(buffers.from_rank(source));
}

// Returns the number of requests.
__device__ int count_requests(const PlanArgs& args, const ControlBuffers& buffers,
                              const Tables& tables) {
  const int ranks = args.handle.shape.num_ranks, local = args.handle.shape.local_experts();
  for_each_by_threads({0, ranks * local}, [&](int i) { tables.ordinals[i] = 0; });
  __syncthreads();
  for_each_in_team({0, ranks}, all_warps_of_block(), [&](int source) {
    for_each_in_team(
        {0, header_from(buffers, source).requests}, {this_lane(), kWarpSize}, [&](int i) {
          atomicAdd(&tables.ordinals[source * local +
                                     requests_in(buffers.from_rank(source))[i].local_expert],
                    1);
        });
  });
  __syncthreads();
  for_each_by_threads({0, local}, [&](int expert) {
    int demand = 0;
    for (int source = 0; source < ranks; ++source)
      demand += std::exchange(tables.ordinals[source * local + expert], demand);
    tables.demand[expert] = demand;
  });
  const int requests = scan_by_threads(
      {0, ranks}, [&](int source) { return header_from(buffers, source).requests; },
      [&](int source, int first, int size) {
        tables.firsts[source] = first;
        if (blockIdx.x == 0)
          args.sources()[source] = {{first, first + size}, header_from(buffers, source).slots};
      });
  __syncthreads();
  return requests;
}

// One warp gives a source's requests their rows.
__device__ void list_incoming(const PlanArgs& args, const ControlBuffers& buffers,
                              const Tables& tables, int limit, int source) {
  const int size = header_from(buffers, source).requests;
  const Request* requests = requests_in(buffers.from_rank(source));
  int* ordinals = tables.ordinals + source * args.handle.shape.local_experts();

  for (int base = 0; base < size; base += kWarpSize) {
    const int i = base + this_lane();
    const Request request = i < size ? requests[i] : Request{};
    const int ordinal = take_number(ordinals, request.local_expert, i < size);
    if (i >= size) continue;
    uint8_t closes = 0;
    if (i + 1 == size || requests[i + 1].slot != request.slot) {
      while (closes <= i && requests[i - closes].slot == request.slot) ++closes;
    }
    const int row = ordinal < limit ? tables.begins[request.local_expert] + ordinal : -1;
    args.incoming()[tables.firsts[source] + i] = {row, request.slot, i, uint16_t(source),
                                                  0,   closes};
  }
}

__global__ void __launch_bounds__(kMaxPlanThreads)
    plan_receive_kernel(const __grid_constant__ PlanArgs args) {
  extern __shared__ int memory[];
  __shared__ Call::State state;
  const ControlBuffers buffers(args, state);
  const int ranks = args.handle.shape.num_ranks, local = args.handle.shape.local_experts();

  if (buffers.await_messages()) {
    const Tables tables(memory, args.handle.shape);
    const int size = count_requests(args, buffers, tables);
    const int limit = lay_out_rows(args.op, args.handle, args.num_rows, local, tables.demand,
                                   tables.begins, args.extents());
    for_each_in_team({0, ranks}, all_warps_of_grid(),
                     [&](int source) { list_incoming(args, buffers, tables, limit, source); });
    // Nothing reads the rest, but a plan should have the same bits on every run.
    for_each_by_threads_of_grid({size, ranks * args.assignments()},
                                [&](int i) { args.incoming()[i] = {}; });
  }
  if (!buffers.release()) poison(args.op, local);
}

const bool kListed = list_kernels(plan_send_kernel, plan_receive_kernel);

}  // namespace

cudaError_t enqueue(const LaunchContext& context, const PlanOp& op) {
  const Shape& shape = context.handle.shape;
  return enqueue_control(context, [&](bool sends, SendPolicy policy) {
    const auto kernel = sends ? plan_send_kernel : plan_receive_kernel;
    return launch(context, kernel, plan_threads(context.num_tokens * shape.top_k / 2),
                  shape.num_experts * kPlanBytesPerExpert,
                  {Args::of(context, signature_of(context, op), policy), op});
  });
}

}  // namespace jax_ep::latency

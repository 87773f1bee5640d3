// A token's row goes to each rank that it chose, and all of its ids and weights go to every rank.
// One block then lists the rows of each local expert.
#include "csrc/device/fp8.cuh"
#include "csrc/transfers/common/layout.cuh"
#include "csrc/transfers/decode/args.cuh"

namespace jax_ep::latency {
namespace {

// A control message holds one for each of its sender's ids.
struct alignas(8) Assignment {
  int32_t slot;
  float weight;
};
static_assert(sizeof(Assignment) == sizeof(Request));

struct DispatchArgs : DecodeArgs {
  Divider per_rank = num_tokens * top_k;
};

template <bool kLosses>
__device__ bool is_on_lost_rank(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                                int slot) {
  return exchange.control().knows_of_loss() &&
         roster_of(exchange).was_left_out_earlier(args.rank_of(slot));
}

// Of an expert's replicas, a token takes the one with the highest hash, so the loss of a rank moves
// only that rank's tokens. The whole warp calls this.
template <bool kLosses>
__device__ int choose_replica(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                              int expert, int token) {
  constexpr unsigned kGolden = 0x9e3779b9, kSlotBits = 0x7fff;
  const unsigned seed = (token * args.handle.shape.num_ranks + args.handle.rank + 1) * kGolden;
  unsigned best = 0;
#pragma unroll 4
  for (int slot = this_lane(); slot < args.handle.shape.num_experts; slot += kWarpSize) {
    unsigned hash = (seed ^ seed >> 16 ^ slot << 8) * kGolden;
    hash = (hash ^ hash >> 16) * kGolden;
    if (__ldg(args.placement + slot) == expert && !is_on_lost_rank(args, exchange, slot))
      best = max(best, hash & ~kSlotBits | slot + 1);
  }
  best = __reduce_max_sync(kAllLanes, best);
  return best ? int(best & kSlotBits) - 1 : kInvalidSlot;
}

// The whole warp calls this, each lane with an id of its own.
template <bool kLosses>
__device__ int slot_of(const DispatchArgs& args, const Exchange<false, kLosses>& exchange, int id,
                       int token) {
  int slot = id < args.handle.shape.num_experts ? max(id, kInvalidSlot) : kInvalidSlot;
  if (!args.placement) return slot;
  for_each_lane(slot >= 0, this_lane(), [&](int lane) {
    const int found = choose_replica(args, exchange, of_lane(id, lane), of_lane(token, lane));
    if (lane == this_lane()) slot = found;
  });
  return slot;
}

// A lane's part of a row, in the form that a product wants. The whole warp makes it.
class RowPart {
 public:
  __device__ RowPart(const DispatchArgs& args, Strip strip, uint4 bits, Rounding rounding)
      : args_(args), column_(strip.offset / 2), bits_(bits), is_fp8_(rounding != Rounding::kNone) {
    if (!is_fp8_) return;
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = args.element == Element::kFloat16 ? bits_as<Vector<half>>(bits)[i]
                                                    : bits_as<Vector<nv_bfloat16>>(bits)[i];
    }
    scale_ =
        fp8_scale(block_amax<kScaleBlock / kValues>(values), rounding == Rounding::kFp8PowerOfTwo);
    rounded_ = to_fp8(values, Divisor(scale_));
  }

  __device__ void store(std::byte* row) const {
    if (column_ >= args_.hidden) return;
    if (!is_fp8_) {
      reinterpret_cast<uint4*>(row)[column_ / kValues] = bits_;
      return;
    }
    reinterpret_cast<Fp8Vector<kValues>*>(row)[column_ / kValues] = rounded_;
    if (column_ % kScaleBlock == 0)
      reinterpret_cast<float*>(row + args_.hidden)[column_ / kScaleBlock] = scale_;
  }

 private:
  static constexpr int kValues = kVectorBytes / 2;

  const DispatchArgs& args_;
  unsigned column_;
  uint4 bits_;
  bool is_fp8_;
  Fp8Vector<kValues> rounded_;
  float scale_;
};

// Rows that need no rounding are read from `x` on their own rank.
__device__ bool is_read_in_place(const DispatchArgs& args, int rank) {
  return rank == args.handle.rank && args.rounding == Rounding::kNone;
}

template <bool kLosses>
__device__ void send_strip(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                           Strip strip) {
  const DeviceHandle& handle = args.handle;
  const int row = strip.token * args.row_bytes, index = strip.token * args.top_k + this_lane();
  const bool lists = strip.offset < kStripBytes && this_lane() < args.top_k;
  const auto* vector = reinterpret_cast<const uint4*>(args.x + row + strip.offset);
  const uint4 bits = strip.offset < args.row_bytes ? __ldg(vector) : uint4{};
  const float weight = lists ? args.weights[index] : 0;
  const int slot =
      slot_of(args, exchange, args.of_assignment(args.expert_ids, strip.token), strip.token);

  const RowPart part(args, strip, bits, args.rounding);
  const int rank = args.rank_of(slot);
  for_each_lane(is_first_mention(rank) && !is_read_in_place(args, rank), rank,
                [&](int peer) { part.store(exchange.rows().place_at(peer) + row); });
  if (args.shared_rounding != Rounding::kNone)
    RowPart(args, strip, bits, args.shared_rounding).store(args.shared_rows + row);
  if (!lists) return;

  args.slots[index] = slot;
  for_each_in_team(args.all_ranks(), {}, [&](int peer) {
    if (peer != handle.rank)
      reinterpret_cast<Assignment*>(exchange.control().place_at(peer))[index] = {slot, weight};
  });
}

template <bool kLosses>
__device__ void send(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                     int work_item) {
  const int writers = args.items_for(args.num_strips());
  if (work_item >= writers) return;
  await_previous_kernel();
  for_each_in_team({0, args.num_strips()}, args.warps_of(work_item),
                   [&](int index) { send_strip(args, exchange, args.strip(index)); });
  exchange.control().post_to_others(writers);
}

// An assignment of any rank, while it gets its row.
struct Arrival {
  int expert = -1;  // Local, or -1 if it is not for this rank.
  int ordinal = 0;
  float weight = 0;
};

// The whole warp calls this. `index` counts through [R, T, K], and may lie past its end.
template <bool kLosses>
__device__ Arrival read_arrival(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                                int index) {
  const int source = index / args.per_rank, own = index % args.per_rank;
  const bool is_own = source == args.handle.rank;
  Assignment found{kNoSlot};
  if (is_own) {
    found = {args.expert_ids[own], args.weights[own]};
  } else if (source < args.handle.shape.num_ranks) {
    found = reinterpret_cast<const Assignment*>(exchange.control().received(source))[own];
  }
  const int slot = slot_of(args, exchange, is_own ? found.slot : kNoSlot, own / args.top_k);
  const unsigned expert = (is_own ? slot : found.slot) - args.handle.rank * args.local_experts;
  return {expert < args.local_experts ? int(expert) : -1, 0, found.weight};
}

// An expert's rows are in no fixed order, which no result shows: a row's bits do not depend on its
// place. A thread keeps its first assignment in registers, and its others in `row_of`.
template <bool kLosses>
__device__ void list_rows(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                          int* begins) {
  const int count = args.handle.shape.num_ranks * args.per_rank;
  const Range indices{0, round_up(count, kWarpSize)};
  Arrival first;
  for_each_by_threads(indices, [&](int index) {
    Arrival each = read_arrival(args, exchange, index);
    if (each.expert >= 0) each.ordinal = atomicAdd(&begins[each.expert], 1);
    if (index == threadIdx.x) first = each;
    if (index > threadIdx.x && index < count) args.row_of[index] = each.ordinal;
  });
  __syncthreads();
  scan_by_threads(
      {0, args.local_experts}, [&](int expert) { return begins[expert]; },
      [&](int expert, int begin, int size) {
        begins[expert] = begin, args.sizes[expert] = size;
        count_load(args.handle, expert, size);
      });
  __syncthreads();
  for_each_by_threads(indices, [&](int index) {
    Arrival each = first;
    if (index > threadIdx.x) {
      const int ordinal = index < count ? args.row_of[index] : 0;
      each = read_arrival(args, exchange, index), each.ordinal = ordinal;
    }
    const int row = each.expert < 0 ? -1 : begins[each.expert] + each.ordinal;
    if (index < count) args.row_of[index] = row;
    if (row < 0) return;
    const int source = index / args.per_rank, token = index % args.per_rank / args.top_k;
    args.rows[row] = (is_read_in_place(args, source) ? args.x : exchange.rows().by_rank(source)) +
                     token * args.row_bytes;
    args.row_weights[row] = each.weight;
  });
}

template <bool kLosses>
__device__ void receive(const DispatchArgs& args, const Exchange<false, kLosses>& exchange,
                        int* counts) {
  for_each_by_threads({0, args.local_experts}, [&](int expert) { counts[expert] = 0; });
  if (!exchange.control().await_others()) return;
  let_next_kernel_begin();
  await_previous_kernel();
  list_rows(args, exchange, counts);
}

// The products would fill every SM while they wait for this kernel, and a peer may need one before
// it can answer. So they begin only when no wait for a peer is left.
template <bool kLosses>
__global__ void __launch_bounds__(kMaxPlanThreads)
    decode_dispatch_kernel(const __grid_constant__ DispatchArgs args) {
  extern __shared__ int counts[];
  __shared__ ExchangeState state;
  if (args.handle.shape.num_ranks == 1) let_next_kernel_begin();
  prefetch_arguments(args);
  if (blockIdx.x == 0)
    for_each_by_threads({0, args.num_counters}, [&](int i) { args.counters[i] = 0; });
  const Exchange<false, kLosses> exchange(args, Contents::kControlAndRows, state);
  const auto receive_in_one_block = [&](int work_item) {
    if (work_item == 0) receive(args, exchange, counts);
  };
  if (exchange.run([&](int work_item) { send(args, exchange, work_item); }, receive_in_one_block))
    return;
  await_previous_kernel();
  for_each_by_threads({0, args.local_experts}, [&](int expert) { args.sizes[expert] = 0; });
}

const bool kListed = list_kernels(decode_dispatch_kernel<false>, decode_dispatch_kernel<true>);

}  // namespace

cudaError_t enqueue_decode_dispatch(const DecodeContext& context, const DecodeArrays& arrays) {
  const Shape& shape = context.handle.shape;
  const DispatchArgs args{DecodeArgs::of(context, arrays, Operation::kDecodeDispatch)};
  const int senders = ceil_div<int>(args.num_strips(), args.blocks) * kWarpSize;
  return launch(context,
                shape.can_lose_ranks ? decode_dispatch_kernel<true> : decode_dispatch_kernel<false>,
                plan_threads(std::max(shape.num_ranks * args.per_rank, senders)),
                sizeof(int) * shape.local_experts(), args);
}

}  // namespace jax_ep::latency

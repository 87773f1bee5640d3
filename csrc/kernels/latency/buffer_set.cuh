// What the latency kernels share. A sending kernel waits for room, writes its messages, and its
// last block posts them. A receiving kernel waits for every rank's message, reads, and its last
// block releases them. So a block waits only for kernels that were launched before its own.
#pragma once

#include "csrc/kernels/common/launch.cuh"
#include "csrc/kernels/common/warp.cuh"
#include "csrc/protocol/latency_routes.h"
#include "csrc/protocol/teams.h"
#include "csrc/transport/transport.cuh"

namespace jax_ep::latency {

struct Args {
  DeviceHandle handle;
  Signature signature;
  SendPolicy policy;
  Receipt* receipt;
  int num_tokens;
  int num_rows;
  std::byte* sent;
  std::byte* received;

  static Args of(const LaunchContext& context, Signature signature, SendPolicy policy) {
    if (policy != SendPolicy::kEarly) signature.tokens = 0;
    return {context.handle,     signature,        policy,         context.receipt,
            context.num_tokens, context.num_rows, context.routes, context.received};
  }

  __device__ int assignments() const { return num_tokens * handle.shape.top_k; }
  __device__ PlanHeader* headers() const {
    return SentRoutes(handle.shape, num_tokens).headers.in(sent);
  }
  __device__ Outgoing* outgoing() const {
    return SentRoutes(handle.shape, num_tokens).outgoing.in(sent);
  }
  __device__ Extent* extents() const {
    return ReceivedRoutes(handle.shape, num_tokens).extents.in(received);
  }
  __device__ Source* sources() const {
    return ReceivedRoutes(handle.shape, num_tokens).sources.in(received);
  }
  __device__ Incoming* incoming() const {
    return ReceivedRoutes(handle.shape, num_tokens).incoming.in(received);
  }
  __device__ int num_incoming() const { return sources()[handle.shape.num_ranks - 1].incoming.end; }
};

// The block's even share of `incoming`, in whole tokens. Entries in `idle` count as no work.
__device__ inline Range share_of_block(const Args& args, Range idle = {}) {
  const int64_t work = args.num_incoming() - idle.size();
  const auto begin_of = [&](int block) {
    int index = work * block / gridDim.x;
    if (index > idle.begin) index += idle.size();
    while (index > 0 && !args.incoming()[index - 1].closes) --index;
    return index;
  };
  return {begin_of(blockIdx.x), begin_of(blockIdx.x + 1)};
}

enum class Contents { kControl, kRows };

// The buffer set that a launch uses, if any. The whole block calls each method that does not return
// an address.
template <Contents kContents>
class BufferSet : public Call {
 public:
  __device__ BufferSet(const Args& args, State& state)
      : Call(args.handle, Mode::kLatency, args.signature, state, [] {}),
        args_(args),
        transport_(*this) {
    if (!all_ok()) return;
    index_ =
        pool().set_for(args.policy, args.policy == SendPolicy::kEarly ? Receipt{} : *args.receipt);
    if (index_ != kNoSet) use_ = pool().use(index_);
  }

  __device__ bool is_spare() const { return index_ == kSpareSet; }

  // False if there is nothing to do, or after a fault.
  __device__ bool await_room() const {
    for_each_peer([&](int peer) { mailbox(peer).await_room(); });
    return all_ok() && index_ != kNoSet;
  }

  __device__ bool await_messages() const {
    for_each_peer([&](int peer) { mailbox(peer).await_message(); });
    return all_ok() && index_ != kNoSet;
  }

  // Ends a sending kernel, whose stores have landed. `load_for(peer)` is one of the two below.
  template <typename PutFor>
  __device__ void post(PutFor put_for) const {
    const bool early = args_.policy == SendPolicy::kEarly;
    if (is_last_block()) {
      for_each_peer([&](int peer) { mailbox(peer).post(put_for(peer)); });
      if (threadIdx.x == 0 && early) *args_.receipt = pool().take(index_);
    } else if (index_ == kNoSet && early && threadIdx.x == 0) {
      *args_.receipt = {0, kNoSet};
    }
    finish();
  }

  // Ends a receiving kernel, whose loads are done, and says whether it succeeded.
  __device__ bool release() const {
    if (is_last_block()) {
      for_each_peer([&](int peer) { mailbox(peer).release(); });
      if (threadIdx.x == 0) pool().give_back(index_);
    }
    return finish();
  }

  // A message about this rank's tokens, which lies at `offset` among those of all receivers.
  __device__ Put to_experts(size_t offset, size_t bytes) const {
    return {from_rank(handle().rank), layout().out.in(handle().window()) + offset, bytes,
            kContents == Contents::kRows};
  }

  // A message about the peer's tokens, which lands at `offset` among those of all senders.
  __device__ Put to_source(int peer, size_t offset, size_t bytes) const {
    return {returned() + offset, from_rank(peer), bytes, kContents == Contents::kRows};
  }

  __device__ std::byte* send_buffer(int peer, const Put& request) const {
    return transport_.send_buffer(peer, request);
  }
  __device__ std::byte* from_rank(int peer) const {
    return layout().by_rank.in(handle().window(), peer);
  }
  __device__ std::byte* returned() const { return layout().back.in(handle().window()); }
  __device__ size_t bytes_by_rank() const { return layout().by_rank.size; }

 private:
  __device__ auto& pool() const {
    if constexpr (kContents == Contents::kRows) {
      return handle().local_state().row_sets;
    } else {
      return handle().local_state().control_sets;
    }
  }

  __device__ const BufferSetLayout& layout() const {
    return kContents == Contents::kRows ? handle().layout.row_sets[index_]
                                        : handle().layout.control_sets[index_];
  }

  __device__ Mailbox<Transport> mailbox(int peer) const {
    Flags* flags = layout().flags.in(handle().window());
    return {transport_, peer, flags[peer], flags[handle().rank], use_};
  }

  // Each rank starts with its next neighbour, so that they do not all send to one at once.
  template <typename Visit>
  __device__ void for_each_peer(Visit visit) const {
    if (index_ == kNoSet) return;
    const int ranks = shape().num_ranks;
    for_each_in_team({1, ranks + 1}, all_warps_of_block(),
                     [&](int i) { visit((handle().rank + i) % ranks); });
  }

  // A block that has failed is never counted, so nothing of a failed call is posted.
  __device__ bool is_last_block() const {
    if (!all_ok() || index_ == kNoSet) return false;
    bool last = false;
    if (threadIdx.x == 0) {
      // Each block releases its stores here, and the last acquires them all. System scope: they
      // may lie on other GPUs.
      const SystemAtomic<uint32_t> done(handle().local_state().blocks_done);
      last = done.fetch_add(1, cuda::memory_order_acq_rel) + 1 == gridDim.x;
      if (last) done.store(0, kRelaxed);
    }
    return __syncthreads_or(last);
  }

  const Args& args_;
  const Transport transport_;
  int index_ = kNoSet;
  uint64_t use_ = 0;
};

using ControlBuffers = BufferSet<Contents::kControl>;
using RowBuffers = BufferSet<Contents::kRows>;

// Launches one half of a control call. `launch(sends, policy)` launches one kernel.
template <typename Launch>
cudaError_t enqueue_control(const LaunchContext& context, Launch launch) {
  if (context.half == Half::kSend) return launch(true, SendPolicy::kEarly);
  if (const cudaError_t error = launch(true, SendPolicy::kIfNotEarly)) return error;
  return launch(false, SendPolicy::kEitherWay);
}

// What a kernel of rows moves, by the buffer set that it turns out to use.
struct PackedRows {
  PackedRow early;
  PackedRow spare;

  __device__ const PackedRow& on(const RowBuffers& buffers) const {
    return buffers.is_spare() ? spare : early;
  }
};

// The same for rows, with `launch(sends, policy, packed_rows)`. `rows` are as in `DispatchOp`.
template <typename Launch>
cudaError_t enqueue_rows(const LaunchContext& context, std::span<const PackedRow> rows,
                         Launch launch) {
  const Shape& shape = context.handle.shape;
  const auto fits = [&](const PackedRow& row, int64_t row_bytes) {
    return row.fits(row_bytes * shape.latency_tokens / context.num_tokens);
  };
  if (rows.size() < 2 || !fits(rows[0], shape.row_bytes)) return cudaErrorInvalidValue;
  const PackedRow& early = rows[0];
  if (context.half == Half::kSend) return launch(true, SendPolicy::kEarly, {early, early});

  int64_t early_bytes_left = early.bytes_without_padding();
  for (const PackedRow& spare : rows.subspan(1)) {
    if (!fits(spare, shape.spare_row_bytes)) return cudaErrorInvalidValue;
    const bool is_resent = early_bytes_left > 0;
    early_bytes_left -= spare.bytes_without_padding();
    const PackedRows both{is_resent ? early : spare, spare};
    const SendPolicy policy = is_resent ? SendPolicy::kIfNotEarly : SendPolicy::kLate;
    const SendPolicy receives = early_bytes_left == 0 ? SendPolicy::kEitherWay : policy;
    if (const cudaError_t error = launch(true, policy, both)) return error;
    if (const cudaError_t error = launch(false, receives, both)) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_ep::latency

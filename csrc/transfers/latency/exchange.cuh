// The outline of every latency kernel: it sends, receives, or does both. protocol/buffer_sets.h
// says which buffers it may use.
#pragma once

#include "csrc/transfers/latency/args.cuh"
#include "csrc/transfers/latency/buffer_set.cuh"

namespace jax_ep::latency {

// A call that has no halves can carry both.
enum class Contents { kControl, kRows, kControlAndRows };

// In shared memory.
struct ExchangeState : Call::State {
  Lease control;
  Lease rows;
  int draws[2];
};

template <bool kHalves>
class Exchange : public Call {
 public:
  __device__ Exchange(const Args& args, Contents contents, ExchangeState& state)
      : Call(
            args.handle, Protocol::kLatency, args.signature, state,
            [&] { take_leases(args, contents, state); }, [] {}),
        args_(args),
        state_(state),
        has_rows_(contents != Contents::kControl) {}

  __device__ BufferSet<kHalves> control() const {
    return {*this, handle().layout.control_sets, state_.control};
  }
  __device__ BufferSet<kHalves> rows() const {
    return {*this, handle().layout.row_sets, state_.rows};
  }

  __device__ bool has_set() const { return !kHalves || lease().receipt.set != kNoSet; }

  // Sending and receiving each have as many parts as there are blocks. This calls `send(part)` and
  // `receive(part)` for the block's, as far as the launch does either. Before it returns, `receive`
  // must hear from every rank, so that each block sees any fault for itself. False if the launch
  // has results, and they are spoilt.
  template <typename Send, typename Receive>
  __device__ bool run(Send send, Receive receive) const {
    const bool receives = !kHalves || args_.phase != Phase::kSend;
    int work_item = blockIdx.x;
    if (all_ok() && (!kHalves || (lease().sends && buffers().await_room()))) {
      if (receives) work_item = state_.draws[0];
      for (int turn = 1; work_item < gridDim.x; ++turn) {
        send(work_item);
        if (!receives) break;
        // By a thread that does not post, while the others do.
        if (threadIdx.x == 0) state_.draws[turn % 2] = draw_work_item(handle());
        __syncthreads();
        work_item = state_.draws[turn % 2];
      }
      work_item -= gridDim.x;
    }
    if (receives && all_ok()) {
      receive(work_item);
      if (kHalves && is_last_block()) buffers().release();
    }
    return finish() || !receives;
  }

 private:
  // A block that goes on to receive must leave no sending to one that has yet to get an SM. So it
  // draws parts of the sending until it gets one of the receiving, which are numbered after them.
  __device__ static int draw_work_item(const DeviceHandle& handle) {
    return atomicInc(&handle.local_state().work_items_drawn, 2 * gridDim.x - 1);
  }

  // Each block keeps a copy of the pools, so that none has to wait for another to read them.
  __device__ static void take_leases(const Args& args, Contents contents, ExchangeState& state) {
    BufferSetPools& pools = *args.handle.layout.pools.in(args.handle.window(), blockIdx.x);
    if constexpr (kHalves) {
      const Lease lease = contents == Contents::kRows ? lease_for_half(args, pools.rows)
                                                      : lease_for_half(args, pools.control);
      state.rows = state.control = lease;
      if (args.phase == Phase::kSend && blockIdx.x == 0) *args.receipt = lease.receipt;
      if (args.phase != Phase::kSend && lease.sends) state.draws[0] = draw_work_item(args.handle);
    } else {
      const int work_item = draw_work_item(args.handle);
      const Turns turns = pools.turns;
      pools.turns = {turns.rows + (contents != Contents::kControl),
                     turns.control + (contents != Contents::kRows)};
      state.rows = lease_in_turn(turns.rows), state.control = lease_in_turn(turns.control);
      state.draws[0] = work_item;
    }
  }

  template <typename Pool>
  __device__ static Lease lease_for_half(const Args& args, Pool& stored) {
    const Receipt receipt = args.phase == Phase::kReceive ? *args.receipt : kNothingSent;
    Pool pool = stored;  // All of it in one trip to memory.
    const Lease lease =
        args.phase == Phase::kSend ? pool.lease_to_send() : pool.lease_to_receive(receipt);
    stored = pool;
    return lease;
  }

  // A block that has failed is never counted, so nothing of a failed call is released.
  __device__ bool is_last_block() const {
    const unsigned last = gridDim.x - 1;
    return all_ok() &&
           __syncthreads_or(threadIdx.x == 0 &&
                            atomicInc(&handle().local_state().blocks_done, last) == last);
  }

  __device__ const Lease& lease() const { return has_rows_ ? state_.rows : state_.control; }
  __device__ BufferSet<kHalves> buffers() const { return has_rows_ ? rows() : control(); }

  const Args& args_;
  ExchangeState& state_;
  const bool has_rows_;
};

}  // namespace jax_ep::latency

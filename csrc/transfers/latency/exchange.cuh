// A block of a latency kernel, as run_exchange() in protocol/exchange.h needs it.
#pragma once

#include "csrc/protocol/exchange.h"
#include "csrc/transfers/latency/args.cuh"
#include "csrc/transfers/latency/buffer_set.cuh"

namespace jax_ep::latency {

// Which buffer sets a launch uses. Only a call with no halves can use both kinds.
enum class Contents { kControl, kRows, kControlAndRows };

// In shared memory.
struct ExchangeState : Call::State {
  Lease control;
  Lease rows;
  int draws[2];
  int knows_of_loss;  // One of an earlier launch, or one that the block's roll call has met.
};

template <bool kHalves, bool kLosses>
class Exchange : public Call {
 public:
  __device__ Exchange(const Args& args, Contents contents, ExchangeState& state)
      : Call(
            args.handle, Protocol::kLatency, args.signature, state,
            [&] { take_leases(args, contents, state); }, [] {}),
        args_(args),
        state_(state),
        has_rows_(contents != Contents::kControl) {}

  __device__ BufferSet<kHalves, kLosses> control() const {
    return {*this, handle().layout.control_sets, state_.control, state_.knows_of_loss};
  }
  __device__ BufferSet<kHalves, kLosses> rows() const {
    return {*this, handle().layout.row_sets, state_.rows, state_.knows_of_loss};
  }

  __device__ bool has_set() const { return !kHalves || lease().receipt.set != kNoSet; }

  template <typename Send, typename Receive>
  __device__ bool run(Send send, Receive receive) const {
    return run_exchange<kHalves>(*this, args_.phase, send, receive);
  }

  __device__ static unsigned index() { return blockIdx.x; }
  __device__ static unsigned count() { return gridDim.x; }

  // It was drawn as the block entered the call, to hide the trip to memory.
  __device__ int first_draw() const { return state_.draws[0]; }

  __device__ int draw(int turn) const {
    // The last threads post the messages, so the first one can draw meanwhile.
    if (threadIdx.x == 0) state_.draws[turn % 2] = draw_work_item(handle());
    __syncthreads();
    return state_.draws[turn % 2];
  }

  // A block that has failed is never counted, so nothing of a failed call is released.
  __device__ bool is_last() const {
    const unsigned last = gridDim.x - 1;
    return all_ok() &&
           __syncthreads_or(threadIdx.x == 0 &&
                            atomicInc(&handle().local_state().blocks_done, last) == last);
  }

  __device__ const Lease& lease() const { return has_rows_ ? state_.rows : state_.control; }
  __device__ BufferSet<kHalves, kLosses> buffers() const { return has_rows_ ? rows() : control(); }

 private:
  __device__ static int draw_work_item(const DeviceHandle& handle) {
    return atomicInc(&handle.local_state().work_items_drawn, last_draw(gridDim.x));
  }

  // Each block keeps a copy of the pools, so that none has to wait for another to read them.
  __device__ static void take_leases(const Args& args, Contents contents, ExchangeState& state) {
    BufferSetPools& pools = *args.handle.layout.pools.in(args.handle.window(), blockIdx.x);
    const bool has_losses = kLosses && RelaxedAtomics::load(args.handle.local_state().losses);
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
    if constexpr (kLosses) state.knows_of_loss = has_losses;
  }

  template <typename Pool>
  __device__ static Lease lease_for_half(const Args& args, Pool& stored) {
    const Receipt receipt = args.phase == Phase::kReceive ? *args.receipt : kNothingSent;
    Pool pool = stored;  // A copy reads the whole pool in one trip to memory.
    const Lease lease = pool.lease(args.phase, receipt);
    stored = pool;
    return lease;
  }

  const Args& args_;
  ExchangeState& state_;
  const bool has_rows_;
};

}  // namespace jax_ep::latency

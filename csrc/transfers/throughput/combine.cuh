// The warps on which combine's kernel runs the loops of protocol/combine_loops.h.
#pragma once

#include "csrc/protocol/combine_loops.h"
#include "csrc/transfers/throughput/network_staging.cuh"
#include "csrc/transfers/throughput/pipeline.cuh"

namespace jax_ep::throughput {

struct CombineArgs : Args {
  PackedRow packed;
  Element element;
  const float* weights;
  bool weights_by_token;
  CombineTeams teams;
  bool bulk_copies;  // Whether every row is aligned for a bulk copy, and the GPU has them.

  __device__ const Columns& columns() const { return packed.fields[0]; }
};

// The warp of fold_rows(). The whole warp calls every method, and each lane has one row of a batch.
class FoldingWarp {
 public:
  struct Batch {
    Incoming entry;
    BatchLane lane;
    bool is_unsent;  // Whether this lane's row closes a sum that has yet to be stored.
  };

  __device__ FoldingWarp(const CombineArgs& args, const Channel& channel, Producer& producer)
      : args_(args), channel_(channel), producer_(producer) {}

  __device__ void run(Team team) { fold_rows(channel_, incoming_, batch_size_, team, *this); }

  __device__ bool ok() const { return __all_sync(kAllLanes, channel_.ok()); }
  __device__ void await_sums() { producer_.await_sums(); }
  __device__ void await_stores() { producer_.stage.await_stores(); }
  __device__ void stop(bool is_next) { producer_.stop(is_next); }

  __device__ Incoming look_up(int first) const {
    return args_.incoming()[min(first + min(this_lane(), batch_size_ - 1), incoming_.end - 1)];
  }

  __device__ Batch load(Incoming entry, int rows_left) {
    const BatchLane lane{this_lane() < min(batch_size_, rows_left) ? this_lane() : -1};
    producer_.load(lane, true, args_.columns().input(entry.row), args_.columns().bytes);
    return {entry, lane, false};
  }

  __device__ void hand_over(Batch& batch) {
    const float weight = batch.lane.is_taken() && channel_.ok() ? weight_of(batch.entry) : 0;
    producer_.hand_over(batch.lane, weight, batch.entry.closes ? kCloses : 0);
    batch.is_unsent = batch.lane.is_taken() && batch.entry.closes;
  }

  __device__ static bool has_unsent(const Batch& batch) {
    return __any_sync(kAllLanes, batch.is_unsent);
  }

  // Returns whether this lane's sum has room.
  __device__ bool await_room(const Batch& batch) const {
    const Incoming& entry = batch.entry;
    return channel_.wait_for_first(batch.is_unsent, rings().credit_from(entry.sender),
                                   rings().credit_needed(entry.ticket), entry.sender,
                                   WaitKind::kFreeSlot);
  }

  __device__ void store_sums(Batch& batch, bool has_room) {
    std::byte* slot = rings().slot(batch.entry.sender, batch.entry.ticket);
    producer_.stage.order_against_signals();
    producer_.store_sums(batch.lane, has_room, slot, args_.teams.ring.slot_bytes,
                         ptx::Reuse::kRing);
    if (has_room) peer_ = batch.entry.sender, ticket_ = batch.entry.ticket, batch.is_unsent = false;
  }

  __device__ bool has_stored() const { return __any_sync(kAllLanes, peer_ >= 0); }

  __device__ void announce_stored() {
    if (peer_ >= 0) rings().announce(peer_, ticket_);
    peer_ = -1;
  }

 private:
  __device__ float weight_of(const Incoming& entry) const {
    if (args_.weights_by_token) return args_.weight_at_source(channel_, entry);
    return args_.weights ? args_.weights[entry.row] : 1.0f;
  }

  __device__ CombineRings<Channel> rings() const { return {channel_, args_.teams.ring}; }

  const CombineArgs& args_;
  const Channel& channel_;
  Producer& producer_;
  const Range incoming_ = args_.spans().incoming;
  const int batch_size_ = args_.teams.stages.batch;
  // The partial sum that this lane has stored, but not yet announced.
  int peer_ = -1;
  int ticket_ = 0;
};

// A term with no data loads this row, so that the adders need no special case.
alignas(kLineBytes) static __device__ const std::byte kZeroRow[kMaxSlotBytes] = {};

// A term of a sum. It is packed to save registers.
struct SumTerm {
  int row;          // A row of this rank, or for a remote term its row in a message.
  int ticket;       // Its ticket, or for a row of this rank the index of its weight.
  int destination;  // A token of the channel, or a row in a message.
  int step;
  uint32_t source : 13;  // A rank of this node, or another node.
  uint32_t home : 13;    // The token's node.
  Term term : 3;
  uint32_t steps : 3;

  __device__ bool closes() const { return steps & kCloses; }
};

template <bool kNetwork>
struct SumTerms {
  const CombineArgs& args;

  __device__ SumTerm operator[](int index) const {
    const Outgoing entry = args.outgoing()[index];
    const int top_k = args.handle.shape.top_k, number = index / top_k;
    const Item item = args.item<kNetwork>(number);
    const bool remote = kNetwork && entry.term == Term::kRemote;
    const bool stays = !kNetwork || item.node == args.handle.node;
    return {remote ? entry.pipe_row : entry.row,
            entry.term == Term::kOwnRow ? number * top_k + entry.position : entry.ticket,
            stays ? item.token : item.pipe_row,
            item.step,
            uint32_t(remote ? entry.node : entry.rank),
            uint32_t(item.node),
            entry.term,
            entry.steps};
  }
};

// The warp of sum_items(). It sums each item's own rows and partial sums, into the result or into a
// message to the item's node. The whole warp calls every method, and each lane has one term.
template <bool kNetwork>
class SummingWarp {
 public:
  __device__ SummingWarp(const CombineArgs& args, const Channel& channel,
                         const NetworkStaging& staging, Progress& progress, int& consumed,
                         Producer& producer)
      : args_(args),
        channel_(channel),
        staging_(staging),
        progress_(progress),
        consumed_(consumed),
        producer_(producer) {}

  template <typename Visit>
  __device__ void for_each_batch(Team team, Visit visit) {
    const int top_k = channel_.shape().top_k;
    const Range items = args_.spans().items;
    producer_.stop(deal_batches(
        SumTerms<kNetwork>{args_}, {items.begin * top_k, items.end * top_k}, team,
        args_.teams.stages.batch, [](const SumTerm& each) { return each.term != Term::kNone; },
        visit, [](const SumTerm& each) { return each.step; }));
  }

  __device__ static int step_of(const SumTerm& each) {
    return kNetwork ? __shfl_sync(kAllLanes, each.step, 0) : 0;
  }

  __device__ static int last_ticket(const SumTerm& each, BatchLane lane) {
    const bool has_ticket = lane.is_taken() && each.term != Term::kOwnRow;
    return __reduce_max_sync(kAllLanes, has_ticket ? each.ticket : -1);
  }

  __device__ void begin(int time) { progress_.begin(time); }
  __device__ void await_sums() { producer_.await_sums(); }
  __device__ void await_stores() { producer_.stage.await_stores(); }

  __device__ void hand_over(const SumTerm& each, BatchLane lane, float weight) {
    producer_.hand_over(lane, weight, each.steps);
  }

  __device__ void report_consumed(int count) {
    if (this_lane() == 0) atomicMax_block(&consumed_, count);
  }

  __device__ float load_own_rows(const SumTerm& each, BatchLane lane) {
    const bool is_own = lane.is_taken() && each.term == Term::kOwnRow;
    producer_.load(lane, is_own || each.term == Term::kZero,
                   is_own ? args_.columns().input(each.row) : kZeroRow, args_.columns().bytes);
    if (!is_own || !args_.weights) return 1;
    return args_.weights_by_token ? channel_.weights(channel_.local_rank())[each.ticket]
                                  : args_.weights[each.row];
  }

  __device__ void load_partial_sums(const SumTerm& each, BatchLane lane, int step) {
    const CombineRings<Channel> rings{channel_, args_.teams.ring};
    const bool is_partial = each.term == Term::kPartial;
    const bool is_remote = kNetwork && each.term == Term::kRemote;
    if (!any(lane, is_partial || is_remote)) return;
    const std::byte* slot = rings.slot(channel_.local_rank(), max(each.ticket, 0));
    if (lane.is_taken() && is_partial) rings.await_partial_sum(each.source, each.ticket);
    if (kNetwork && any(lane, is_remote)) {
      const std::byte* arrived = staging_.arrived(step, each.source, each.row);
      if (is_remote) slot = arrived;
    }
    producer_.stage.order_against_signals();
    producer_.load(lane, is_partial || is_remote, slot, args_.packed.bytes);
  }

  __device__ void store_sums(const SumTerm& each, BatchLane lane, int step) {
    if (!any(lane, each.closes())) return;
    const bool leaves = kNetwork && each.home != args_.handle.node;
    std::byte* to = args_.columns().output(args_.tokens().begin + each.destination);
    if (kNetwork && any(lane, each.closes() && leaves)) {
      std::byte* slot = staging_.leaving(step, each.home, each.destination);
      if (leaves) to = slot;
      producer_.stage.order_against_signals();
    }
    const int bytes = leaves ? args_.packed.bytes : args_.columns().bytes;
    producer_.store_sums(lane, each.closes() && to, to, bytes, ptx::Reuse::kStream);
  }

 private:
  __device__ static bool any(BatchLane lane, bool flag) {
    return __any_sync(kAllLanes, lane.is_taken() && flag);
  }

  const CombineArgs& args_;
  const Channel& channel_;
  const NetworkStaging& staging_;
  Progress& progress_;
  int& consumed_;  // The tickets whose partial sums have been read. In shared memory.
  Producer& producer_;
};

// The warp of give_credit().
struct CreditingWarp {
  int& count;  // The tickets whose partial sums have been read. In shared memory.

  __device__ int consumed() const {
    return warp_group().shfl(BlockAtomic<int>(count).load(kRelaxed), 0);
  }
  __device__ static void pause() { __nanosleep(64); }
  __device__ static Team lanes() { return {this_lane(), kWarpSize}; }
};

}  // namespace jax_ep::throughput

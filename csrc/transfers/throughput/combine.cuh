// The stages of combine's two pipelines. combine.cu has the outline.
#pragma once

#include "csrc/transfers/throughput/network_staging.cuh"
#include "csrc/transfers/throughput/pipeline.cuh"

namespace jax_ep::throughput {

struct CombineArgs : Args {
  PackedRow packed;
  Element element;
  const float* weights;
  bool weights_by_token;
  CombineTeams teams;
  bool bulk_copies;  // For every row.

  __device__ const Columns& columns() const { return packed.fields[0]; }
};

// Folds the rows that another rank's item has here, and writes the partial sum to that rank's ring.
// The whole warp calls every method.
class FoldStage {
 public:
  __device__ FoldStage(const CombineArgs& args, const Channel& channel, Producer& producer)
      : args_(args), channel_(channel), producer_(producer) {}

  // A load after a wait has to go to L2, so the entries are looked up a batch ahead.
  __device__ void run(Team team) {
    const Range span = args_.spans().incoming;
    const int batch = args_.teams.stages.batch;
    const auto entry_at = [&](int first) {
      return args_.incoming()[min(first + min(this_lane(), batch - 1), span.end - 1)];
    };
    int first = span.begin + team.member * batch;
    for (Incoming next = first < span.end ? entry_at(first) : Incoming{}; first < span.end;) {
      const BatchLane lane{this_lane() < min(batch, span.end - first) ? this_lane() : -1};
      const Incoming entry = next;
      producer_.load(lane, true, args_.columns().input(entry.row), args_.columns().bytes);
      next = entry_at(first += team.size * batch);
      fold(entry, lane);
    }
    announce();
    producer_.stop(first - span.end < batch);
  }

 private:
  __device__ void fold(const Incoming& entry, BatchLane lane) {
    channel_.await_handshake();
    const float weight = lane.is_taken() && channel_.ok() ? weight_of(entry) : 0;
    producer_.hand_over(lane, weight, entry.closes ? kCloses : 0);
    // The last batch's sums are announced while this one is added: their fence takes microseconds.
    // The credit for one sum may depend on an earlier one of its batch, so those go before any
    // wait.
    bool waits = lane.is_taken() && entry.closes;
    do announce();
    while (__any_sync(kAllLanes, waits) && store_some(entry, lane, waits));
    producer_.await_sums();
  }

  __device__ float weight_of(const Incoming& entry) const {
    if (args_.weights_by_token) return args_.weight_at_source(channel_, entry);
    return args_.weights ? args_.weights[entry.row] : 1.0f;
  }

  // Stores the first sum that `waits`, and all others that have room. Says if more are to follow.
  __device__ bool store_some(const Incoming& entry, BatchLane lane, bool& waits) {
    const bool has_room = channel_.wait_for_first(waits, channel_.from(entry.sender).consumed,
                                                  Ring::done(ring().predecessor(entry.ticket)),
                                                  entry.sender, WaitKind::kFreeSlot);
    // After a fault the slot is left alone, since a late peer may yet read it.
    if (!__all_sync(kAllLanes, channel_.ok())) return false;
    std::byte* slot = channel_.ring(entry.sender) + ring().offset(entry.ticket);
    producer_.stage.order_against_signals();
    producer_.store_sums(lane, has_room, slot, ring().slot_bytes, ptx::Reuse::kRing);
    if (has_room) peer_ = entry.sender, ticket_ = entry.ticket, waits = false;
    return __any_sync(kAllLanes, waits);
  }

  __device__ void announce() {
    if (!__any_sync(kAllLanes, peer_ >= 0)) return;
    producer_.stage.await_stores();
    if (peer_ >= 0)
      channel_.signal(channel_.to(peer_).ready[ring().slot(ticket_)], Ring::done(ticket_));
    peer_ = -1;
  }

  __device__ const Ring& ring() const { return args_.teams.ring; }

  const CombineArgs& args_;
  const Channel& channel_;
  Producer& producer_;
  // The partial sum that this lane has stored, but not yet announced.
  int peer_ = -1;
  int ticket_ = 0;
};

// What a term with no data loads, so that the adders need no case for it.
alignas(kLineBytes) static __device__ const std::byte kZeroRow[kMaxSlotBytes] = {};

// A term of a sum, in as few registers as may be.
struct SumTerm {
  int row;          // Or its row in a message.
  int ticket;       // Or for a row of this rank, its assignment.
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

// Sums each item's own rows and partial sums, into the result or into a message to its node.
// The whole warp calls every method.
template <bool kNetwork>
class SumStage {
 public:
  __device__ SumStage(const CombineArgs& args, const Channel& channel,
                      const NetworkStaging& staging, Progress& progress, int& consumed,
                      Producer& producer)
      : args_(args),
        channel_(channel),
        staging_(staging),
        progress_(progress),
        consumed_(consumed),
        producer_(producer) {}

  __device__ void run(Team team) {
    const int top_k = channel_.shape().top_k;
    const Range items = args_.spans().items;
    producer_.stop(deal_batches(
        SumTerms<kNetwork>{args_}, {items.begin * top_k, items.end * top_k}, team,
        args_.teams.stages.batch, [](const SumTerm& each) { return each.term != Term::kNone; },
        [&](const SumTerm& each, BatchLane lane) { sum(each, lane); },
        [](const SumTerm& each) { return each.step; }));
    begin_step(Progress::kDone);
  }

 private:
  __device__ void sum(const SumTerm& each, BatchLane lane) {
    if (const int now = kNetwork ? __shfl_sync(kAllLanes, each.step, 0) : 0; now != step_)
      begin_step(now);
    const float weight = load_own_rows(each, lane);
    channel_.await_handshake();
    load_partial_sums(each, lane);
    producer_.hand_over(lane, weight, each.steps);
    const bool has_ticket = lane.is_taken() && each.term != Term::kOwnRow;
    const int ticket = __reduce_max_sync(kAllLanes, has_ticket ? each.ticket : -1);
    // The adders take the batches in ticket order, so all earlier ones have been read too.
    producer_.await_sums();
    if (this_lane() == 0) atomicMax_block(&consumed_, Ring::done(ticket));
    store_sums(each, lane);
  }

  __device__ void begin_step(int step) {
    producer_.stage.await_stores();
    progress_.begin(step_ = step);
  }

  // Returns the weight of this lane's term.
  __device__ float load_own_rows(const SumTerm& each, BatchLane lane) {
    const bool is_own = lane.is_taken() && each.term == Term::kOwnRow;
    producer_.load(lane, is_own || each.term == Term::kZero,
                   is_own ? args_.columns().input(each.row) : kZeroRow, args_.columns().bytes);
    if (!is_own || !args_.weights) return 1;
    return args_.weights_by_token ? channel_.weights(channel_.local_rank())[each.ticket]
                                  : args_.weights[each.row];
  }

  __device__ void load_partial_sums(const SumTerm& each, BatchLane lane) {
    const Ring& ring = args_.teams.ring;
    const bool is_partial = each.term == Term::kPartial;
    const bool is_remote = kNetwork && each.term == Term::kRemote;
    if (!any(lane, is_partial || is_remote)) return;
    const std::byte* slot = channel_.ring(channel_.local_rank()) + ring.offset(max(each.ticket, 0));
    if (lane.is_taken() && is_partial) {
      channel_.wait(channel_.from(each.source).ready[ring.slot(each.ticket)],
                    Ring::done(each.ticket), each.source, WaitKind::kRow);
    }
    if (kNetwork && any(lane, is_remote)) {
      const std::byte* arrived = staging_.arrived(step_, each.source, each.row);
      if (is_remote) slot = arrived;
    }
    producer_.stage.order_against_signals();
    producer_.load(lane, is_partial || is_remote, slot, args_.packed.bytes);
  }

  __device__ void store_sums(const SumTerm& each, BatchLane lane) {
    if (!any(lane, each.closes())) return;
    const bool leaves = kNetwork && each.home != args_.handle.node;
    std::byte* to = args_.columns().output(args_.tokens().begin + each.destination);
    if (kNetwork && any(lane, each.closes() && leaves)) {
      std::byte* slot = staging_.leaving(step_, each.home, each.destination);
      if (leaves) to = slot;
      producer_.stage.order_against_signals();
    }
    const int bytes = leaves ? args_.packed.bytes : args_.columns().bytes;
    producer_.store_sums(lane, each.closes() && to, to, bytes, ptx::Reuse::kStream);
  }

  __device__ static bool any(BatchLane lane, bool flag) {
    return __any_sync(kAllLanes, lane.is_taken() && flag);
  }

  const CombineArgs& args_;
  const Channel& channel_;
  const NetworkStaging& staging_;
  Progress& progress_;
  int& consumed_;  // The tickets whose partial sums have been read. In shared memory.
  Producer& producer_;
  int step_ = 0;
};

}  // namespace jax_ep::throughput

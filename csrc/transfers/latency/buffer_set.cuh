// One use of a buffer set: a message to every rank, this one included, and one from each. The whole
// block calls each method that does not return an address, unless it says otherwise.
//
// If ranks can be lost, a block calls the roll before it waits for a message or asks where one is.
// A message that does not count then reads as all ones, which is NaN as a number and -1 as an id.
//
// A block that knows of no loss has room at every rank, by a credit or because the last call heard
// from all, and has taken every message. So it writes and reads with no look at the roster. A
// signal always takes that look, since another block may have put its part in the sink.
#pragma once

#include "csrc/transfers/common/work_sharing.cuh"
#include "csrc/transfers/latency/roll_call.cuh"
#include "csrc/transport/peer_memory.cuh"
#include "csrc/transport/transport.cuh"

namespace jax_ep::latency {

inline constexpr int kNoPeer = -1;

struct Each {
  __device__ int operator()(int peer) const { return peer; }
};

struct Others {
  int rank;

  __device__ int operator()(int peer) const { return peer == rank ? kNoPeer : peer; }
};

// Only calls in halves can cross a network, so the other kernels omit its code. `kLosses` is
// `Shape::can_lose_ranks`.
template <bool kHalves, bool kLosses>
class BufferSet {
 public:
  __device__ BufferSet(const Call& call, const BufferSetLayout& layout, const Lease& lease,
                       int& knows_of_loss)
      : call_(call), layout_(layout), lease_(lease), knows_of_loss_(knows_of_loss) {}

  // `BufferSetLayout` says what each region holds.
  __device__ std::byte* by_rank(int peer) const {
    return in_set(layout_.by_rank) + peer * layout_.bytes_by_rank;
  }
  __device__ std::byte* offered() const { return in_set(layout_.offered); }
  __device__ std::byte* out() const { return in_set(layout_.out); }
  // `packed` is the offset of the sender's rows if all lie end to end.
  __device__ std::byte* back(int sender, size_t packed) const {
    return in_set(layout_.back) + (kLosses ? sender * layout_.bytes_by_rank : packed);
  }

  __device__ bool is_near(int peer) const { return !kHalves || handle().is_near(peer); }
  __device__ bool knows_of_loss() const { return kLosses && knows_of_loss_.load(kRelaxed); }

  // Where to write a message before its put.
  __device__ std::byte* send_buffer(int peer, const Put& request) const {
    if (knows_of_loss() && is_left_out(peer)) return handle().layout.sink.in(handle().window());
    if (is_near(peer)) return handle().at_near(peer, request.to);
    return Transport(call_).send_buffer(peer, request);
  }

  // Where to read the message that a peer has put at `place`.
  __device__ const std::byte* received(int peer, const std::byte* place) const {
    return counts(peer) ? place : handle().layout.blank.in(handle().window());
  }
  __device__ const std::byte* received(int peer) const { return received(peer, by_rank(peer)); }

  __device__ Put control_message(int peer, size_t bytes) const {
    return {by_rank(handle().rank), out() + peer * layout_.bytes_by_rank, bytes};
  }

  // The waits return false after a fault.
  __device__ bool await_room() const {
    if constexpr (kLosses) {
      return jax_ep::call_roll(roll_call(WaitKind::kCredit), [&](int peer) {
        return finds_left_out(peer) || near(peer).has_room();
      });
    }
    for_each_mailbox(
        all_ranks(), [&](int peer) { return near(peer).has_room() ? kNoPeer : peer; },
        [](auto box) { box.await_room(); });
    return call_.all_ok();
  }

  // Waits until each rank's message has come, or that rank is left out. The rank `exempt` sends
  // none.
  __device__ bool call_roll(int exempt = kNoPeer) const {
    if constexpr (!kLosses) return true;
    return jax_ep::call_roll(roll_call(WaitKind::kMessage), [&](int peer) {
      return peer == exempt || intake(peer).settle(finds_left_out(peer), near(peer));
    });
  }

  // Publishes all that the block has written. If several blocks write these messages, each calls
  // this with the same arguments, and the last one posts. A block that has failed is never counted,
  // so its messages are never posted.
  template <typename PutFor, typename PeerOf = Each>
  __device__ void post(Range peers, PutFor put_for, int writers = 1, PeerOf peer_of = {}) const {
    if (!call_.all_ok()) return;
    if (writers > 1 && !__syncthreads_or(threadIdx.x == 0 && is_last_writer(peers.begin, writers)))
      return;
    for_each_mailbox(
        peers, [&](int i) { return unless_left_out(peer_of(i)); },
        [&](auto box) { box.post(put_for(box.peer)); });
  }

  // These three serve a call within a node in which no rank signals to itself.
  __device__ std::byte* place_at(int peer) const {
    return send_buffer(peer, Put{by_rank(handle().rank)});
  }
  __device__ void post_to_others(int writers) const {
    const auto in_place = [&](int) { return Put{by_rank(handle().rank)}; };
    if (all_ranks().size() > 1) post(all_ranks(), in_place, writers, Others{handle().rank});
  }
  __device__ bool await_others() const {
    return call_roll(handle().rank) && await_messages(all_ranks(), Others{handle().rank});
  }

  // Waits for the senders that `peer_of(i)` names among `entries`.
  template <typename PeerOf>
  __device__ bool await_messages(Range entries, PeerOf peer_of) const {
    for_each_mailbox(
        entries, [&](int i) { return if_it_counts(peer_of(i)); },
        [](auto box) { box.await_message(); });
    return call_.all_ok();
  }
  __device__ bool await_messages(Range peers) const { return await_messages(peers, Each{}); }
  __device__ bool await_all() const { return call_roll() && await_messages(all_ranks()); }

  // One warp calls this, and not the whole block.
  __device__ bool await_message(int peer) const {
    if (!counts(peer)) return true;
    if (!is_near(peer)) return mailbox<Transport>(peer).await_message();
    if (this_lane() == 0) near(peer).await_message();
    return __all_sync(kAllLanes, call_.ok());
  }

  // Waits for the messages that the block has not read, so that it hears from every rank. No
  // barrier follows.
  __device__ void await_other_messages() const {
    for_each_mailbox(
        all_ranks(),
        [&](int peer) {
          return kHalves && near(peer).has_message() ? kNoPeer : if_it_counts(peer);
        },
        [](auto box) { box.await_message(); });
  }

  __device__ void release() const {
    for_each_mailbox(
        all_ranks(), [&](int peer) { return unless_left_out(peer); },
        [](auto box) { box.release(); });
  }

 private:
  __device__ bool is_left_out(int peer) const {
    return kLosses && roster_of(call_).is_left_out(peer);
  }
  __device__ bool finds_left_out(int peer) const {
    const bool is_out = is_left_out(peer);
    if (is_out) knows_of_loss_.store(true, kRelaxed);
    return is_out;
  }
  __device__ bool counts(int peer) const { return !knows_of_loss() || intake(peer).counts(); }

  __device__ int unless_left_out(int peer) const {
    return peer != kNoPeer && is_left_out(peer) ? kNoPeer : peer;
  }
  __device__ int if_it_counts(int peer) const {
    return peer == kNoPeer || counts(peer) ? peer : kNoPeer;
  }

  __device__ Intake<RelaxedAtomics> intake(int peer) const {
    return {in_set(layout_.taken)[peer], lease_.use};
  }
  __device__ RollCall<kHalves> roll_call(WaitKind kind) const {
    return {call_, in_set(layout_.flags), kind};
  }

  __device__ bool is_last_writer(int first_peer, int writers) const {
    // Each block releases its stores here, and the last acquires them all. Device scope: the post
    // that follows carries them to the system.
    const DeviceAtomic<uint32_t> done(
        handle().layout.writers_done.in(handle().window())[first_peer]);
    if (done.fetch_add(1, cuda::memory_order_acq_rel) + 1 < writers) return false;
    done.store(0, kRelaxed);
    return true;
  }

  // One thread calls `peer_of(i)` for each of `entries`. If that names a peer, the thread visits
  // its mailbox, or its whole warp does if the network lies between. The last warps go first, since
  // they are the likeliest to have no rows.
  template <typename PeerOf, typename Visit>
  __device__ void for_each_mailbox(Range entries, PeerOf peer_of, Visit visit) const {
    const int thread = blockDim.x - 1 - threadIdx.x;
    const int own =
        kHalves ? thread % kWarpSize * (blockDim.x / kWarpSize) + thread / kWarpSize : thread;
#pragma unroll 1
    for (int base = entries.begin; base < entries.end; base += blockDim.x) {
      const int peer = base + own < entries.end ? peer_of(base + own) : kNoPeer;
      if (peer != kNoPeer && is_near(peer)) visit(near(peer));
      if constexpr (kHalves) {
        for_each_lane(peer != kNoPeer && !is_near(peer), peer,
                      [&](int far) { visit(mailbox<Transport>(far)); });
      }
    }
  }

  template <typename Link>
  __device__ Mailbox<Link> mailbox(int peer) const {
    Flags* flags = in_set(layout_.flags);
    return {Link(call_), peer, flags[peer], flags[handle().rank], lease_.use};
  }

  // Every peer's flags lie in this rank's window, so this can also poll a peer in another node.
  __device__ Mailbox<PeerMemory> near(int peer) const { return mailbox<PeerMemory>(peer); }

  template <typename Element>
  __device__ Element* in_set(const Region<Element>& region) const {
    return region.in(handle().window(), uint32_t(lease_.receipt.set));
  }

  __device__ const DeviceHandle& handle() const { return call_.handle(); }
  __device__ Range all_ranks() const { return {0, call_.shape().num_ranks}; }

  const Call& call_;
  const BufferSetLayout& layout_;
  const Lease& lease_;
  const BlockAtomic<int> knows_of_loss_;
};

}  // namespace jax_ep::latency

// The buffers of the latency protocol. A buffer set is a mailbox to every rank, large enough for a
// whole call. Where calls have halves, the send half takes a set and the receive half gives it
// back.
//
// XLA may run any number of send halves before the first receive half, so a send cannot wait for a
// set. It never takes the last free one: it sends nothing then, and its receive half both sends and
// receives on that one. Every rank runs the same halves in the same order, so all choose alike.
#pragma once

#include <cstdint>

#include "jax_ep/_core/constants.h"

namespace jax_ep {

// What one launch does of a call. Under `Shape::has_halves` a call is a send half and a receive
// half. Otherwise one launch does both.
enum class Phase { kBoth, kSend, kReceive };

inline constexpr int kNoSet = -1;

// Tells a receive half which set its send half took. It travels in one of XLA's buffers.
struct alignas(16) Receipt {
  uint64_t number;
  int64_t set;
};
static_assert(sizeof(Receipt) == kReceiptBytes);

inline constexpr Receipt kNothingSent{0, kNoSet};

// The set that one launch uses.
struct Lease {
  Receipt receipt;
  uint64_t use;  // The messages that the set's mailboxes have carried before.
  bool sends;
};

// Calls with no halves alternate between two sets, and need no releases. A rank ends a call only
// once it has heard from every other rank, which proves that their previous call is over.
inline constexpr int kSetsInTurn = 2;

constexpr Lease lease_in_turn(uint64_t earlier_calls) {
  return {{0, int64_t(earlier_calls % kSetsInTurn)}, earlier_calls / kSetsInTurn, true};
}

// Lends out the sets, where calls have halves. It starts as all zeros.
template <int kSets>
class BufferSetPool {
 public:
  // Any phase but the receive half passes kNothingSent.
  constexpr Lease lease(Phase phase, const Receipt& receipt) {
    return phase == Phase::kSend ? lease_to_send() : lease_to_receive(receipt);
  }

  constexpr Lease lease_to_send() {
    if (taken_ == kSets - 1) return {kNothingSent, 0, false};
    ++taken_;
    return update(longest_free(), true, true);
  }

  // This also frees the set for later launches.
  constexpr Lease lease_to_receive(const Receipt& receipt) {
    const bool sends = !is_open(receipt);
    taken_ -= !sends;
    return update(sends ? longest_free() : receipt.set, sends, false);
  }

 private:
  constexpr Lease update(int set, bool sends, bool keeps) {
    if (sends) sets_[set].number = ++sends_;
    sets_[set].taken = keeps;
    const uint64_t use = sets_[set].uses;
    sets_[set].uses += !keeps;
    return {{sets_[set].number, set}, use, sends};
  }

  // A receipt that is used twice is no longer open, so a repeated receive half simply sends again.
  constexpr bool is_open(const Receipt& receipt) const {
    return uint64_t(receipt.set) < kSets && sets_[receipt.set].taken &&
           sets_[receipt.set].number == receipt.number;
  }

  // Picks the set that has been free the longest, whose credits have had the most time to arrive.
  constexpr int longest_free() const {
    int best = kNoSet;
    uint64_t oldest = UINT64_MAX;
    for (int set = 0; set < kSets; ++set) {
      if (!sets_[set].taken && sets_[set].number < oldest) best = set, oldest = sets_[set].number;
    }
    return best;
  }

  struct alignas(16) {
    uint64_t uses;
    uint64_t number : 63;  // The number of the last send that used the set.
    uint64_t taken : 1;
  } sets_[kSets];
  uint64_t sends_;
  int taken_;
};

}  // namespace jax_ep

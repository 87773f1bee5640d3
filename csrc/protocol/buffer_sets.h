// Latency mode. A buffer set is a mailbox to every rank, large enough for a whole call. The send
// half of a call takes a set, and its receive half gives it back.
//
// XLA may run any number of send halves before the first receive half, so a send cannot wait for a
// set. If none is free it sends nothing, and its receive half does both on the spare set, which
// no call keeps. Every rank runs the same halves in the same order, so all choose alike.
#pragma once

#include <cstdint>

#include "jax_ep/_core/constants.h"

namespace jax_ep {

inline constexpr int kSpareSet = 0;
inline constexpr int kNoSet = -1;

// From a send half to its receive half, through one of XLA's buffers.
struct alignas(16) Receipt {
  uint64_t number;
  int64_t set;
};
static_assert(sizeof(Receipt) == kReceiptBytes);

// What one launch of a kernel is to do.
enum class SendPolicy {
  kEarly,       // The send half: send on a free set, if there is one.
  kIfNotEarly,  // Send or receive on the spare set, unless the send half has sent.
  kEitherWay,   // Receive on whichever set was used.
  kLate,        // Send or receive on the spare set: a piece that the send half never sends.
};

template <int kSets>
class BufferSetPool {
 public:
  constexpr int set_for(SendPolicy policy, const Receipt& receipt) const {
    switch (policy) {
      case SendPolicy::kEarly:
        return longest_free();
      case SendPolicy::kIfNotEarly:
        return is_open(receipt) ? kNoSet : kSpareSet;
      case SendPolicy::kEitherWay:
        return is_open(receipt) ? receipt.set : kSpareSet;
      default:
        return kSpareSet;
    }
  }

  constexpr uint64_t use(int set) const { return sets_[set].uses; }

  constexpr Receipt take(int set) {
    sets_[set].number = ++sends_;
    sets_[set].taken = true;
    return {sends_, set};
  }

  constexpr void give_back(int set) {
    ++sets_[set].uses;
    sets_[set].taken = false;
  }

 private:
  // False also for a receipt that is used twice, so a repeated receive half simply sends again.
  constexpr bool is_open(const Receipt& receipt) const {
    return kSpareSet < receipt.set && receipt.set < kSets && sets_[receipt.set].taken &&
           sets_[receipt.set].number == receipt.number;
  }

  constexpr int longest_free() const {
    int best = kNoSet;
    for (int set = kSpareSet + 1; set < kSets; ++set) {
      if (sets_[set].taken) continue;
      if (best == kNoSet || sets_[set].number < sets_[best].number) best = set;
    }
    return best;
  }

  struct {
    uint64_t uses;
    uint64_t number;  // Of the last send.
    bool taken;
  } sets_[kSets] = {};
  uint64_t sends_ = 0;
};

}  // namespace jax_ep

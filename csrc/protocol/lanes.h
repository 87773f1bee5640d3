// Latency mode. A lane is a mailbox to every rank, large enough for a whole call. The send half
// of a call takes a lane, and its receive half gives it back.
//
// XLA may run any number of send halves before the first receive half, so a send cannot wait for a
// lane. If none is free it sends nothing, and its receive half does both on the spare lane, which
// no call keeps. Every rank runs the same halves in the same order, so all choose alike.
#pragma once

#include <cstdint>

namespace jax_ep {

inline constexpr int kSpareLane = 0;
inline constexpr int kNoLane = -1;
// With the spare. Two take turns, so a credit travels beside the next call's rows and costs no
// time.
inline constexpr int kRowLanes = 3;
inline constexpr int kNoteLanes = 5;  // For plan and the weights.

// From a send half to its receive half, through one of XLA's buffers.
struct alignas(16) Receipt {
  uint64_t number;
  int64_t lane;
};

// What one launch of a kernel is to do.
enum class Errand {
  kEarly,       // The send half: send on a free lane, if there is one.
  kIfNotEarly,  // Send or receive on the spare lane, unless the send half has sent.
  kEitherWay,   // Receive on whichever lane was used.
  kLate,        // Send or receive on the spare lane: a piece that the send half never sends.
};

template <int kLanes>
class LanePool {
 public:
  constexpr int lane_for(Errand errand, const Receipt& receipt) const {
    switch (errand) {
      case Errand::kEarly:
        return longest_free();
      case Errand::kIfNotEarly:
        return is_open(receipt) ? kNoLane : kSpareLane;
      case Errand::kEitherWay:
        return is_open(receipt) ? receipt.lane : kSpareLane;
      default:
        return kSpareLane;
    }
  }

  constexpr uint64_t use(int lane) const { return lanes_[lane].uses; }

  constexpr Receipt take(int lane) {
    lanes_[lane].number = ++sends_;
    lanes_[lane].taken = true;
    return {sends_, lane};
  }

  constexpr void give_back(int lane) {
    ++lanes_[lane].uses;
    lanes_[lane].taken = false;
  }

 private:
  // False also for a receipt that is used twice, so a repeated receive half simply sends again.
  constexpr bool is_open(const Receipt& receipt) const {
    return kSpareLane < receipt.lane && receipt.lane < kLanes && lanes_[receipt.lane].taken &&
           lanes_[receipt.lane].number == receipt.number;
  }

  constexpr int longest_free() const {
    int best = kNoLane;
    for (int lane = kSpareLane + 1; lane < kLanes; ++lane) {
      if (lanes_[lane].taken) continue;
      if (best == kNoLane || lanes_[lane].number < lanes_[best].number) best = lane;
    }
    return best;
  }

  struct {
    uint64_t uses;
    uint64_t number;  // Of the last send.
    bool taken;
  } lanes_[kLanes] = {};
  uint64_t sends_ = 0;
};

}  // namespace jax_ep

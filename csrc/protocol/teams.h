// How a call divides a block's warps, its shared memory and its ring, given the width of a row.
// Every rank reaches the same answer, since all inputs are agreed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "csrc/protocol/ring.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

inline constexpr int kMaxWarps = 32;
inline constexpr int kStaticSharedBytes = 2048;  // Set aside for barriers and bookkeeping.
inline constexpr int kPlanBytesPerExpert = 32;   // In the tables of plan's shared memory.
inline constexpr int kMaxAdders = 8;
inline constexpr int kVectorsPerAdderLane = 4;
static_assert(kMaxAdders * kWarpSize * kVectorsPerAdderLane * kVectorBytes == kMaxSlotBytes);

// A stage is a warp with a buffer of one slot in shared memory.
constexpr int max_stages(const Shape& shape, int slot_bytes, int other_warps) {
  return std::min(kMaxWarps - other_warps, (shape.shared_bytes - kStaticSharedBytes) / slot_bytes);
}

// How many other ranks a token visits under uniform routing. It only balances the teams.
inline double expected_peers(const Shape& shape) {
  return (shape.num_ranks - 1) * (1 - std::pow(1 - 1.0 / shape.num_ranks, shape.top_k));
}

// The part of `warps` that `load` deserves beside `other_load`. Both sides get at least one.
inline int share_of(int warps, double load, double other_load) {
  return std::clamp<int>(std::lround(warps * load / (load + other_load)), 1, warps - 1);
}

struct DispatchTeams {
  Ring ring;  // A multiple of `senders` slots, so that each slot has one sender.
  int senders;
  int receivers;

  constexpr int warps() const { return senders + receivers; }
  constexpr int shared_bytes() const { return warps() * ring.slot_bytes; }
};

inline DispatchTeams dispatch_teams(const Shape& shape, int row_bytes) {
  constexpr double kSendCost = 1.2;  // In receives. A sender also waits for its store to land.
  const int slot_bytes = round_up(row_bytes, 128);
  const int stages = max_stages(shape, slot_bytes, 0);
  const int slots = std::min(kMaxSlots, shape.dispatch_ring_bytes / slot_bytes);
  const int senders = std::min(slots, share_of(stages, kSendCost, expected_peers(shape)));
  return {{slots / senders * senders, slot_bytes}, senders, stages - senders};
}

struct CombineTeams {
  Ring ring;
  int fold_stages;
  int sum_stages;
  int adders;  // In each of the two pipelines.

  constexpr int stages() const { return fold_stages + sum_stages; }
  constexpr int warps() const { return stages() + 2 * adders + 1; }
  constexpr int shared_bytes() const { return stages() * ring.slot_bytes; }
};

inline CombineTeams combine_teams(const Shape& shape, int row_bytes) {
  const int slot_bytes = round_up(row_bytes, 128);
  const int warp_vectors = ceil_div(slot_bytes, kWarpSize * kVectorBytes);
  const int adders = ceil_div(warp_vectors, ceil_div(warp_vectors, kMaxAdders));
  const int stages = max_stages(shape, slot_bytes, 2 * adders + 1);
  const int slots = std::min(kMaxSlots, shape.combine_ring_bytes / slot_bytes);

  const double own_rows = double(shape.top_k) / shape.num_ranks;
  constexpr double kFoldCost = 1.3;  // In rows summed. Folding reads memory; partials are in L2.
  const int fold =
      share_of(stages, kFoldCost * (shape.top_k - own_rows), own_rows + expected_peers(shape));
  return {{slots, slot_bytes}, fold, stages - fold, adders};
}

}  // namespace jax_ep

// What dispatch and combine share in dividing a block's warps and its shared memory among their
// jobs. Every rank reaches the same answer, since the ranks have agreed on all inputs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "csrc/protocol/packed_row.h"
#include "csrc/protocol/pipes.h"
#include "csrc/protocol/ring.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

inline constexpr int kMaxWarps = 32;
// Dispatch has fewer warps, so that each has more registers.
inline constexpr int kMaxDispatchWarps = 24;
inline constexpr int kStripBytes = kWarpSize * kVectorBytes;  // What a warp reads of a row at once.
inline constexpr int kStageAlignment = 128;
inline constexpr int kStaticSharedBytes = 2048;  // For barriers, bookkeeping and alignment.
inline constexpr int kPlanBytesPerExpert = 24;   // What plan's tables take of shared memory.

template <typename Visit>
JAX_EP_DEVICE void for_each_in_team(Range range, Team team, Visit visit) {
#ifdef __CUDACC__
#pragma unroll 1  // Unrolling begins with a division, and most threads make one pass.
#endif
  for (int i = range.begin + team.member; i < range.end; i += team.size) visit(i);
}

// A stage is a warp with a buffer of one slot in shared memory.
constexpr int max_stages(const Shape& shape, int slot_bytes, int warps) {
  return std::min(warps, (shape.shared_bytes - kStaticSharedBytes) / slot_bytes);
}

constexpr int posters(const Shape& shape) { return shape.num_nodes() > 4 ? 2 : 1; }

constexpr int network_warps(const Shape& shape) {
  return shape.has_network() ? kFirstPoster + posters(shape) : 0;
}

// With the experts divided into `all` equal groups, how many of `some` of them a token visits under
// uniform routing. This only balances the teams, and never changes a result.
inline double expected_visits(const Shape& shape, int some, int all) {
  return some * (1 - std::pow(1 - 1.0 / all, shape.top_k));
}

inline double expected_relays(const Shape& shape) {
  return expected_visits(shape, shape.num_nodes() - 1, shape.num_nodes());
}

// Rows that a rank takes from the others of its node, for each token of its own.
inline double expected_receives(const Shape& shape) {
  return expected_visits(shape, shape.num_ranks - shape.num_nodes(), shape.num_ranks);
}

// How many of `warps` go to `load`, and not to `other_load`. Each gets at least one.
inline int share_of(int warps, double load, double other_load) {
  return std::clamp<int>(std::lround(warps * load / (load + other_load)), 1, warps - 1);
}

}  // namespace jax_ep

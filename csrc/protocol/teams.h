// How a call divides a block's warps, its shared memory and its ring, given the width of a row.
// Every rank reaches the same answer, since all inputs are agreed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "csrc/protocol/packed_row.h"
#include "csrc/protocol/ring.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

inline constexpr int kMaxWarps = 32;
inline constexpr int kMaxDispatchWarps = 24;  // Fewer, for more registers each.
inline constexpr int kStageAlignment = 128;
inline constexpr int kStaticSharedBytes = 2048;  // For barriers, bookkeeping and alignment.
inline constexpr int kPlanBytesPerExpert = 24;   // In the tables of plan's shared memory.
inline constexpr int kMaxPipelineStages = 24;
inline constexpr int kMaxBatch = 8;
inline constexpr int kMaxAdders = 8;
inline constexpr int kVectorsPerAdderLane = 4;
static_assert(kMaxAdders * kWarpSize * kVectorsPerAdderLane * kVectorBytes == kMaxSlotBytes);

// A stage is a warp with a buffer of one slot in shared memory.
constexpr int max_stages(const Shape& shape, int slot_bytes, int warps) {
  return std::min(warps, (shape.shared_bytes - kStaticSharedBytes) / slot_bytes);
}

// The warps that serve a channel's pipes. The last kind is a team.
enum PipeWarp { kRoomWatcher, kMessageWatcher, kAcknowledger, kFirstPoster };

constexpr int posters(const Shape& shape) { return shape.num_nodes() > 4 ? 2 : 1; }

constexpr int network_warps(const Shape& shape) {
  return shape.has_network() ? kFirstPoster + posters(shape) : 0;
}

// How many of `some` equal parts of the experts, out of `all`, a token visits under uniform
// routing. It only balances the teams.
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

// The part of `warps` that `load` deserves beside `other_load`. Both sides get at least one.
inline int share_of(int warps, double load, double other_load) {
  return std::clamp<int>(std::lround(warps * load / (load + other_load)), 1, warps - 1);
}

struct DispatchTeams {
  Ring ring;         // A multiple of `senders` slots, so that each slot has one sender.
  int source_bytes;  // The buffer of a sender or exporter. A receiver's is one slot.
  int senders;
  int receivers;
  int exporters;  // They copy this rank's tokens into messages for other nodes.
  int helpers;    // They serve the pipes.

  constexpr int stages() const { return senders + receivers + exporters; }
  constexpr int warps() const { return stages() + helpers; }
  constexpr int offset_of(int stage) const {
    const int sources = std::min(stage, senders + exporters);
    return sources * source_bytes + (stage - sources) * ring.slot_bytes;
  }
  constexpr int shared_bytes() const { return offset_of(stages()); }
};

inline DispatchTeams dispatch_teams(const Shape& shape, const PackedRow& packed) {
  // In receives. A sender also waits for its store to land and for a fence, and may quantise.
  constexpr double kSendCost = 1.75, kRelayCost = 2.25, kQuantizeCost = 2.5;
  const double loads = 1 + (packed.quantized.count > 0 ? kQuantizeCost : 0);
  const double sends = kSendCost + kRelayCost * expected_relays(shape) + loads - 1;
  const double receives = expected_receives(shape);
  const int slot_bytes = round_up(packed.bytes, 128);
  const int slots = std::min(kMaxSlots, shape.dispatch_ring_bytes / slot_bytes);

  const int warps = kMaxDispatchWarps - network_warps(shape);
  const int stages = max_stages(shape, packed.stage_bytes(), warps);
  const int exporters =
      shape.has_network()
          ? share_of(stages - 1, loads + expected_relays(shape) / 2, sends + receives)
          : 0;
  const int senders = std::min(slots, share_of(stages - exporters, sends, receives));
  const int room =
      shape.shared_bytes - kStaticSharedBytes - (senders + exporters) * packed.stage_bytes();
  return {{slots / senders * senders, slot_bytes},
          packed.stage_bytes(),
          senders,
          std::min(warps - exporters - senders, room / slot_bytes),
          exporters,
          network_warps(shape)};
}

// Enough to hold a row's sums in registers, each with about the same share.
constexpr int adders_for(int slot_bytes) {
  const int warp_vectors = ceil_div(slot_bytes, kWarpSize * kVectorBytes);
  return ceil_div(warp_vectors, ceil_div(warp_vectors, kMaxAdders));
}

// The stages of a block's pipelines. A step costs much the same whatever it moves, so a stage takes
// narrow rows in batches.
struct Stages {
  int count;
  int batch;  // Rows in each one's buffer.
  int slot_bytes;

  constexpr int buffer_bytes() const { return batch * slot_bytes; }
  constexpr int shared_bytes() const { return count * buffer_bytes(); }
};

constexpr Stages stages_for(const Shape& shape, int slot_bytes, int warps, int max_batch) {
  warps = std::min(warps, kMaxPipelineStages);
  const int rows = max_stages(shape, slot_bytes, warps * kMaxBatch);
  const int batch =
      std::min(max_batch, std::max(kMaxSlotBytes / slot_bytes, (rows + warps / 2) / warps));
  return {std::min(warps, rows / batch), batch, slot_bytes};
}

// The network's code needs more registers.
constexpr int max_combine_warps(bool has_network) { return has_network ? 28 : kMaxWarps; }

// Combine has two pipelines, each of stages and adders.
enum class CombineRole { kFold, kSum, kAddForFold, kAddForSum, kGiveCredit, kServePipes };

struct CombineWarp {
  CombineRole role;
  Team team;  // Of the warps with that role.
};

struct CombineTeams {
  Ring ring;  // No shorter than a batch, whose sums wait for all of its partials.
  Stages stages;
  int fold_stages;  // The others sum.
  int adders;       // In each of the two pipelines.
  int helpers;      // One that gives the node credit, then those that serve the pipes.

  // The stages are the first warps, so these number both.
  constexpr Range folding() const { return {0, fold_stages}; }
  constexpr Range summing() const { return {fold_stages, stages.count}; }

  // The warps take the roles in the order of the enumeration.
  constexpr CombineWarp role_of(int warp) const {
    using enum CombineRole;
    if (warp < fold_stages) return {kFold, {warp, fold_stages}};
    if (warp < stages.count) return {kSum, {warp - fold_stages, summing().size()}};
    if ((warp -= stages.count) < adders) return {kAddForFold, {warp, adders}};
    if ((warp -= adders) < adders) return {kAddForSum, {warp, adders}};
    if ((warp -= adders) == 0) return {kGiveCredit, {warp, 1}};
    return {kServePipes, {warp - 1, helpers - 1}};
  }

  constexpr int warps() const { return stages.count + 2 * adders + helpers; }
  constexpr int shared_bytes() const { return stages.shared_bytes(); }
};

inline CombineTeams combine_teams(const Shape& shape, const PackedRow& packed) {
  const int slot_bytes = packed.stage_bytes();
  const int adders = adders_for(slot_bytes), helpers = 1 + network_warps(shape);
  const int slots = std::min(kMaxSlots, shape.combine_ring_bytes / slot_bytes);
  const Stages stages =
      stages_for(shape, slot_bytes, max_combine_warps(shape.has_network()) - 2 * adders - helpers,
                 std::min(kMaxBatch, slots));

  // In rows summed. Folding reads memory and waits for a fence, and the rank that sets the pace
  // folds more than the mean. Across nodes, summing waits for the pipes.
  const double fold_cost = shape.has_network() ? 1.1 : 2.45;
  const double own_rows = double(shape.top_k) / shape.ranks_per_node;
  const double terms = own_rows + expected_receives(shape) + expected_relays(shape);
  const int fold = share_of(stages.count, fold_cost * (shape.top_k - own_rows), terms);
  return {{slots, slot_bytes}, stages, fold, adders, helpers};
}

}  // namespace jax_ep

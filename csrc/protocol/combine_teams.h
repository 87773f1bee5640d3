// How a throughput combine divides a block's warps, its shared memory and its ring.
#pragma once

#include "csrc/protocol/teams.h"

namespace jax_ep {

inline constexpr int kMaxPipelineStages = 24;
inline constexpr int kMaxBatch = 8;
inline constexpr int kMaxAdders = 8;
inline constexpr int kVectorsPerAdderLane = 4;
static_assert(kMaxAdders * kWarpSize * kVectorsPerAdderLane * kVectorBytes == kMaxSlotBytes);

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

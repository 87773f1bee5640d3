// How a throughput combine divides a block's warps, its shared memory and its ring.
#pragma once

#include <bit>

#include "csrc/protocol/teams.h"

namespace jax_ep {

inline constexpr int kMaxPipelineStages = 24;
inline constexpr int kMaxBatch = 8;
inline constexpr int kMaxAdders = 8;
inline constexpr int kMaxStrips = 4;  // The most strips of a row that one adder takes.
static_assert(kMaxAdders * kMaxStrips * kStripBytes == kMaxSlotBytes);

// An adder's share of a row is 1, 2 or 4 strips, as few as the adders allow.
constexpr int strips_for(int row_bytes) {
  return std::bit_ceil<unsigned>(ceil_div(row_bytes, kMaxAdders * kStripBytes));
}

constexpr int adders_for(int row_bytes) {
  return ceil_div(row_bytes, strips_for(row_bytes) * kStripBytes);
}

// The summing adders set an inner sum aside (sum_order.h). Their registers have no room for the
// widest rows, so those use a slot after the stages' buffers. In local memory, the sum would be
// written through to L2.
constexpr bool stashes_in_slot(int strips) { return strips == kMaxStrips; }

// The stages of a block's pipelines. A step costs much the same whatever it moves, so a stage takes
// narrow rows in batches.
struct Stages {
  int count;
  int batch;  // The rows that each stage's buffer holds.
  // The room for one row. It is padded to whole strips for every adder, so that none checks for the
  // row's end.
  int slot_bytes;
  int strips;

  constexpr int buffer_bytes() const { return batch * slot_bytes; }
  constexpr int shared_bytes() const {
    return count * buffer_bytes() + stashes_in_slot(strips) * slot_bytes;
  }
};

constexpr Stages stages_for(const Shape& shape, int row_bytes, int warps, int max_batch) {
  const int strips = strips_for(row_bytes), slot_bytes = round_up(row_bytes, strips * kStripBytes);
  warps = std::min(warps, kMaxPipelineStages);
  const int rows = max_stages(shape, slot_bytes, warps * kMaxBatch) - stashes_in_slot(strips);
  // On one node, the adders of the widest rows have no loop over a batch.
  const int batch = std::min(strips == kMaxStrips && !shape.has_network() ? 1 : max_batch,
                             std::max(kMaxSlotBytes / slot_bytes, (rows + warps / 2) / warps));
  return {std::min(warps, rows / batch), batch, slot_bytes, strips};
}

// With a network there are fewer warps, since its code needs more registers.
constexpr int max_combine_warps(bool has_network) { return has_network ? 28 : kMaxWarps; }

// Combine has two pipelines, each of stages and adders.
enum class CombineRole { kFold, kSum, kAddForFold, kAddForSum, kGiveCredit, kServePipes };

struct CombineWarp {
  CombineRole role;
  Team team;  // Of the warps with that role.
};

struct CombineTeams {
  Ring ring;  // It holds at least one batch, since a batch waits for all of its partial sums.
  Stages stages;
  int fold_stages;  // The stages that fold. The rest of them sum.
  int adders;       // The adders of one pipeline.
  int helpers;      // One warp gives credit to the node, and the others serve the pipes.

  // The stages are the block's first warps, so these are ranges of both stages and warps.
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

  // The cost of folding a row, where summing one costs 1. Folding reads memory and waits for a
  // fence, and the slowest rank folds more than the mean. Across nodes the ratio is lower, since
  // summing also waits for the pipes.
  const double fold_cost = shape.has_network() ? 1.3 : 2.45;
  const double own_rows = double(shape.top_k) / shape.ranks_per_node;
  const double terms = own_rows + expected_receives(shape) + expected_relays(shape);
  const int fold = share_of(stages.count, fold_cost * (shape.top_k - own_rows), terms);
  return {{slots, slot_bytes}, stages, fold, adders, helpers};
}

}  // namespace jax_ep

// How a throughput dispatch divides a block's warps, its shared memory and its ring.
#pragma once

#include "csrc/protocol/teams.h"

namespace jax_ep {

struct DispatchTeams {
  Ring ring;         // Its slots are a multiple of `senders`, so each has one sender.
  int source_bytes;  // The size of a sender's buffer. A receiver's is that of a slot.
  int senders;
  int receivers;
  int helpers;  // The warps that serve the pipes.

  constexpr int stages() const { return senders + receivers; }
  constexpr int warps() const { return stages() + helpers; }
  constexpr int offset_of(int stage) const {
    const int sources = std::min(stage, senders);
    return sources * source_bytes + (stage - sources) * ring.slot_bytes;
  }
  constexpr int shared_bytes() const { return offset_of(stages()); }
};

inline DispatchTeams dispatch_teams(const Shape& shape, const PackedRow& packed) {
  // These are costs where receiving a row costs 1. A sender also waits for its store to land and
  // for a fence, and may quantise. For each token that it relays, it also writes one of its own
  // into a message.
  constexpr double kSendCost = 1.85, kRelayCost = 2.5, kQuantizeCost = 2.5;
  const double sends = kSendCost + kRelayCost * expected_relays(shape) +
                       (packed.quantized.count > 0 ? kQuantizeCost : 0);
  const double receives = expected_receives(shape);
  const int slot_bytes = round_up(packed.bytes, 128);
  const int slots = std::min(kMaxSlots, shape.dispatch_ring_bytes / slot_bytes);

  const int warps = kMaxDispatchWarps - network_warps(shape);
  const int stages = max_stages(shape, packed.stage_bytes(), warps);
  const int senders = std::min(slots, share_of(stages, sends, receives));
  const int room = shape.shared_bytes - kStaticSharedBytes - senders * packed.stage_bytes();
  return {{slots / senders * senders, slot_bytes},
          packed.stage_bytes(),
          senders,
          std::min(warps - senders, room / slot_bytes),
          network_warps(shape)};
}

}  // namespace jax_ep

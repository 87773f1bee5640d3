// The layout of a window: the memory of a rank that its peers read and write.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/wire/shape.h"

namespace jax_ep {

// The words that one peer writes to one channel. Each holds a stamp (protocol/stamps.h).
struct alignas(128) Signals {
  uint64_t hello[2];          // The peer has begun a call. Indexed by the call's parity.
  uint64_t quotas;            // plan: its quotas have been written.
  uint64_t consumed;          // combine: it has read all partial sums below this ticket.
  uint64_t ready[kMaxSlots];  // It has filled this slot.
  uint64_t freed[kMaxSlots];  // dispatch: it has read this slot.
};

// An assignment, as its source describes it to the other ranks during `plan`.
struct Choice {
  static constexpr uint64_t kNoExpert = 0xffff;

  uint64_t expert : 16;
  uint64_t ordinal : 24;  // How many earlier assignments of its channel chose that expert.
  uint64_t ticket : 24;   // As in `Outgoing`, where it has one.
};

// An expert's answer to one channel of one source: its first `kept` assignments get rows.
struct alignas(8) Quota {
  int32_t first_row;
  int32_t kept;
};

// `count` arrays of `size` elements each.
template <typename Element>
struct Region {
  size_t offset;
  size_t count;
  size_t size;

  constexpr size_t end() const {
    return round_up<size_t>(offset + count * size * sizeof(Element), 128);
  }
  constexpr Element* in(std::byte* window, size_t index = 0) const {
    return reinterpret_cast<Element*>(window + offset) + index * size;
  }
};

// The same on every rank, so an offset means the same thing on any peer. Regions that are written
// before a call's greeting exist twice and alternate with the call's parity.
struct WindowLayout {
  Region<uint64_t> turns;   // [1][channel]: twice the calls made, plus one during a call.
  Region<Signals> signals;  // [channel][peer]
  Region<int32_t> counts;   // [parity][source, channel, local expert]
  Region<Quota> quotas;     // [channel][expert]
  Region<Choice> choices;   // [parity][token, position]
  Region<float> weights;    // [parity][token, position]
  Region<std::byte> rings;  // [channel][byte]

  constexpr size_t bytes() const { return rings.end(); }
};

constexpr WindowLayout window_layout(const Shape& shape) {
  const size_t channels = shape.num_channels;
  const size_t experts = shape.num_experts;
  const size_t assignments = size_t(shape.max_tokens) * shape.top_k;
  const size_t ring = std::max(shape.dispatch_ring_bytes, shape.combine_ring_bytes);

  WindowLayout layout{};
  layout.turns = {0, 1, channels};
  layout.signals = {layout.turns.end(), channels, size_t(shape.num_ranks)};
  layout.counts = {layout.signals.end(), 2, channels * experts};
  layout.quotas = {layout.counts.end(), channels, experts};
  layout.choices = {layout.quotas.end(), 2, assignments};
  layout.weights = {layout.choices.end(), 2, assignments};
  layout.rings = {layout.weights.end(), channels, round_up<size_t>(ring, 128)};
  return layout;
}

}  // namespace jax_ep

// What `plan` leaves in XLA's buffers for the other calls of latency mode.
#pragma once

#include "csrc/protocol/extent.h"
#include "csrc/wire/messages.h"
#include "csrc/wire/shape.h"

namespace jax_ep::latency {

// An assignment to this rank. Those of one token are consecutive, and share one row in transit.
struct alignas(16) Incoming {
  int32_t row;
  int32_t slot;     // Its row in the message of rows.
  int32_t request;  // Its index in the message of plan.
  uint16_t rank;    // The sender.
  uint8_t earlier;  // As in its `Request`.
  uint8_t closes;   // The token's number of entries if this is its last, and otherwise 0.
};

// One for each assignment of each token, in the order of protocol/sum_order.h.
struct alignas(16) Outgoing {
  int32_t rank;     // -1 if it has no expert.
  int32_t request;  // Its index in the message to that rank.
  int32_t slot;     // Its row in the message of rows.
  uint8_t position;
  bool is_first;   // Whether it is the token's first assignment to that rank.
  bool ends_node;  // Whether it is the last to that node. It is set only across nodes.
  bool is_last;    // Whether it is the last of all the token's entries.
};

// What one rank sends to this one.
struct Source {
  Range incoming;
  Range slots;  // As in its `PlanHeader`.
};

// These follow from this rank's ids alone, so rows can leave before any peer has been heard from.
struct SentRoutes {
  Region<PlanHeader> headers;  // [1][rank]
  Region<Outgoing> outgoing;

  constexpr SentRoutes(const Shape& shape, int tokens)
      : headers{0, 1, size_t(shape.num_ranks)},
        outgoing{headers.end(16), 1, size_t(tokens) * shape.top_k} {}

  constexpr size_t bytes() const { return outgoing.end(16); }
};

struct ReceivedRoutes {
  Region<Extent> extents;
  Region<Source> sources;
  Region<Incoming> incoming;  // Sorted by source. A dropped assignment has row -1.

  constexpr ReceivedRoutes(const Shape& shape, int tokens)
      : extents{0, 1, size_t(shape.local_experts())},
        sources{extents.end(16), 1, size_t(shape.num_ranks)},
        incoming{sources.end(16), 1, size_t(shape.num_ranks) * tokens * shape.top_k} {}

  constexpr size_t bytes() const { return incoming.end(16); }
};

}  // namespace jax_ep::latency

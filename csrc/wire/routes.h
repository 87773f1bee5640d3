// What `plan` leaves in XLA's buffers for the other calls. jax_ep/_backends/cuda.py sizes them.
#pragma once

#include <cstdint>

#include "csrc/wire/shape.h"

namespace jax_ep {

// What an assignment adds to its token's sum in combine.
enum class Term : uint8_t {
  kNone,     // Nothing: unused, dropped, or part of an earlier assignment's partial sum.
  kOwnRow,   // A row of this rank.
  kPartial,  // The sum of the token's rows on another rank, which arrives under `ticket`.
  kZero,     // No data, but a ticket to pass over or an empty token to write.
};

// One for each (token, top-k position) of this rank.
struct alignas(16) Outgoing {
  int32_t row;     // Its row on `rank`, or -1 if it has none.
  int32_t ticket;  // On the first of a token's assignments to each other rank; else -1.
  int32_t rank;
  Term term;
  uint8_t closes;  // Whether this is the token's last term.
  uint16_t unused;
};

// One for each row of this rank that holds another rank's token. A channel's entries are ordered
// by token, rank and position. Those of one (token, rank) make a message.
struct alignas(16) Incoming {
  int32_t row;
  int32_t ticket;
  int32_t token;
  uint16_t rank;
  uint8_t position;
  uint8_t closes;  // On a message's last entry, the number of its entries; else 0.
};

// One for each local expert. Padding runs from `filled` to `padded`, the tail from there to `end`.
struct alignas(16) Extent {
  int32_t begin;
  int32_t filled;
  int32_t padded;
  int32_t end;
};

static_assert(sizeof(Outgoing) == 16 && sizeof(Incoming) == 16 && sizeof(Extent) == 16);

struct Routes {
  int num_tokens;
  int num_rows;
  int max_incoming;
  Outgoing* outgoing;  // [num_tokens][top_k]
  Incoming* incoming;  // [max_incoming]
  Range* spans;        // [num_channels], each channel's part of `incoming`
  Extent* extents;     // [local_experts]
};

}  // namespace jax_ep

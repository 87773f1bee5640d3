// What one rank writes for another to read. protocol/ has the rules.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/wire/shape.h"

namespace jax_ep {

// The words that one peer of the node writes to one channel. Each holds a stamp.
struct alignas(128) Signals {
  uint64_t handshake[2];      // The peer has begun a call. Indexed by the call's parity.
  uint64_t answer;            // plan: its quotas have been written.
  uint64_t consumed;          // combine: it has read all partial sums below this ticket.
  uint64_t ready[kMaxSlots];  // It has filled this slot.
  uint64_t freed[kMaxSlots];  // dispatch: it has read this slot.
};

// One signal of a mailbox, in both directions between this rank and one peer.
struct alignas(64) Flag {
  uint64_t seen;        // The stamp to which the peer has raised it here.
  uint64_t raised;      // The stamp to which this rank has raised it there, if it carries messages.
  uint64_t flushed;     // The stamp whose data this rank has already made visible.
  uint64_t scratch[5];  // The rest of the line, which a `StandInNetwork` may use.
};

struct Flags {
  Flag ready;
  Flag freed;
};

// Throughput plan: an assignment, as its source describes it.
struct Choice {
  static constexpr uint64_t kNoExpert = 0xffff;

  uint64_t expert : 16;
  uint64_t ordinal : 24;  // How many earlier assignments of its source chose that expert.
  uint64_t ticket : 24;   // As in `Outgoing`, where it has one.
};

// Throughput plan: the assignments of one source to one expert.
struct alignas(8) ExpertCount {
  int32_t earlier;  // In the channels before this one.
  int32_t total;
};

// Throughput plan: the first `kept` assignments of one source get an expert's rows.
struct alignas(8) Quota {
  int32_t first_row;
  int32_t kept;
};

// Throughput plan: the tokens of one round that go from one node to another.
struct alignas(8) RoundTokens {
  uint32_t tokens;  // A bit for each.
  int32_t before;   // How many went in earlier rounds.
};

// Latency plan: begins a message, and is followed by its requests.
struct alignas(16) PlanHeader {
  Range slots;  // The receiver's part of the source's rows, which are sorted by receiver.
  int32_t requests;
  int32_t unused;
};

// Latency plan: an assignment. They come in the order of tokens and positions.
struct alignas(8) Request {
  uint16_t local_expert;
  uint8_t earlier;  // Requests of the same token before it.
  bool closes;      // Whether it is its token's last.
  int32_t slot;     // Its token's row in a message of rows. Within a node, the token's own number.
};

static_assert(sizeof(Flag::seen) == kSignalBytes && sizeof(Choice) == kChoiceBytes);
static_assert(sizeof(ExpertCount) == kExpertCountBytes && sizeof(RoundTokens) == kRoundTokensBytes);
static_assert(sizeof(PlanHeader) == kPlanHeaderBytes && sizeof(Request) == kRequestBytes);

}  // namespace jax_ep

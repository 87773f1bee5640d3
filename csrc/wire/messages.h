// What one rank writes for another to read. protocol/ has the rules.
#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/wire/shape.h"

namespace jax_ep {

// The words that one peer in the node writes to one channel. Each holds a stamp.
struct alignas(128) Signals {
  uint64_t handshake[2];      // The peer has begun a call. Indexed by the call's parity.
  uint64_t answer;            // In plan, the peer has written its quotas.
  uint64_t consumed;          // In combine, it has read all partial sums below this ticket.
  uint64_t ready[kMaxSlots];  // It has filled this slot.
  uint64_t freed[kMaxSlots];  // In dispatch and in copies, it has read this slot.
};

// One signal of a mailbox, in both directions between this rank and one peer.
struct alignas(64) Flag {
  uint64_t seen;        // The last stamp that has arrived from the peer.
  uint64_t raised;      // The last stamp that this rank has sent with a message.
  uint64_t flushed;     // The stamp whose data this rank has already made visible.
  uint64_t scratch[5];  // The rest of the line, which a `StandInNetwork` may use.
};

struct Flags {
  Flag ready;
  Flag freed;
};

// An assignment in a throughput plan, as its source describes it.
struct Choice {
  static constexpr uint64_t kNoExpert = 0xffff;

  uint64_t expert : 16;
  uint64_t ordinal : 24;  // How many earlier assignments of its source chose that expert.
  uint64_t ticket : 24;   // As in `Outgoing`, where it has one.
};

// How many assignments one source has for one expert, in a throughput plan.
struct alignas(8) ExpertCount {
  int32_t earlier;  // The count in the channels before this one.
  int32_t total;
};

// The answer to an `ExpertCount`. The source's first `kept` assignments to the expert get the rows
// from `first_row` on, and the rest are dropped.
struct alignas(8) Quota {
  int32_t first_row;
  int32_t kept;
};

// The tokens of one round that go from one node to another, in a throughput plan.
struct alignas(8) RoundTokens {
  uint32_t tokens;  // A mask with one bit for each token of the round.
  int32_t before;   // How many went in earlier rounds.
};

// This begins a message of a latency plan, and is followed by the requests.
struct alignas(16) PlanHeader {
  Range slots;  // The receiver's range among the source's rows, which are sorted by receiver.
  int32_t requests;
  int32_t unused;
};

// An assignment in a latency plan. They are ordered by token, and then by top-k position.
struct alignas(8) Request {
  uint16_t local_expert;
  uint8_t earlier;  // How many requests of the same token precede it.
  bool closes;      // Whether it is its token's last.
  int32_t slot;     // Its token's row in a message of rows. Within a node, the token's own number.
};

static_assert(sizeof(Flag::seen) == kSignalBytes && sizeof(Choice) == kChoiceBytes);
static_assert(sizeof(ExpertCount) == kExpertCountBytes && sizeof(RoundTokens) == kRoundTokensBytes);
static_assert(sizeof(PlanHeader) == kPlanHeaderBytes && sizeof(Request) == kRequestBytes);

}  // namespace jax_ep

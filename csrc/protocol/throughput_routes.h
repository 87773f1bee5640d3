// What `plan` leaves in XLA's buffer for the other calls of throughput mode.
#pragma once

#include "csrc/protocol/extent.h"
#include "csrc/protocol/pipes.h"
#include "csrc/wire/messages.h"
#include "csrc/wire/shape.h"

namespace jax_ep::throughput {

// An assignment to this rank. Those of one token are consecutive, and share one row in transit.
struct alignas(16) Incoming {
  int32_t row;
  int32_t ticket;   // As in `Outgoing`.
  int32_t item;     // Counted from the first of the sender's channel.
  uint16_t sender;  // The local rank that offers the item.
  uint8_t position;
  uint8_t closes;  // The token's number of entries if this is its last, and otherwise 0.
};

// A token that a rank offers to its node: its own, or one from another node.
struct alignas(16) Item {
  int32_t token;  // For the rank's own token, its index from the channel's first.
  int32_t step;
  int32_t visit;  // For a relayed token, how many tokens cross its pipe before it.
  int16_t node;
  int16_t pipe_row;  // For a relayed token, its `PipeRow`.
};

// What an assignment adds to its item's sum in combine.
enum class Term : uint8_t {
  kNone,     // It is unused, dropped, or already within an earlier assignment's sum.
  kOwnRow,   // A row of this rank.
  kPartial,  // The sum of the item's rows on another rank of the node, under `ticket`.
  kRemote,   // The sum of the token's rows on another node.
  kZero,     // It has no data, but passes over a ticket or writes an empty item.
};

// One for each assignment of each item, in the order of protocol/sum_order.h.
struct alignas(16) Outgoing {
  int32_t row;     // Its row on `rank`, or -1 if it has none in this node.
  int32_t ticket;  // -1 unless it is the item's first assignment to another rank.
  int8_t rank;     // The local rank that holds its expert, or -1.
  uint8_t position;
  int16_t node;      // The other node that an own token's assignment goes to, or -1.
  int16_t pipe_row;  // The token's `PipeRow` in the pipe to there.
  Term term;
  uint8_t steps;  // A mask of `SumStep`.
};

struct alignas(16) ChannelSpans {
  Range items;
  Range incoming;
};

// The layout has no gaps and plan writes every byte, so a plan has the same bits on every run.
struct Routes {
  Region<Extent> extents;
  Region<ChannelSpans> spans;
  Region<Item> items;
  Region<Outgoing> outgoing;    // [item][place]
  Region<Incoming> incoming;    // Kept rows of other ranks' items, by channel and schedule.
  Region<RoundTokens> leaving;  // [channel][round, node]
  Region<RoundTokens> arriving;

  constexpr Routes(const Shape& shape, int tokens, int rows) {
    const size_t nodes = shape.num_nodes(), channels = shape.num_channels;
    const size_t others = (shape.num_ranks - nodes) * tokens * shape.top_k;
    const size_t rounds = Schedule(shape, shape.tokens_per_channel(tokens)).rounds();
    extents = {0, 1, size_t(shape.local_experts())};
    spans = {extents.end(16), 1, channels};
    items = {spans.end(16), 1, tokens * nodes};
    outgoing = {items.end(16), tokens * nodes, size_t(shape.top_k)};
    incoming = {outgoing.end(16), 1, std::min<size_t>(rows, others)};
    leaving = {incoming.end(8), channels, rounds * nodes};
    arriving = {leaving.end(8), channels, rounds * nodes};
  }

  constexpr size_t bytes() const { return arriving.end(8); }
};

}  // namespace jax_ep::throughput

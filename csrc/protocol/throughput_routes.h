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
  uint16_t sender;  // Its local rank.
  uint8_t position;
  uint8_t closes;  // On a token's last entry, the number of its entries; else 0.
};

// A token that a rank offers to its node: its own, or one from another node.
struct alignas(16) Item {
  int32_t token;  // Of the rank's own: counted from the channel's first.
  int32_t step;
  int32_t visit;  // Of another node's: how many tokens cross its pipe before it,
  int16_t node;
  int16_t pipe_row;  // and its `PipeRow`.
};

// What an assignment adds to its item's sum in combine.
enum class Term : uint8_t {
  kNone,     // Nothing: unused, dropped, or part of an earlier assignment's sum.
  kOwnRow,   // A row of this rank.
  kPartial,  // The sum of the item's rows on another rank of the node, under `ticket`.
  kRemote,   // The sum of the token's rows on another node.
  kZero,     // No data, but a ticket to pass over or an empty item to write.
};

// One for each assignment of each item, in the order of protocol/sum_order.h.
struct alignas(16) Outgoing {
  int32_t row;     // Its row on `rank`, or -1 if it has none in this node.
  int32_t ticket;  // On the first of an item's assignments to each other rank; else -1.
  int8_t rank;     // Its local rank, or -1.
  uint8_t position;
  int16_t node;      // Where an assignment of this rank's own goes, if to another node; else -1.
  int16_t pipe_row;  // The token's `PipeRow` in the pipe to there.
  Term term;
  uint8_t steps;  // A mask of `SumStep`.
};

struct alignas(16) ChannelSpans {
  Range items;
  Range incoming;
};

// With no gaps, since plan writes every byte: it has the same bits on every run.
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

// The warps on which the host model runs csrc/protocol/dispatch_loops.h.
#pragma once

#include "csrc/protocol/dispatch_loops.h"
#include "tests/protocol/throughput_block.h"

namespace jax_ep::model {

struct SendingWarp : CopyingWarp {
  struct Assignments {
    std::span<const int> peers;

    template <typename Visit>
    bool for_each_peer(int, Visit visit) const {
      std::ranges::for_each(peers, visit);
      return !peers.empty();
    }
  };

  mutable uint64_t buffer = 0;

  static Ring ring() { return kRing; }
  static int first_item() { return 0; }
  Range items() const { return {0, int(block.items.size())}; }
  const Item& item(int index) const { return block.items[index]; }
  int step_of(int index) const { return item(index).step; }
  Assignments assignments(int index) const {
    return index < 0 ? Assignments{} : Assignments{item(index).peers};
  }

  void load_item(const Item& item) const {
    buffer = block.row_of(block.rank, item);
    if (item.node != block.node)
      copies.load(block.arrived(item.step, item.node, item.pipe_row), buffer);
  }

  bool export_item(const Item& item, Assignments) const {
    bool any = false;
    block.for_each_visit(item, [&](int node, int pipe_row) {
      store_slot(block.leaving(item.step, node, pipe_row));
      any = true;
    });
    return any;
  }

  void store_slot(std::byte* slot) const { copies.store(slot, buffer); }
  static void write_rows(Assignments, int) {}
};

struct ReceivingWarp : CopyingWarp {
  mutable uint64_t expected = 0;

  static Ring ring() { return kRing; }
  static int lane() { return 0; }

  template <typename Visit>
  void for_each_incoming(Visit visit) const {
    for_each_in_team(throughput::reversed({0, int(block.incoming.size())}), team, [&](int negated) {
      expected = block.row_of(block.incoming[-negated]);
      visit(block.incoming[-negated], -negated);
    });
  }

  void load_slot(const std::byte* slot) const { copies.load(slot, expected); }
  static void write_rows(const Incoming&, int) {}
};

// Adds a dispatch's stages to `warps`. It has one receiver, which is the likeliest to be stuck.
template <bool kNetwork, bool kScales>
void add_dispatch_warps(Block& block, Warps& warps) {
  const throughput::RingTurns turns(block.routing.tokens, block.routing.shape.num_nodes());
  for (int member = 0; member < kStages; ++member) {
    warps.push_back([&block, turns, team = Team{member, kStages}] {
      const SendingWarp warp{{block, team}};
      throughput::send_items<kNetwork, kScales>(block.channel, turns, team, warp);
      warp.begin(kEndOfTime);
    });
  }
  warps.push_back([&block, turns] {
    throughput::receive_items<kScales>(block.channel, turns, ReceivingWarp{{block, {}}});
  });
}

}  // namespace jax_ep::model

// The warps on which the host model runs csrc/protocol/combine_loops.h. One fiber stands for a
// whole warp, so a batch is a list here where the kernel has a value in each lane.
#pragma once

#include <set>

#include "csrc/protocol/combine_loops.h"
#include "tests/protocol/throughput_block.h"

namespace jax_ep::model {

using Rings = throughput::CombineRings<Channel>;

// A pipeline's adders, which take the batches of its stages in turn.
struct Adders {
  std::set<int> waiting;
  int done = 0;

  void hand_over(int batch) {
    for (waiting.insert(batch); waiting.erase(done);) ++done;
  }
};

struct PipelineWarp : CopyingWarp {
  Adders& adders;
  int batch_size;
  int number = team.member - team.size;  // Of its latest batch.

  Rings rings() const { return {block.channel, kRing}; }

  void hand_over(auto&&...) {
    await_loads();
    adders.hand_over(number += team.size);
  }
  void await_sums() const {
    block.machine.await([this] { return adders.done > number; });
  }
};

// Each incoming entry is a whole partial sum.
struct FoldingWarp : PipelineWarp {
  using Batch = std::vector<Incoming>;  // The sums that have yet to be stored.

  Batch stored = {};

  static int look_up(int first) { return first; }
  Batch load(int first, int rows_left) const {
    const auto begin = block.incoming.begin() + first;
    return {begin, begin + std::min(batch_size, rows_left)};
  }

  static bool has_unsent(const Batch& batch) { return !batch.empty(); }

  // Moves the sums that have room to the front, and returns their number.
  int await_room(Batch& batch) const {
    const auto has_room = [&](const Incoming& sum) {
      return block.channel.has_come(rings().credit_from(sum.sender),
                                    rings().credit_needed(sum.ticket), WaitKind::kFreeSlot);
    };
    block.machine.await([&] { return has_room(batch[0]); });
    return std::stable_partition(batch.begin(), batch.end(), has_room) - batch.begin();
  }

  void store_sums(Batch& batch, int count) {
    EXPECT(stored.empty());  // The kernel's lanes remember only one sum each.
    stored.assign(batch.begin(), batch.begin() + count);
    batch.erase(batch.begin(), batch.begin() + count);
    for (const Incoming& sum : stored)
      copies.store(rings().slot(sum.sender, sum.ticket), block.row_of(sum) + block.channel.own);
  }

  bool has_stored() const { return !stored.empty(); }
  void announce_stored() {
    for (const Incoming& sum : std::exchange(stored, {})) rings().announce(sum.sender, sum.ticket);
  }

  void stop(bool is_next) const {
    EXPECT(is_next ==
           (ceil_div<int>(block.incoming.size(), batch_size) % team.size == team.member));
  }
};

struct SummingWarp : PipelineWarp {
  // With no `source` it is a row of this rank. With no `ticket` it comes from another node.
  struct Term {
    const Item* item;
    int source = -1;
    int ticket = -1;
    int pipe_row = 0;
    bool closes = false;
  };
  using Terms = std::span<const Term>;
  struct Lanes {};

  int& consumed;

  template <typename Visit>
  void for_each_batch(Team, Visit visit) const {
    const std::vector<Term> terms = list_terms();
    for (int begin = 0, dealt = 0, end; begin < std::ssize(terms); begin = end) {
      const int limit = std::min<int>(begin + batch_size, terms.size());
      for (end = begin; end < limit && terms[end].item->step == terms[begin].item->step;) ++end;
      if (dealt++ % team.size == team.member) visit(Terms(&terms[begin], end - begin), Lanes{});
    }
  }

  static int step_of(Terms terms) { return terms[0].item->step; }
  static int last_ticket(Terms terms, Lanes) {
    return std::ranges::max(terms, {}, &Term::ticket).ticket;
  }
  static float load_own_rows(Terms, Lanes) { return 1; }
  void report_consumed(int count) const { consumed = std::max(consumed, count); }

  void load_partial_sums(Terms terms, Lanes, int step) const {
    for (const Term& term : terms) {
      const uint64_t row = block.row_of(block.rank, *term.item);
      if (term.ticket >= 0) {
        rings().await_partial_sum(term.source, term.ticket);
        copies.load(rings().slot(block.channel.own, term.ticket), row + term.source);
      } else if (term.source >= 0) {
        copies.load(block.arrived(step, term.source, term.pipe_row), row);
      }
    }
  }

  void store_sums(Terms terms, Lanes, int step) const {
    for (const Term& term : terms) {
      const Item& item = *term.item;
      if (term.closes && item.node != block.node)
        copies.store(block.leaving(step, item.node, item.pipe_row), block.row_of(block.rank, item));
    }
  }

  std::vector<Term> list_terms() const {
    std::vector<Term> terms;
    for (const Item& item : block.items) {
      const size_t before = terms.size();
      for (int ticket = item.first_ticket; const int peer : item.peers)
        terms.push_back({&item, peer, ticket++});
      block.for_each_visit(
          item, [&](int node, int pipe_row) { terms.push_back({&item, node, -1, pipe_row}); });
      if (terms.size() == before) terms.push_back({&item});
      terms.back().closes = true;
    }
    return terms;
  }
};

struct CreditingWarp {
  Machine& machine;
  const int& count;

  int consumed() const { return count; }
  void pause() const {
    machine.await([this, seen = count] { return count != seen; });
  }
  static Team lanes() { return {}; }
};

// What a combine keeps in shared memory.
struct CombineState {
  Adders folding;
  Adders summing;
  int consumed = 0;
  int summing_warps = kStages;  // That have yet to end.
};

inline void add_combine_warps(Block& block, CombineState& state, int batch_size, Warps& warps) {
  for (int member = 0; member < kStages; ++member) {
    const Team team{member, kStages};
    warps.push_back([=, &block, &state] {
      FoldingWarp warp{{{block, team}, state.folding, batch_size}};
      throughput::fold_rows(block.channel, {0, int(block.incoming.size())}, batch_size, team, warp);
    });
    warps.push_back([=, &block, &state] {
      SummingWarp warp{{{block, team}, state.summing, batch_size}, state.consumed};
      throughput::sum_items(block.channel, team, warp);
      if (--state.summing_warps == 0) state.consumed = throughput::kAllConsumed;
    });
  }
  warps.push_back([&] {
    block.channel.await_handshake();
    throughput::give_credit(block.channel, CreditingWarp{block.machine, state.consumed});
  });
}

}  // namespace jax_ep::model

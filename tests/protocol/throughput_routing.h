// What a throughput plan would work out for one channel, on the host.
#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "csrc/protocol/pipe_messages.h"
#include "tests/expect.h"

namespace jax_ep::model {

struct Item {
  int node;
  int token;  // On its own rank.
  int step;
  int pipe_row;
  std::vector<int> peers;  // The other local ranks that want it.
  int first_ticket;
};

struct Incoming {
  int sender;  // The local rank that offers the item.
  int item;
  int ticket;
};

using Chosen = std::vector<std::vector<std::set<int>>>;  // [rank][token]: ranks.

struct Routing {
  const Shape& shape;
  const Chosen chosen;
  const int tokens = chosen[0].size();
  const Schedule schedule{shape, tokens};
  // Each has an entry for each rank.
  std::vector<std::vector<RoundTokens>> leaving{chosen.size()}, arriving{chosen.size()};
  std::vector<std::vector<Item>> items{chosen.size()};
  std::vector<std::vector<Incoming>> incoming{chosen.size()};

  Routing(const Shape& shape, Chosen chosen) : shape(shape), chosen(std::move(chosen)) {
    find_visits();
    list_items();
  }

  int node_of(int rank) const { return rank / shape.ranks_per_node; }
  int relay_of(int rank, int node) const {
    return node * shape.ranks_per_node + rank % shape.ranks_per_node;
  }
  Visits own(int rank) const { return {shape, schedule.rounds(), leaving[rank].data()}; }
  Visits relayed(int rank) const { return {shape, schedule.rounds(), arriving[rank].data()}; }

  std::set<int> other_nodes(int rank, int token) const {
    std::set<int> nodes;
    for (const int each : chosen[rank][token]) nodes.insert(node_of(each));
    nodes.erase(node_of(rank));
    return nodes;
  }

 private:
  std::map<std::pair<int, int>, std::vector<int>> crossing_;  // [source, node]: tokens.

  void find_visits() {
    const int nodes = shape.num_nodes();
    for (auto& each : arriving) each.resize(schedule.rounds() * nodes);
    for (int rank = 0; rank < shape.num_ranks; ++rank) {
      for (int round = 0; round < schedule.rounds(); ++round) {
        for (int node = 0; node < nodes; ++node)
          leaving[rank].push_back({0, int(crossing_[{rank, node}].size())});
        for (int bit = 0, token = round * shape.round_tokens;
             bit < shape.round_tokens && token < tokens; ++bit, ++token) {
          for (const int node : other_nodes(rank, token)) {
            leaving[rank][round * nodes + node].tokens |= 1u << bit;
            crossing_[{rank, node}].push_back(token);
          }
        }
        for (int node = 0; node < nodes; ++node) {
          arriving[relay_of(rank, node)][round * nodes + node_of(rank)] =
              leaving[rank][round * nodes + node];
        }
      }
    }
  }

  // Its token is outside the call if the entry holds none.
  Item item_at(int index, int relay) {
    if (!shape.has_network()) return {0, index};
    const Schedule::Entry entry = schedule.entry(index, node_of(relay));
    if (entry.node == node_of(relay))
      return {entry.node, entry.round * shape.round_tokens + entry.row, entry.step};
    const int visit = relayed(relay).of_entry(entry);
    if (visit == Visits::kNone) return {entry.node, -1};
    return {entry.node, crossing_[{relay_of(relay, entry.node), node_of(relay)}].at(visit),
            entry.step, relayed(relay).pipe_row(visit, entry.node)};
  }

  void list_items() {
    std::vector<int> tickets(shape.num_ranks);
    for (int index = 0; index < schedule.size(); ++index) {
      for (int relay = 0; relay < shape.num_ranks; ++relay) {
        Item item = item_at(index, relay);
        if (item.token < 0 || item.token >= tokens) continue;
        item.first_ticket = tickets[relay];
        for (const int rank : chosen[relay_of(relay, item.node)][item.token]) {
          if (rank == relay || node_of(rank) != node_of(relay)) continue;
          item.peers.push_back(rank % shape.ranks_per_node);
          incoming[rank].push_back(
              {relay % shape.ranks_per_node, int(items[relay].size()), tickets[relay]++});
        }
        items[relay].push_back(item);
      }
    }
    size_t all = size_t(shape.num_ranks) * tokens;
    for (const auto& [pipe, visits] : crossing_) all += visits.size();
    for (const auto& each : items) all -= each.size();
    EXPECT(all == 0);
  }
};

}  // namespace jax_ep::model

// Throughput mode in the host model: it is exact, its messages are full, and its limits are tight.
#include <ranges>
#include <set>

#include "tests/expect.h"
#include "tests/protocol/throughput_cluster.h"

namespace jax_ep::model {
namespace {

constexpr Shape cluster_of(int ranks, int per_node, int round_tokens, int pipe_slots) {
  return {.num_ranks = ranks,
          .ranks_per_node = per_node,
          .round_tokens = round_tokens,
          .pipe_slots = pipe_slots};
}

void every_schedule_is_exact(int ranks, int per_node, int seeds) {
  for (int seed = 1; seed <= seeds; ++seed) {
    const int batch = kRing.num_slots - (seed - 1) % kRing.num_slots;
    const Shape shape = cluster_of(ranks, per_node, 1 + seed % 3, kMinPipeSlots + (seed - 1) % 5);
    EXPECT(Cluster(shape, Bug::kNone, seed).run(4, 50, batch) == Outcome::kExact);
  }
}

// Every token of every rank chooses them all.
Chosen all_choose(const std::set<int>& chosen, int ranks, int tokens) {
  return {size_t(ranks), std::vector(tokens, chosen)};
}

void one_node_may_take_every_token() {
  const Chosen chosen = all_choose({2, 3}, 8, 100);
  Cluster cluster(cluster_of(8, 2, 3, kMinPipeSlots), Bug::kNone, 1);
  EXPECT(cluster.run({chosen, chosen}, 0b10) == Outcome::kExact);
  // Six pipes carry 34 messages, and the other 18 an empty one. All 24 carry a greeting, and each
  // message has a release.
  EXPECT(cluster.sent().rows == 2 * 6 * 100 && cluster.sent().messages == 4 * (6 * 34 + 18 + 24));
}

// tests/tools/test_traffic.py requires the same figures of `jax-ep traffic`.
void messages_stay_full_on_32_nodes(bool combines) {
  Chosen chosen = all_choose({}, 32, 256);
  std::minstd_rand random(1);
  for (auto& token : chosen | std::views::join) {
    for (int k = 0; k < 8; ++k) token.insert(random() % 32);
  }
  Cluster cluster(cluster_of(32, 1, 7, kMinPipeSlots), Bug::kNone, 1);
  EXPECT(cluster.run({chosen}, combines) == Outcome::kExact);
  EXPECT(cluster.sent().rows == 57017 && cluster.sent().messages == 19098);
}

// Each short call therefore pays a link's delay only once.
void a_short_call_needs_no_release_of_the_one_before() {
  const Chosen chosen = all_choose({0, 1, 2}, 3, 2 * 3);
  Cluster cluster(cluster_of(3, 1, 3, kMinPipeSlots), Bug::kLoseCredit, 1);
  EXPECT(cluster.run({chosen, chosen}, 0b10) == Outcome::kExact);
}

// The model takes a message of another call for wrong data.
void different_calls_find_out_whatever_their_length(bool combines) {
  for (int tokens = 1; tokens < 40; ++tokens) {
    // Each rank waits for rows that the other has not planned to send.
    const Chosen even = all_choose({0}, 2, tokens), odd = all_choose({1}, 2, tokens + 1);
    Cluster cluster(cluster_of(2, 1, 2, 8), Bug::kNone, tokens);
    EXPECT(cluster.run_different_calls(even, odd, combines) == Outcome::kWrongData);
  }
}

void a_pipe_too_short_for_its_lag_is_stuck() {
  Cluster cluster(cluster_of(2, 1, 3, 2), Bug::kNone, 1);
  EXPECT(cluster.run({all_choose({0, 1}, 2, 50)}, 0b1) == Outcome::kDeadlock);
}

void a_batch_longer_than_the_ring_is_stuck() {
  Cluster cluster(cluster_of(8, 8, 2, kMinPipeSlots), Bug::kNone, 1);
  EXPECT(cluster.run(16, 50, kRing.num_slots + 1) == Outcome::kDeadlock);
}

// Nodes of one rank use only the pipes, and a single node only the rings.
void bugs_are_found(int per_node, bool combines) {
  const auto run = [&](Bug bug, unsigned seed) {
    Cluster cluster(cluster_of(8, per_node, 2, 8), bug, seed);
    return cluster.run(cluster.draw_calls(4, 50), combines ? 0b1111 : 0);
  };
  expect_each_bug_found(run, per_node == 8 ? Bug::kUnawaitedStore : Bug::kSignalFirst);
}

}  // namespace
}  // namespace jax_ep::model

int main() {
  using namespace jax_ep::model;
  RUN(every_schedule_is_exact(2, 1, 300));
  RUN(every_schedule_is_exact(3, 3, 100));
  RUN(every_schedule_is_exact(6, 3, 200));
  RUN(every_schedule_is_exact(8, 2, 100));
  RUN(every_schedule_is_exact(16, 1, 10));
  RUN(every_schedule_is_exact(144, 72, 2));
  RUN(every_schedule_is_exact(256, 8, 2));
  RUN(one_node_may_take_every_token());
  for (const bool combines : {false, true}) RUN(messages_stay_full_on_32_nodes(combines));
  RUN(a_short_call_needs_no_release_of_the_one_before());
  for (const bool combines : {false, true})
    RUN(different_calls_find_out_whatever_their_length(combines));
  RUN(a_pipe_too_short_for_its_lag_is_stuck());
  RUN(a_batch_longer_than_the_ring_is_stuck());
  for (const int per_node : {1, 2, 8}) {
    for (const bool combines : {false, true}) RUN(bugs_are_found(per_node, combines));
  }
}

// A throughput kernel's one pass over a token's terms builds the same tree of sums on every rank.
#include "csrc/protocol/sum_order.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "tests/expect.h"

namespace jax_ep {
namespace {

constexpr int kRanks = 6;

// A sum as text. Its first two terms commute, and rounding what is already rounded does nothing.
using Terms = std::vector<std::string>;

std::string rounded(Terms terms) {
  if (terms.size() == 1 && terms[0][0] == '(') return terms[0];
  if (terms.size() > 1 && terms[1] < terms[0]) std::swap(terms[0], terms[1]);
  std::string text = "(";
  for (const std::string& term : terms) text += term + " ";
  return text + ")";
}

struct SumKey {
  Reach reach;
  bool is_term;
};

struct Token {
  std::vector<int> ranks;  // Of each assignment, or -1.
  int node_size;

  // Whether the assignment is the first to name its run of `size` ranks.
  bool opens(int position, int size) const {
    return ranks[position] >= 0 && std::none_of(&ranks[0], &ranks[position], [&](int other) {
             return other >= 0 && other / size == ranks[position] / size;
           });
  }

  // The definition: the sum over the run of `size` ranks that holds `rank`.
  std::string sum(int rank, int size, int level) const {
    Terms terms;
    const int inner = level == 2 ? node_size : 1;
    for (int i = 0; i < std::ssize(ranks); ++i) {
      if (ranks[i] < 0 || ranks[i] / size != rank / size) continue;
      if (level == 0) terms.push_back(std::to_string(i));
      if (level > 0 && opens(i, inner)) terms.push_back(sum(ranks[i], inner, level - 1));
    }
    return rounded(terms);
  }

  SumKey key(int position, int own) const {
    const int rank = ranks[position];
    if (rank < 0) return {Reach::kNowhere, false};
    if (rank == own) return {Reach::kOwnRank, true};
    if (rank / node_size == own / node_size) return {Reach::kOwnNode, opens(position, 1)};
    return {Reach::kOtherNode, opens(position, node_size)};
  }

  SumPlace place(int position, int own) const {
    const auto [reach, is_term] = key(position, own);
    return place_in_sum(position, is_term, ranks.size(), [&](int first) {
      SumMasks masks{};
      for (int i = 0; i < 32 && first + i < std::ssize(ranks); ++i) {
        const SumKey other = key(first + i, own);
        masks.inner |= uint32_t{other.reach < reach} << i;
        masks.alike |= uint32_t{other.reach == reach} << i;
        masks.terms |= uint32_t{other.is_term} << i;
      }
      return masks;
    });
  }

  std::string in_one_pass(int own) const {
    const int top_k = ranks.size();
    std::vector<std::pair<int, int>> order(top_k, {-1, 0});
    for (int i = 0; i < top_k; ++i) {
      const auto [place, steps] = this->place(i, own);
      EXPECT(std::exchange(order.at(place), {i, steps}).first == -1);
    }
    Terms terms;
    std::string stash, result;
    for (const auto& [i, steps] : order) {
      const auto [reach, is_term] = key(i, own);
      if (!is_term) continue;
      terms.push_back(reach == Reach::kOwnRank   ? std::to_string(i)
                      : reach == Reach::kOwnNode ? sum(ranks[i], 1, 0)
                                                 : sum(ranks[i], node_size, 1));
      if (steps & kRecalls) terms.push_back(stash);
      if (steps & kStashes) stash = rounded(std::exchange(terms, {}));
      if (steps & kCloses) result += rounded(std::exchange(terms, {}));
    }
    return result;
  }
};

void every_rank_builds_the_sum_of_the_definition(int node_size) {
  std::minstd_rand random(node_size);
  for (int trial = 0; trial < 2000; ++trial) {
    const bool is_long = trial % 8 == 0;  // It takes several masks.
    Token token{std::vector<int>(1 + random() % (is_long ? 100 : 9)), node_size};
    for (int& rank : token.ranks)
      rank = is_long && random() % 8 ? -1 : int(random() % (kRanks + 1)) - 1;
    token.ranks[random() % token.ranks.size()] = random() % kRanks;
    for (int own = 0; own < kRanks; ++own)
      EXPECT(token.in_one_pass(own) == token.sum(0, kRanks, 2));
  }
}

void a_token_with_no_terms_closes_once() {
  const Token token{std::vector<int>(40, -1), 1};
  for (int i = 0; i < 40; ++i) EXPECT(token.place(i, 0).steps == (i == 0 ? kCloses : 0));
}

}  // namespace
}  // namespace jax_ep

int main() {
  using namespace jax_ep;
  for (const int node_size : {1, 2, 3, 6})
    RUN(every_rank_builds_the_sum_of_the_definition(node_size));
  RUN(a_token_with_no_terms_closes_once());
}

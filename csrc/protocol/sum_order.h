// The one order of combine's sums, in both modes. A rank sums a token's rows, a node its ranks'
// sums and the token's own rank the nodes', each in the order in which the token's ids first name
// them. Every sum runs in float32 and is then rounded, wherever it is taken. So the bits do not
// depend on which rank or node is the token's own.
//
// Latency mode's ranks all send their sums home, even to themselves. A throughput kernel takes up
// to three of these sums in one pass, with one accumulator: it takes the innermost first, stashes
// the rounded result, and recalls that at its place in the next.
#pragma once

namespace jax_ep {

// Where an assignment goes, as seen from the rank that sums.
enum class Reach { kOwnRank, kOwnNode, kOtherNode, kNowhere };

struct SumKey {
  Reach reach;
  bool is_term;  // Else it adds nothing, though it may be the first to name its rank or node.
};

// What follows the addition of a term, in this order.
enum SumStep { kRecalls = 1, kStashes = 2, kCloses = 4 };

struct SumPlace {
  int place;  // Among the token's assignments, in the order of summing.
  int steps;  // A mask of `SumStep`.
};

// `key_at(position)` describes each of the token's assignments.
template <typename KeyAt>
constexpr SumPlace place_in_sum(int position, int top_k, KeyAt key_at) {
  const SumKey own = key_at(position);
  int place = 0, first_inner = top_k, next_term = top_k;
  bool has_inner = false, has_outer = false, is_first_term = true;
  for (int i = top_k - 1; i >= 0; --i) {
    const SumKey other = key_at(i);
    if (other.reach < own.reach) {
      ++place, first_inner = i, has_inner |= other.is_term;
    } else if (other.reach > own.reach) {
      has_outer |= other.is_term;
    } else if (i < position) {
      ++place, is_first_term &= !other.is_term;
    } else if (i > position && other.is_term) {
      next_term = i;
    }
  }
  if (!own.is_term) return {place, 0};
  // The first two terms of a sum commute, so a stash that leads can follow the first.
  const bool recalls =
      has_inner && first_inner < next_term && (position < first_inner || is_first_term);
  return {place, recalls * kRecalls | (next_term < top_k ? 0 : has_outer ? kStashes : kCloses)};
}

}  // namespace jax_ep

// The one order of combine's sums, in both modes. A rank sums a token's rows, a node its ranks'
// sums and the token's own rank the nodes', each in the order in which the token's ids first name
// them. Every sum runs in float32 and is then rounded, wherever it is taken. So the bits do not
// depend on which rank or node is the token's own.
//
// Latency mode's ranks all send their sums home, even to themselves. A throughput kernel takes up
// to three of these sums in one pass, with one accumulator: it takes the innermost first, stashes
// the rounded result, and recalls that at its place in the next.
#pragma once

#include <cstdint>

#include "csrc/wire/bits.h"

namespace jax_ep {

// Where an assignment goes, as seen from the rank that sums.
enum class Reach { kOwnRank, kOwnNode, kOtherNode, kNowhere };

// Masks over up to 32 of a token's assignments, as seen from one of them.
struct SumMasks {
  uint32_t inner;  // Those with a nearer `Reach` than its own. `alike` has those with the same.
  uint32_t alike;
  // Those that add something. The rest may still be the first to name a rank or a node.
  uint32_t terms;
};

// What follows the addition of a term, in this order.
enum SumStep { kRecalls = 1, kStashes = 2, kCloses = 4 };

struct SumPlace {
  int place;  // Its index among the token's assignments, in the order of summing.
  int steps;  // A mask of `SumStep`.
};

// `masks_from(first)` describes the token's assignments from position `first` on. A token with no
// terms closes at its first place.
template <typename MasksFrom>
constexpr SumPlace place_in_sum(int position, bool is_term, int top_k, MasksFrom masks_from) {
  int place = 0, first_inner = top_k, next_term = top_k;
  bool has_terms = false, has_inner = false, has_outer = false, is_first_term = true;
  for (int first = (top_k - 1) & -32; first >= 0; first -= 32) {
    const auto [inner, alike, terms] = masks_from(first);
    const uint32_t before = alike & low_bits(position - first);
    const uint32_t later_terms = alike & terms & ~low_bits(position + 1 - first);
    place += count_bits(inner | before);
    if (inner) first_inner = first + lowest_bit(inner);
    if (later_terms) next_term = first + lowest_bit(later_terms);
    has_terms |= terms != 0;
    has_inner |= (terms & inner) != 0;
    has_outer |= (terms & ~inner & ~alike) != 0;
    is_first_term &= (terms & before) == 0;
  }
  if (!is_term) return {place, place == 0 && !has_terms ? kCloses : 0};
  // The first two terms of a sum commute, so a stash that belongs first can be added second.
  const bool recalls =
      has_inner && first_inner < next_term && (position < first_inner || is_first_term);
  return {place, recalls * kRecalls | (next_term < top_k ? 0 : has_outer ? kStashes : kCloses)};
}

}  // namespace jax_ep

// The tiling of a call's product.
#pragma once

#include "csrc/gemm/call.h"
#include "csrc/gemm/scheduler/tiles.h"

namespace jax_ep::gemm {

// For `rows @ weights`, with `column_tiles` tiles across the result.
inline Tiling tile_rows(const Call& call, const Array& rows, int column_tiles) {
  return {call["sizes"], call.num_groups(), rows.size(0), column_tiles, rows.size(1),
          false,         call.zero_tail};
}

// For `left.T @ right` over each group's rows, of which there are at most `num_rows` in all.
inline Tiling tile_outer_products(const Call& call, int num_rows, int column_tiles) {
  return {call["sizes"],
          call.num_groups(),
          num_rows,
          column_tiles,
          call.joined("result").home.size(1),
          true,
          false};
}

// "bounds" is [L + 1, parts], and says where the groups begin in each part. A group's size is the
// sum of its rows in each part, rounded up to whole steps.
inline PartBounds part_bounds(const Call& call) {
  const int count = call["bounds"].size(1);
  if (count > kMaxLayerParts) throw std::invalid_argument("a sum has too many parts");
  return {call["bounds"], count};
}

}  // namespace jax_ep::gemm

// Which tile of a grouped product each ticket stands for. Two blocks, a pair, share a ticket, and
// their tiles share the rows or the columns, so that one copy can serve both.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "csrc/wire/shape.h"

namespace jax_ep::gemm {

inline constexpr int kTileRows = 128;
inline constexpr int kPair = 2;
// Tickets cross a band of this many tiles' rows before they go down, so the band stays in L2.
inline constexpr int kBandTiles = 16;

// Tiles are laid from the end of a group, since a copy can leave out only its first rows.
struct Tile {
  int group;
  int row;  // The tile has the result's rows [row + skip, row + kTileRows).
  int skip = kTileRows;
  int column_tile;  // The second of a pair may lie past the last column.
  int first;        // The sum runs over [first, end). If that is empty, the tile is zeros.
  int end;
  bool shares_rows;

  constexpr bool exists() const { return skip < kTileRows; }
  constexpr int steps(int depth) const { return std::max(ceil_div(end - first, depth), 1); }
};

struct Tiling {
  const int32_t* sizes;  // Negative ones count as 0, and groups end with the rows.
  int num_groups;
  int num_rows;
  int column_tiles;
  int left_columns;
  bool sums_rows;  // Whether a group's result is [left_columns, N], and not [its rows, N].
  bool zero_tail;  // Whether the rows after the last group are one more group, with an empty sum.

  int most_tickets() const {
    const int64_t row_tiles = sums_rows ? int64_t{num_groups} * ceil_div(left_columns, kTileRows)
                                        : num_groups + ceil_div(num_rows, kTileRows);
    const int64_t tickets = row_tiles * ceil_div(column_tiles, kPair);
    if (tickets >= 1 << 29) throw std::invalid_argument("a grouped product has over 2^30 tiles");
    return tickets;
  }
};

// Walks over the groups once, so tickets must rise. A reference to a host constant, as `std::min`
// would take, compiles to a trap in a kernel.
class TileFinder {
 public:
  constexpr explicit TileFinder(const Tiling& tiling) : tiling_(tiling) {}

  // After the last ticket, a tile that does not exist.
  constexpr Tile find(int ticket, int member) {
    while (ticket >= first_ticket_ + tickets(row_tiles_)) {
      if (group_ + 1 == tiling_.num_groups + tiling_.zero_tail) return {};
      next_group();
    }
    const int index = ticket - first_ticket_, in_band = index % tickets(kBandTiles);
    const int before = index / tickets(kBandTiles) * kBandTiles;
    const int height = std::min(row_tiles_ - before, int{kBandTiles});
    // Two columns take a ticket for each of the band's rows, and a last column alone half as many.
    const int left = in_band / height * kPair;
    const int down = in_band % height * (left + 1 == tiling_.column_tiles ? kPair : 1);

    const bool shares_rows = down == height - 1 && height % kPair;
    const int place = before + (shares_rows ? down : down - down % kPair + member);
    const int row = result_rows() - (place + 1) * kTileRows, skip = std::max(-row, 0);
    const int column = left + (shares_rows ? member : down % kPair), depth = tiling_.left_columns;
    if (tiling_.sums_rows) return {group_, row, skip, column, start_, end_, shares_rows};
    return {group_, start_ + row, skip, column, is_tail() ? depth : 0, depth, shares_rows};
  }

 private:
  constexpr void next_group() {
    first_ticket_ += tickets(row_tiles_);
    ++group_;
    start_ = end_;
    const int left = tiling_.num_rows - start_;
    end_ += is_tail() ? left : std::min(std::max(tiling_.sizes[group_], 0), left);
    row_tiles_ = ceil_div(result_rows(), kTileRows);
  }

  constexpr bool is_tail() const { return group_ == tiling_.num_groups; }
  constexpr int result_rows() const {
    return tiling_.sums_rows ? tiling_.left_columns : end_ - start_;
  }
  constexpr int tickets(int row_tiles) const {
    return ceil_div(row_tiles * tiling_.column_tiles, kPair);
  }

  const Tiling& tiling_;
  int group_ = -1;
  int start_ = 0;
  int end_ = 0;
  int row_tiles_ = 0;
  int first_ticket_ = 0;
};

// Where the groups lie in several arrays of rows. A sum over a group's rows goes through the parts
// in turn, in steps of kDepth rows. In each part, its first step is the short one.
struct PartBounds {
  struct Step {
    int part;
    int row;
    int begin;  // Rows before it count as zeros.
  };

  const int32_t* bounds;  // [groups + 1, count]
  int count;

  // A group with no rows at all has one step of zeros.
  template <int kDepth>
  constexpr Step find(int group, int step) const {
    for (int part = 0;; ++part) {
      const int begin = bounds[group * count + part], end = bounds[(group + 1) * count + part];
      const int steps = ceil_div(end - begin, kDepth);
      if (step < steps || part + 1 == count)
        return {part, end - std::max(steps - step, 1) * kDepth, begin};
      step -= steps;
    }
  }
};

}  // namespace jax_ep::gemm

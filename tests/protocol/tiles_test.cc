// The tickets of a grouped product.
#include "csrc/gemm/scheduler/tiles.h"

#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "tests/expect.h"

namespace jax_ep::gemm {
namespace {

using Key = std::tuple<int, int, int, int, int, int>;  // As Tile's first members.

std::set<Key> every_tile(const Tiling& tiling) {
  std::set<Key> tiles;
  const int depth = tiling.left_columns;
  for (int group = 0, start = 0; group < tiling.num_groups + tiling.zero_tail; ++group) {
    const bool is_tail = group == tiling.num_groups;
    const int64_t size = is_tail ? tiling.num_rows : std::max(tiling.sizes[group], 0);
    const int end = std::min<int64_t>(start + size, tiling.num_rows);
    const auto [top, bottom] = tiling.sums_rows ? std::pair(0, depth) : std::pair(start, end);
    const auto [first, last] =
        tiling.sums_rows ? std::pair(start, end) : std::pair(is_tail ? depth : 0, depth);
    for (int row = bottom - kTileRows; row + kTileRows > top; row -= kTileRows) {
      for (int column = 0; column < tiling.column_tiles; ++column)
        tiles.emplace(group, row, std::max(top - row, 0), column, first, last);
    }
    start = end;
  }
  return tiles;
}

void check(const Tiling& tiling) {
  std::set<Key> missing = every_tile(tiling);
  TileFinder finder(tiling);
  for (int ticket = 0;; ++ticket) {
    const Tile a = finder.find(ticket, 0), b = finder.find(ticket, 1);
    EXPECT(a.exists() == b.exists());
    if (!a.exists()) break;
    EXPECT(ticket < tiling.most_tickets());
    // Or one block would get the other's copy, or wait for a step that it never takes.
    EXPECT(a.shares_rows == b.shares_rows && a.group == b.group);
    EXPECT(a.first == b.first && a.end == b.end);
    EXPECT(a.shares_rows ? a.row == b.row && a.skip == b.skip : a.column_tile == b.column_tile);
    for (const Tile& t : {a, b}) {
      const bool is_spare = t.shares_rows && t.column_tile == tiling.column_tiles;
      EXPECT(is_spare || missing.erase({t.group, t.row, t.skip, t.column_tile, t.first, t.end}));
    }
    EXPECT(TileFinder(tiling).find(ticket, 1).row == b.row);  // A pair sees only some tickets.
  }
  EXPECT(missing.empty());
}

void each_tile_has_one_ticket() {
  std::mt19937 random(0);
  const int choices[] = {-5, 0, 0, 1, 64, 127, 128, 129, 300, 2048, 2049, 4500, INT32_MAX};
  for (int trial = 0; trial < 1000; ++trial) {
    std::vector<int32_t> sizes(1 + random() % 6);
    for (int32_t& size : sizes) size = choices[random() % std::size(choices)];
    const bool sums_rows = trial % 3 == 0;
    check({sizes.data(), int(sizes.size()), int(1 + random() % 9000), int(1 + random() % 5),
           int(8 + random() % 600 * 8), sums_rows, trial % 3 == 1});
  }
}

}  // namespace
}  // namespace jax_ep::gemm

int main() { RUN(jax_ep::gemm::each_tile_has_one_ticket()); }

// How rows of any number and width are cut and packed to fit a slot. Each piece is one launch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "csrc/wire/shape.h"

namespace jax_ep {

// An array that a call reads and the array that it writes, both of dense rows.
struct Transfer {
  const std::byte* from;
  std::byte* to;
  int64_t row_bytes;
};

// Some columns of a transfer, and where in a slot they go.
struct Slab {
  const std::byte* from;
  std::byte* to;
  int64_t stride;
  int bytes;
  int offset;
};

// The slabs that travel together in one slot: values and their scales, say.
struct Parcel {
  static constexpr int kMaxSlabs = 4;

  Slab slabs[kMaxSlabs];
  int num_slabs;
  int bytes;

  constexpr const Slab* begin() const { return slabs; }
  constexpr const Slab* end() const { return slabs + num_slabs; }
};

// The fewest slabs that fit a slot, of about equal width.
inline std::vector<Slab> split_into_slabs(const Transfer& transfer) {
  const auto [from, to, row_bytes] = transfer;
  if (row_bytes == 0) return {};
  const int64_t count = ceil_div<int64_t>(row_bytes, kMaxSlotBytes);
  const int64_t width = round_up<int64_t>(ceil_div(row_bytes, count), 128);

  std::vector<Slab> slabs;
  for (int64_t column = 0; column < row_bytes; column += width) {
    slabs.push_back(
        {from + column, to + column, row_bytes, int(std::min(width, row_bytes - column)), 0});
  }
  return slabs;
}

inline std::vector<Parcel> pack(std::span<const Transfer> transfers) {
  std::vector<Parcel> parcels;
  for (const Transfer& transfer : transfers) {
    for (Slab slab : split_into_slabs(transfer)) {
      if (parcels.empty() || parcels.back().num_slabs == Parcel::kMaxSlabs ||
          parcels.back().bytes + slab.bytes > kMaxSlotBytes) {
        parcels.emplace_back();
      }
      Parcel& parcel = parcels.back();
      slab.offset = parcel.bytes;
      parcel.slabs[parcel.num_slabs++] = slab;
      parcel.bytes += round_up(slab.bytes, kVectorBytes);
    }
  }
  return parcels;
}

}  // namespace jax_ep

// How rows of any number and width are cut and packed to fit a slot. Each parcel is one launch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "csrc/protocol/stamps.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

enum class Element { kFloat32, kFloat16, kBFloat16 };

constexpr int size_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

inline constexpr int kScaleBlock = 128;  // FP8 values that share a scale.

// Some columns of an array that a call reads, and of the array that it writes.
struct Slab {
  const std::byte* from;
  std::byte* to;
  int64_t stride;
  int64_t bytes;
  int offset = 0;        // In a slot.
  uint32_t padding = 0;  // Each word of a row that holds no token.

  constexpr const std::byte* input(int row) const { return from + row * stride; }
  constexpr std::byte* output(int row) const { return to + row * stride; }
};

// Values that become FP8 as they are loaded.
struct Quantized {
  const std::byte* from;
  int64_t stride;
  int64_t count;  // 0 if there are none.
  Element element;
  bool power_of_two;

  constexpr Slab slab() const { return {from, nullptr, stride, count * size_of(element)}; }
};

// The slabs that travel together in one slot. With `quantized`, they are its values and scales.
struct Parcel {
  static constexpr int kMaxSlabs = 4;

  Slab slabs[kMaxSlabs];
  int num_slabs;
  int bytes;
  Quantized quantized;

  constexpr const Slab* begin() const { return slabs; }
  constexpr const Slab* end() const { return slabs + num_slabs; }

  // What it needs of shared memory.
  constexpr int stage_bytes() const {
    return round_up<int>(std::max<int>(bytes, quantized.slab().bytes), 128);
  }

  // All that decides how ranks read each other's slots.
  constexpr Signature signature(Operation operation, int tokens, int rows, int kind) const {
    return sign(operation, tokens,
                {rows, kind, num_slabs, bytes, slabs[0].stride, quantized.count,
                 int(quantized.element), quantized.power_of_two});
  }

  constexpr void add(Slab slab) {
    slab.offset = bytes;
    slabs[num_slabs++] = slab;
    bytes += round_up<int>(slab.bytes, kVectorBytes);
  }
};

// All that one call moves.
struct Cargo {
  std::vector<Slab> slabs;
  Quantized quantized = {};
};

// Calls `visit(begin, size)` for the fewest pieces of at most `limit`, of about equal size.
template <typename Visit>
void for_each_piece(int64_t size, int64_t limit, Visit visit) {
  if (size == 0) return;
  const int64_t each = round_up<int64_t>(ceil_div(size, ceil_div(size, limit / 128 * 128)), 128);
  for (int64_t begin = 0; begin < size; begin += each) visit(begin, std::min(each, size - begin));
}

constexpr Slab columns_of(Slab slab, int64_t begin, int64_t bytes) {
  return {slab.from ? slab.from + begin : nullptr,
          slab.to ? slab.to + begin : nullptr,
          slab.stride,
          bytes,
          0,
          slab.padding};
}

inline std::vector<Parcel> pack_quantized(const Cargo& cargo, int limit) {
  const Quantized& whole = cargo.quantized;
  const int element = size_of(whole.element);
  const int blocks = (limit - kVectorBytes) / (kScaleBlock + sizeof(float));
  std::vector<Parcel> parcels;
  for_each_piece(whole.count, std::min(blocks * kScaleBlock, kMaxSlotBytes / element),
                 [&](int64_t begin, int64_t count) {
                   const auto scale_bytes = [](int64_t values) {
                     return 4 * ceil_div<int64_t>(values, kScaleBlock);
                   };
                   Parcel& parcel = parcels.emplace_back();
                   parcel.quantized = {whole.from + begin * element, whole.stride, count,
                                       whole.element, whole.power_of_two};
                   parcel.add(columns_of(cargo.slabs[0], begin, count));
                   parcel.add(columns_of(cargo.slabs[1], scale_bytes(begin), scale_bytes(count)));
                 });
  return parcels;
}

// `limit` is a multiple of 128, from 256 to kMaxSlotBytes. No parcel holds two pieces of one slab.
inline std::vector<Parcel> pack(const Cargo& cargo, int limit) {
  if (cargo.quantized.count > 0) return pack_quantized(cargo, limit);
  std::vector<Parcel> parcels;
  for (const Slab& slab : cargo.slabs) {
    for_each_piece(slab.bytes, limit, [&](int64_t begin, int64_t bytes) {
      if (parcels.empty() || begin > 0 || parcels.back().num_slabs == Parcel::kMaxSlabs ||
          parcels.back().bytes + bytes > limit) {
        parcels.emplace_back();
      }
      parcels.back().add(columns_of(slab, begin, bytes));
    });
  }
  return parcels;
}

// The same columns, in narrower parcels.
inline std::vector<Parcel> repack(const Parcel& parcel, int limit) {
  return pack({{parcel.begin(), parcel.end()}, parcel.quantized}, limit);
}

}  // namespace jax_ep

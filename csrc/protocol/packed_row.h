// How rows of any number and width are cut and packed to fit a slot. Each packed row is one launch.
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
struct Columns {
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

  constexpr Columns columns() const { return {from, nullptr, stride, count * size_of(element)}; }
};

// The columns that travel together in one slot. With `quantized`, they are its values and scales.
struct PackedRow {
  static constexpr int kMaxParts = 4;

  Columns parts[kMaxParts];
  int num_parts;
  int bytes;
  Quantized quantized;

  constexpr const Columns* begin() const { return parts; }
  constexpr const Columns* end() const { return parts + num_parts; }

  // What it needs of shared memory.
  constexpr int stage_bytes() const {
    return round_up<int>(std::max<int>(bytes, quantized.columns().bytes), 128);
  }

  // All that decides how ranks read each other's slots.
  constexpr Signature signature(Operation operation, int tokens, int rows, int kind) const {
    return sign(operation, tokens,
                {rows, kind, num_parts, bytes, parts[0].stride, quantized.count,
                 int(quantized.element), quantized.power_of_two});
  }

  constexpr void add(Columns columns) {
    columns.offset = bytes;
    parts[num_parts++] = columns;
    bytes += round_up<int>(columns.bytes, kVectorBytes);
  }
};

// All that one call moves.
struct Payload {
  std::vector<Columns> parts;
  Quantized quantized = {};
};

// Calls `visit(begin, size)` for the fewest pieces of at most `limit`, of about equal size.
template <typename Visit>
void for_each_piece(int64_t size, int64_t limit, Visit visit) {
  if (size == 0) return;
  const int64_t each = round_up<int64_t>(ceil_div(size, ceil_div(size, limit / 128 * 128)), 128);
  for (int64_t begin = 0; begin < size; begin += each) visit(begin, std::min(each, size - begin));
}

constexpr Columns slice(Columns columns, int64_t begin, int64_t bytes) {
  return {columns.from ? columns.from + begin : nullptr,
          columns.to ? columns.to + begin : nullptr,
          columns.stride,
          bytes,
          0,
          columns.padding};
}

inline std::vector<PackedRow> pack_quantized(const Payload& payload, int limit) {
  const Quantized& whole = payload.quantized;
  const int element = size_of(whole.element);
  const int blocks = (limit - kVectorBytes) / (kScaleBlock + sizeof(float));
  std::vector<PackedRow> packed_rows;
  for_each_piece(whole.count, std::min(blocks * kScaleBlock, kMaxSlotBytes / element),
                 [&](int64_t begin, int64_t count) {
                   const auto scale_bytes = [](int64_t values) {
                     return 4 * ceil_div<int64_t>(values, kScaleBlock);
                   };
                   PackedRow& packed = packed_rows.emplace_back();
                   packed.quantized = {whole.from + begin * element, whole.stride, count,
                                       whole.element, whole.power_of_two};
                   packed.add(slice(payload.parts[0], begin, count));
                   packed.add(slice(payload.parts[1], scale_bytes(begin), scale_bytes(count)));
                 });
  return packed_rows;
}

// `limit` is a multiple of 128, from 256 to kMaxSlotBytes. No packed row holds two pieces of one
// slab.
inline std::vector<PackedRow> pack(const Payload& payload, int limit) {
  if (payload.quantized.count > 0) return pack_quantized(payload, limit);
  std::vector<PackedRow> packed_rows;
  for (const Columns& columns : payload.parts) {
    for_each_piece(columns.bytes, limit, [&](int64_t begin, int64_t bytes) {
      if (packed_rows.empty() || begin > 0 ||
          packed_rows.back().num_parts == PackedRow::kMaxParts ||
          packed_rows.back().bytes + bytes > limit) {
        packed_rows.emplace_back();
      }
      packed_rows.back().add(slice(columns, begin, bytes));
    });
  }
  return packed_rows;
}

// The same columns, in narrower parcels.
inline std::vector<PackedRow> repack(const PackedRow& packed, int limit) {
  return pack({{packed.begin(), packed.end()}, packed.quantized}, limit);
}

}  // namespace jax_ep

// A packed row is the columns of a token's arrays that travel in one slot, and so in one launch.
// Each array's columns are one field of it. jax_ep/_backends/packing.py decides how rows are cut
// and packed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

#include "csrc/protocol/stamps.h"
#include "csrc/wire/shape.h"

namespace jax_ep {

enum class Element { kFloat32, kFloat16, kBFloat16 };

constexpr int size_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

// Some columns of an array that a call reads, and of the array that it writes.
struct Columns {
  const std::byte* from;
  std::byte* to;
  int64_t stride;
  int64_t bytes;
  int offset = 0;        // Where the field begins in a slot.
  uint32_t padding = 0;  // The word that fills a row which holds no token.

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

// If it is `quantized`, its two fields are the FP8 values and their scales.
struct PackedRow {
  Columns fields[kMaxFields];
  int num_fields;
  int bytes;
  Quantized quantized;

  constexpr const Columns* begin() const { return fields; }
  constexpr const Columns* end() const { return fields + num_fields; }

  constexpr bool fits(int64_t slot_bytes) const {
    return bytes <= slot_bytes && stage_bytes() <= kMaxSlotBytes;
  }

  // The shared memory that it needs, before or after it is quantised.
  constexpr int stage_bytes() const {
    return round_up<int>(std::max<int>(bytes, quantized.columns().bytes), kLineBytes);
  }

  // This covers everything that decides how ranks read each other's slots.
  constexpr Signature signature(Operation operation, int tokens, int rows, int kind) const {
    return sign(operation, tokens,
                {rows, kind, num_fields, bytes, fields[0].stride, quantized.count,
                 int(quantized.element), quantized.power_of_two});
  }

  constexpr void add(Columns columns) {
    columns.offset = bytes;
    fields[num_fields++] = columns;
    bytes += round_up<int>(columns.bytes, kVectorBytes);
  }
};

// All that one call moves.
struct Payload {
  std::vector<Columns> arrays;
  Quantized quantized = {};  // If there are any, the arrays are their FP8 values and scales.
};

// Some bytes of each row of one array. Pieces come in the order of their packed rows.
struct Piece {
  int64_t packed_row;
  int64_t array;
  int64_t begin;
  int64_t bytes;
};

inline std::vector<PackedRow> pack(const Payload& payload, std::span<const Piece> pieces) {
  std::vector<PackedRow> rows;
  for (const auto [number, array, begin, bytes] : pieces) {
    if (number == std::ssize(rows)) rows.emplace_back();
    PackedRow& row = rows.at(number);
    const Columns& whole = payload.arrays.at(array);
    if (begin + bytes > whole.bytes || row.num_fields == kMaxFields)
      throw std::invalid_argument("a piece lies outside its array or its packed row");
    row.add({.from = whole.from ? whole.from + begin : nullptr,
             .to = whole.to ? whole.to + begin : nullptr,
             .stride = whole.stride,
             .bytes = bytes,
             .padding = whole.padding});
    if (payload.quantized.count > 0 && array == 0) {
      row.quantized = payload.quantized;
      row.quantized.from += begin * size_of(row.quantized.element);
      row.quantized.count = bytes;
    }
  }
  return rows;
}

}  // namespace jax_ep

// Operands as the copy engine sees them: in boxes of 64 lines of 128 bytes, swizzled. What lies
// outside an operand is not read, and arrives as zeros.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "csrc/wire/shape.h"

namespace jax_ep::experts {

inline constexpr int kBoxLines = 64;
inline constexpr int kBoxBytes = kBoxLines * kLineBytes;

struct Box {
  const CUtensorMap* map;
  int x, y, z;
};

// [groups, rows, columns]
class Stack {
 public:
  Stack(const void* data, int element_bytes, int groups, int rows, int columns);

  constexpr Box box(int group, int row, int column) const { return {&map_, column, row, group}; }

 private:
  CUtensorMap map_;
};

// [rows, columns], where a box may end at any row. One map serves all groups: z picks a window of
// the 64 rows before row z, and the box starts so late in it that its surplus lines fall outside.
// Triton's ragged descriptors use the same idea.
class Rows {
 public:
  Rows(const void* data, int element_bytes, int rows, int columns);

  constexpr Box box(int row, int end, int column) const {
    const int lines = std::min(std::max(end - row, 0), int{kBoxLines});
    return {&map_, column, kBoxLines - lines, row + lines};
  }

 private:
  CUtensorMap map_;
};

}  // namespace jax_ep::experts

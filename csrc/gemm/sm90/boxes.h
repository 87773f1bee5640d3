// Operands as TMA copies them: in swizzled boxes of 64 rows of 128 bytes. What lies
// outside an operand is not read, and arrives as zeros.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "csrc/gemm/call.h"
#include "csrc/wire/shape.h"

namespace jax_ep::gemm {

inline constexpr int kBoxBytes = kBoxLines * kLineBytes;

struct Box {
  const CUtensorMap* map;
  int x, y, z;
};

struct Lines {
  int bytes = kLineBytes;   // Shorter lines are not swizzled.
  bool reads_ahead = true;  // Whether a copy also brings the 128 bytes beside a line to L2.
};

// [groups, rows, columns]
class Matrices {
 public:
  Matrices() = default;
  Matrices(const Array& array, int element_bytes, Lines lines = {});

  constexpr Box box(int group, int row, int column) const { return {&map_, column, row, group}; }

 private:
  CUtensorMap map_;
};

// The same, with the last groups perhaps in an array of their own.
class Stack {
 public:
  Stack(const Joined& arrays, int element_bytes, Lines lines = {});

  constexpr Box box(int group, int row, int column) const {
    if (group < split_) return home_.box(group, row, column);
    return borrowed_.box(group - split_, row, column);
  }

 private:
  Matrices home_;
  Matrices borrowed_{};
  int split_;
};

// [rows, columns], where a box may leave out its first rows. One map serves all groups: z picks the
// window of 64 rows from row z on, and those lines of the box lie before the window. Triton's
// ragged descriptors use the same idea.
class Rows {
 public:
  Rows() = default;
  Rows(const Array& array, int element_bytes);

  // Rows before `begin` arrive as zeros.
  constexpr Box box(int row, int begin, int column) const {
    const int window = std::max(row, begin);
    return {&map_, column, row - window, window};
  }

 private:
  CUtensorMap map_;
};

// A result of [rows, columns] or [groups, rows, columns], as TMA stores it: in swizzled boxes of
// kLines rows. A store cannot begin outside its array, so here a box leaves out its last lines. It
// begins `skip` lines into a window of kLines rows, and those lines then lie after the window.
class ResultRows {
 public:
  static constexpr int kLines = 16;

  ResultRows() = default;
  ResultRows(const Joined& arrays, int element_bytes);

  // For the rows [row + skip, row + kLines), from the column at `byte` on.
  constexpr Box box(int group, int row, int skip, int byte) const {
    const bool is_home = group < split_;
    const int window = (is_home ? group : group - split_) * group_rows_ + row + kLines;
    return {&maps_[!is_home], byte, skip, window};
  }

 private:
  CUtensorMap maps_[2]{};
  int split_;
  int group_rows_;  // 0 if all groups share the rows.
};

}  // namespace jax_ep::gemm

// Where each group's matrix lies.
#pragma once

#include "csrc/gemm/call.h"

namespace jax_ep::gemm {

template <typename T>
class GroupMatrices {
 public:
  // All groups share an array of two axes.
  explicit GroupMatrices(const Joined& arrays)
      : home_(arrays.home),
        split_(arrays.split()),
        rows_(arrays.home.shape.size() == 3 ? arrays.home.size(1) : 0),
        columns_(arrays.home.size(arrays.home.shape.size() - 1)) {
    if (T* borrowed = arrays.borrowed)
      gap_ = borrowed - (home_ + int64_t{split_} * rows_ * columns_);
  }

  constexpr int columns() const { return columns_; }

  // An epilogue calls this for every vector, so it has no branch.
  __device__ T* at(int group, int row, int column) const {
    const int64_t offset = (int64_t{group} * rows_ + row) * columns_ + column;
    return home_ + offset + (group < split_ ? 0 : gap_);
  }

 private:
  T* home_;
  int64_t gap_ = 0;  // From the end of the first array to the second.
  int split_;
  int rows_;
  int columns_;
};

}  // namespace jax_ep::gemm

// Where each group's matrix lies.
#pragma once

#include "csrc/gemm/call.h"

namespace jax_ep::gemm {

template <typename T>
class GroupMatrices {
 public:
  // All groups share an array of two axes.
  explicit GroupMatrices(const Joined& arrays)
      : home_(arrays.home), borrowed_(arrays.borrowed), split_(arrays.split()) {
    if (arrays.home.shape.size() == 3) size_ = int64_t{arrays.home.size(1)} * arrays.home.size(2);
  }

  __device__ T* operator[](int group) const {
    return group < split_ ? home_ + group * size_ : borrowed_ + (group - split_) * size_;
  }

 private:
  T* home_;
  T* borrowed_;
  int split_;
  int64_t size_ = 0;
};

}  // namespace jax_ep::gemm

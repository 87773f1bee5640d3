// What becomes of a product's rounded sums. drain.cuh calls these with all lanes of a warp.
#pragma once

#include "csrc/gemm/sm90/drain.cuh"

namespace jax_ep::gemm {

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename T>
struct StoreEpilogue {
  using Value = T;
  static constexpr int kVectors = 1;
  static constexpr int kPassesPerStep = 2;

  T* result;
  int width;
  int group_rows;  // If each group has a result of its own.
  const T* bias;
  const float* factors;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns + box * kBoxLines;
  }
  __device__ void prefetch(const Place&) const {}

  __device__ void finish(const Place& at, Vector<T> (&sums)[kVectors]) const {
    if (!at.has_row || at.column >= width) return;
    if (bias) {
      const auto addend = Vector<T>::load(bias + int64_t{at.group} * width + at.column);
      const float factor = factors[at.row];
      float values[kVectorSize];
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) values[i] = fmaf(factor, addend[i], sums[0][i]);
      sums[0] = Vector<T>::round(values);
    }
    sums[0].store(result + (int64_t{at.group} * group_rows + at.row) * width + at.column);
  }
};

// The boxes of a tile are by turns the gate's and the up projection's.
template <typename T>
struct ActivateEpilogue {
  using Value = T;
  static constexpr int kVectors = 2;
  static constexpr int kPassesPerStep = 1;

  Activate<T> op;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns / 2 + box / 2 * kBoxLines + box % 2 * op.activation.width;
  }
  __device__ void prefetch(const Place& at) const {
    if (at.has_row) prefetch_to_l2(op.activation.weights + at.row);
  }

  __device__ void finish(const Place& at, Vector<T> (&sums)[kVectors]) const {
    const int width = op.activation.width;
    if (!at.has_row || at.column >= width) return;
    const float weight = __ldg(op.activation.weights + at.row);
    const GateUp<T> projected{sums[0], sums[1]};
    projected.store(op.projected, at.row, at.column, width);
    float inner[kVectorSize];
    for_each_activated(op.activation, projected, weight, at.group, at.column,
                       [&](int i, Gated gated, float after) { inner[i] = after * gated.value; });
    Vector<T>::round(inner).store(op.inner + int64_t{at.row} * width + at.column);
  }
};

// The sums are the cotangent of the activation, before the router's weight.
template <typename T>
struct PullBackEpilogue {
  using Value = T;
  static constexpr int kVectors = 1;
  static constexpr int kPassesPerStep = 1;

  PullBack<T> op;
  int64_t num_rows;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns + box * kBoxLines;
  }

  __device__ void prefetch(const Place& at) const {
    const int width = op.activation.width;
    if (!at.has_row || at.column >= width) return;
    const T* gate = op.projected + 2 * int64_t{at.row} * width + at.column;
    prefetch_to_l2(gate);
    prefetch_to_l2(gate + width);
    prefetch_to_l2(op.activation.weights + at.row);
  }

  __device__ void finish(const Place& at, Vector<T> (&sums)[kVectors]) const {
    const int width = op.activation.width;
    const bool is_inside = at.has_row && at.column < width;
    float term = is_inside ? pull_back(at, sums[0]) : 0;
#pragma unroll
    for (int reach = 1; reach < kHalfVectors; reach *= 2) term += __shfl_xor_sync(~0u, term, reach);
    static_assert(kColumnsPerTerm == kHalfVectors * kVectorSize);
    if (is_inside && at.column % kColumnsPerTerm == 0)
      op.weight_terms[at.column / kColumnsPerTerm * num_rows + at.row] = term;
  }

  // Returns these columns' part of the weight's gradient.
  __device__ float pull_back(const Place& at, const Vector<T>& sums) const {
    const int width = op.activation.width;
    const auto projected = GateUp<T>::load(op.projected, at.row, at.column, width);
    const float weight = __ldg(op.activation.weights + at.row);
    float inner[kVectorSize], by_gate[kVectorSize], by_up[kVectorSize], term = 0;
    const auto one_value = [&](int i, Gated gated, float after) {
      inner[i] = after * gated.value;
      by_gate[i] = weight * sums[i] * gated.by_gate;
      by_up[i] = weight * sums[i] * gated.by_up;
      const float by_input = gated.by_gate * projected.gate[i] + gated.by_up * projected.up[i];
      const bool weighs_input = !op.activation.is_usual && op.activation.weighs_inputs;
      term = fmaf(sums[i], weighs_input ? by_input : gated.value, term);
    };
    for_each_activated(op.activation, projected, weight, at.group, at.column, one_value);
    Vector<T>::round(inner).store(op.inner + int64_t{at.row} * width + at.column);
    const GateUp<T> gradient{Vector<T>::round(by_gate), Vector<T>::round(by_up)};
    gradient.store(op.by_projected, at.row, at.column, width);
    return term;
  }
};

}  // namespace jax_ep::gemm

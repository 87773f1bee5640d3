// What becomes of a product's rounded sums. drain.cuh calls these with all lanes of a warp.
#pragma once

#include "csrc/experts/drain.cuh"

namespace jax_ep::experts {

template <typename T>
struct StoreEpilogue {
  using Value = T;
  static constexpr int kVectors = 1;
  static constexpr int kPassesPerStep = 2;
  struct Fetched {};

  T* result;
  int width;
  int group_rows;  // If each group has a result of its own.
  const T* bias;
  const float* factors;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns + box * kBoxLines;
  }
  __device__ void prefetch(int, int, int) const {}
  __device__ Fetched fetch(const Place&) const { return {}; }

  __device__ void finish(const Place& at, Fetched, Vector<T> (&sums)[kVectors]) const {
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
  using Fetched = float;

  Activate<T> op;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns / 2 + box / 2 * kBoxLines + box % 2 * op.activation.width;
  }
  __device__ void prefetch(int, int, int) const {}
  __device__ float fetch(const Place& at) const {
    return at.has_row ? __ldg(op.activation.weights + at.row) : 0;
  }

  __device__ void finish(const Place& at, float weight, Vector<T> (&sums)[kVectors]) const {
    const int width = op.activation.width;
    if (!at.has_row || at.column >= width) return;
    const GateUp<T> projected{sums[0], sums[1]};
    if (op.projected) projected.store(op.projected, at.row, at.column, width);
    const ActivatedVector<T> activated(op.activation, projected, weight, at.group, at.column);
    float inner[kVectorSize];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) inner[i] = activated.output_weight() * activated[i].value;
    Vector<T>::round(inner).store(op.inner + int64_t{at.row} * width + at.column);
  }
};

// The sums are the cotangent of the activation, before the router's weight.
template <typename T>
struct PullBackEpilogue {
  using Value = T;
  static constexpr int kVectors = 1;
  static constexpr int kPassesPerStep = 1;
  struct Fetched {
    GateUp<T> projected;
    float weight;
  };

  PullBack<T> op;

  __device__ int box_column(int column_tile, int box) const {
    return column_tile * kTileColumns + box * kBoxLines;
  }

  // One step is too short for a load from memory, but not for one from L2.
  __device__ void prefetch(int row, int rows, int column) const {
    const int width = op.activation.width, below = this_lane() / 2;
    if (below >= rows || column >= width) return;
    const T* from = op.projected + (2 * int64_t{row + below} + this_lane() % 2) * width + column;
    cute::SM90_BULK_COPY_G2S::PREFETCH::copy(from, min(width - column, kTileColumns) * sizeof(T));
  }

  __device__ Fetched fetch(const Place& at) const {
    if (!at.has_row || at.column >= op.activation.width) return {};
    return {GateUp<T>::load(op.projected, at.row, at.column, op.activation.width),
            __ldg(op.activation.weights + at.row)};
  }

  __device__ void finish(const Place& at, const Fetched& fetched,
                         Vector<T> (&sums)[kVectors]) const {
    const int width = op.activation.width;
    const bool is_inside = at.has_row && at.column < width;
    float term = is_inside ? pull_back(at, fetched, sums[0]) : 0;
#pragma unroll
    for (int reach = 1; reach < kHalfVectors; reach *= 2) term += __shfl_xor_sync(~0u, term, reach);
    static_assert(kColumnsPerTerm == kHalfVectors * kVectorSize);
    if (is_inside && at.column % kColumnsPerTerm == 0) {
      const int64_t first = int64_t{at.row} * ceil_div(width, kColumnsPerTerm);
      op.weight_terms[first + at.column / kColumnsPerTerm] = term;
    }
  }

  // Returns these columns' part of the weight's gradient.
  __device__ float pull_back(const Place& at, const Fetched& fetched, const Vector<T>& sums) const {
    const auto& [projected, weight] = fetched;
    const ActivatedVector<T> activated(op.activation, projected, weight, at.group, at.column);
    float inner[kVectorSize], by_gate[kVectorSize], by_up[kVectorSize], term = 0;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const Gated gated = activated[i];
      inner[i] = activated.output_weight() * gated.value;
      by_gate[i] = weight * sums[i] * gated.by_gate;
      by_up[i] = weight * sums[i] * gated.by_up;
      const float by_input = gated.by_gate * projected.gate[i] + gated.by_up * projected.up[i];
      term = fmaf(sums[i], op.activation.weighs_inputs ? by_input : gated.value, term);
    }
    const int width = op.activation.width;
    Vector<T>::round(inner).store(op.inner + int64_t{at.row} * width + at.column);
    const GateUp<T> gradient{Vector<T>::round(by_gate), Vector<T>::round(by_up)};
    gradient.store(op.by_projected, at.row, at.column, width);
    return term;
  }
};

}  // namespace jax_ep::experts

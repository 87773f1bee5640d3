// The experts' kernels as the host sees them. Each call only enqueues work, and throws if it
// cannot. Arrays are dense, and their rows are multiples of 16 bytes. M counts rows and L groups.
// Rows after the last group are neither read nor written, unless an option says so.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>

#include "jax_ep/_core/constants.h"

namespace jax_ep::gemm {

// What every call has.
struct Groups {
  cudaStream_t stream;
  const int32_t* sizes;
  int count;
  int num_rows;
  int32_t* next_ticket;  // Scratch.
  bool yields;           // Whether a transfer that is launched just after it should get SMs.
};

// `gate * sigmoid(alpha * gate) * (up + shift)`, of operands that are clamped to `limit`.
struct Gate {
  float alpha;
  float limit;
  float shift;
};

// From a row of [M, 2 * W], with the gate first, to one of [M, W].
template <typename T>
struct Activation {
  Gate gate;
  int width;
  const float* weights;  // [M]
  bool weighs_inputs;    // Or else the output.
  const T* bias;         // [L, 2 * W], or null.
  bool is_usual =
      gate.alpha == 1 && std::isinf(gate.limit) && !gate.shift && !weighs_inputs && !bias;
};

// Each row times its group's kernel.
template <typename T>
struct Multiply {
  const T* rows;     // [M, depth]
  const T* kernels;  // [L, depth, width], or [L, width, depth] if `transposed`.
  int depth;
  int width;
  bool transposed;
  bool zero_tail;
  const T* bias;         // [L, width], or null.
  const float* factors;  // [M]: how much of the bias each row gets.
  T* result;             // [M, width]
};

// `left.T @ right` over the rows of each group.
template <typename T>
struct SumOuterProducts {
  const T* left;   // [M, height]
  const T* right;  // [M, width]
  int height;
  int width;
  T* result;  // [L, height, width]
};

// The same over the rows that each group has in all parts. A group's size is the sum of its rows in
// each, rounded up to kBoxLines.
template <typename T>
struct SumOverParts {
  struct Part {
    const T* left;   // [num_rows, height]
    const T* right;  // [num_rows, width]
    int num_rows;
  };

  const int32_t* bounds;  // [L + 1, count]: where the groups begin in each part, and the last ends.
  int count;
  int height;
  int width;
  T* result;  // [L, height, width]
  Part parts[kMaxLayerParts];
};

// An MLP's first product, with its activation.
template <typename T>
struct Activate {
  const T* rows;     // [M, hidden]
  const T* gate_up;  // [L, hidden, 2 * W]
  int hidden;
  Activation<T> activation;
  T* projected;  // [M, 2 * W]
  T* inner;      // [M, W]
};

// From the cotangent of an MLP's result back through its second product and its activation.
template <typename T>
struct PullBack {
  const T* cotangent;  // [M, hidden]
  const T* down;       // [L, W, hidden]
  int hidden;
  Activation<T> activation;
  const T* projected;   // [M, 2 * W]
  T* by_projected;      // [M, 2 * W]
  T* inner;             // [M, W]
  float* weight_terms;  // [ceil(W / kColumnsPerTerm), M]
};

template <typename Byte, typename Float>
struct Fp8 {
  Byte* values;
  Float* scales;
};

// Rows have a scale for each kScaleBlock values, and kernels one for each square of that side.
template <typename T>
struct MultiplyFp8 {
  Fp8<const uint8_t, const float> rows;     // [M, depth]
  Fp8<const uint8_t, const float> kernels;  // As in Multiply.
  int depth;
  int width;
  bool transposed;
  T* result;  // [M, width]
};

// A weight that applies to the output goes into the scales.
template <typename T>
struct ActivateFp8 {
  const T* projected;  // [M, 2 * W]
  Activation<T> activation;
  Fp8<uint8_t, float> inner;  // [M, W]
};

// On any GPU, for T of nv_bfloat16, half and float, which it rounds to TF32. It adds no bias.
template <typename T>
void enqueue_portable(const Groups& groups, const Multiply<T>& op);
template <typename T>
void enqueue_portable(const Groups& groups, const SumOuterProducts<T>& op);

// On Hopper, for T of nv_bfloat16 and half.
template <typename T>
void enqueue(const Groups& groups, const Multiply<T>& op);
template <typename T>
void enqueue(const Groups& groups, const SumOuterProducts<T>& op);
template <typename T>
void enqueue(const Groups& groups, const SumOverParts<T>& op);
template <typename T>
void enqueue(const Groups& groups, const Activate<T>& op);
template <typename T>
void enqueue(const Groups& groups, const PullBack<T>& op);
template <typename T>
void enqueue(const Groups& groups, const MultiplyFp8<T>& op);
template <typename T>
void enqueue(const Groups& groups, const ActivateFp8<T>& op);

}  // namespace jax_ep::gemm

// The epilogues that apply an MLP's activation, and the one that takes its gradient. The first
// product is called the preactivation. It has two halves, the gate and the up projection, or for
// an ungated expert only the first.
#pragma once

#include "csrc/device/fp8.cuh"
#include "csrc/gemm/epilogue/functions.cuh"
#include "csrc/gemm/epilogue/staging.cuh"

namespace jax_ep::gemm {

inline constexpr int kValues = 8;  // In a vector. These epilogues take 16-bit types only.

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <typename T, int kHalves_>
struct Activation {
  using Value = T;
  static constexpr int kHalves = kHalves_;
  static constexpr bool kIsCheap = false;
  static_assert(Vector<T>::kSize == kValues);

  // Before any weight on the output. The compiler drops the slopes where nothing reads them.
  struct Activated {
    float values[kValues];
    float slopes[kHalves][kValues];
  };

  AnyFunction function;
  int width;
  const float* routing_weights;  // [M]
  bool weighs_inputs;
  const T* bias;  // [L, kHalves * width], or null.

  static Activation of(const Call& call) {
    return {AnyFunction(call.activation), call["preactivation"].size(1) / kHalves,
            call["routing_weights"], call.activation.weighs_inputs, call.optional("bias")};
  }

  __device__ bool has(const Place& at) const { return at.has_row && at.column < width; }
  __device__ float output_weight(float weight) const { return weighs_inputs ? 1 : weight; }

  __device__ void prefetch(const Place& at) const {
    if (at.has_row) prefetch_to_l2(routing_weights + at.row);
  }

  __device__ Activated activate(const Place& at, const Halves<T, kHalves>& preactivation,
                                float weight) const {
    float inputs[kHalves][kValues];
    for_each_value([&](int half, int i) { inputs[half][i] = preactivation[half][i]; });
    if (weighs_inputs || bias) {
      const auto addend =
          bias ? Halves<T, kHalves>::load(bias, at.group, at.column, width) : Halves<T, kHalves>{};
      const float factor = weighs_inputs ? weight : 1;
      for_each_value([&](int half, int i) {
        inputs[half][i] = fmaf(factor, inputs[half][i], addend[half][i]);
      });
    }
    Activated result;
    function.visit([&](const auto& function) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const Dual gate = function.of_gate(inputs[0][i]);
        const Dual up = kHalves == 2 ? function.of_up(inputs[kHalves - 1][i]) : Dual{1, 0};
        result.values[i] = gate.value * up.value;
        result.slopes[0][i] = gate.slope * up.value;
        if constexpr (kHalves == 2) result.slopes[1][i] = gate.value * up.slope;
      }
    });
    return result;
  }

  __device__ Vector<T> weighted(const Activated& activated, float weight) const {
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = output_weight(weight) * activated.values[i];
    return Vector<T>::round(values);
  }

  __device__ int64_t inner_offset(const Place& at) const {
    return int64_t{at.row} * width + at.column;
  }

  template <typename Visit>
  __device__ static void for_each_value(Visit visit) {
#pragma unroll
    for (int i = 0; i < kHalves * kValues; ++i) visit(i / kValues, i % kValues);
  }
};

// Stores the preactivation, and the activation times the routing weight.
template <typename T, int kHalves>
struct Activate : Activation<T, kHalves> {
  T* preactivation;  // [M, kHalves * width]
  T* inner;          // [M, width]

  static Activate of(const Call& call) {
    return {Activation<T, kHalves>::of(call), call["preactivation"], call["inner"]};
  }

  __device__ void finish(const Place& at, const Halves<T, kHalves>& sums) const {
    if (!this->has(at)) return;
    const float weight = __ldg(this->routing_weights + at.row);
    sums.store(preactivation, at.row, at.column, this->width);
    this->weighted(this->activate(at, sums, weight), weight).store(inner + this->inner_offset(at));
  }
};

// The same, but it quantises the activation, and the routing weight goes into the scales. A warp
// must have whole blocks of kScaleBlock columns.
template <typename T, int kHalves>
struct ActivateToFp8 : Activation<T, kHalves> {
  T* preactivation;
  uint8_t* inner;  // [M, width]
  float* scales;   // [M, ceil(width / kScaleBlock)]
  bool power_of_two;

  static ActivateToFp8 of(const Call& call) {
    return {Activation<T, kHalves>::of(call), call["preactivation"], call["inner.values"],
            call["inner.scales"], call.option("power_of_two") != 0};
  }

  __device__ void finish(const Place& at, const Halves<T, kHalves>& sums) const {
    const int width = this->width;
    typename Activation<T, kHalves>::Activated activated{};
    float weight = 0;
    if (this->has(at)) {
      weight = __ldg(this->routing_weights + at.row);
      sums.store(preactivation, at.row, at.column, width);
      activated = this->activate(at, sums, weight);
    }
    const float scale =
        fp8_scale(block_amax<kScaleBlock / kValues>(activated.values), power_of_two);
    if (!this->has(at)) return;
    *reinterpret_cast<Fp8Vector<kValues>*>(inner + this->inner_offset(at)) =
        to_fp8(activated.values, Divisor(scale));
    if (at.column % kScaleBlock == 0) {
      scales[int64_t{at.row} * ceil_div(width, kScaleBlock) + at.column / kScaleBlock] =
          this->output_weight(weight) * scale;
    }
  }
};

// The sums are the cotangent of the weighted activation. It stores the gradient of the
// preactivation, the weighted activation again, and the terms of the routing weights' gradient.
// A warp must have whole runs of kColumnsPerTerm columns.
template <typename T, int kInputHalves>
struct ActivationBackward : Activation<T, kInputHalves> {
  static constexpr int kHalves = 1;
  using Inputs = Halves<T, kInputHalves>;

  const T* preactivation;  // [M, kInputHalves * width]
  T* d_preactivation;      // The same.
  T* inner;                // [M, width]
  float* terms;            // [ceil(width / kColumnsPerTerm), M]
  int64_t num_rows;
  // A main loop may add a column whose sums are the cotangent times the second product's bias.
  float* d_factors;  // [M]
  int bias_column = -1;

  static ActivationBackward of(const Call& call) {
    return {Activation<T, kInputHalves>::of(call),
            call["preactivation"],
            call.optional("d_preactivation"),
            call.optional("inner"),
            call["terms"],
            call["preactivation"].size(0),
            call.optional("d_factors")};
  }

  __device__ void prefetch(const Place& at) const {
    if (!this->has(at)) return;
    const T* first = preactivation + kInputHalves * int64_t{at.row} * this->width + at.column;
#pragma unroll
    for (int half = 0; half < kInputHalves; ++half) prefetch_to_l2(first + half * this->width);
    prefetch_to_l2(this->routing_weights + at.row);
  }

  __device__ void finish(const Place& at, const Halves<T, 1>& sums) const {
    float term = 0;
    if (this->has(at)) {
      Inputs outer = Inputs::load(preactivation, at.row, at.column, this->width);
      Vector<T> vector = sums[0];
      term = differentiate(at, __ldg(this->routing_weights + at.row), outer, vector);
      vector.store(inner + this->inner_offset(at));
      outer.store(d_preactivation, at.row, at.column, this->width);
    } else if (at.has_row && at.column == bias_column) {
      d_factors[at.row] = sums[0][0];
    }
    store_term(at, term);
  }

  __device__ void store_term(const Place& at, float own) const {
    const float term =
        reduce_over_lanes<kColumnsPerTerm / kValues>(own, [](float a, float b) { return a + b; });
    if (this->has(at) && at.column % kColumnsPerTerm == 0)
      terms[at.column / kColumnsPerTerm * num_rows + at.row] = term;
  }

  // Replaces the preactivation by its gradient, and the cotangent by the weighted activation.
  // Returns these columns' share of the routing weight's gradient.
  __device__ float differentiate(const Place& at, float weight, Inputs& inputs,
                                 Vector<T>& cotangent) const {
    const auto activated = this->activate(at, inputs, weight);

    float term = 0;
    if (this->weighs_inputs) {
      this->for_each_value([&](int half, int i) {
        term = fmaf(cotangent[i] * activated.slopes[half][i], inputs[half][i], term);
      });
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) term = fmaf(cotangent[i], activated.values[i], term);
    }

#pragma unroll
    for (int half = 0; half < kInputHalves; ++half) {
      float values[kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        values[i] = weight * cotangent[i] * activated.slopes[half][i];
      inputs.vectors[half] = Vector<T>::round(values);
    }
    cotangent = this->weighted(activated, weight);
    return term;
  }
};

}  // namespace jax_ep::gemm

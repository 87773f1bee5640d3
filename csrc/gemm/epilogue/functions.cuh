// The activations that have kernels, as jax_ep/_experts/activations.py defines and names them.
// Comparisons are written so that NaN passes through, which fminf and fmaxf would drop.
#pragma once

#include <algorithm>
#include <numbers>

#include "csrc/gemm/call.h"

namespace jax_ep::gemm {

// A function's value, and its derivative.
struct Dual {
  float value;
  float slope;
};

// `__expf` and `__fdividef` spend instructions on subnormal numbers, which change nothing here.
__device__ inline float sigmoid(float x) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-std::numbers::log2e_v<float> * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

// `x * sigmoid(z)`, where z is a function of x.
__device__ inline Dual swish(float x, Dual z) {
  const float opening = sigmoid(z.value), value = x * opening;
  return {value, fmaf(z.slope * value, 1 - opening, opening)};
}

// A gated expert computes `of_gate(gate) * of_up(up)`, and an ungated one only `of_gate`.
struct Function {
  ActivationConstants constants;

  __device__ Dual of_up(float up) const { return {up, 1}; }
};

struct Silu : Function {
  static constexpr char kName[] = "silu";
  __device__ Dual of_gate(float x) const { return swish(x, {x, 1}); }
};

// The approximation by tanh, which is JAX's default. `(1 + tanh(y)) / 2` is `sigmoid(2 * y)`.
struct Gelu : Function {
  static constexpr char kName[] = "gelu";
  __device__ Dual of_gate(float x) const {
    constexpr float kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    constexpr float kCubic = 0.044715f * kLinear;
    return swish(x, {x * fmaf(kCubic, x * x, kLinear), fmaf(3 * kCubic, x * x, kLinear)});
  }
};

struct Relu : Function {
  static constexpr char kName[] = "relu";
  __device__ Dual of_gate(float x) const { return {x <= 0 ? 0 : x, x > 0 ? 1.0f : 0}; }
};

struct SquaredRelu : Function {
  static constexpr char kName[] = "squared_relu";
  __device__ Dual of_gate(float x) const {
    const float positive = x <= 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  }
};

struct ClampedSwiGlu : Function {
  static constexpr char kName[] = "clamped_swiglu";
  __device__ Dual of_gate(float x) const {
    const bool is_cut = x > constants.limit;
    const float clamped = is_cut ? constants.limit : x;
    const Dual result = swish(clamped, {constants.alpha * clamped, constants.alpha});
    return {result.value, is_cut ? 0 : result.slope};
  }
  __device__ Dual of_up(float up) const {
    const bool is_cut = fabsf(up) > constants.limit;
    return {(is_cut ? copysignf(constants.limit, up) : up) + constants.shift, is_cut ? 0 : 1.0f};
  }
};

// One of the Functions, chosen at run time, so that a new one adds a branch and not a kernel.
template <typename... Functions>
class OneOf {
 public:
  explicit OneOf(const ActivationOptions& options) : constants_(options.constants) {
    constexpr std::string_view kNames[] = {Functions::kName...};
    index_ = std::ranges::find(kNames, options.function) - kNames;
    if (index_ == sizeof...(Functions))
      throw std::invalid_argument("no activation is named " + std::string(options.function));
  }

  template <typename Use>
  __device__ void visit(Use use) const {
    visit_from<Functions...>(index_, use);
  }

 private:
  template <typename First, typename... Others, typename Use>
  __device__ void visit_from(int index, Use use) const {
    if constexpr (sizeof...(Others) > 0) {
      if (index > 0) return visit_from<Others...>(index - 1, use);
    }
    use(First{{constants_}});
  }

  ActivationConstants constants_;
  int index_;
};

using AnyFunction = OneOf<Silu, Gelu, ClampedSwiGlu, SquaredRelu, Relu>;

}  // namespace jax_ep::gemm

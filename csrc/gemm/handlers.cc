// Every call takes the group sizes and then its rows, and returns a scratch word and then a result.
#include "csrc/gemm/handlers.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <limits>
#include <optional>
#include <stdexcept>

#include "csrc/gemm/products.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jax_ep::gemm::Gate, StructMember<float>("alpha"),
                                      StructMember<float>("limit"), StructMember<float>("shift"));

namespace jax_ep::gemm {
namespace {

namespace ffi = xla::ffi;

using Array = ffi::AnyBuffer;
using Result = ffi::Result<Array>;
using Int32s = ffi::BufferR1<ffi::S32>;

// A buffer's address, as whatever pointer an operation has for it. Null if the buffer is absent.
struct Address {
  void* data;

  template <typename T>
  operator T*() const {
    return static_cast<T*>(data);
  }
};

Address at(const Array& array) { return {array.untyped_data()}; }
Address at(Result result) { return at(*result); }
Address at(const std::optional<Array>& array) { return array ? at(*array) : Address{}; }

int size(const Array& array, int axis) {
  const int64_t size = array.dimensions()[axis];
  if (size > std::numeric_limits<int>::max() / 2)
    throw std::invalid_argument("an axis has " + std::to_string(size) + " entries, over 2^30");
  return size;
}

auto bind_activation(auto&& binding) {
  return std::move(binding)
      .template Attr<Gate>("gate")
      .template Attr<bool>("weighs_inputs")
      .template Arg<Array>()
      .template OptionalArg<Array>();
}

struct MultiplyCall {
  static auto bind(auto&& binding) {
    return std::move(binding)
        .template Attr<bool>("transposed")
        .template Attr<bool>("zero_tail")
        .template Arg<Array>()
        .template OptionalArg<Array>()
        .template OptionalArg<Array>();
  }

  template <typename T>
  static Multiply<T> op(Array rows, Array result, bool transposed, bool zero_tail, Array kernels,
                        std::optional<Array> bias, std::optional<Array> factors) {
    return {at(rows),  at(kernels), size(rows, 1), size(result, 1), transposed,
            zero_tail, at(bias),    at(factors),   at(result)};
  }
};

struct SumOuterProductsCall {
  static auto bind(auto&& binding) { return std::move(binding).template Arg<Array>(); }

  template <typename T>
  static SumOuterProducts<T> op(Array left, Array result, Array right) {
    return {at(left), at(right), size(left, 1), size(right, 1), at(result)};
  }
};

// After the bounds come the left and the right rows of each later part.
struct SumOverPartsCall {
  static auto bind(auto&& binding) {
    return std::move(binding).template Arg<Array>().template Arg<Array>().RemainingArgs();
  }

  template <typename T>
  static SumOverParts<T> op(Array left, Array result, Array right, Array bounds,
                            ffi::RemainingArgs later) {
    const int count = size(bounds, 1);
    if (count > kMaxLayerParts || int(later.size()) != 2 * (count - 1))
      throw std::invalid_argument("a sum over " + std::to_string(count) + " parts got " +
                                  std::to_string(later.size() + 2) + " arrays of rows");
    SumOverParts<T> op{at(bounds), count, size(left, 1), size(right, 1), at(result), {}};
    op.parts[0] = {at(left), at(right), size(left, 0)};
    for (int i = 1; i < count; ++i) {
      const Array rows = *later.get<Array>(2 * i - 2);
      op.parts[i] = {at(rows), at(*later.get<Array>(2 * i - 1)), size(rows, 0)};
    }
    return op;
  }
};

struct ActivateCall {
  static auto bind(auto&& binding) {
    return bind_activation(std::move(binding).template Arg<Array>()).template Ret<Array>();
  }

  template <typename T>
  static Activate<T> op(Array rows, Array inner, Array gate_up, Gate gate, bool weighs_inputs,
                        Array weights, std::optional<Array> bias, Result projected) {
    const Activation<T> activation{gate, size(inner, 1), at(weights), weighs_inputs, at(bias)};
    return {at(rows), at(gate_up), size(rows, 1), activation, at(projected), at(inner)};
  }
};

struct PullBackCall {
  static auto bind(auto&& binding) {
    return bind_activation(std::move(binding).template Arg<Array>().template Arg<Array>())
        .template Ret<Array>()
        .template Ret<Array>();
  }

  template <typename T>
  static PullBack<T> op(Array cotangent, Array inner, Array down, Array projected, Gate gate,
                        bool weighs_inputs, Array weights, std::optional<Array> bias,
                        Result by_projected, Result terms) {
    const Activation<T> activation{gate, size(inner, 1), at(weights), weighs_inputs, at(bias)};
    return {at(cotangent), at(down),         size(cotangent, 1), activation,
            at(projected), at(by_projected), at(inner),          at(terms)};
  }
};

struct MultiplyFp8Call {
  static auto bind(auto&& binding) {
    return std::move(binding)
        .template Attr<bool>("transposed")
        .template Arg<Array>()
        .template Arg<Array>()
        .template Arg<Array>();
  }

  template <typename T>
  static MultiplyFp8<T> op(Array rows, Array result, bool transposed, Array row_scales,
                           Array kernels, Array kernel_scales) {
    return {{at(rows), at(row_scales)},
            {at(kernels), at(kernel_scales)},
            size(rows, 1),
            size(result, 1),
            transposed,
            at(result)};
  }
};

struct ActivateFp8Call {
  static auto bind(auto&& binding) { return bind_activation(binding).template Ret<Array>(); }

  template <typename T>
  static ActivateFp8<T> op(Array projected, Array inner, Gate gate, bool weighs_inputs,
                           Array weights, std::optional<Array> bias, Result scales) {
    const Activation<T> activation{gate, size(inner, 1), at(weights), weighs_inputs, at(bias)};
    return {at(projected), activation, {at(inner), at(scales)}};
  }
};

enum class Path { kPortable, kHopper };

template <typename Call, Path kPath>
struct Handler {
  template <typename T>
  static void run(const Groups& groups, auto... arguments) {
    if constexpr (kPath == Path::kPortable) {
      enqueue_portable(groups, Call::template op<T>(arguments...));
    } else if constexpr (!std::is_same_v<T, float>) {
      enqueue(groups, Call::template op<T>(arguments...));
    } else {
      throw std::invalid_argument("Hopper's products take bfloat16 or float16");
    }
  }

  ffi::Error operator()(cudaStream_t stream, Int32s sizes, Array rows, ffi::Result<Int32s> scratch,
                        Result result, bool yields, auto... own) const try {
    const Groups groups{
        stream,        sizes.typed_data(),    static_cast<int>(sizes.element_count()),
        size(rows, 0), scratch->typed_data(), yields};
    switch ((rows.element_type() == ffi::F8E4M3FN ? *result : rows).element_type()) {
      case ffi::BF16:
        run<nv_bfloat16>(groups, rows, *result, own...);
        break;
      case ffi::F16:
        run<half>(groups, rows, *result, own...);
        break;
      default:
        run<float>(groups, rows, *result, own...);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ep: ") + error.what());
  }
};

auto bind_common() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Arg<Int32s>()
      .Arg<Array>()
      .Ret<Int32s>()
      .Ret<Array>()
      .Attr<bool>("yields");
}

template <typename Call, Path kPath>
void* handler() {
  // The sizes stay on the device, so XLA may record a call in a CUDA graph.
  XLA_FFI_DEFINE_HANDLER(kHandler, (Handler<Call, kPath>{}), Call::bind(bind_common()),
                         {ffi::Traits::kCmdBufferCompatible});
  return reinterpret_cast<void*>(kHandler);
}

}  // namespace

std::map<std::string, void*> ffi_handlers() {
  using enum Path;
  return {
      {"jax_ep_gemm_portable_multiply", handler<MultiplyCall, kPortable>()},
      {"jax_ep_gemm_portable_sum_outer_products", handler<SumOuterProductsCall, kPortable>()},
#ifdef JAX_EP_HOPPER
      {"jax_ep_gemm_hopper_multiply", handler<MultiplyCall, kHopper>()},
      {"jax_ep_gemm_hopper_sum_outer_products", handler<SumOuterProductsCall, kHopper>()},
      {"jax_ep_gemm_hopper_sum_over_parts", handler<SumOverPartsCall, kHopper>()},
      {"jax_ep_gemm_hopper_activate", handler<ActivateCall, kHopper>()},
      {"jax_ep_gemm_hopper_pull_back", handler<PullBackCall, kHopper>()},
      {"jax_ep_gemm_hopper_multiply_fp8", handler<MultiplyFp8Call, kHopper>()},
      {"jax_ep_gemm_hopper_activate_fp8", handler<ActivateFp8Call, kHopper>()},
#endif
  };
}

}  // namespace jax_ep::gemm

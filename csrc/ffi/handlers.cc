// Each operation has three targets: whole, and a send and a receive half. Their operands are the
// routes, then a receipt for a receive half, then the data. A send half returns a receipt.
#include "csrc/ffi/handlers.h"

#include <bit>
#include <vector>

#include "csrc/kernels/ops.h"
#include "csrc/runtime/device.h"
#include "csrc/runtime/endpoint.h"
#include "csrc/runtime/status.h"
#include "csrc/testing/sm_partition.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ep {
namespace {

namespace ffi = xla::ffi;

// Hands out a custom call's buffers in order, and reads its attributes.
class Frame {
 public:
  Frame(Half half, ffi::Dictionary attributes, ffi::RemainingArgs operands,
        ffi::RemainingRets results)
      : half_(half), attributes_(attributes), operands_(operands), results_(results) {}

  int number(const char* name) const { return *attributes_.get<int64_t>(name); }
  bool has_operand() const { return next_operand_ < operands_.size(); }
  ffi::AnyBuffer operand() { return *operands_.get<ffi::AnyBuffer>(next_operand_++); }

  template <typename T = std::byte>
  T* input() {
    return static_cast<T*>(operand().untyped_data());
  }

  template <typename T = std::byte>
  T* output() {
    return static_cast<T*>((*results_.get<ffi::AnyBuffer>(next_result_++))->untyped_data());
  }

  // An output that a send half does not have.
  template <typename T = std::byte>
  T* result() {
    return half_ == Half::kSend ? nullptr : output<T>();
  }

 private:
  Half half_;
  ffi::Dictionary attributes_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t next_operand_ = 0;
  size_t next_result_ = 0;
};

// `returns` is for calls that send rows back, whose send halves need the received routes.
void take_routes(LaunchContext& context, Frame& frame, bool returns) {
  context.routes = frame.input();
  if (context.half == Half::kWhole) return;
  if (context.half == Half::kReceive || returns) context.received = frame.input();
  context.receipt = context.half == Half::kSend ? frame.output<Receipt>() : frame.input<Receipt>();
}

Element element_of(ffi::AnyBuffer buffer) {
  const ffi::DataType type = buffer.element_type();
  return type == ffi::F32   ? Element::kFloat32
         : type == ffi::F16 ? Element::kFloat16
                            : Element::kBFloat16;
}

Columns columns_of(ffi::AnyBuffer from, std::byte* to) {
  const int64_t bytes = from.size_bytes() / from.dimensions()[0];
  return {static_cast<const std::byte*>(from.untyped_data()), to, bytes, bytes};
}

cudaError_t plan(LaunchContext& context, Frame& frame) {
  context.routes = context.half == Half::kReceive ? frame.input() : frame.output();
  if (context.half == Half::kSend) context.receipt = frame.output<Receipt>();
  if (context.half == Half::kReceive) {
    context.receipt = frame.input<Receipt>();
    context.received = frame.output();
  }
  return enqueue(context,
                 PlanOp{frame.input<int32_t>(), frame.number("capacity"), frame.number("alignment"),
                        frame.number("batched") != 0, frame.result<int32_t>(),
                        frame.result<int32_t>(), frame.result<int32_t>()});
}

cudaError_t dispatch(LaunchContext& context, Frame& frame) {
  take_routes(context, frame, false);
  DispatchOp call{.zero_tail = frame.number("zero_tail") != 0};
  while (frame.has_operand())
    call.payload.parts.push_back(columns_of(frame.operand(), frame.result()));
  return enqueue(context, call);
}

cudaError_t dispatch_fp8(LaunchContext& context, Frame& frame) {
  take_routes(context, frame, false);
  const ffi::AnyBuffer x = frame.operand();
  const Columns source = columns_of(x, nullptr);
  const int64_t count = x.dimensions()[1],
                scale_bytes = sizeof(float) * ceil_div<int64_t>(count, kScaleBlock);
  const Columns values{.to = frame.result(), .stride = count, .bytes = count};
  const Columns scales{.to = frame.result(),
                       .stride = scale_bytes,
                       .bytes = scale_bytes,
                       .padding = std::bit_cast<uint32_t>(1.0f)};
  const Quantized quantized{source.from, source.stride, count, element_of(x),
                            frame.number("power_of_two") != 0};
  return enqueue(context,
                 DispatchOp{{{values, scales}, quantized}, frame.number("zero_tail") != 0});
}

cudaError_t combine(LaunchContext& context, Frame& frame) {
  take_routes(context, frame, true);
  const ffi::AnyBuffer rows = frame.operand();
  return enqueue(context, CombineOp{columns_of(rows, frame.result()), element_of(rows),
                                    frame.has_operand() ? frame.input<float>() : nullptr,
                                    frame.number("by_token") != 0});
}

template <bool kCollects>
cudaError_t move_weights(LaunchContext& context, Frame& frame) {
  take_routes(context, frame, kCollects);
  return enqueue(context, WeightsOp{frame.input<float>(), frame.result<float>(), kCollects});
}

using Run = cudaError_t (*)(LaunchContext&, Frame&);

// Runs an operation for the current device's rank of the group.
template <Run run, Half kHalf>
ffi::Error handle(cudaStream_t stream, ffi::Dictionary attributes, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) {
  const auto failure = [](const std::string& text) {
    return ffi::Error::Internal("jax_ep: " + text);
  };
  const Frame frame(kHalf, attributes, operands, results);
  int device;
  if (const cudaError_t error = cudaGetDevice(&device)) return failure(cudaGetErrorString(error));
  const std::optional<Endpoint> endpoint = find_endpoint(frame.number("group"), device);
  if (!endpoint) {
    return failure("group " + std::to_string(frame.number("group")) +
                   " is closed, or has no rank on GPU " + std::to_string(device) +
                   ". Run its programs while it is open, on its mesh.");
  }
  const std::string fault = describe(*endpoint->handle.fault);
  if (!fault.empty()) return failure(fault);

  const auto enqueue_call = [&](const DeviceHandle& handle) {
    return on_own_sms(stream, [&](cudaStream_t own) {
      LaunchContext context{own, handle, kHalf, frame.number("num_tokens"),
                            frame.number("num_rows")};
      Frame buffers = frame;
      return run(context, buffers);
    });
  };
  try {
    check(endpoint->launch(stream, enqueue_call), "launch a kernel");
  } catch (const std::runtime_error& error) {
    return failure(error.what());
  }
  return ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Attrs()
      .RemainingArgs()
      .RemainingRets();
}

template <Run run, Half kHalf>
void add(std::map<std::string, void*>& handlers, const std::string& name) {
  // All state of a call lives on the device, so XLA may record it in a CUDA graph.
  XLA_FFI_DEFINE_HANDLER(kRecordable, (handle<run, kHalf>), binding(),
                         {ffi::Traits::kCmdBufferCompatible});
  // A replay would run no host code, and so would pass no launch gate.
  XLA_FFI_DEFINE_HANDLER(kGated, (handle<run, kHalf>), binding());
  handlers["jax_ep_" + name] = reinterpret_cast<void*>(kRecordable);
  handlers["jax_ep_" + name + "_gated"] = reinterpret_cast<void*>(kGated);
}

template <Run run>
void add(std::map<std::string, void*>& handlers, const std::string& name) {
  add<run, Half::kWhole>(handlers, name);
  add<run, Half::kSend>(handlers, name + "_send");
  add<run, Half::kReceive>(handlers, name + "_receive");
}

}  // namespace

std::map<std::string, void*> ffi_handlers() {
  std::map<std::string, void*> handlers;
  add<plan>(handlers, "plan");
  add<dispatch>(handlers, "dispatch");
  add<dispatch_fp8>(handlers, "dispatch_fp8");
  add<combine>(handlers, "combine");
  add<move_weights<false>>(handlers, "dispatch_weights");
  add<move_weights<true>>(handlers, "collect_weights");
  return handlers;
}

std::pair<int, int> ffi_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace jax_ep

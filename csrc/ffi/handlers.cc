#include "csrc/ffi/handlers.h"

#include <vector>

#include "csrc/kernels/calls.h"
#include "csrc/runtime/endpoint.h"
#include "csrc/runtime/status.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ep {
namespace {

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Floats = ffi::Buffer<ffi::F32>;

// Runs `launch(link)` for the current device's rank of the group.
template <typename Launch>
ffi::Error with_link(int64_t group, Launch launch) {
  const auto failure = [](const std::string& text) {
    return ffi::Error::Internal("jax_ep: " + text);
  };
  int device;
  if (const cudaError_t error = cudaGetDevice(&device)) return failure(cudaGetErrorString(error));
  const std::optional<Link> link = find_endpoint(group, device);
  if (!link) {
    return failure("group " + std::to_string(group) + " is closed, or has no rank on GPU " +
                   std::to_string(device) + ". Run its programs while it is open, on its mesh.");
  }
  if (const std::string fault = describe(*link->fault); !fault.empty()) return failure(fault);
  if (const cudaError_t error = launch(*link)) return failure(cudaGetErrorString(error));
  return ffi::Error::Success();
}

Routes routes_of(Ints outgoing, Ints incoming, Ints spans, Ints extents, int64_t num_rows) {
  return {.num_tokens = int(outgoing.dimensions()[0]),
          .num_rows = int(num_rows),
          .max_incoming = int(incoming.dimensions()[0]),
          .outgoing = static_cast<Outgoing*>(outgoing.untyped_data()),
          .incoming = static_cast<Incoming*>(incoming.untyped_data()),
          .spans = static_cast<Range*>(spans.untyped_data()),
          .extents = static_cast<Extent*>(extents.untyped_data())};
}

Transfer transfer_of(ffi::AnyBuffer from, ffi::AnyBuffer to) {
  return {static_cast<const std::byte*>(from.untyped_data()),
          static_cast<std::byte*>(to.untyped_data()),
          int64_t(from.size_bytes()) / from.dimensions()[0]};
}

ffi::Error plan_call(cudaStream_t stream, int64_t group, int64_t num_rows, int64_t capacity,
                     int64_t alignment, bool batched, Ints expert_ids, ffi::Result<Ints> demand,
                     ffi::Result<Ints> counts, ffi::Result<Ints> group_sizes,
                     ffi::Result<Ints> outgoing, ffi::Result<Ints> incoming,
                     ffi::Result<Ints> spans, ffi::Result<Ints> extents) {
  return with_link(group, [&](const Link& link) {
    return plan(stream, link, routes_of(*outgoing, *incoming, *spans, *extents, num_rows),
                {expert_ids.typed_data(), int(capacity), int(alignment), batched,
                 demand->typed_data(), counts->typed_data(), group_sizes->typed_data()});
  });
}

ffi::Error dispatch_call(cudaStream_t stream, int64_t group, int64_t num_rows, Ints outgoing,
                         Ints incoming, Ints spans, Ints extents, bool zero_tail,
                         ffi::RemainingArgs tokens, ffi::RemainingRets rows) {
  std::vector<Transfer> transfers;
  for (size_t i = 0; i < tokens.size(); ++i) {
    transfers.push_back(transfer_of(*tokens.get<ffi::AnyBuffer>(i), **rows.get<ffi::AnyBuffer>(i)));
  }
  return with_link(group, [&](const Link& link) {
    return dispatch(stream, link, routes_of(outgoing, incoming, spans, extents, num_rows),
                    transfers, zero_tail);
  });
}

// `weights` holds one array, or none.
ffi::Error combine_call(cudaStream_t stream, int64_t group, int64_t num_rows, Ints outgoing,
                        Ints incoming, Ints spans, Ints extents, ffi::AnyBuffer rows,
                        ffi::RemainingArgs weights, ffi::Result<ffi::AnyBuffer> tokens) {
  static const std::map<ffi::DataType, Element> elements = {{ffi::F32, Element::kFloat32},
                                                            {ffi::F16, Element::kFloat16},
                                                            {ffi::BF16, Element::kBFloat16}};
  const auto element = elements.find(rows.element_type());
  if (element == elements.end()) {
    return ffi::Error::InvalidArgument("jax_ep: combine needs float32, float16 or bfloat16 rows");
  }
  return with_link(group, [&](const Link& link) {
    return combine(stream, link, routes_of(outgoing, incoming, spans, extents, num_rows),
                   transfer_of(rows, *tokens), element->second,
                   weights.empty() ? nullptr : weights.get<Floats>(0)->typed_data());
  });
}

template <auto move_weights>
ffi::Error weights_call(cudaStream_t stream, int64_t group, int64_t num_rows, Ints outgoing,
                        Ints incoming, Ints spans, Ints extents, Floats from,
                        ffi::Result<Floats> to) {
  return with_link(group, [&](const Link& link) {
    return move_weights(stream, link, routes_of(outgoing, incoming, spans, extents, num_rows),
                        from.typed_data(), to->typed_data());
  });
}

auto bind_group() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Attr<int64_t>("group")
      .Attr<int64_t>("num_rows");
}

auto bind_routes() { return bind_group().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>(); }

// All state of a call lives on the device, so XLA may record it in a CUDA graph.
constexpr auto kReplayable = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kPlan, plan_call,
                       bind_group()
                           .Attr<int64_t>("capacity")
                           .Attr<int64_t>("alignment")
                           .Attr<bool>("batched")
                           .Arg<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>()
                           .Ret<Ints>(),
                       {kReplayable});
XLA_FFI_DEFINE_HANDLER(kDispatch, dispatch_call,
                       bind_routes().Attr<bool>("zero_tail").RemainingArgs().RemainingRets(),
                       {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCombine, combine_call,
                       bind_routes().Arg<ffi::AnyBuffer>().RemainingArgs().Ret<ffi::AnyBuffer>(),
                       {kReplayable});
XLA_FFI_DEFINE_HANDLER(kDispatchWeights, weights_call<dispatch_weights>,
                       bind_routes().Arg<Floats>().Ret<Floats>(), {kReplayable});
XLA_FFI_DEFINE_HANDLER(kCollectWeights, weights_call<collect_weights>,
                       bind_routes().Arg<Floats>().Ret<Floats>(), {kReplayable});

}  // namespace

std::map<std::string, void*> ffi_handlers() {
  return {{"jax_ep_plan", reinterpret_cast<void*>(kPlan)},
          {"jax_ep_dispatch", reinterpret_cast<void*>(kDispatch)},
          {"jax_ep_combine", reinterpret_cast<void*>(kCombine)},
          {"jax_ep_dispatch_weights", reinterpret_cast<void*>(kDispatchWeights)},
          {"jax_ep_collect_weights", reinterpret_cast<void*>(kCollectWeights)}};
}

std::pair<int, int> ffi_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace jax_ep

#include "csrc/runtime/endpoint.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "csrc/kernels/calls.h"
#include "csrc/protocol/limits.h"
#include "csrc/protocol/stamps.h"
#include "csrc/protocol/teams.h"
#include "csrc/runtime/device.h"
#include "csrc/runtime/status.h"

namespace jax_ep {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<uint64_t, int>, Link> links;
};

// Never destroyed: XLA's threads may still run handlers while the process exits.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

// This also loads the kernels. Left to their first launch, loading could wait for a running kernel
// that is itself waiting for that launch.
void allow_shared_memory(int device) {
  const int bytes = describe_device(device).shared_bytes - kStaticSharedBytes;
  for (const void* kernel : {choose_entry(), plan_entry(), dispatch_entry(), combine_entry(),
                             dispatch_weights_entry(), collect_weights_entry()}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "load the kernels on this GPU");
  }
}

void clear_window(const EndpointOptions& options, const WindowLayout& layout) {
  const auto upload = [](auto* to, const auto& values) {
    check(cudaMemcpy(to, values.data(), values.size() * sizeof(*to), cudaMemcpyHostToDevice),
          "clear a window");
  };
  // Stamps are compared by difference, so they start beside the call counter.
  const uint64_t past = stamp(options.calls_made, 0);
  const size_t signal_words = layout.signals.count * layout.signals.size * sizeof(Signals) / 8;
  std::byte* window = options.windows[options.rank];
  check(cudaMemset(window, 0, layout.bytes()), "clear a window");
  upload(layout.turns.in(window), std::vector(layout.turns.size, 2 * options.calls_made));
  upload(reinterpret_cast<uint64_t*>(layout.signals.in(window)), std::vector(signal_words, past));
}

}  // namespace

Link open_endpoint(const EndpointOptions& options) {
  const Shape& shape = options.shape;
  check_limits(shape);
  if (std::ssize(options.windows) != shape.num_ranks) {
    throw std::invalid_argument("an endpoint needs a window for each rank");
  }
  const OnDevice scope(options.device);
  const WindowLayout layout = window_layout(shape);
  allow_shared_memory(options.device);
  clear_window(options, layout);
  const StatusCell cell = borrow_status(options.device, options.group);

  constexpr double kCentury = 3e9;  // Longer timeouts would overflow the clock.
  Link link{.shape = shape,
            .layout = layout,
            .rank = options.rank,
            .bulk_copies = options.bulk_copies,
            .timeout_ns = uint64_t(std::min(options.timeout_seconds, kCentury) * 1e9),
            .group = options.group,
            .status = cell.status,
            .fault = cell.fault};
  std::ranges::copy(options.windows, link.windows);

  const std::scoped_lock lock(registry().mutex);
  return registry().links[{options.group, options.device}] = link;
}

void close_endpoint(uint64_t group, int device) {
  std::unique_lock lock(registry().mutex);
  const auto entry = registry().links.extract({group, device});
  lock.unlock();
  if (entry.empty()) return;
  synchronize(device);
  return_status({device, entry.mapped().status, entry.mapped().fault});
}

std::optional<Link> find_endpoint(uint64_t group, int device) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().links.find({group, device});
  if (found == registry().links.end()) return std::nullopt;
  return found->second;
}

}  // namespace jax_ep

#include "csrc/runtime/endpoint.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

#include "csrc/protocol/limits.h"
#include "csrc/protocol/stamps.h"
#include "csrc/protocol/teams.h"
#include "csrc/runtime/device.h"
#include "csrc/runtime/status.h"
#include "csrc/transfers/ops.h"
#include "csrc/transport/nvshmem.h"

namespace jax_ep {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<uint64_t, int>, Endpoint> endpoints;
};

// Never destroyed: XLA's threads may still run handlers while the process exits.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

// This also loads the kernels. Left to their first launch, loading could wait for a running kernel
// that is itself waiting for that launch.
void allow_shared_memory(int device) {
  const int bytes = describe_device(device).shared_bytes - kStaticSharedBytes + kStageAlignment;
  for (const void* kernel : all_kernels()) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "load the kernels on this GPU");
  }
}

template <typename Element>
void upload(Element* to, const std::vector<Element>& values) {
  check(cudaMemcpy(to, values.data(), values.size() * sizeof(Element), cudaMemcpyHostToDevice),
        "write to a window");
}

void clear_window(std::byte* window, const WindowLayout& layout, const std::vector<Peer>& peers,
                  uint64_t calls_made) {
  // Stamps are compared by difference, so they start beside the call counter.
  const uint64_t past = stamp(calls_made, 0);
  const Region<Signals>& signals = layout.node.signals;
  check(cudaMemset(window, 0, layout.bytes), "clear a window");
  if (layout.blank.count > 0)
    check(cudaMemset(layout.blank.in(window), 0xff, layout.blank.size), "clear a window");
  upload(layout.call_counters.in(window),
         std::vector(2 * layout.call_counters.size, 2 * calls_made));
  upload(layout.peers.in(window), peers);
  upload(reinterpret_cast<uint64_t*>(signals.in(window)),
         std::vector(signals.count * signals.size * sizeof(Signals) / 8, past));
}

template <typename Element>
std::vector<Element> download(const Region<Element>& region, const DeviceHandle& handle) {
  std::vector<Element> values(region.size);
  check(cudaMemcpy(values.data(), region.in(handle.window()), values.size() * sizeof(Element),
                   cudaMemcpyDeviceToHost),
        "read from a window");
  return values;
}

// A NIC gives up on a dead peer only after NVSHMEM's retries, which take some 35 s.
constexpr uint64_t kRetriesNs = 60'000'000'000;

// Waits for the last credits to arrive, or records a fault and returns false. NVSHMEM would wait
// for ever if a link has died.
bool drain(const DeviceHandle& handle, int device) {
  using Clock = std::chrono::steady_clock;
  // After a fault the last credits may never arrive, and the process is about to end. A stand-in
  // delivers only when the receiver looks, so there a rank that sleeps through a restart gets
  // zeros.
  if (!handle.shape.has_network() || handle.stand_in.state || !describe(*handle.fault).empty())
    return true;
  const OnDevice scope(device);
  const uint64_t timeout_ns = handle.timeout_ns + kRetriesNs * handle.shape.can_lose_ranks;
  const auto deadline = Clock::now() + std::chrono::nanoseconds(timeout_ns);
  check(nvshmem::enqueue_quiet(), "wait for the network");
  cudaError_t state;
  while ((state = cudaStreamQuery(nullptr)) == cudaErrorNotReady) {
    if (Clock::now() > deadline)
      return record_unsent(*handle.fault, handle.rank, handle.group, timeout_ns), false;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  check(state, "wait for the network");
  return true;
}

}  // namespace

cudaError_t Endpoint::launch(cudaStream_t stream, const Enqueue& enqueue) const {
  const auto attempt = [&](Admission admission) {
    DeviceHandle admitted = handle;
    admitted.admission = admission;
    return rig->launch(stream, [&](cudaStream_t on) { return enqueue(on, admitted); });
  };
  const std::chrono::nanoseconds timeout(handle.timeout_ns);
  return gate ? gate->launch(handle.rank, stream, timeout, attempt) : attempt({});
}

Endpoint open_endpoint(const EndpointOptions& options) {
  const Shape& shape = options.shape;
  check_limits(shape);
  if (std::ssize(options.windows) != shape.num_ranks) {
    throw std::invalid_argument("an endpoint needs a window for each rank");
  }
  if (shape.can_lose_ranks != (options.notices != nullptr))
    throw std::invalid_argument("an endpoint has notices if, and only if, it can lose ranks");
  const OnDevice scope(options.device);
  const WindowLayout layout = window_layout(shape);
  allow_shared_memory(options.device);
  const auto rig = options.rig ? options.rig : std::make_shared<const Rig>();
  std::vector<Peer> peers;
  for (std::byte* window : options.windows)
    peers.push_back({window, options.pes.empty() ? -1 : options.pes.at(peers.size())});
  clear_window(options.windows[options.rank], layout, peers, rig->calls_made());
  const StatusCell cell = borrow_status(options.device, options.group);

  constexpr double kCentury = 3e9;  // Longer timeouts would overflow the clock.
  const double timeout =
      shape.can_lose_ranks ? verdict_timeout(options.timeout_seconds) : options.timeout_seconds;
  DeviceHandle handle{.shape = shape,
                      .layout = layout,
                      .rank = options.rank,
                      .node = options.rank / shape.ranks_per_node,
                      .local_rank = options.rank % shape.ranks_per_node,
                      .bulk_copies = options.bulk_copies,
                      .has_clusters = describe_device(options.device).major >= 9,
                      .keeps_counters = options.keeps_counters,
                      .stand_in = rig->network(),
                      .timeout_ns = uint64_t(std::min(timeout, kCentury) * 1e9),
                      .group = options.group,
                      .status = cell.status,
                      .fault = cell.fault,
                      .notices = options.notices};
  std::copy_n(&options.windows[handle.first_of_node()], shape.ranks_per_node, handle.windows);

  const std::scoped_lock lock(registry().mutex);
  return registry().endpoints[{options.group, options.device}] = {handle, options.gate, rig};
}

void drain_endpoint(uint64_t group, int device) {
  synchronize(device);
  drain(find_endpoint(group, device).value().handle, device);
}

void close_endpoint(uint64_t group, int device) {
  std::unique_lock lock(registry().mutex);
  const auto entry = registry().endpoints.extract({group, device});
  lock.unlock();
  if (entry.empty()) return;
  const DeviceHandle& handle = entry.mapped().handle;
  synchronize(device);
  if (handle.shape.can_lose_ranks || drain(handle, device))
    return_status({device, handle.status, handle.fault});
}

void restart_endpoint(uint64_t group, int device) {
  const Endpoint endpoint = find_endpoint(group, device).value();
  const DeviceHandle& handle = endpoint.handle;
  const OnDevice scope(device);
  clear_window(handle.window(), handle.layout, download(handle.layout.peers, handle),
               endpoint.rig->calls_made());
  synchronize(device);
}

void leave_out_ranks(uint64_t group, int device, const std::vector<int>& ranks) {
  const DeviceHandle handle = find_endpoint(group, device).value().handle;
  const OnDevice scope(device);
  std::vector<uint64_t> avoided_from(handle.shape.num_ranks);
  for (const int rank : ranks) avoided_from.at(rank) = 1;
  upload(handle.layout.avoided_from.in(handle.window()), avoided_from);
  upload(&handle.local_state().losses, std::vector<uint64_t>(1, ranks.size()));
  synchronize(device);  // A copy may return before it lands, and XLA's streams do not wait for it.
  set_failed({device, handle.status, handle.fault}, group, avoided_from[handle.rank]);
}

Counts read_counts(uint64_t group, int device) {
  const DeviceHandle handle = find_endpoint(group, device).value().handle;
  const OnDevice scope(device);
  synchronize(device);
  return {download(handle.layout.peers, handle), download(handle.layout.loads, handle)};
}

std::optional<Endpoint> find_endpoint(uint64_t group, int device) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().endpoints.find({group, device});
  if (found == registry().endpoints.end()) return std::nullopt;
  return found->second;
}

}  // namespace jax_ep

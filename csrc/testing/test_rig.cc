#include "csrc/testing/test_rig.h"

#include <stdexcept>
#include <utility>

#include "csrc/runtime/device.h"

namespace jax_ep::testing {

TestRig::TestRig(int device, int num_ranks, std::optional<Simulation> simulation,
                 std::shared_ptr<SmPartition> partition, uint64_t calls_made)
    : device_(device),
      num_ranks_(num_ranks),
      partition_(std::move(partition)),
      calls_made_(calls_made) {
  if (!simulation) return;
  if (simulation->queues < 0 || simulation->queues > Simulation::kMaxQueues) {
    throw std::invalid_argument("A simulated network has up to " +
                                std::to_string(Simulation::kMaxQueues) + " queues to a peer, not " +
                                std::to_string(simulation->queues) + ".");
  }
  const OnDevice scope(device);
  const NetworkState state{*simulation};
  const size_t bytes = sizeof(state) + num_ranks * sizeof(PeerState);
  network_ = {allocate_window(device, bytes), simulation->is_timed()};
  check(cudaMemset(network_.state, 0, bytes), "clear the simulated network");
  check(cudaMemcpy(network_.state, &state, sizeof(state), cudaMemcpyHostToDevice),
        "set up the simulated network");
}

TestRig::~TestRig() {
  if (network_.state) cudaFree(network_.state);
}

cudaError_t TestRig::launch(cudaStream_t stream, const Enqueue& enqueue) const {
  cudaStreamCaptureStatus capture;
  if (const cudaError_t error = cudaStreamIsCapturing(stream, &capture)) return error;
  ++(capture == cudaStreamCaptureStatusNone ? launched_ : recorded_);
  return partition_ ? partition_->launch(stream, enqueue) : enqueue(stream);
}

std::vector<Traffic> TestRig::traffic() const {
  std::vector<PeerState> peers(num_ranks_);
  const OnDevice scope(device_);
  synchronize(device_);
  check(cudaMemcpy(peers.data(), network_.state + sizeof(NetworkState),
                   peers.size() * sizeof(PeerState), cudaMemcpyDeviceToHost),
        "read the simulated network's counts");
  std::vector<Traffic> sent;
  for (const PeerState& peer : peers) sent.push_back(peer.traffic);
  return sent;
}

}  // namespace jax_ep::testing

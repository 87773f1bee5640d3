// What tests and benchmarks change about one endpoint.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "csrc/runtime/rig.h"
#include "csrc/testing/simulated_network.h"
#include "csrc/testing/sm_partition.h"

namespace jax_ep::testing {

class TestRig : public Rig {
 public:
  TestRig(int device, int num_ranks, std::optional<Simulation> simulation,
          std::shared_ptr<SmPartition> partition = nullptr, uint64_t calls_made = 0);
  TestRig(const TestRig&) = delete;
  ~TestRig() override;

  StandInNetwork network() const override { return network_; }
  uint64_t calls_made() const override { return calls_made_; }
  cudaError_t launch(cudaStream_t stream, const Enqueue& enqueue) const override;

  // The calls that the host has launched, and those that it has recorded in a CUDA graph instead.
  int launched() const { return launched_; }
  int recorded() const { return recorded_; }

  // What the simulated network has carried to each rank. It waits for the device.
  std::vector<Traffic> traffic() const;

 private:
  const int device_;
  const int num_ranks_;
  const std::shared_ptr<SmPartition> partition_;
  const uint64_t calls_made_;
  StandInNetwork network_;
  mutable std::atomic<int> launched_ = 0;
  mutable std::atomic<int> recorded_ = 0;
};

}  // namespace jax_ep::testing

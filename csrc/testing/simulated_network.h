// Replaces NVSHMEM between nodes, on one machine. simulated_network.cu says how.
#pragma once

#include <cstdint>

namespace jax_ep::testing {

// Faults that it can add, to show that the tests would see them.
enum class PlantedFault {
  kNone,
  kSignalFirst,
  kReuseSource,
  kSkipCredit,
  kLoseCredit,
  kForeignSource,
};

struct Simulation {
  bool hostile;  // Adds random delays, and spoils a destination until its message is delivered.
  uint64_t latency_ns;
  double ns_per_byte;  // Of each rank's one link.
  int slow_peer = -1;  // Messages to it take kSlowdown times as long.
  int queues = 0;      // To each peer. They stall as under adaptive routing, unless this is 0.
  PlantedFault fault = PlantedFault::kNone;

  static constexpr int kSlowdown = 10;
  static constexpr int kMaxQueues = 64;

  // A NIC copies with no help from the SMs. So data are written in place, and only signals wait.
  constexpr bool is_timed() const { return !hostile; }
};

// What a rank has sent to one peer.
struct Traffic {
  uint64_t row_bytes;
  uint64_t control_bytes;
  uint64_t messages;
};

struct PeerState {
  Traffic traffic;
  uint64_t queue_free_at[Simulation::kMaxQueues];
};

// One rank's part, on its device. A `PeerState` for each peer follows it.
struct NetworkState {
  Simulation simulation;
  uint64_t link_free_at[2];  // The rank's link, and a slow one.
  uint64_t num_puts;         // As in NVSHMEM, one counter deals all puts out to the queues.
};

}  // namespace jax_ep::testing

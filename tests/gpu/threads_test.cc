// Ranks as threads of one process, as XLA runs them, while the driver is kept waiting.
#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <utility>

#include "tests/gpu/world.h"

namespace jax_ep::test {
namespace {

using namespace std::chrono_literals;
using enum Operation;

constexpr int kRanks = 4;
constexpr int kLateRank = 2;

// Freeing waits for the GPU's kernels with a lock held, as loading a module and instantiating a
// graph may.
void block_in_driver() {
  std::this_thread::sleep_for(5ms);  // Until the other ranks have launched, if they may.
  free_window(0, allocate_window(0, 1 << 24));
}

// Runs a layer with a thread for each rank. `launch` makes one call of one rank.
void run_threads(World& world, const std::function<void(int rank, Operation, Phase)>& launch) {
  world.draw_inputs();
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      for (const Operation operation : kOperations) {
        for (const Phase phase : world[rank].test.phases()) launch(rank, operation, phase);
      }
    });
  }
}

// Only a receive half gets two pieces, and so two launches. These ranks' streams may share a
// hardware queue, where a whole call's second launch would hold up the first of the rank that it
// waits for.
Case gated_case(Kernels kernels, bool gated = true) {
  return {.ranks = kRanks,
          .tokens = 20,
          .hidden = kernels == Kernels::kLatencyInHalves ? 3000 : 2000,
          .kernels = kernels,
          .timeout = gated ? 20 : 0.5,
          .gated = gated};
}

void a_rank_may_block_in_the_driver_between_calls(Kernels kernels, bool gated) {
  World world(gated_case(kernels, gated));
  run_threads(world, [&](int rank, Operation operation, Phase phase) {
    if (rank == kLateRank) block_in_driver();
    world[rank].enqueue(operation, phase);
  });
  // Without the gate, only the kernels' deadline ends it.
  EXPECT(gated ? world.verdict().empty() : world.verdict().find("waited") != std::string::npos);
}

// As if a thread outside the group had taken the driver's lock between two ranks' launches.
void a_launch_may_wait_for_the_kernels_of_the_other_ranks(Kernels kernels) {
  World world(gated_case(kernels));
  int calls = 0, attempts = 0;
  run_threads(world, [&](int rank, Operation operation, Phase phase) {
    const Rank& own = world[rank];
    bool blocks = rank == kLateRank;
    if (blocks) ++calls;
    const auto enqueue = [&](cudaStream_t, const DeviceHandle& handle) {
      if (rank == kLateRank) ++attempts;
      if (std::exchange(blocks, false)) block_in_driver();
      return own.enqueue(handle, operation, phase);
    };
    check(own.endpoint.launch(own.stream, enqueue), "launch");
  });
  world.expect_right_results();
  EXPECT(attempts >= 2 * calls);
}

void launches_that_are_always_slow_get_through() {
  World world(gated_case(Kernels::kThroughput));
  run_threads(world, [&](int rank, Operation operation, Phase phase) {
    const Rank& own = world[rank];
    const auto enqueue = [&](cudaStream_t, const DeviceHandle& handle) {
      std::this_thread::sleep_for(60ms);
      return own.enqueue(handle, operation, phase);
    };
    check(own.endpoint.launch(own.stream, enqueue), "launch");
  });
  world.expect_right_results();
}

void another_thread_may_use_the_driver_all_the_time(Kernels kernels) {
  World world(gated_case(kernels));
  const std::jthread other([](std::stop_token stop) {
    while (!stop.stop_requested()) block_in_driver();
  });
  for (int round = 0; round < 50; ++round) {
    run_threads(world, [&](int rank, Operation operation, Phase phase) {
      world[rank].enqueue(operation, phase);
    });
    world.expect_right_results();
  }
}

void a_thread_that_never_comes_is_named() {
  World world({.ranks = 2, .tokens = 20, .hidden = 64, .timeout = 0.2, .gated = true});
  const auto error_of = [&](int rank) -> std::string {
    try {
      world[rank].enqueue(kPlan);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "";
  };
  EXPECT(error_of(0).starts_with("rank 0 waited 0.2 s for rank 1 to begin the call"));
  EXPECT(error_of(1).starts_with("another rank of this group has given up"));
}

}  // namespace
}  // namespace jax_ep::test

int main() {
  using namespace jax_ep::test;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);  // A hardware queue for each rank.
  for (const Kernels kernels : kAllKernels) {
    for (const bool gated : {false, true})
      RUN(a_rank_may_block_in_the_driver_between_calls(kernels, gated));
    RUN(a_launch_may_wait_for_the_kernels_of_the_other_ranks(kernels));
    RUN(another_thread_may_use_the_driver_all_the_time(kernels));
  }
  RUN(launches_that_are_always_slow_get_through());
  RUN(a_thread_that_never_comes_is_named());
}

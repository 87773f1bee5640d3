// A launch gate keeps ranks that are threads of one process from deadlocking in the driver.
//
// Loading a module, instantiating a graph and allocating may all hold a lock of the driver while
// they wait for a GPU. If that GPU's kernel waits for a peer whose launch needs the lock, neither
// ends. So a kernel waits for no peer until every rank's has been launched:
//
//   meet ── launch ── meet ── admit       The kernels first wait for the verdict.
//             │
//             └── too slow ── withdraw    They end untouched, the lock comes free, and all retry.
//
// The first meeting ensures that no rank's own thread holds such a lock. Withdrawal deals with any
// other thread that does.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "csrc/transport/device_handle.h"

namespace jax_ep {

class LaunchGate {
 public:
  using Enqueue = std::function<cudaError_t(Admission)>;

  LaunchGate(int device, int num_ranks);

  // Every rank's thread calls this for each call. `enqueue` launches the call's kernels on
  // `stream`, and may be called again. After `timeout` this throws, now and in all later calls.
  cudaError_t launch(int rank, cudaStream_t stream, std::chrono::nanoseconds timeout,
                     const Enqueue& enqueue);

 private:
  using Clock = std::chrono::steady_clock;

  struct alignas(64) Progress {
    std::atomic<uint64_t> meetings = 0;
  };

  void meet(int rank, std::chrono::nanoseconds timeout);
  // The first verdict on an attempt stands. Returns whether that admits it.
  bool decide(uint64_t attempt, bool admit);
  void withdraw_slow_attempts(std::stop_token stop);

  std::vector<Progress> progress_;
  std::atomic<uint64_t> attempt_ = 0;
  std::atomic<int> retries_ = 0;  // Of the current call.
  std::atomic<bool> broken_ = false;
  const std::unique_ptr<uint64_t, cudaError_t (*)(void*)> verdict_;
  // It withdraws slow attempts, since every rank's own thread may be stuck in the driver.
  std::jthread monitor_;
};

}  // namespace jax_ep

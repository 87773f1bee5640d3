#include "csrc/runtime/launch_gate.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "csrc/runtime/device.h"

namespace jax_ep {
namespace {

using namespace std::chrono_literals;

// An attempt is withdrawn after one to two of these periods, while a launch takes microseconds.
// Each retry doubles the period, for calls whose launches are all slow, as under a profiler.
constexpr auto kPatience = 20ms;
// Threads spin for this long before they sleep. Those in step meet within it, and a sleep would
// hold up the next launch.
constexpr auto kSpin = 2ms;

uint64_t* allocate_verdict(int device) {
  const OnDevice scope(device);
  void* word;
  check(cudaHostAlloc(&word, sizeof(uint64_t), cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate a launch gate");
  return new (word) uint64_t{0};
}

// With CUDA_LAUNCH_BLOCKING a launch returns only when its kernel ends, so it is admitted first.
bool launches_block() {
  static const char* const setting = std::getenv("CUDA_LAUNCH_BLOCKING");
  return setting && std::string_view(setting) == "1";
}

std::runtime_error timed_out(int rank, std::chrono::nanoseconds timeout, const std::string& what) {
  std::ostringstream text;
  text << "rank " << rank << " waited " << std::chrono::duration<double>(timeout).count()
       << " s for " << what << ". Every rank must make the same calls in the same order.";
  return std::runtime_error(text.str());
}

}  // namespace

LaunchGate::LaunchGate(int device, int num_ranks)
    : progress_(num_ranks),
      verdict_(allocate_verdict(device), cudaFreeHost),
      monitor_([this](std::stop_token stop) { withdraw_slow_attempts(stop); }) {}

cudaError_t LaunchGate::launch(int rank, cudaStream_t stream, std::chrono::nanoseconds timeout,
                               const Enqueue& enqueue) {
  meet(rank, timeout);
  auto deadline = Clock::now() + timeout;
  for (int retries = 0; Clock::now() < deadline; ++retries, meet(rank, timeout)) {
    retries_ = retries;
    const uint64_t attempt = attempt_ = progress_[rank].meetings.load();
    if (launches_block()) decide(attempt, true);
    const cudaError_t error = enqueue({verdict_.get(), attempt});
    meet(rank, timeout);
    if (decide(attempt, true)) return error;
    // The next verdict replaces this one, so the withdrawn kernels must have read it.
    const Clock::time_point start = Clock::now();
    check(cudaStreamSynchronize(stream), "withdraw a launch");
    deadline += Clock::now() - start;  // Earlier work on the stream is no sign of a late rank.
  }
  broken_ = true;
  throw timed_out(rank, timeout, "the driver to launch every rank's kernel");
}

void LaunchGate::meet(int rank, std::chrono::nanoseconds timeout) {
  const uint64_t meeting = ++progress_[rank].meetings;
  const Clock::time_point start = Clock::now();
  for (int peer = 0; peer < std::ssize(progress_); ++peer) {
    while (!broken_ && progress_[peer].meetings < meeting) {
      const Clock::duration waited = Clock::now() - start;
      if (waited > timeout) {
        broken_ = true;
        throw timed_out(rank, timeout, "rank " + std::to_string(peer) + " to begin the call");
      }
      waited < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
  }
  if (broken_) throw std::runtime_error("another rank of this group has given up. Make a new one.");
}

bool LaunchGate::decide(uint64_t attempt, bool admit) {
  const std::atomic_ref word(*verdict_);
  const Admission admission{verdict_.get(), attempt};
  for (uint64_t seen = word; !admission.is_decided(seen);) {
    if (word.compare_exchange_weak(seen, admission.verdict_for(admit))) break;
  }
  return admission.admits(word);
}

void LaunchGate::withdraw_slow_attempts(std::stop_token stop) {
  while (!stop.stop_requested()) {
    const uint64_t attempt = attempt_;
    int64_t periods = int64_t{1} << std::min<int>(retries_, 32);
    while (periods-- > 0 && attempt_ == attempt && !stop.stop_requested())
      std::this_thread::sleep_for(kPatience);
    decide(attempt, false);
  }
}

}  // namespace jax_ep

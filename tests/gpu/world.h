// Several ranks in one process, as with peer access. Each is a stream of one GPU.
#pragma once

#include <algorithm>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "csrc/protocol/latency_routes.h"
#include "csrc/protocol/throughput_routes.h"
#include "csrc/runtime/device.h"
#include "csrc/runtime/endpoint.h"
#include "csrc/runtime/status.h"
#include "csrc/testing/test_rig.h"
#include "csrc/transfers/ops.h"
#include "tests/expect.h"

namespace jax_ep::test {

using testing::PlantedFault;

constexpr int kTopK = 3;
constexpr int kLocalExperts = 2;
constexpr int kChannels = 2;
constexpr Operation kOperations[] = {Operation::kPlan, Operation::kDispatch,
                                     Operation::kDispatchWeights, Operation::kCombine,
                                     Operation::kCollectWeights};

// Which kernels run.
enum class Kernels { kThroughput, kLatencyInHalves, kLatency };
constexpr Kernels kAllKernels[] = {Kernels::kThroughput, Kernels::kLatencyInHalves,
                                   Kernels::kLatency};

// Whether those kernels work on so many nodes.
constexpr bool serve(Kernels kernels, int nodes) {
  return nodes == 1 || kernels != Kernels::kLatency;
}

struct Case {
  int ranks;
  int tokens;
  int hidden;
  int nodes = 1;  // A hostile network joins them.
  Kernels kernels = Kernels::kThroughput;
  bool bulk_copies = true;
  PlantedFault fault = PlantedFault::kNone;
  double timeout = 20;
  bool gated = false;  // Each rank then needs a thread.
  int latency_blocks = 4;

  bool latency() const { return kernels != Kernels::kThroughput; }
  // The launches of one call.
  std::vector<Phase> phases() const {
    if (kernels == Kernels::kLatencyInHalves) return {Phase::kSend, Phase::kReceive};
    return {Phase::kBoth};
  }
  int rows() const { return ranks * tokens * kTopK; }
};

template <typename T>
class Array {
 public:
  explicit Array(size_t size)
      : size_(size), data_(reinterpret_cast<T*>(allocate_window(0, size * sizeof(T)))) {
    spoil();
  }
  Array(const Array&) = delete;
  ~Array() { free_window(0, bytes()); }

  T* data() const { return data_; }
  std::byte* bytes() const { return reinterpret_cast<std::byte*>(data_); }

  void spoil() const {
    check(cudaMemset(data_, 0x7f, size_ * sizeof(T)), "fill an array");
    synchronize(0);
  }
  void set(const std::vector<T>& values) {
    check(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice), "upload");
  }
  std::vector<T> get() const {
    std::vector<T> values(size_);
    check(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost), "download");
    return values;
  }

 private:
  size_t size_;
  T* data_;
};

struct Rank {
  const Case test;
  const Shape shape;
  const size_t assignments = test.tokens * kTopK;
  Array<int32_t> ids{assignments}, demand{kLocalExperts}, counts{kLocalExperts},
      sizes{kLocalExperts};
  Array<std::byte> routes{test.latency()
                              ? latency::SentRoutes(shape, test.tokens).bytes()
                              : throughput::Routes(shape, test.tokens, test.rows()).bytes()};
  Array<std::byte> received{latency::ReceivedRoutes(shape, test.tokens).bytes()};
  Array<Receipt> receipts{8};
  Array<float> x{size_t(test.tokens) * test.hidden}, y{size_t(test.tokens) * test.hidden};
  Array<float> rows{size_t(test.rows()) * test.hidden};
  Array<float> weights{assignments}, row_weights{size_t(test.rows())}, returned{assignments};
  Endpoint endpoint;
  cudaStream_t stream;

  // Every piece but the last is as wide as it may be.
  std::vector<PackedRow> packed(const Array<float>& from, const Array<float>& to) const {
    const int64_t bytes = sizeof(float) * test.hidden;
    const int64_t each = shape.has_network() || test.latency() ? shape.row_bytes : kMaxSlotBytes;
    std::vector<Piece> pieces;
    for (int64_t begin = 0; begin < bytes; begin += each)
      pieces.push_back({std::ssize(pieces), 0, begin, std::min(each, bytes - begin)});
    return pack({{{from.bytes(), to.bytes(), bytes, bytes}}}, pieces);
  }

  // `pair` tells apart the calls whose halves are in flight together.
  void enqueue(Operation operation, Phase phase = Phase::kBoth, int pair = 0) const {
    const auto run = [&](cudaStream_t, const DeviceHandle& handle) {
      return enqueue(handle, operation, phase, pair);
    };
    check(endpoint.launch(stream, run), "launch");
  }

  cudaError_t enqueue(const DeviceHandle& handle, Operation operation, Phase phase,
                      int pair = 0) const {
    const LaunchContext common{stream, handle, test.tokens, test.rows()};
    const auto launch = [&](const auto& op) {
      if (!test.latency()) return throughput::enqueue({common, routes.bytes()}, op);
      return latency::enqueue(
          {common, phase, routes.bytes(), received.bytes(), receipts.data() + pair}, op);
    };
    switch (operation) {
      case Operation::kPlan:
        return launch(
            PlanOp{ids.data(), test.rows(), 1, false, demand.data(), counts.data(), sizes.data()});
      case Operation::kDispatch:
        return launch(DispatchOp{packed(x, rows), true});
      case Operation::kDispatchWeights:
        return launch(WeightsOp{weights.data(), row_weights.data(), false});
      case Operation::kCombine:
        // Some cases try each form of weights.
        if (test.kernels != Kernels::kLatencyInHalves && test.tokens % 2 != 0)
          return launch(CombineOp{packed(rows, y), Element::kFloat32, weights.data(), true});
        return launch(CombineOp{packed(rows, y), Element::kFloat32, row_weights.data()});
      case Operation::kCollectWeights:
        return launch(WeightsOp{row_weights.data(), returned.data(), true});
      default:
        return cudaErrorInvalidValue;
    }
  }
};

class World {
 public:
  explicit World(const Case& test) : test_(test) {
    const Shape shape{.num_ranks = test.ranks,
                      .ranks_per_node = test.ranks / test.nodes,
                      .num_experts = test.ranks * kLocalExperts,
                      .top_k = kTopK,
                      .num_channels = kChannels,
                      .shared_bytes = describe_device(0).shared_bytes,
                      .row_bytes = 8192,
                      .throughput_tokens = test.latency() ? 0 : test.tokens,
                      .dispatch_ring_bytes = 2 * kMaxSlotBytes,
                      .combine_ring_bytes = 2 * kMaxSlotBytes,
                      .round_tokens = 3,
                      .pipe_slots = test.nodes % 4 == 0 ? kMinPipeSlots : 7,
                      .latency_tokens = test.latency() ? test.tokens : 0,
                      .latency_blocks = test.latency_blocks,
                      .has_halves = test.kernels == Kernels::kLatencyInHalves};
    const testing::Simulation network{.hostile = true, .latency_ns = 2000, .fault = test.fault};
    for (int rank = 0; rank < test.ranks; ++rank) {
      EXPECT(enable_peer_access(0, 0));
      windows_.push_back(allocate_window(0, window_layout(shape).bytes));
    }
    const auto gate = test.gated ? std::make_shared<LaunchGate>(0, test.ranks) : nullptr;
    // Endpoints are found by group and device. These share a device, so each has an id of its own.
    static uint64_t last_id = 0;
    for (int rank = 0; rank < test.ranks; ++rank) {
      Rank& own = *ranks_.emplace_back(new Rank{test, shape});
      own.endpoint =
          open_endpoint({.group = ++last_id,
                         .device = 0,
                         .rank = rank,
                         .shape = shape,
                         .windows = windows_,
                         .timeout_seconds = test.timeout,
                         .bulk_copies = test.bulk_copies,
                         .gate = gate,
                         .rig = std::make_shared<testing::TestRig>(0, test.ranks, network)});
      check(cudaStreamCreateWithFlags(&own.stream, cudaStreamNonBlocking), "make a stream");
    }
  }

  ~World() {
    for (const auto& rank : ranks_) close_endpoint(rank->endpoint.handle.group, 0);
    for (const auto& rank : ranks_) cudaStreamDestroy(rank->stream);
    for (std::byte* window : windows_) free_window(0, window);
  }

  Rank& operator[](int rank) { return *ranks_[rank]; }

  void draw_inputs() {
    for (const auto& rank : ranks_) {
      rank->ids.set(draw<int32_t>(rank->assignments, -1, test_.ranks * kLocalExperts - 1));
      rank->x.set(draw<float>(test_.tokens * test_.hidden, 1, 999));
      rank->weights.set(draw<float>(rank->assignments, 1, 9));
    }
    synchronize(0);
  }

  // Every rank enqueues one launch before any enqueues the next, since streams may share a hardware
  // queue and a call waits for its peers.
  void enqueue(Operation operation, Phase phase, int pair = 0) {
    for (const auto& rank : ranks_) rank->enqueue(operation, phase, pair);
  }

  void enqueue_all() {
    for (const Operation operation : kOperations) {
      for (const Phase phase : test_.phases()) enqueue(operation, phase);
    }
  }

  // Describes the first thing that is wrong, or returns an empty string.
  std::string verdict() {
    synchronize(0);
    for (int rank = 0; rank < test_.ranks; ++rank) {
      if (!fault(rank).empty()) return fault(rank);
    }
    for (int rank = 0; rank < test_.ranks; ++rank) {
      if (const char* wrong = check_rows(rank)) return wrong;
    }
    for (const auto& rank : ranks_) {
      if (const char* wrong = check_sums(*rank)) return wrong;
    }
    return "";
  }

  void expect_right_results() {
    const std::string wrong = verdict();
    if (!wrong.empty()) std::puts(wrong.c_str());
    EXPECT(wrong.empty());
  }

  void expect_no_fault() {
    std::string faults;
    for (int rank = 0; rank < test_.ranks; ++rank) faults += fault(rank);
    if (!faults.empty()) std::puts(faults.c_str());
    EXPECT(faults.empty());
  }

  std::string fault(int rank) { return describe(*ranks_[rank]->endpoint.handle.fault); }

 private:
  template <typename T>
  std::vector<T> draw(size_t size, int low, int high) {
    std::vector<T> values(size);
    for (T& value : values) value = std::uniform_int_distribution(low, high)(random_);
    return values;
  }

  const char* check_rows(int rank) {
    std::vector<float> rows, weights;
    for (int expert = rank * kLocalExperts; expert < (rank + 1) * kLocalExperts; ++expert) {
      for (const auto& source : ranks_) {
        const auto ids = source->ids.get();
        const auto x = source->x.get(), own = source->weights.get();
        for (size_t i = 0; i < ids.size(); ++i) {
          if (ids[i] != expert) continue;
          std::copy_n(&x[i / kTopK * test_.hidden], test_.hidden, std::back_inserter(rows));
          weights.push_back(own[i]);
        }
      }
    }
    rows.resize(test_.rows() * test_.hidden);
    weights.resize(test_.rows());
    if (ranks_[rank]->rows.get() != rows) return "wrong rows";
    return ranks_[rank]->row_weights.get() != weights ? "wrong weights" : nullptr;
  }

  const char* check_sums(const Rank& rank) {
    const auto ids = rank.ids.get();
    auto weights = rank.weights.get(), y = rank.x.get();
    std::vector<float> gains(test_.tokens);
    for (size_t i = 0; i < ids.size(); ++i) gains[i / kTopK] += weights[i] *= ids[i] >= 0;
    for (size_t i = 0; i < y.size(); ++i) y[i] *= gains[i / test_.hidden];
    if (rank.y.get() != y) return "wrong sums";
    return rank.returned.get() != weights ? "wrong collected weights" : nullptr;
  }

  const Case test_;
  std::vector<std::byte*> windows_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::mt19937 random_{1};
};

}  // namespace jax_ep::test

// One process that drives several ranks, as with peer access. Each rank is a stream of one GPU.
// With the argument "small" it runs only a short case, for compute-sanitizer.
#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "csrc/kernels/calls.h"
#include "csrc/runtime/device.h"
#include "csrc/runtime/endpoint.h"
#include "csrc/runtime/status.h"
#include "tests/expect.h"

namespace jax_ep {
namespace {

constexpr int kTopK = 3;
constexpr int kLocalExperts = 2;
constexpr int kChannels = 2;

struct Case {
  int ranks;
  int tokens;
  int hidden;
  bool bulk_copies = true;
  double timeout = 20;

  int rows() const { return ranks * tokens * kTopK; }
};

template <typename T>
class Array {
 public:
  explicit Array(size_t size)
      : size_(size), data_(reinterpret_cast<T*>(allocate_window(0, size * sizeof(T)))) {
    check(cudaMemset(data_, 0x7f, size * sizeof(T)), "fill an array");
  }
  Array(const Array&) = delete;
  ~Array() { free_window(0, bytes()); }

  T* data() const { return data_; }
  std::byte* bytes() const { return reinterpret_cast<std::byte*>(data_); }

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
  const size_t assignments = test.tokens * kTopK;
  Array<int32_t> ids{assignments}, demand{kLocalExperts}, counts{kLocalExperts},
      sizes{kLocalExperts};
  Array<Outgoing> outgoing{assignments};
  Array<Incoming> incoming{size_t(test.rows())};
  Array<Range> spans{kChannels};
  Array<Extent> extents{kLocalExperts};
  Array<float> x{size_t(test.tokens) * test.hidden}, y{size_t(test.tokens) * test.hidden};
  Array<float> rows{size_t(test.rows()) * test.hidden};
  Array<float> weights{assignments}, row_weights{size_t(test.rows())}, returned{assignments};
  Link link;
  cudaStream_t stream;

  Routes routes() const {
    return {test.tokens,     test.rows(),  test.rows(),   outgoing.data(),
            incoming.data(), spans.data(), extents.data()};
  }
  void enqueue_plan() const {
    const PlanCall call{ids.data(),    test.rows(),   1,           false,
                        demand.data(), counts.data(), sizes.data()};
    check(plan(stream, link, routes(), call), "plan");
  }
  void enqueue_dispatch() const {
    const Transfer transfer{x.bytes(), rows.bytes(), 4 * test.hidden};
    check(dispatch(stream, link, routes(), {&transfer, 1}, true), "dispatch");
  }
  void enqueue_combine() const {
    const Transfer transfer{rows.bytes(), y.bytes(), 4 * test.hidden};
    check(combine(stream, link, routes(), transfer, Element::kFloat32, weights.data()), "combine");
  }
  void enqueue_weights() const {
    check(dispatch_weights(stream, link, routes(), weights.data(), row_weights.data()), "send");
    check(collect_weights(stream, link, routes(), row_weights.data(), returned.data()), "collect");
  }
};

class World {
 public:
  explicit World(const Case& test) : test_(test) {
    const Shape shape{test.ranks,
                      test.ranks * kLocalExperts,
                      kTopK,
                      test.tokens,
                      kChannels,
                      describe_device(0).shared_bytes,
                      2 * kMaxSlotBytes,
                      2 * kMaxSlotBytes};
    for (int rank = 0; rank < test.ranks; ++rank) {
      EXPECT(enable_peer_access(0, 0));
      windows_.push_back(allocate_window(0, window_layout(shape).bytes()));
    }
    // Endpoints are found by group and device. These share a device, so each has an id of its own.
    static uint64_t last_id = 0;
    for (int rank = 0; rank < test.ranks; ++rank) {
      Rank& own = *ranks_.emplace_back(new Rank{test});
      own.link =
          open_endpoint({++last_id, 0, rank, shape, windows_, test.timeout, test.bulk_copies, 0});
      check(cudaStreamCreateWithFlags(&own.stream, cudaStreamNonBlocking), "make a stream");
    }
  }

  ~World() {
    for (const auto& rank : ranks_) close_endpoint(rank->link.group, 0);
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

  // Step by step, since streams may share a hardware queue and a call waits for its peers.
  void enqueue_all() {
    for (const auto step : {&Rank::enqueue_plan, &Rank::enqueue_dispatch, &Rank::enqueue_combine,
                            &Rank::enqueue_weights}) {
      for (const auto& rank : ranks_) std::invoke(step, *rank);
    }
  }

  void expect_right_results() {
    synchronize(0);
    for (int rank = 0; rank < test_.ranks; ++rank) {
      if (const std::string text = fault(rank); !text.empty()) std::puts(text.c_str());
      EXPECT(fault(rank).empty());
      expect_right_rows(rank);
      expect_right_sums(*ranks_[rank]);
    }
  }

  std::string fault(int rank) { return describe(*ranks_[rank]->link.fault); }

 private:
  template <typename T>
  std::vector<T> draw(size_t size, int low, int high) {
    std::vector<T> values(size);
    for (T& value : values) value = std::uniform_int_distribution(low, high)(random_);
    return values;
  }

  void expect_right_rows(int rank) {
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
    EXPECT(ranks_[rank]->rows.get() == rows);
    EXPECT(ranks_[rank]->row_weights.get() == weights);
  }

  void expect_right_sums(const Rank& rank) {
    const auto ids = rank.ids.get();
    auto weights = rank.weights.get(), y = rank.x.get();
    std::vector<float> gains(test_.tokens);
    for (size_t i = 0; i < ids.size(); ++i) gains[i / kTopK] += weights[i] *= ids[i] >= 0;
    for (size_t i = 0; i < y.size(); ++i) y[i] *= gains[i / test_.hidden];
    EXPECT(rank.y.get() == y);
    EXPECT(rank.returned.get() == weights);
  }

  const Case test_;
  std::vector<std::byte*> windows_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::mt19937 random_{1};
};

bool has(const std::string& text, const char* part) { return text.find(part) != text.npos; }

bool all_nan(const Array<float>& array) {
  return std::ranges::all_of(array.get(), [](float value) { return std::isnan(value); });
}

void rounds_are_exact(const Case& test, int rounds) {
  World world(test);
  for (int round = 0; round < rounds; ++round) {
    world.draw_inputs();
    world.enqueue_all();
    world.expect_right_results();
  }
}

void graphs_replay_with_new_routing() {
  World world({.ranks = 2, .tokens = 20, .hidden = 64});
  cudaGraphExec_t graphs[2];
  for (int rank : {0, 1})
    check(cudaStreamBeginCapture(world[rank].stream, cudaStreamCaptureModeRelaxed), "record");
  world.enqueue_all();
  for (int rank : {0, 1}) {
    cudaGraph_t graph;
    check(cudaStreamEndCapture(world[rank].stream, &graph), "record");
    check(cudaGraphInstantiate(&graphs[rank], graph), "make a graph");
    check(cudaGraphUpload(graphs[rank], world[rank].stream), "upload a graph");
  }
  for (int replay = 0; replay < 100; ++replay) {
    world.draw_inputs();
    for (int rank : {0, 1}) check(cudaGraphLaunch(graphs[rank], world[rank].stream), "replay");
    world.expect_right_results();
  }
}

void a_missing_rank_is_named_and_results_are_poisoned() {
  World world({.ranks = 3, .tokens = 20, .hidden = 64, .timeout = 0.2});
  world.draw_inputs();
  world.enqueue_all();
  world.expect_right_results();
  for (int rank : {0, 2}) world[rank].enqueue_dispatch();
  for (int rank : {0, 2}) world[rank].enqueue_combine();
  synchronize(0);
  for (int rank : {0, 2}) {
    EXPECT(has(world.fault(rank), "in dispatch (call 6), waited 0.2 s for rank 1"));
    EXPECT(all_nan(world[rank].rows) && all_nan(world[rank].y));
  }
}

void different_calls_are_a_mismatch() {
  World world({.ranks = 2, .tokens = 20, .hidden = 64, .timeout = 2});
  world.draw_inputs();
  for (int rank : {0, 1}) world[rank].enqueue_plan();
  world[0].enqueue_dispatch();
  world[1].enqueue_combine();
  synchronize(0);
  EXPECT(has(world.fault(0), "met rank 1 in combine") && all_nan(world[0].rows));
  EXPECT(has(world.fault(1), "met rank 0 in dispatch") && all_nan(world[1].y));
}

}  // namespace
}  // namespace jax_ep

int main(int argc, char** argv) {
  using namespace jax_ep;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);  // A hardware queue for each rank.
  const bool small = argc > 1 && argv[1] == std::string("small");
  for (const bool bulk : {true, false}) {
    RUN(rounds_are_exact({.ranks = 1, .tokens = 9, .hidden = 33, .bulk_copies = bulk}, 1));
    RUN(rounds_are_exact({.ranks = 3, .tokens = 21, .hidden = 2048, .bulk_copies = bulk}, 2));
    RUN(rounds_are_exact({.ranks = 2, .tokens = 9, .hidden = 4099, .bulk_copies = bulk}, 1));
    if (small) continue;
    RUN(rounds_are_exact({.ranks = 8, .tokens = 100, .hidden = 512, .bulk_copies = bulk}, 10));
    RUN(rounds_are_exact({.ranks = 6, .tokens = 150, .hidden = 8, .bulk_copies = bulk}, 10));
    RUN(rounds_are_exact({.ranks = 16, .tokens = 20, .hidden = 72, .bulk_copies = bulk}, 3));
  }
  if (small) return 0;
  RUN(graphs_replay_with_new_routing());
  RUN(a_missing_rank_is_named_and_results_are_poisoned());
  RUN(different_calls_are_a_mismatch());
}

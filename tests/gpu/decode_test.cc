// The decode layer's transfers, with ranks as threads of one process. In place of the products,
// every row's result is set to one number.
#include <cuda_fp16.h>

#include <barrier>
#include <cmath>
#include <set>
#include <thread>

#include "tests/gpu/world.h"

namespace jax_ep::test {
namespace {

constexpr int kRanks = 3, kHidden = 264;
constexpr int kResultByte = 0x40;
constexpr float kResult = 2.125;  // Two such bytes, as float16.

// The tokens are the first bytes of the rank's `x`.
struct Decoder {
  const Rank& rank;
  const size_t rows = rank.test.rows(), row_bytes = kHidden * sizeof(half);
  Array<const std::byte*> addresses{rows};
  Array<int32_t> counters{5}, slots{rank.assignments}, row_of{rows};
  Array<half> results{rows * kHidden}, y{size_t(rank.test.tokens) * kHidden};

  // With `stalls`, the first attempt waits in the driver between its launches. The ranks launch
  // `in_step`: their streams may share a hardware queue, where one rank's second launch would hold
  // up the first of the rank that it waits for.
  void enqueue(std::barrier<>& in_step, bool stalls) const {
    const latency::DecodeArrays arrays{.hidden = kHidden,
                                       .element = Element::kFloat16,
                                       .x = rank.x.bytes(),
                                       .expert_ids = rank.ids.data(),
                                       .weights = rank.weights.data(),
                                       .sizes = rank.sizes.data(),
                                       .rows = addresses.data(),
                                       .row_weights = rank.row_weights.data(),
                                       .counters = counters.data(),
                                       .num_counters = 5,
                                       .slots = slots.data(),
                                       .row_of = row_of.data(),
                                       .results = results.bytes(),
                                       .y = y.bytes()};
    const auto multiply = [&](cudaStream_t stream) {
      if (std::exchange(stalls, false)) free_window(0, allocate_window(0, 1 << 24));
      in_step.arrive_and_wait();
      check(cudaMemsetAsync(results.data(), kResultByte, rows * row_bytes, stream), "set results");
      in_step.arrive_and_wait();
    };
    const auto run = [&](cudaStream_t stream, const DeviceHandle& handle) {
      const latency::Context context{{stream, handle, rank.test.tokens, int(rows)}, Phase::kBoth};
      return latency::enqueue(context, latency::DecodeOp{arrays, nullptr, multiply});
    };
    check(rank.endpoint.launch(rank.stream, run), "launch");
  }

  std::string row_at(const std::byte* address) const {
    std::string row(row_bytes, 0);
    check(cudaMemcpy(row.data(), address, row_bytes, cudaMemcpyDeviceToHost), "read a row");
    return row;
  }

  void expect_right_rows(World& world) const {
    const auto found = addresses.get();
    const auto weights = rank.row_weights.get();
    for (int expert = 0, row = 0; expert < kLocalExperts; ++expert) {
      std::multiset<std::pair<std::string, float>> listed, wanted;
      for (int left = rank.sizes.get()[expert]; left > 0; --left, ++row)
        listed.emplace(row_at(found[row]), weights[row]);
      for (int source = 0; source < kRanks; ++source) {
        const auto ids = world[source].ids.get();
        const auto own = world[source].weights.get();
        for (size_t i = 0; i < ids.size(); ++i) {
          if (ids[i] == rank.endpoint.handle.rank * kLocalExperts + expert)
            wanted.emplace(row_at(world[source].x.bytes() + i / kTopK * row_bytes), own[i]);
        }
      }
      EXPECT(listed == wanted);
    }
  }

  void expect_right_sums() const {
    const auto ids = rank.ids.get();
    const auto sums = y.get();
    for (size_t i = 0; i < sums.size(); ++i) {
      const auto own = std::span(ids).subspan(i / kHidden * kTopK, kTopK);
      EXPECT(float(sums[i]) == kResult * (kTopK - std::ranges::count(own, -1)));
    }
  }
};

Case case_of(int tokens) {
  return {.ranks = kRanks, .tokens = tokens, .hidden = kHidden, .kernels = Kernels::kLatency};
}

void steps_are_exact_through_the_gate(int tokens) {
  Case test = case_of(tokens);
  test.gated = true;
  World world(test);
  const Decoder decoders[] = {{world[0]}, {world[1]}, {world[2]}};
  std::barrier in_step(kRanks);
  for (int step = 0; step < kRanks; ++step) {
    world.draw_inputs();
    {
      std::vector<std::jthread> threads;
      for (int rank = 0; rank < kRanks; ++rank)
        threads.emplace_back(
            [&, rank] { decoders[rank].enqueue(in_step, rank == step && step > 0); });
    }
    synchronize(0);
    world.expect_no_fault();
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPECT(decoders[rank].counters.get() == std::vector(5, 0));
      decoders[rank].expect_right_rows(world);
      decoders[rank].expect_right_sums();
    }
  }
}

void a_missing_rank_is_named_and_the_result_is_poisoned() {
  Case test = case_of(4);
  test.ranks = 2, test.timeout = 0.2;
  World world(test);
  const Decoder decoder{world[0]};
  world.draw_inputs();
  std::barrier alone(1);
  decoder.enqueue(alone, false);
  synchronize(0);
  EXPECT(world.fault(0).find("layer's dispatch (call 1), waited 0.2 s for rank 1") !=
         std::string::npos);
  EXPECT(world[0].sizes.get() == std::vector(kLocalExperts, 0));
  EXPECT(std::ranges::all_of(decoder.y.get(), [](float each) { return std::isnan(each); }));
}

}  // namespace
}  // namespace jax_ep::test

int main() {
  using namespace jax_ep::test;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);  // A hardware queue for each rank.
  for (const int tokens : {1, 128}) RUN(steps_are_exact_through_the_gate(tokens));
  RUN(a_missing_rank_is_named_and_the_result_is_poisoned());
}

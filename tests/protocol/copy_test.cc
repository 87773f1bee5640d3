// Copies of experts between random pairs of ranks, in several calls that follow each other.
#include <numeric>

#include "csrc/protocol/copy_loop.h"
#include "tests/protocol/throughput_block.h"

namespace jax_ep::model {
namespace {

using throughput::CopyStep;

constexpr int kCalls = 3, kSteps = 6;
static_assert(kRing.num_slots == kStages * throughput::kCopySlotsPerWarp);

// [rank][step]. Here both sides name the expert by the step and the sender.
std::vector<std::vector<CopyStep>> draw_steps(int ranks, std::minstd_rand& random) {
  std::vector<std::vector<CopyStep>> steps(ranks, std::vector<CopyStep>(kSteps));
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  for (int step = 0; step < kSteps; ++step) {
    std::ranges::shuffle(order, random);
    for (int pair = random() % (ranks / 2 + 1); pair-- > 0;) {
      const int from = order[2 * pair], to = order[2 * pair + 1], expert = step * ranks + from;
      steps[from][step] = {1, to, expert}, steps[to][step] = {-1, from, expert};
    }
  }
  return steps;
}

struct Warp {
  Copies& copies;
  int& received;
  int call;
  int member;

  int index() const { return member; }
  static int lane() { return 0; }
  static bool ok() { return true; }
  uint64_t chunk(int expert, int lap) const { return tag(call, expert, lap * kStages + member); }

  void send(int expert, int lap, std::byte* slot) const {
    copies.store(slot, chunk(expert, lap)), copies.await_stores();
  }
  void receive(int expert, int lap, const std::byte* slot) const {
    copies.load(slot, chunk(expert, lap)), copies.await_loads(), ++received;
  }
};

Outcome run(int ranks, int chunks, Bug bug, unsigned seed) {
  Machine machine(ranks, 0, bug, seed);
  std::minstd_rand random(seed);
  std::vector<NodeWindow> windows(ranks);
  std::vector<decltype(draw_steps(ranks, random))> calls(kCalls);
  for (auto& call : calls) call = draw_steps(ranks, random);

  const auto run_call = [&](int rank, int call) {
    const Channel channel{machine, windows, rank, call};
    const std::vector<CopyStep>& steps = calls[call][rank];
    channel.begin_handshake(), channel.await_handshake();
    int received = 0;
    Warps warps;
    for (int member = 0; member < kStages; ++member) {
      warps.push_back([&, member] {
        Copies copies(machine);
        throughput::copy_experts(channel, kRing, steps.data(), kSteps,
                                 ceil_div(chunks - member, kStages), ceil_div(chunks, kStages),
                                 Warp{copies, received, call, member});
      });
    }
    machine.kernel(rank, warps);
    machine.expect_data(received == chunks * std::ranges::count(steps, -1, &CopyStep::direction));
  };
  for (int rank = 0; rank < ranks; ++rank) {
    machine.spawn(rank, [&, rank] {
      for (int call = 0; call < kCalls; ++call) run_call(rank, call);
    });
  }
  return machine.run();
}

}  // namespace
}  // namespace jax_ep::model

int main() {
  using namespace jax_ep::model;
  for (const int ranks : {2, 3, 8, jax_ep::kMaxNodeRanks}) {
    for (const int chunks : {1, 2, 5, 12}) {
      for (unsigned seed = 1; seed <= (ranks > 8 ? 2 : 50); ++seed)
        EXPECT(run(ranks, chunks, Bug::kNone, seed) == Outcome::kExact);
    }
  }
  expect_each_bug_found([](Bug bug, unsigned seed) { return run(8, 5, bug, seed); },
                        Bug::kUnawaitedStore);
}

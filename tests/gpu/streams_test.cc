// The kernels without JAX. With the argument "small" it runs only short cases, for memcheck.
#include <cmath>

#include "tests/gpu/world.h"

namespace jax_ep::test {
namespace {

using enum Operation;

bool has(const std::string& text, const char* phrase) { return text.find(phrase) != text.npos; }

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

std::vector<cudaGraphExec_t> record(World& world) {
  std::vector<cudaGraphExec_t> graphs(2);
  for (int rank : {0, 1})
    check(cudaStreamBeginCapture(world[rank].stream, cudaStreamCaptureModeRelaxed), "record");
  world.enqueue_all();
  for (int rank : {0, 1}) {
    cudaGraph_t graph;
    check(cudaStreamEndCapture(world[rank].stream, &graph), "record");
    check(cudaGraphInstantiate(&graphs[rank], graph), "make a graph");
    check(cudaGraphUpload(graphs[rank], world[rank].stream), "upload a graph");
  }
  return graphs;
}

void graphs_replay_with_new_routing(Kernels kernels) {
  World world({.ranks = 2,
               .tokens = 20,
               .hidden = 64,
               .nodes = serve(kernels, 2) ? 2 : 1,
               .kernels = kernels});
  const std::vector<cudaGraphExec_t> graphs = record(world);
  for (int replay = 0; replay < 100; ++replay) {
    world.draw_inputs();
    for (int rank : {0, 1}) check(cudaGraphLaunch(graphs[rank], world[rank].stream), "replay");
    world.expect_right_results();
  }
}

void a_replayed_graph_names_the_fault(bool closed) {
  World world({.ranks = 2, .tokens = 20, .hidden = 64, .timeout = 0.2});
  const std::vector<cudaGraphExec_t> graphs = record(world);
  world.draw_inputs();
  for (int rank : {0, 1}) check(cudaGraphLaunch(graphs[rank], world[rank].stream), "replay");
  world.expect_right_results();
  if (closed) close_endpoint(world[0].endpoint.handle.group, 0);
  check(cudaGraphLaunch(graphs[0], world[0].stream), "replay");
  synchronize(0);
  const std::string fault = world.fault(0);
  EXPECT(has(fault,
             closed ? "after the group was closed" : "in plan (call 6), waited 0.2 s for rank 1"));
  EXPECT(closed || has(fault, "4, combine of 20 tokens"));
  EXPECT(all_nan(world[0].y));
}

void two_calls_at_once_are_a_fault() {
  World world({.ranks = 2, .tokens = 20, .hidden = 64, .timeout = 1});
  world.draw_inputs();
  world[0].enqueue(kPlan);  // It waits for rank 1.
  std::swap(world[0].stream, world[1].stream);
  world[0].enqueue(kPlan);
  synchronize(0);
  EXPECT(has(world.fault(0), "ran beside another call"));
}

void more_sends_than_buffer_sets_are_received_in_any_order(int nodes, int hidden) {
  World world({.ranks = 4,
               .tokens = 9,
               .hidden = hidden,
               .nodes = nodes,
               .kernels = Kernels::kLatencyInHalves});
  for (const Operation operation : {kDispatch, kCombine, kDispatchWeights}) {
    world.draw_inputs();
    world.enqueue_all();
    for (int pair = 0; pair < 6; ++pair) world.enqueue(operation, Phase::kSend, pair);
    for (const int pair : {5, 1, 3, 0, 0, 4, 2}) {  // One twice, as if XLA had repeated it.
      synchronize(0);
      for (int rank = 0; rank < 4; ++rank) {
        const Rank& own = world[rank];
        (operation == kDispatch  ? own.rows
         : operation == kCombine ? own.y
                                 : own.row_weights)
            .spoil();
      }
      world.enqueue(operation, Phase::kReceive, pair);
      world.expect_right_results();
    }
  }
}

// The first blocks would wait for ever if they left any sending to blocks that have no SM yet.
void a_latency_grid_may_outnumber_the_sms(int tokens) {
  const int blocks = 8 * describe_device(0).num_sms;
  rounds_are_exact({.ranks = 1,
                    .tokens = tokens,
                    .hidden = 2048,
                    .kernels = Kernels::kLatency,
                    .timeout = 2,
                    .latency_blocks = blocks},
                   2);
}

// Returns the first thing that goes wrong on a network with a fault.
std::string first_problem(PlantedFault fault, Kernels kernels) {
  World world({.ranks = 4,
               .tokens = 200,
               .hidden = 512,
               .nodes = 2,
               .kernels = kernels,
               .fault = fault,
               .timeout = 0.2});
  for (int round = 0; round < 5; ++round) {
    world.draw_inputs();
    world.enqueue_all();
    if (const std::string wrong = world.verdict(); !wrong.empty()) return wrong;
  }
  return "";
}

void the_hostile_network_exposes_each_fault(Kernels kernels) {
  EXPECT(first_problem(PlantedFault::kNone, kernels) == "");
  EXPECT(first_problem(PlantedFault::kSignalFirst, kernels) == "wrong rows");
  EXPECT(first_problem(PlantedFault::kReuseSource, kernels) == "wrong rows");
  EXPECT(first_problem(PlantedFault::kSkipCredit, kernels) != "");
  EXPECT(has(first_problem(PlantedFault::kLoseCredit, kernels), "waited 0.2 s"));
  EXPECT(has(first_problem(PlantedFault::kForeignSource, kernels), "outside the heap"));
}

void a_missing_rank_is_named_and_results_are_poisoned(int nodes, Kernels kernels) {
  World world(
      {.ranks = 3, .tokens = 20, .hidden = 64, .nodes = nodes, .kernels = kernels, .timeout = 0.2});
  world.draw_inputs();
  world.enqueue_all();
  world.expect_right_results();
  for (const Operation operation : {kDispatch, kCombine}) {
    for (int rank : {0, 2}) {
      for (const Phase phase : world[rank].test.phases()) world[rank].enqueue(operation, phase);
    }
  }
  synchronize(0);
  for (int rank : {0, 2}) {
    EXPECT(has(world.fault(rank), "in dispatch (call 6), waited 0.2 s for rank 1"));
    EXPECT(has(world.fault(rank),
               "Its last calls: 1, plan of 20 tokens; 2, dispatch of 20 tokens; 3,"));
    EXPECT(all_nan(world[rank].rows) && all_nan(world[rank].y));
  }
}

// With an odd number of tokens combine brings its weights, whose message replaces the greeting.
void different_calls_are_a_mismatch(int nodes, Kernels kernels, int tokens = 20) {
  World world({.ranks = 2,
               .tokens = tokens,
               .hidden = 64,
               .nodes = nodes,
               .kernels = kernels,
               .timeout = 1});
  world.draw_inputs();
  world.enqueue_all();
  world[0].enqueue(kDispatch, world[0].test.phases().back());
  world[1].enqueue(kCombine, world[0].test.phases().back());
  synchronize(0);
  // The first to notice sends nothing more, so the other may only find it missing.
  EXPECT(has(world.fault(0), "met rank 1 in combine") ||
         has(world.fault(1), "met rank 0 in dispatch"));
  EXPECT(all_nan(world[0].rows) && all_nan(world[1].y));
}

// On two nodes each rank differs from both that it waits for.
void crossed_calls_are_a_mismatch(int nodes, Operation other) {
  World world({.ranks = 4, .tokens = 21, .hidden = 64, .nodes = nodes, .timeout = 1});
  world.draw_inputs();
  world.enqueue_all();
  for (int rank : {0, 3}) world[rank].enqueue(kDispatch);
  for (int rank : {1, 2}) world[rank].enqueue(other);
  synchronize(0);
  EXPECT(has(world.fault(0) + world.fault(1) + world.fault(2) + world.fault(3), "met rank"));
  EXPECT(all_nan(world[0].rows) && all_nan(world[3].rows));
}

void rows_against_a_plan_are_a_mismatch(int nodes) {
  World world({.ranks = 2, .tokens = 20, .hidden = 64, .nodes = nodes, .timeout = 1});
  world.draw_inputs();
  world.enqueue_all();
  world[0].enqueue(kDispatch);
  world[1].enqueue(kPlan);
  synchronize(0);
  EXPECT(has(world.fault(0), "met rank 1 in plan") ||
         has(world.fault(1), "met rank 0 in dispatch"));
}

void run_cases(Kernels kernels, bool bulk, bool small) {
  std::printf("kernels %d, bulk copies %d\n", int(kernels), bulk);
  const auto run = [&](int ranks, int nodes, int tokens, int hidden, int rounds) {
    if (!serve(kernels, nodes)) return;
    std::printf("  %d ranks on %d nodes, %d tokens of %d\n", ranks, nodes, tokens, hidden);
    std::fflush(stdout);
    rounds_are_exact({ranks, tokens, hidden, nodes, kernels, bulk}, rounds);
  };
  run(1, 1, 9, 33, 1);
  run(3, 1, 21, 2048, 2);
  run(2, 1, 9, 4099, 1);
  for (const int tokens : {60, 61}) run(4, 2, tokens, 130, 2);
  if (small) return;
  for (const int nodes : {1, 2, 4, 8}) run(8, nodes, 100 + nodes / 4 % 2, 512, 4);
  for (const int nodes : {1, 2}) run(6, nodes, 150, 8, 4);
  for (const int nodes : {1, 16}) run(16, nodes, 20, 72, 2);
  run(4, 2, 1, 5000, 3);
}

}  // namespace
}  // namespace jax_ep::test

int main(int argc, char** argv) {
  using namespace jax_ep::test;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);  // A hardware queue for each rank.
  const bool small = argc > 1 && argv[1] == std::string("small");
  for (const Kernels kernels : kAllKernels) {
    for (const bool bulk : {true, false}) run_cases(kernels, bulk, small);
  }
  if (small) return 0;
  for (const int nodes : {1, 2}) {
    for (const int hidden : {64, 3000})
      RUN(more_sends_than_buffer_sets_are_received_in_any_order(nodes, hidden));
  }
  for (const bool closed : {false, true}) RUN(a_replayed_graph_names_the_fault(closed));
  RUN(two_calls_at_once_are_a_fault());
  for (const int nodes : {1, 2}) RUN(rows_against_a_plan_are_a_mismatch(nodes));
  for (const int nodes : {1, 2})
    RUN(different_calls_are_a_mismatch(nodes, Kernels::kThroughput, 21));
  for (const int nodes : {1, 2}) {
    for (const auto other : {kPlan, kCombine}) RUN(crossed_calls_are_a_mismatch(nodes, other));
  }
  for (const int tokens : {1, 601}) RUN(a_latency_grid_may_outnumber_the_sms(tokens));
  for (const Kernels kernels : kAllKernels) {
    RUN(graphs_replay_with_new_routing(kernels));
    if (serve(kernels, 2)) RUN(the_hostile_network_exposes_each_fault(kernels));
    for (const int nodes : {1, 3})
      if (serve(kernels, nodes))
        RUN(a_missing_rank_is_named_and_results_are_poisoned(nodes, kernels));
    for (const int nodes : {1, 2})
      if (serve(kernels, nodes)) RUN(different_calls_are_a_mismatch(nodes, kernels));
  }
}

// Ranks that die, hang or come late at every step of the latency protocol. With any argument, it
// tries every step with 256 ranks too, which takes minutes.
#include <deque>
#include <map>
#include <set>

#include "csrc/protocol/lookout.h"
#include "tests/expect.h"
#include "tests/protocol/latency_rank.h"

namespace jax_ep::model {
namespace {

constexpr int kPollTicks = 3, kPolls = 8, kTimeout = kPolls * kPollTicks;
constexpr int kLastCalls = 8;  // No rank stops during these, so the survivors have time to agree.

struct Moment {
  size_t launch = 1;
  Step step = Step::kLaunch;
  int before = 0;  // The steps of that kind in the launch.

  bool operator==(const Moment&) const = default;
};

struct Stop {
  int rank;
  Moment moment;
  int ticks = Machine::kNever;
  bool is_only_gpu = false;
};

struct Case {
  int ranks;
  Grid grid;
  std::vector<Stop> stops;
  unsigned seed;
  Bug bug = Bug::kNone;
  int calls = 3;
  bool dawdles = true;  // Whether living ranks are late too, by less than the timeout.
};

class Job {
 public:
  explicit Job(const Case& test)
      : test_(test), machine_(2 * test.ranks, Rank::window_bytes(test.ranks), test.bug, test.seed) {
    program_ = draw_program(test.calls, test.grid.has_halves, random_);
    early_launches_ = program_.size();
    for (int i = 0; i < kLastCalls; ++i) program_.push_back({test.calls + i, Phase::kBoth});
    for (int rank = 0; rank < test.ranks; ++rank) {
      Rank& gpu = gpus_.emplace_back(machine_, test.ranks, rank, test.grid);
      gpu.patience = 4 * kTimeout;
      gpu.before_step = [this, rank](Step kind) { step(rank, kind); };
      machine_.spawn(rank, [this, &gpu, rank] { gpu.run(program_), states_[rank].is_done = true; });
      machine_.spawn(host_of(rank), [this, rank] { look_out(rank); });
    }
  }

  Outcome run() {
    const Outcome outcome = machine_.run(100 * kTimeout);
    if (!std::ranges::includes(stopped_, lost_)) return Outcome::kLivingRankLost;
    if (outcome != Outcome::kExact) return outcome;
    std::set<std::set<int>> views;
    for (int rank = 0; rank < test_.ranks; ++rank) {
      if (stopped_.contains(rank)) continue;
      if (gpus_[rank].has_failed()) return Outcome::kDeadlock;  // It gave up on a verdict.
      views.insert(left_out_by(rank));
    }
    EXPECT(views.size() == 1);
    const std::set<int>& view = *views.begin();
    EXPECT(std::ranges::includes(lost_, view) && std::ranges::includes(view, dead_));
    for (const int rank : view) EXPECT(dead_.contains(rank) || gpus_[rank].has_failed());
    return outcome;
  }

  const std::vector<Moment>& moments() const { return moments_; }
  int ticks() const { return machine_.now(); }

 private:
  struct State {
    std::map<Step, int> steps;
    size_t launches = 0;
    bool is_done = false;
  };

  int host_of(int rank) const { return test_.ranks + rank; }

  std::set<int> left_out_by(int rank) const {
    std::set<int> peers;
    for (int peer = 0; peer < test_.ranks; ++peer) {
      if (gpus_[rank].has_left_out(peer)) peers.insert(peer);
    }
    return peers;
  }

  void step(int rank, Step kind) {
    State& state = states_[rank];
    const bool is_launch = kind == Step::kLaunch;
    if ((state.launches += is_launch) > early_launches_) return;
    if (is_launch) state.steps.clear();
    const Moment moment{state.launches, kind, state.steps[kind]++};
    if (rank == 0) moments_.push_back(moment);
    for (const Stop& stop : test_.stops) {
      if (stop.rank != rank || stop.moment != moment) continue;
      stopped_.insert(rank);
      if (stop.ticks == Machine::kNever) dead_.insert(rank);
      machine_.pause(rank, stop.ticks);
      if (!stop.is_only_gpu) machine_.pause(host_of(rank), stop.ticks);
    }
    if (!is_launch) return;
    // A rank may run several launches behind its peers, and all its delays then add up.
    const bool dawdles = test_.dawdles && random_() % 4 == 0;
    machine_.sleep(dawdles ? random_() % (kTimeout * 3 / 4) / (test_.grid.has_halves ? 3 : 1) : 0);
  }

  // As jax_ep/_runtime/lookout.py. Each use of the store is a trip, so others may come between.
  void look_out(int rank) {
    Lookout lookout(test_.ranks, kPolls);
    std::vector<Notice>& notices = gpus_[rank].notices;
    std::vector<uint64_t> missed(test_.ranks);
    while (!states_[rank].is_done && !dead_.contains(rank)) {
      machine_.sleep(kPollTicks);
      std::ranges::transform(notices, missed.begin(), &Notice::missed);
      if (!lookout.is_stalled(missed)) continue;
      beats_[rank] += test_.bug != Bug::kNoBeats;
      machine_.yield();
      const std::set<int> known = lost_;
      machine_.yield();
      const std::vector<int> overdue = lookout.overdue(beats_);
      machine_.yield();
      if (known == lost_ && !known.contains(rank)) {
        for (const int peer : overdue) lost_.insert(peer), gpus_[peer].may_misread = true;
      }
      machine_.yield();
      for (const int peer : overdue.empty() ? known : lost_) notices[peer].is_lost = true;
    }
  }

  const Case test_;
  Machine machine_;
  std::minstd_rand random_{test_.seed};
  std::vector<Launch> program_;
  size_t early_launches_;
  std::deque<Rank> gpus_;
  std::vector<State> states_ = std::vector<State>(test_.ranks);
  std::vector<uint64_t> beats_ = std::vector<uint64_t>(test_.ranks);
  std::vector<Moment> moments_;
  std::set<int> stopped_, dead_, lost_;
};

Case case_of(int ranks, unsigned seed, std::vector<Stop> stops = {}, Bug bug = Bug::kNone) {
  const Grid grid{.has_halves = seed % 2 == 0, .in_turn = seed % 3 == 0, .can_lose_ranks = true};
  return {ranks, grid, stops, seed, bug};
}

// With many ranks, a loop over the peers counts as its first, middle and last turn.
std::vector<Moment> list_moments(int ranks, unsigned seed) {
  Job job(case_of(ranks, seed));
  EXPECT(job.run() == Outcome::kExact);
  std::vector<Moment> moments = job.moments();
  std::erase_if(moments, [&](const Moment& each) {
    const bool is_in_loop = each.step == Step::kMessage || each.step == Step::kRelease;
    return ranks > 32 && is_in_loop && each.before % (ranks / 2) && each.before != ranks - 1;
  });
  return moments;
}

// Most late ranks wake within a few ticks of the verdict.
Stop draw_stop(int rank, Moment moment, std::minstd_rand& random) {
  const int late = kTimeout + random() % (4 * kPollTicks);
  const int ticks[] = {Machine::kNever, late, late, 6 * kTimeout};
  return {rank, moment, ticks[random() % 4], random() % 2 == 0};
}

// Loses one rank at each `stride`-th step. For each, it then loses a second at each
// `second_stride`-th step as well, or at one step if there are fewer.
void survivors_go_on(int ranks, unsigned seeds, int stride, int second_stride) {
  for (unsigned seed = 1; seed <= seeds; ++seed) {
    std::minstd_rand random(seed);
    const std::vector<Moment> moments = list_moments(ranks, seed);
    const int steps = moments.size();
    for (int step = random() % stride; step < steps; step += stride) {
      const int rank = random() % ranks, other = (rank + 1 + random() % (ranks - 1)) % ranks;
      const auto survives = [&](std::vector<Stop> stops) {
        return Job(case_of(ranks, seed, stops)).run() == Outcome::kExact;
      };
      const auto first = [&] { return draw_stop(rank, moments[step], random); };
      EXPECT(survives({first()}));
      const int apart = std::min(second_stride, steps);
      for (int next = random() % apart; next < steps; next += apart)
        EXPECT(survives({first(), draw_stop(other, moments[next], random)}));
    }
  }
}

void a_whole_node_costs_one_deadline() {
  for (unsigned seed = 1; seed <= 6; ++seed) {
    Case test = case_of(8, seed, {{4, {}}, {5, {}}, {6, {}}, {7, {}}});
    test.dawdles = false;
    Job job(test);
    EXPECT(job.run() == Outcome::kExact);
    EXPECT(kTimeout <= job.ticks() && job.ticks() <= kTimeout + 4 * kPollTicks);
  }
}

void is_found(Bug bug, Outcome outcome) {
  std::minstd_rand random(1);
  for (unsigned seed = 1;; ++seed) {
    EXPECT(seed < 20000);
    const std::vector<Moment> moments = list_moments(4, seed);
    const Stop stop = draw_stop(0, moments[random() % moments.size()], random);
    if (Job(case_of(4, seed, {stop}, bug)).run() == outcome) return;
  }
}

}  // namespace
}  // namespace jax_ep::model

int main(int argc, char**) {
  using namespace jax_ep::model;
  RUN(survivors_go_on(3, 6, 1, 1));
  RUN(survivors_go_on(8, 6, 1, 40));
  RUN(survivors_go_on(24, 2, 1, 400));
  RUN(survivors_go_on(256, 2, argc > 1 ? 1 : 20, 400));
  RUN(a_whole_node_costs_one_deadline());
  RUN(is_found(Bug::kNoBeats, Outcome::kLivingRankLost));
  RUN(is_found(Bug::kOwnIntake, Outcome::kWrongData));
  RUN(is_found(Bug::kPostToLostRank, Outcome::kWrongData));
}

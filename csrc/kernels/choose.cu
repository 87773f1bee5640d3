// The first half of plan: a rank tells its peers what its tokens chose. See plan.cuh.
#include "csrc/kernels/plan.cuh"

namespace jax_ep {
namespace {

// Numbers the assignments in `part` for each expert, in order.
__device__ void count_by_warp(const PlanArgs& args, Range part, int* histogram, Choice* choices) {
  for (int base = part.begin; base < part.end; base += kWarpSize) {
    const int i = base + this_lane();
    const unsigned expert = i < part.end ? args.call.expert_ids[i] : -1;
    const bool valid = expert < args.link.shape.num_experts;
    const unsigned alike = __match_any_sync(kAllLanes, expert);
    const unsigned ordinal = valid ? histogram[expert] + __popc(alike & lanes_below()) : 0;
    __syncwarp();
    if (valid && alike >> this_lane() == 1) histogram[expert] = ordinal + 1;
    if (i < part.end) choices[i] = {valid ? expert : Choice::kNoExpert, ordinal, 0};
    __syncwarp();
  }
}

// Writes this channel's choices to its own window, and its counts to the experts' windows.
__device__ void publish_choices(const PlanArgs& args, const Channel& channel, int counters,
                                int* histograms) {
  const Shape& shape = channel.shape();
  const int experts = shape.num_experts, local = shape.local_experts(), top_k = shape.top_k;
  const Range all = assignments_of(channel, args.routes);
  const int each = round_up(ceil_div(all.size(), counters), kWarpSize);
  Choice* choices = channel.choices(channel.rank());

  for_each_by_threads({0, counters * experts}, [&](int i) { histograms[i] = 0; });
  __syncthreads();
  if (const int warp = this_warp(); warp < counters) {
    const Range part{all.begin + warp * each, min(all.begin + (warp + 1) * each, all.end)};
    count_by_warp(args, part, histograms + warp * experts, choices);
  }
  __syncthreads();

  for_each_by_threads({0, experts}, [&](int expert) {
    int count = 0;
    for (int warp = 0; warp < counters; ++warp) {
      count += std::exchange(histograms[warp * experts + expert], count);
    }
    const int sender = channel.rank() * shape.num_channels + channel.index();
    channel.counts(expert / local)[sender * local + expert % local] = count;
  });
  __syncthreads();

  // A token takes one ticket for each other rank that it chose, in order of first mention.
  const auto count_peers = [&](int token) {
    RankSet seen;
    int peers = 0;
    for (int i = token * top_k; i < (token + 1) * top_k; ++i) {
      const int rank = rank_of(choices[i], shape);
      peers += rank >= 0 && rank != channel.rank() && seen.insert(rank);
    }
    return peers;
  };
  const auto complete = [&](int token, int ticket, int) {
    RankSet seen;
    for (int i = token * top_k; i < (token + 1) * top_k; ++i) {
      Choice choice = choices[i];
      const int rank = rank_of(choice, shape);
      if (rank < 0) continue;
      choice.ordinal += histograms[(i - all.begin) / each * experts + choice.expert];
      if (rank != channel.rank() && seen.insert(rank)) choice.ticket = ticket++;
      choices[i] = choice;
    }
  };
  scan_by_threads(shape.tokens_of(channel.index(), args.routes.num_tokens), count_peers, complete);
}

// `counters` warps count assignments, each with a histogram of its own.
__global__ void __launch_bounds__(kPlanThreads)
    choose_kernel(const __grid_constant__ PlanArgs args, int counters) {
  extern __shared__ int histograms[];
  __shared__ Channel::State state;
  const Channel channel(args.link, args.signature, state);
  if (channel.ok()) publish_choices(args, channel, counters, histograms);
  channel.say_hello();
}

}  // namespace

cudaError_t choose(cudaStream_t stream, const PlanArgs& args) {
  const Shape& shape = args.link.shape;
  const int histogram_bytes = shape.num_experts * sizeof(int);
  const int assignments = shape.tokens_of(0, args.routes.num_tokens).size() * shape.top_k;
  const int counters = std::min({kPlanThreads / kWarpSize, ceil_div(assignments, kWarpSize),
                                 (shape.shared_bytes - kStaticSharedBytes) / histogram_bytes});
  choose_kernel<<<shape.num_channels, kPlanThreads, counters * histogram_bytes, stream>>>(args,
                                                                                          counters);
  return cudaGetLastError();
}

const void* choose_entry() { return reinterpret_cast<const void*>(choose_kernel); }

}  // namespace jax_ep

// The router's two kernels, for few tokens and for many. They add the same sums in the same order.
#pragma once

#include <cuda/ptx>

#include "csrc/gemm/router/choice.cuh"
#include "csrc/gemm/router/product.cuh"
#include "csrc/gemm/router/scaling.cuh"
#include "csrc/gemm/sm90/pipeline.cuh"

namespace jax_ep::gemm::router {

inline constexpr int kWarpGroups = 4, kWarps = kWarpGroups * kGroupWarps;
inline constexpr int kBlockThreads = kWarps * kWarpSize;

// A block's place in the batch.
struct Place {
  int member = __clusterRelativeBlockRank();
  int members = __clusterSizeInBlocks();  // A power of two.
  int first_token;
  int num_tokens;  // Of the cluster.

  __device__ explicit Place(const Args& args)
      : first_token(__clusterIdx().x * args.tile_tokens),
        num_tokens(min(args.tile_tokens, args.num_tokens - first_token)) {}

  // The cluster's work is dealt to its blocks in turn.
  __device__ int item(int slot) const { return slot * members + member; }
  __device__ int slot_of(int item) const { return item >> (__ffs(members) - 1); }
};

// Two rows of shared memory.
struct Biases {
  static constexpr int kRows = 2;
  float* logits;
  float* scores;

  __device__ Biases(const Args& args, float* rows) : logits(rows), scores(rows + args.row_size) {}

  __device__ void start_loads(const Args& args) const {
    const auto load = [&](float* to, const float* from, int expert) {
      start_copy(to + expert, from ? from + expert : args.matrix,
                 from && expert < args.num_experts);
    };
#pragma unroll 1
    for (int expert = threadIdx.x; expert < args.row_size; expert += kBlockThreads) {
      load(logits, args.logit_bias, expert);
      load(scores, args.score_bias, expert);
    }
  }
};

// Turns one token's sums into its results, in rows of shared memory of its own.
template <typename T>
class Finisher {
 public:
  __device__ Finisher(const Args& args, const Biases& biases, float* rows, int token,
                      Scaling scaling)
      : args_(args),
        logit_bias_(biases.logits),
        candidates_(args, rows, biases.scores),
        token_(token),
        scaling_(scaling) {}

  __device__ void enter(int expert, float sum) const {
    if (expert >= args_.num_experts) return candidates_.enter_none(expert);
    const float logit = scaling_.logit<T>(args_, token_, expert, sum, logit_bias_[expert]);
    args_.logits[int64_t{token_} * args_.num_experts + expert] = logit;
    candidates_.enter(expert, logit);
  }

  __device__ void choose() const {
    const int64_t first = int64_t{token_} * args_.rule.top_k;
    if (args_.ids) candidates_.choose(scaling_.counts, args_.ids + first, args_.weights + first);
  }

 private:
  const Args& args_;
  const float* const logit_bias_;
  const Candidates candidates_;
  const int token_;
  const Scaling scaling_;
};

// For few tokens. Each warp group of a cluster sums one segment for one strip, and sends a token's
// sums to the block that finishes that token. A cluster reads about 500 bytes a cycle, which is
// most of the time for a large matrix. Several clusters could share a token only through a counter.
template <typename T>
struct BySegments {
  using Product = TileProduct<T, 1, 1, 16, 2>;
  using Loader = typename Product::Loader;

  // After it come the biases' rows, and then those of each of the block's tokens.
  struct Memory {
    typename Loader::Ring rings[kWarpGroups];
    typename Loader::Barriers has_boxes[kWarpGroups];
    uint64_t has_sums;
    Scaling scalings[kWarps];
  };

  static constexpr int rows_per_token(const Args& args) {
    return args.num_segments + Candidates::kRows;
  }

  __device__ static void run(const Args& args, Memory& memory, float* rows) {
    const Place place(args);
    const int warp = this_warp(), team = warp / kGroupWarps, row = args.row_size;
    const int strips = ceil_div(args.num_experts, kStripExperts);
    Loader loader(args, memory.rings[team], memory.has_boxes[team], team);
    int segment, first_expert;
    const auto start = [&](int item) {
      segment = item / unsigned(strips);
      first_expert = (item - segment * strips) * kStripExperts;
      loader.start(place.first_token, first_expert, segment * args.segment_steps,
                   args.segment_steps);
    };
    int item = place.member * kWarpGroups + team;
    start(item);

    const Biases biases(args, rows);
    const int num_own = place.slot_of(place.num_tokens + place.members - 1 - place.member);
    const auto sums_of = [&](int slot) {
      return rows + (Biases::kRows + slot * rows_per_token(args)) * row;
    };
    if (threadIdx.x == 0)
      expect(memory.has_sums, num_own * args.num_segments * strips * kStripExperts * sizeof(float));
    __cluster_barrier_arrive_relaxed();
    if (num_own > 0) biases.start_loads(args);
    Scaling scaling{};
    // It is stored only after the product, which then need not wait for the mask.
    if (warp < num_own) scaling = Scaling::of<T>(args, place.first_token + place.item(warp));
    __cluster_barrier_wait();

#pragma unroll 1
    while (segment < args.num_segments) {
      typename Product::Sums sums;
      Product::sum_segment(loader, args.segment_steps, sums);
      Product::for_each_pair(sums, [&](int token, int expert, float2 pair) {
        if (token >= place.num_tokens) return;
        const float* to = sums_of(place.slot_of(token)) + segment * row + first_expert + expert;
        send(pair, to, memory.has_sums, token & (place.members - 1));
      });
      if ((item += kWarpGroups * place.members) >= args.num_segments * strips) break;
      loader.sync();
      start(item);
    }
    if (num_own == 0) return;
    if (this_lane() == 0) memory.scalings[warp] = scaling;
    ptx::await_vector_loads();
    __syncthreads();
    while (!cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, cuda::ptx::scope_cluster,
                                                &memory.has_sums, 0)) {
    }

    const auto finisher = [&](int slot) {
      return Finisher<T>(args, biases, sums_of(slot) + args.num_segments * row,
                         place.first_token + place.item(slot), memory.scalings[slot]);
    };
    // The threads share the places in all of the block's tokens' rows.
#pragma unroll 1
    for (int slot = 0, expert = threadIdx.x;; expert += kBlockThreads) {
#pragma unroll 1
      for (; expert >= row && slot < num_own; expert -= row) ++slot;
      if (slot == num_own) break;
      const float* parts = sums_of(slot) + expert;
      float sum = 0;
#pragma unroll 16
      for (int i = 0; i < args.num_segments; ++i) sum += parts[i * row];
      finisher(slot).enter(expert, sum);
    }
    __syncthreads();
    if (warp < num_own) finisher(warp).choose();
  }

  // The cluster's barrier, which follows, shows the new barrier to the blocks that send.
  __device__ static void expect(uint64_t& barrier, uint32_t bytes) {
    using namespace cuda::ptx;
    mbarrier_init(&barrier, 1);
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &barrier, bytes);
    fence_mbarrier_init(sem_release, scope_cluster);
  }

  // The receiver cannot end before these bytes are there, since it waits for them.
  __device__ static void send(float2 sums, const float* to, uint64_t& barrier, int member) {
    const auto there = [&](const void* here) {
      return cute::set_block_rank(ptx::shared_address(here), member);
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
        " [%0], {%2, %3}, [%1];" ::"r"(there(to)),
        "r"(there(&barrier)), "f"(sums.x), "f"(sums.y)
        : "memory");
  }
};

// For many tokens. A block takes all segments of a tile in turn, and leaves the sums where the
// logits will be. Then each warp finishes whole tokens. A step's time follows the warp groups that
// take part, so a tile with fewer is faster while there is an SM for each.
template <typename T, int kStrips, int kBatches>
struct ByTiles {
  using Product = TileProduct<T, kStrips, kBatches, 64, std::is_same_v<T, half> ? 3 : 4>;
  using Loader = typename Product::Loader;

  // After it come the biases' rows. The ring's memory later has the rows of the warps' tokens.
  struct Memory {
    typename Loader::Ring ring;
    typename Loader::Barriers has_boxes;
  };

  __device__ static void run(const Args& args, Memory& memory, float* rows) {
    const Place place(args);
    const Biases biases(args, rows);
    biases.start_loads(args);
    if (this_warp() < Product::kThreads / kWarpSize) sum_tiles(args, memory, place);
    ptx::await_vector_loads();
    // It releases and acquires for the cluster, whose other warps read these sums.
    __cluster_barrier_arrive();
    __cluster_barrier_wait();

    const int warp = this_warp(), floats = Candidates::kRows * args.row_size;
    const int warps = min(kWarps, int(sizeof(memory.ring) / sizeof(float)) / floats);
    if (warp >= warps) return;
#pragma unroll 1
    for (int item = place.item(warp); item < place.num_tokens; item += warps * place.members)
      finish(args, biases, reinterpret_cast<float*>(memory.ring) + warp * floats,
             place.first_token + item);
  }

  __device__ static void sum_tiles(const Args& args, Memory& memory, const Place& place) {
    Loader loader(args, memory.ring, memory.has_boxes, 0);
#pragma unroll 1
    for (int tile = place.member; tile * Product::kExperts < args.num_experts;
         tile += place.members) {
      sum_tile(args, loader, place.first_token, tile * Product::kExperts);
      loader.sync();
    }
  }

  __device__ static void sum_tile(const Args& args, Loader& loader, int first_token,
                                  int first_expert) {
    loader.start(first_token, first_expert, 0, args.num_segments * args.segment_steps);
    typename Product::Sums totals = {}, sums;
#pragma unroll 1
    for (int segment = 0; segment < args.num_segments; ++segment) {
      Product::sum_segment(loader, args.segment_steps, sums);
#pragma unroll
      for (int i = 0; i < std::size(sums); ++i) totals[i] += sums[i];
    }
    float* corner = args.logits + int64_t{first_token} * args.num_experts + first_expert;
    Product::for_each_pair(totals, [&](int token, int expert, float2 pair) {
      if (first_token + token >= args.num_tokens) return;
      float* to = corner + (token * args.num_experts + expert);
      if (first_expert + expert < args.num_experts) to[0] = pair.x;
      if (first_expert + expert + 1 < args.num_experts) to[1] = pair.y;
    });
  }

  __device__ static void finish(const Args& args, const Biases& biases, float* rows, int token) {
    const float* sums = args.logits + int64_t{token} * args.num_experts;
#pragma unroll 1
    for (int expert = this_lane(); expert < args.num_experts; expert += kWarpSize)
      start_copy(rows + expert, sums + expert, true);
    const Finisher<T> finisher(args, biases, rows, token, Scaling::of<T>(args, token));
    ptx::await_vector_loads();
#pragma unroll 1
    for (int expert = this_lane(); expert < args.row_size; expert += kWarpSize)
      finisher.enter(expert, rows[expert]);
    __syncwarp();
    finisher.choose();
    __syncwarp();
  }
};

template <typename Way>
__global__ __launch_bounds__(kBlockThreads,
                             1) void route_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) std::byte bytes[];
  cudaTriggerProgrammaticLaunchCompletion();
  if (args.boxes && threadIdx.x == 0) cute::prefetch_tma_descriptor(args.boxes->box(0, 0, 0).map);
  auto* memory = reinterpret_cast<typename Way::Memory*>(bytes);
  Way::run(args, *memory, reinterpret_cast<float*>(memory + 1));
}

}  // namespace jax_ep::gemm::router

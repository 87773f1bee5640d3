// Chooses the router's kernel and its grid. args.h has the interface.
#include <map>

#include "csrc/gemm/router/kernels.cuh"

namespace jax_ep::gemm::router {
namespace {

constexpr int kLargestCluster = 16;
constexpr int kMostSharedBytes = 227 * 1024;

template <typename Way>
class Grid {
 public:
  // The most that a block can have after its Memory.
  static constexpr int kMostFloats =
      (kMostSharedBytes - sizeof(typename Way::Memory)) / sizeof(float);

  Grid(int clusters, int members, size_t floats, cudaStream_t stream = nullptr)
      : cluster_{cudaLaunchAttributeClusterDimension},
        config_{dim3(clusters * members),
                dim3(kBlockThreads),
                sizeof(typename Way::Memory) + floats * sizeof(float),
                stream,
                &cluster_,
                1} {
    cluster_.val.clusterDim = {unsigned(members), 1, 1};
  }
  Grid(const Grid&) = delete;

  void launch(const Args& args) const {
    allow_all_sizes();
    check(cudaLaunchKernelEx(&config_, route_kernel<Way>, args), "launch the router");
  }

  // How many clusters of that size run at once. A share of a GPU may have room for no large one.
  static int room_for(int members) {
    thread_local std::map<std::pair<int, int>, int> known;
    int device;
    check(cudaGetDevice(&device), "find the current GPU");
    const auto [found, is_new] = known.try_emplace({device, members}, 0);
    if (is_new) {
      allow_all_sizes();
      const Grid grid(1, members, kMostFloats);
      if (cudaOccupancyMaxActiveClusters(&found->second, route_kernel<Way>, &grid.config_))
        cudaGetLastError();  // The size is refused, so there is no room.
    }
    return found->second;
  }

 private:
  static void allow_all_sizes() {
    const auto kernel = route_kernel<Way>;
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes),
        "reserve shared memory");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allow large clusters");
  }

  cudaLaunchAttribute cluster_;
  cudaLaunchConfig_t config_;
};

// A cluster needs that many free SMs side by side. Where ranks share a GPU, the others' transfers
// may hold all but a few pairs while they wait for this rank. In a decode layer they hold one SM
// each.
int largest_cluster(const Call& call) {
  int device, is_shared;
  check(cudaGetDevice(&device), "find the current GPU");
  check(cudaDeviceGetAttribute(&is_shared, cudaDevAttrMpsEnabled, device), "ask about MPS");
  return !is_shared ? kLargestCluster : call.option("in_decode_layer") ? 8 : 2;
}

template <typename T>
void launch_by_segments(Args args, const Call& call) {
  using Way = BySegments<T>;
  const int fixed = Biases::kRows * args.row_size;
  const int per_token = Way::rows_per_token(args) * args.row_size;
  const int block_tokens = (Grid<Way>::kMostFloats - fixed) / per_token;
  const auto tile_for = [&](int members) {
    return std::min({Way::Product::kTokens, members * block_tokens, args.num_tokens});
  };
  // A wave takes as long as a block reads its share of the matrix, and this many values more.
  constexpr int kOverhead = 48 * 1024;
  const auto cost = [&](int members) {
    const int room = Grid<Way>::room_for(members);
    if (room == 0) return INT64_MAX;
    const int64_t waves = ceil_div(ceil_div(args.num_tokens, tile_for(members)), room);
    return waves * (kOverhead + args.hidden * args.num_experts / members);
  };
  int members = 2;
  for (int more = 4; more <= largest_cluster(call); more *= 2) {
    if (cost(more) < cost(members)) members = more;
  }
  args.tile_tokens = tile_for(members);
  const int clusters = ceil_div(args.num_tokens, args.tile_tokens);
  const int floats = fixed + ceil_div(args.tile_tokens, members) * per_token;
  Grid<Way>(clusters, members, floats, call.stream).launch(args);
}

template <typename Way>
class TiledGrid {
 public:
  TiledGrid(const Args& args, const Call& call) : args_(args), stream_(call.stream) {
    args_.tile_tokens = Way::Product::kTokens;
    clusters_ = ceil_div(args.num_tokens, args_.tile_tokens);
    members_ = std::min(largest_cluster(call), 8);
    while (members_ > 1 && Grid<Way>::room_for(members_) < clusters_) members_ /= 2;
  }

  // On an H100, a step takes as long as its warp groups' work, and that of two more.
  int64_t cost() const {
    const int tiles = ceil_div(args_.num_experts, members_ * Way::Product::kExperts);
    const int64_t waves = ceil_div(clusters_, count_sms());
    return waves * tiles * (Way::Product::kThreads / kGroupThreads + 2);
  }

  void launch() const {
    Grid<Way>(clusters_, members_, Biases::kRows * args_.row_size, stream_).launch(args_);
  }

 private:
  Args args_;
  cudaStream_t stream_;
  int clusters_;
  int members_;
};

// It takes the first of the fastest ways.
template <typename... Ways>
void launch_by_tiles(const Args& args, const Call& call) {
  [](const auto&... grids) {
    const int64_t least = std::min({grids.cost()...});
    ((grids.cost() == least && (grids.launch(), true)) || ...);
  }(TiledGrid<Ways>(args, call)...);
}

Rule rule_of(const Call& call) {
  if (call.optional("ids").name.empty()) return {};
  const int num_groups = call.option("num_groups");
  return {.scores = Scores(int(call.option("scores"))),
          .top_k = call["ids"].size(1),
          .num_groups = num_groups,
          .group_size = call["logits"].size(1) / num_groups,
          .top_groups = int(call.option("top_groups")),
          .normalize = call.option("normalize") != 0,
          .scale = float(call.option("scale"))};
}

template <typename T>
void route(const Call& call) {
  const Array matrix = call["router_kernel"];
  Args args{.tokens = call["tokens"],
            .matrix = matrix,
            .logit_bias = call.optional("logit_bias"),
            .score_bias = call.optional("router_bias"),
            .mask = call.optional("mask"),
            .logits = call["logits"],
            .ids = call.optional("ids"),
            .weights = call.optional("routing_weights"),
            .num_tokens = call["tokens"].size(0),
            .hidden = matrix.size(0),
            .num_experts = matrix.size(1),
            .norm_epsilon = float(call.option("norm_epsilon")),
            .rule = rule_of(call)};
  if (args.num_tokens == 0) return;
  if (args.num_experts % (kVectorBytes / sizeof(float)) == 0) {
    const int64_t shape[] = {1, args.hidden, 2 * args.num_experts};
    args.boxes.emplace(Joined{{matrix.name, matrix.data, shape}}, sizeof(uint16_t));
  }
  args.row_size = ceil_div(args.num_experts, kRunExperts) * kRunExperts;
  // The largest cluster has a warp group for each segment of each strip.
  const int most_segments = kLargestCluster * kWarpGroups * kStripExperts / args.row_size;
  args.segment_steps = ceil_div(args.hidden, kStepDepth * most_segments);
  args.num_segments = ceil_div(args.hidden, kStepDepth * args.segment_steps);
  // Beyond this batch, reading the matrix for every 16 tokens takes longer than a whole tile.
  if (args.num_tokens <= 16 * count_sms() / ceil_div(args.num_experts, kStripExperts))
    return launch_by_segments<T>(args, call);
  launch_by_tiles<ByTiles<T, 1, 1>, ByTiles<T, 1, 2>, ByTiles<T, 2, 1>, ByTiles<T, 2, 2>>(args,
                                                                                          call);
}

const bool kRegistered = register_kernels<nv_bfloat16>(kHopper, {{"route", route<nv_bfloat16>}}) &&
                         register_kernels<half>(kHopper, {{"route", route<half>}});

}  // namespace
}  // namespace jax_ep::gemm::router

// The loop that all of Hopper's products share. Persistent blocks, in clusters of two, draw tickets
// for tiles. In each block, one warp group fills a ring of stages and two consume it. No wait
// reaches outside a cluster, whose blocks run together.
//
// A Product says which boxes each step needs (`locate`, `left_box`, `right_box`), hands any scales
// to the consumers (`load_scales`, `publish`), and multiplies (`consume`).
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "csrc/device/warp.cuh"
#include "csrc/gemm/epilogue/staging.cuh"
#include "csrc/gemm/registry.h"
#include "csrc/gemm/scheduler/tiling.h"
#include "csrc/gemm/sm90/boxes.h"
#include "csrc/runtime/device.h"

namespace jax_ep::gemm {

inline constexpr int kTileColumns = 256;
inline constexpr int kStages = 4;
inline constexpr int kLeftBoxes = 2;
inline constexpr int kRightBoxes = 4;
inline constexpr int kGroupWarps = 4;
inline constexpr int kConsumerWarps = 2 * kGroupWarps;
inline constexpr int kWarpRows = kTileRows / kConsumerWarps;
inline constexpr int kThreads = (kConsumerWarps + kGroupWarps) * kWarpSize;
// The warp that draws tickets is never three turns of the ring ahead of one that reads them.
inline constexpr int kTicketSlots = 4 * kStages;
// One pair in so many may yield its SMs. _runtime/grids.py gives a transfer no more than that.
inline constexpr int kYieldingShare = 4;

template <typename Epilogue>
int count_column_tiles(const Epilogue& epilogue) {
  return ceil_div(epilogue.width * Epilogue::kHalves, kTileColumns);
}

// That of a tile's rows from `top` on.
template <typename Epilogue>
__device__ Corner corner_of(const Tile& tile, int top) {
  const int column = tile.column_tile * (kTileColumns / Epilogue::kHalves);
  return {tile.group, tile.row + top, tile.skip - top, column};
}

// A product names its own as `Memory`.
template <typename Scratch, int kRightLineBytes = kLineBytes>
struct Shared {
  struct alignas(1024) Stage {
    std::byte left[kLeftBoxes][kBoxBytes];
    std::byte right[kRightBoxes][kBoxLines * kRightLineBytes];
  };

  Stage stages[kStages];
  Scratch scratch;
  Tile tiles[kStages];  // With a tile's first step. After the last comes one that does not exist.
  int tickets[kTicketSlots];
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterTransactionBarrier has_ticket[kTicketSlots];
  cutlass::arch::ClusterBarrier empty[kStages];  // In both blocks, since copies go to both.
};

// A place in a ring of barriers.
template <int kSize>
struct Cursor {
  unsigned count = 0;

  __device__ int slot() const { return count % kSize; }
  __device__ unsigned phase() const { return count / kSize % 2; }
};

// A consumer warp's side of the ring.
template <typename Memory>
class Steps {
 public:
  __device__ explicit Steps(Memory& shared) : shared_(shared) {}

  __device__ Tile next_tile() {
    shared_.full[next_.slot()].wait(next_.phase());
    return shared_.tiles[next_.slot()];
  }

  // Returns the slot of the next step, once it is loaded.
  __device__ int acquire() {
    const int slot = next_.slot();
    shared_.full[slot].wait(next_.phase());
    ++next_.count;
    return slot;
  }

  // Gives back the stage that was acquired `ago` steps before the latest, if it `is_held`. A
  // branch in its place can make the compiler serialise products whose operands are in registers.
  __device__ void release(int ago, bool is_held = true) {
    __syncwarp();
    shared_.empty[(next_.count - 1 - ago) % kStages].arrive(this_lane(),
                                                            is_held && this_lane() < kPair);
  }

  __device__ void skip(int count) {
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      acquire();
      release(0);
    }
  }

 private:
  Memory& shared_;
  Cursor<kStages> next_;
};

// Each stage has its own producer warp, so a load of scales may take a whole turn of the ring.
template <typename Product>
class Producer {
  static_assert(kStages == kGroupWarps);
  using Memory = typename Product::Memory;

 public:
  __device__ Producer(const Product& product, Memory& shared)
      : product_(product), shared_(shared) {}

  __device__ void run(const Tiling& tiling, int32_t* next_ticket, bool yields) {
    TileFinder finder(tiling);
    int step = slot_;
    for (Tile tile; (tile = finder.find(draw(next_ticket), member_)).exists();) {
      const int count = tile.steps(Product::kStepDepth);
      for (; step < count; step += kStages) {
        load(tile, step);
        __syncwarp();
      }
      step -= count;
      if (yields) break;
    }
    if (step > 0) return;
    await_empty();
    if (!cute::elect_one_sync()) return;
    shared_.tiles[slot_] = {};
    shared_.full[slot_].arrive();
  }

 private:
  // From a counter, so that SMs which another kernel holds cost only their share.
  __device__ int draw(int32_t* next_ticket) {
    auto& arrived = shared_.has_ticket[drawn_.slot()];
    int& ticket = shared_.tickets[drawn_.slot()];
    if (slot_ == 0 && this_lane() == 0) {
      arrived.arrive_and_expect_tx(sizeof(ticket));
      if (member_ == 0) {
        const int drawn = atomicAdd(next_ticket, 1);
        for (int member = 0; member < kPair; ++member) {
          cute::store_shared_remote(drawn, cute::cast_smem_ptr_to_uint(&ticket),
                                    cute::cast_smem_ptr_to_uint(&arrived), member);
        }
      }
    }
    arrived.wait(drawn_.phase());
    ++drawn_.count;
    return uniform(*static_cast<volatile int*>(&ticket));
  }

  __device__ void await_empty() { shared_.empty[slot_].wait(phase_ ^= 1); }

  __device__ void load(const Tile& tile, int step) {
    const int first = tile.first + step * Product::kStepDepth;
    const auto scales = product_.load_scales(tile, first);
    const auto at = product_.locate(tile, first);
    await_empty();
    Product::publish(scales, shared_.scratch, slot_);
    if (!cute::elect_one_sync()) return;
    if (step == 0) shared_.tiles[slot_] = tile;
    const int unread = tile.skip / kBoxLines;
    auto& stage = shared_.stages[slot_];
    shared_.full[slot_].arrive_and_expect_tx(sizeof(stage) - unread * kBoxBytes);
#pragma unroll
    for (int i = 0; i < kLeftBoxes; ++i) {
      if (i >= unread) copy(product_.left_box(tile, at, i), stage.left[i], tile.shares_rows, i);
    }
#pragma unroll
    for (int i = 0; i < kRightBoxes; ++i)
      copy(product_.right_box(tile, at, i), stage.right[i], !tile.shares_rows, i);
  }

  // The blocks take turns to load the boxes that both need.
  __device__ void copy(const Box& box, void* to, bool is_common, int index) {
    auto* full = reinterpret_cast<uint64_t*>(&shared_.full[slot_]);
    const auto hint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if (!is_common) {
      cute::SM90_TMA_LOAD_3D::copy(box.map, full, hint, to, box.x, box.y, box.z);
    } else if (index % kPair == member_) {
      cute::SM90_TMA_LOAD_MULTICAST_3D::copy(box.map, full, 0b11, hint, to, box.x, box.y, box.z);
    }
  }

  const Product& product_;
  Memory& shared_;
  const int member_ = cute::block_rank_in_cluster();
  const int slot_ = this_warp() - kConsumerWarps;
  unsigned phase_ = 0;
  Cursor<kTicketSlots> drawn_;
};

template <typename Product>
__global__ __cluster_dims__(kPair)
    __launch_bounds__(kThreads, 1) void product_kernel(const __grid_constant__ Product product,
                                                       const __grid_constant__ Tiling tiling,
                                                       int32_t* next_ticket, int yielding_pairs) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Product::Memory*>(memory);
  if (threadIdx.x == 0) {
    for (auto& barrier : shared.full) barrier.init(1);
    for (auto& barrier : shared.has_ticket) barrier.init(1);
    for (auto& barrier : shared.empty) barrier.init(kPair * kConsumerWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  if (this_warp() >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Product::kProducerRegisters>();
    Producer(product, shared).run(tiling, next_ticket, blockIdx.x / kPair < yielding_pairs);
    __syncwarp();
    cute::cluster_sync();  // The other block still arrives at this one's barriers.
  } else {
    cutlass::arch::warpgroup_reg_alloc<(504 - Product::kProducerRegisters) / 2>();
    product.consume(shared);
    cute::cluster_sync();
  }
}

inline int count_sms() {
  int device, count;
  check(cudaGetDevice(&device), "find the current GPU");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "count the SMs");
  return count;
}

template <typename Product>
void launch(const Call& call, const Product& product, const Tiling& tiling) {
  constexpr int kBytes = sizeof(typename Product::Memory);
  static_assert(kBytes <= 227 * 1024, "more shared memory than a block can have");
  const int pairs = std::min(count_sms() / kPair, tiling.most_tickets());
  // A transfer that is launched a moment too late would wait for the whole product. So some pairs
  // end after one tile, and as many more wait for their SMs, behind any kernel of higher priority.
  const int yielding = call.yields ? pairs / kYieldingShare : 0;
  const auto kernel = product_kernel<Product>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
        "reserve shared memory");
  int32_t* next_ticket = call["scratch"];
  check(cudaMemsetAsync(next_ticket, 0, sizeof(int32_t), call.stream), "clear a counter");
  kernel<<<(pairs + yielding) * kPair, kThreads, kBytes, call.stream>>>(product, tiling,
                                                                        next_ticket, yielding);
  check(cudaGetLastError(), "launch a grouped product");
}

}  // namespace jax_ep::gemm
